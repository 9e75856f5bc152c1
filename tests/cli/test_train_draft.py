import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import tpu_models as tm
from tests.drafts import Draft, Reference
from tests.families import checkpoint
from tests.texts import EOS, byte_tokenizer, text_checkpoint, text_reference
from tpu_models.checkpoints.formats.eagle3 import open_draft
from tpu_models.cli import app
from tpu_models.training.drafting import folder, run, training
from weight_mapping import arrays

FIXTURE = Path(__file__).with_name("draft_v1")
HELD_OUT = ["Why?", "Tell me of the sea.", "one two three", "A, B or C"]
FLAGS = ["--max-tokens", 24, "--steps", 60, "--batch-tokens", 256, "--draft-vocab-size", 200, "--depth", 2]
FLAGS += ["--max-num-seqs", 16, "--max-num-batched-tokens", 16]


def train(files, out, *flags):
    arguments = [text_checkpoint(), "--prompts", files / "prompts.txt", "--held-out", files / "held.txt"]
    arguments += ["--out", out, *FLAGS, *flags]
    return CliRunner().invoke(app, ["train-draft", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files, rng = tmp_path_factory.mktemp("prompts"), np.random.default_rng(0)
    prompts = ["".join(map(chr, rng.integers(97, 123, 8))) for _ in range(100)]
    (files / "prompts.txt").write_text("\r\n".join(prompts), encoding="utf-16")
    (files / "held.txt").write_text("\n".join(HELD_OUT))
    return files


@pytest.fixture(scope="module")
def trained(files):
    return files / "draft", train(files, files / "draft").stdout


@pytest.mark.slow
def test_the_saved_draft_does_in_pytorch_what_the_command_reports(trained):
    out, printed = trained
    meaning = Draft("speculators", vocab=258, theta=1e6, norm_before_residual=True)
    draft = Reference(meaning, text_reference(), load_file(out / "model.safetensors"))
    gained = verifications = 0
    for prompt in HELD_OUT:
        messages = [{"role": "user", "content": prompt}]
        ids = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text = text_reference().generate(torch.tensor([ids]), max_new_tokens=24, pad_token_id=EOS)[0].tolist()
        known = len(ids) + 1
        gained += len(text) - known
        while known < len(text):
            pairs = zip(draft.propose(text[:known], 3)[1], text[known:], strict=False)
            known += 1 + int(np.cumprod([ours == theirs for ours, theirs in pairs]).sum())
            verifications += 1
    reported = float(re.search(r"tokens per verification \S+ \S+ (\S+)", printed)[1])
    # The command measures on states that were stored in bfloat16, which may turn a near tie.
    assert reported == pytest.approx(gained / verifications, abs=0.05)
    assert gained / verifications > 1.25


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_draft(trained, files, tmp_path, monkeypatch):
    out = shutil.copytree(trained[0], tmp_path / "draft")
    update, steps = training.update, iter(range(1, 1000))

    def failing(*arguments):
        if next(steps) == 4:
            raise KeyboardInterrupt
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(run, "_SAVE_SECONDS", 0)
        patch.setattr(training, "update", failing)
        assert train(files, out, "--restart").exit_code
    assert (out / "model.safetensors").read_bytes() != (trained[0] / "model.safetensors").read_bytes()
    log = train(files, out).stderr
    assert "from step 3." in log and "Generating" not in log
    assert (out / "model.safetensors").read_bytes() == (trained[0] / "model.safetensors").read_bytes()

    next((out / "training" / "answers").iterdir()).unlink()
    assert "Generating 1 answers" in train(files, out).stderr
    with pytest.raises(tm.Error, match="--restart"):
        train(files, out, "--draft-vocab-size", 50)


@pytest.mark.slow
def test_the_engine_gains_what_the_command_reports_on_a_latent_model_with_experts(tmp_path):
    prompts = [{"prompt_token_ids": [n, 2 * n, 5]} for n in range(32)]
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    arguments = [checkpoint("deepseek"), "--prompts", tmp_path / "ids.jsonl", "--out", tmp_path / "draft"]
    arguments += [*FLAGS, "--depth", 1, "--steps", 20]
    printed = CliRunner().invoke(app, ["train-draft", *map(str, arguments)], catch_exceptions=False).stdout
    drafting = {"model": tmp_path / "draft", "num_speculative_tokens": 2}
    llm = tm.LLM(checkpoint("deepseek"), speculative_config=drafting, max_num_batched_tokens=16)
    for prompt in prompts[::16]:
        llm.generate(prompt, tm.SamplingParams(temperature=0, max_tokens=24))
    reported = float(re.search(r"tokens per verification \S+ (\S+)", printed)[1])
    assert llm.stats()["accepted_tokens"] > 0
    assert 2 * 23 / (llm.stats()["steps"] - 2) == pytest.approx(reported, abs=0.05)


def test_other_files_are_never_written_over(files, tmp_path):
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "notes.txt").write_text("mine")
    for out, message in (tmp_path, "is not empty"), (tmp_path / "training" / "notes.txt", "is a file"):
        with pytest.raises(tm.Error, match=message):
            train(files, out)
    assert (tmp_path / "training" / "notes.txt").read_text() == "mine"


def test_a_folder_takes_one_run_at_a_time(files, tmp_path):
    with folder.DraftFolder(tmp_path).held(), pytest.raises(tm.Error, match="Another process"):
        train(files, tmp_path)


def test_bad_prompts_and_flags_fail_before_any_work(files, tmp_path):
    (tmp_path / "long.txt").write_text("fine\n" + "x" * 500)
    with pytest.raises(tm.Error, match="Prompt 2: "):
        train(files, tmp_path / "out", "--prompts", tmp_path / "long.txt")
    with pytest.raises(tm.Error, match="no prompts beside the held-out"):
        train(files, tmp_path / "out", "--prompts", files / "held.txt")
    with pytest.raises(tm.Error, match="finite"):
        train(files, tmp_path / "out", "--minutes", "inf")
    assert train(files, tmp_path / "out", "--depth", 0).exit_code == 2
    assert not (tmp_path / "out" / "training" / "answers").exists()


def test_a_draft_of_version_one_still_loads():
    config = json.loads((FIXTURE / "config.json").read_text())
    target = tm.load(FIXTURE / "target", weights="abstract", dtype="float32")
    opened, stored = open_draft(FIXTURE, target), load_file(FIXTURE / "model.safetensors")
    assert config["train_draft_version"] == 1 and opened.model.config.norm_before_residual
    assert opened.weights.keys() == stored.keys() - {"t2d"}
    for name, weight in opened.weights.items():
        np.testing.assert_array_equal(arrays.materialize(weight), stored[name].float())
    assert (stored["d2t"] + torch.arange(8)).tolist() == stored["t2d"].nonzero()[:, 0].tolist()


def test_answers_are_not_reused_after_a_recipe_or_its_text_has_changed(files, tmp_path, monkeypatch):
    recipe, text, targets = tmp_path / "recipe.yaml", tmp_path / "text.txt", []
    monkeypatch.setattr(run.Run, "__call__", lambda self, *_: targets.append(folder.digest(self.target)))
    for bits, words in [(8, "one"), (8, "one"), (4, "one"), (4, "two")]:
        recipe.write_text(f"rules:\n- weight_qtype: int{bits}\n")
        text.write_text(words)
        train(files, tmp_path / "draft", "--quantization", recipe, "--calibration", text)
    assert targets[0] == targets[1] and len(set(targets)) == 3


def test_answers_are_not_reused_for_other_overrides(files, tmp_path, monkeypatch):
    targets = []
    monkeypatch.setattr(run.Run, "__call__", lambda self, *_: targets.append(folder.digest(self.target)))
    for overrides in ('{"rms_norm_eps": 0.1}', '{"rms_norm_eps":0.1}', '{"rms_norm_eps": 0.2}'):
        train(files, tmp_path / "draft", "--hf-overrides", overrides)
    assert targets[0] == targets[1] != targets[2]
