"""Whole runs: resuming, diverging, and what they leave behind."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import tpu_models as tm
from tests.compiles import compilations
from tests.families import checkpoint, log_softmax, random_tokens, reference, reference_logits
from tests.texts import byte_tokenizer
from tests.training.tuning import tiny
from tpu_models.cli import app
from tpu_models.training.tuning import trainers
from tpu_models.training.tuning.learner import Learner

TOKENS = np.array([[256, 72, 105, 33]])
FIXTURE = Path(__file__).with_name("run_v1")
GRPO = {"reward_funcs": tiny.nearness, "num_generations": 4, "max_completion_length": 4, "batch_size": 2}
KILLING_REWARD = """
import itertools, os, signal, statistics

calls = itertools.count(1)

def mean_id(completion_ids, **_):
    if str(next(calls)) == os.environ.get("LAST_CALL"):
        os.kill(os.getpid(), signal.SIGKILL)
    return [statistics.fmean(ids) for ids in completion_ids]
"""


def events(folder):
    from tensorboardX.proto.event_pb2 import Event

    for file in sorted(folder.glob("runs/events.out.tfevents.*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event = Event.FromString(data[12 : 12 + size])
            yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
            data = data[16 + size :]


@pytest.mark.parametrize(
    ("method", "rows", "adapters", "options"),
    [
        ("sft", tiny.DEMONSTRATIONS, True, {"batch_size": 4, "lr_scheduler_type": "cosine"}),
        pytest.param("dpo", tiny.PAIRS, False, {"batch_size": 4}, marks=pytest.mark.slow),
        pytest.param("grpo", tiny.PROMPTS, True, GRPO | {"beta": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_to_the_same_losses(method, rows, adapters, options, tmp_path, monkeypatch):
    def train(model, folder):
        common = {"max_steps": 5, "save_steps": 2, "learning_rate": 3e-3, "eval_dataset": rows[:2]}
        return getattr(tm, method)(model, rows, output_dir=folder, **common, **options)

    def killed(self, *arguments, update=Learner.update):
        if self.state["adam"]["count"] == 3:
            raise KeyboardInterrupt
        return update(self, *arguments)

    model = tiny.load(adapters)
    with compilations() as compiled:
        whole = train(model, None)
    assert compiled.count("jit(_accumulated)") == compiled.count("jit(_updated)") == 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "update", killed)
        train(tiny.load(adapters), tmp_path)
    again = tiny.load(adapters)
    again.lm_head.weight[...] *= 1 if adapters else 2  # The reference must come from the checkpoint.
    with compilations() as compiled:
        resumed = train(again, tmp_path)
    assert compiled.count("jit(_accumulated)") == 1
    assert resumed.history == whole.history
    assert [entry["step"] for entry in resumed.history if "eval_loss" in entry] == [2, 4, 5]
    np.testing.assert_equal(tiny.weights(again), tiny.weights(model))
    logged = {step: value for tag, step, value in events(tmp_path) if tag == "train/loss"}
    np.testing.assert_allclose([logged[step] for step in range(1, 6)], tiny.losses(whole), rtol=1e-6)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "5"]

    import peft
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny.checkpoint() if adapters else tmp_path)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path) if adapters else theirs
    np.testing.assert_allclose(reference_logits(theirs, TOKENS), model(TOKENS), atol=1e-4)
    assert np.abs(model(TOKENS) - tiny.load(adapters)(TOKENS)).max() > 1e-2


@pytest.mark.slow
def test_the_command_resumes_to_the_same_losses_after_its_process_is_killed(tmp_path):
    """The reward function kills its own process during step 4."""
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.PROMPTS))
    (tmp_path / "judge.py").write_text(KILLING_REWARD)
    command = [sys.executable, "-m", "tpu_models", "train", "grpo", tiny.checkpoint(), "--lora-rank", "2"]
    command += ["--data", tmp_path / "rows.jsonl", "--reward", f"{tmp_path / 'judge.py'}:mean_id"]
    command += ["--max-steps", "6", "--save-steps", "1", "--learning-rate", "0.01", "--beta", "0.1"]
    command += ["--batch-size", "2", "--max-completion-length", "4"]

    def train(name, **variables):
        folder = ["--output-dir", tmp_path / name]
        return subprocess.run(command + folder, env=os.environ | variables, capture_output=True, text=True)

    def losses(name):
        return {step: value for tag, step, value in events(tmp_path / name) if tag == "train/loss"}

    assert train("killed", LAST_CALL="4").returncode == -signal.SIGKILL
    assert not (tmp_path / "killed" / "adapter_model.safetensors").exists()
    assert "resumes after step 3 of 6" in train("killed").stderr
    assert train("whole").returncode == 0
    assert losses("killed") == losses("whole") and len(set(losses("whole").values())) == 6
    np.testing.assert_equal(
        *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("killed", "whole"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "adapters"), [("qwen3-moe", False), ("qwen3.5-moe", True)])
def test_experts_and_recurrent_layers_train(name, adapters):
    """The rows are packed, so a state that leaked from one to the next would change the first loss."""
    model = tm.load(checkpoint(name), dtype="float32")
    if adapters:
        tm.add_lora(model)
    before = tiny.weights(model)
    rows = [random_tokens(length, seed=length) for length in (5, 7, 9, 11)]
    run = tm.sft(model, [{"input_ids": row.tolist()} for row in rows], max_steps=8, learning_rate=5e-3)
    scores = [
        log_softmax(reference_logits(reference(name), x[None]))[0, range(len(x) - 1), x[1:]] for x in rows
    ]
    first, *_, last = tiny.losses(run)
    assert first == pytest.approx(-np.concatenate(scores).mean(), abs=1e-4) and last < 0.7 * first
    moved = " ".join(path for path, x in tiny.weights(model).items() if (x != before[path]).any())
    assert ("linear_attn" if adapters else "experts.up_proj") in moved

    def low(completion_ids, **_):
        return [np.mean(np.array(ids) < 64) for ids in completion_ids]

    prompts = [{"prompt": row[:3].tolist()} for row in rows]
    rate = 2e-2 if adapters else 5e-3
    history = tm.grpo(model, prompts, low, max_completion_length=4, max_steps=30, learning_rate=rate).history
    assert history[-1]["reward"] > history[0]["reward"] + 0.2


@pytest.mark.slow
def test_small_steps_add_up_in_bfloat16(tmp_path):
    moved = {}
    for dtype in ("float32", "bfloat16"):
        model = tiny.load(False, dtype=dtype)
        before = tiny.weights(model)["layers.0.mlp.up_proj.weight"]
        tm.sft(model, tiny.DEMONSTRATIONS, max_steps=40, learning_rate=5e-5, output_dir=tmp_path / dtype)
        after = tiny.weights(model)["layers.0.mlp.up_proj.weight"]
        assert after.dtype == dtype
        moved[dtype] = np.abs(after.astype("f") - before.astype("f")).mean()
    assert moved["bfloat16"] == pytest.approx(moved["float32"], rel=0.05)


@pytest.mark.slow
def test_grpo_raises_the_reward_of_chats_on_a_quantized_model():
    def low(prompts, completions, completion_ids, **_):
        assert prompts[0][0]["role"] == "user" and completions[0][0]["role"] == "assistant"
        return [np.mean(np.array(ids) < 128) for ids in completion_ids]

    model = tm.load(tiny.checkpoint(), quantization="int8")
    tm.add_lora(model)
    rows = [{"prompt": [{"role": "user", "content": word}]} for word in tiny.WORDS]
    options = {"max_completion_length": 4, "max_steps": 25, "learning_rate": 2e-2}
    history = tm.grpo(model, rows, low, tokenizer=byte_tokenizer(), **options).history
    assert history[0]["reward"] < 0.65 and history[-1]["reward"] > 0.85


@pytest.mark.slow
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    options = {"output_dir": tmp_path, "save_steps": 1}
    good = tiny.load()
    first = tm.sft(good, tiny.DEMONSTRATIONS, max_steps=2, **options)
    model = tiny.load()
    with pytest.raises(tm.Error, match=r"loss of step 4 is not finite.*checkpoint, step 2"):
        tm.sft(model, tiny.DEMONSTRATIONS, max_steps=9, learning_rate=1e30, **options)
    np.testing.assert_equal(tiny.weights(model), tiny.weights(good))
    history = tm.sft(model, tiny.DEMONSTRATIONS, max_steps=3, **options).history
    assert history[:2] == first.history and history[2]["loss"] < history[1]["loss"]


def stored_run(folder, rank=1, rows=((1, 2, 3, 4), (5, 0, 2)), **options):
    model = tm.load(Path(__file__).parents[2] / "checkpoints" / "fixture", dtype="float32")
    tm.add_lora(model, rank=rank, targets=["lm_head"])
    rows = [{"input_ids": list(row)} for row in rows]
    return tm.sft(model, rows, output_dir=folder, **{"max_steps": 4, "learning_rate": 0.05} | options)


def test_a_run_of_version_1_resumes(tmp_path):
    """The fixture is `stored_run(folder, max_steps=2)`."""
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    for change, name in (({"rank": 2}, "model"), ({"rows": [[1, 2]]}, "data"), ({"seed": 1}, "seed")):
        with pytest.raises(tm.Error, match=f"different `{name}`"):
            stored_run(folder, **change)
    expected = tiny.losses(stored_run(None))
    assert (np.diff(expected) < -0.01).all()
    np.testing.assert_allclose(tiny.losses(stored_run(folder)), expected, rtol=1e-5)
    record = folder / "checkpoints" / "4" / "run" / "metadata"
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(tm.Error, match="version 2"):
        stored_run(folder)
    record.write_text("{")
    with pytest.raises(tm.Error, match="Cannot read checkpoint 4"):
        stored_run(folder)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sft", {"per_device_batch_size": 2}, "Did you mean `batch_size`"),
        ("sft", {"learning_rate": float("nan")}, "`learning_rate` must be"),
        ("sft", {"tokenizer": 3}, "`tokenizer` must be"),
        ("sft", {"eval_dataset": {"test": []}}, "`eval_dataset` must be"),
        ("dpo", {}, r"data\[0\]: It needs `chosen`"),
        ("grpo", {}, "`reward_funcs` must be"),
        ("grpo", GRPO | {"num_generations": 1}, "`num_generations` must be"),
        ("grpo", GRPO | {"max_completion_length": 125}, r"data\[0\]: The prompt has 8 tokens"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(method, options, message, tmp_path):
    with pytest.raises(tm.Error, match=message):
        getattr(tm, method)(tiny.load(False), tiny.DEMONSTRATIONS, output_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("answer", [[1.0], None, [float("nan"), 0], ["1", "0"], [None, None]])
def test_bad_rewards_are_refused(answer):
    with pytest.raises(tm.Error, match="reward function"):
        trainers.Rewards(lambda **_: answer, None)([{"prompt": "a"}] * 2, ["prompt"], ["b", "c"], [[1], [2]])


def test_a_model_in_the_folder_is_not_overwritten():
    with pytest.raises(tm.Error, match="holds a model"):
        tm.sft(tiny.load(False), tiny.DEMONSTRATIONS, output_dir=tiny.checkpoint())


@pytest.mark.slow
def test_without_the_extra_a_trainer_says_what_to_install():
    code = (
        "import sys; sys.modules.update(grain=None, tensorboardX=None); import tpu_models as tm\n"
        "try: tm.sft(None, [])\nexcept tm.Error as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "pip install '.[train]'" in done.stdout


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rows.csv").write_text("prompt,answer\nOne?,a\nTwo?,b\n", "utf-8-sig")
    Path("judge.py").write_text(
        "def size(completions, answer, **_):\n    return [len(c + a) for c, a in zip(completions, answer)]"
    )
    command = ["train", "grpo", str(tiny.checkpoint()), "--data", "rows.csv", "--output-dir", "out"]
    command += ["--lora-rank", "2", "--max-steps", "2", "--max-completion-length", "4"]
    for flags, message in (([], "needs a reward"), (["--reward", "judge.py:sise"], "no function `sise`")):
        with pytest.raises(tm.Error, match=message):
            CliRunner().invoke(app, command + flags, catch_exceptions=False)
    done = CliRunner().invoke(app, [*command, "--reward", "judge.py:size"], catch_exceptions=False)
    assert "Saved the adapter in out, after 2 steps" in done.output and "Step 2 of 2: loss" in done.output
    model = tiny.load(False)
    tm.load_lora(model, "out")
    assert np.abs(model.layers[0].mlp.up_proj.lora.b[...]).max() > 0
