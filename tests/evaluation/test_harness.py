"""lm-evaluation-harness through our backend and through its own `hf` one, on tasks written here."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml

import tpu_models as tm
from tests.texts import text_checkpoint
from tpu_models.cli.options import DEFAULT_MODEL

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "Capital of France?", "choices": ["Rome", "Paris", "A"], "answer": 1},
    {"question": "Two and two make?", "choices": ["four", "five or six", "é"], "answer": 0},
    {"question": "Which is a fish? ", "choices": ["An oak", "A wren", "A cod"], "answer": 2},
    {"question": "Snow is " + "very, " * 12 + "what?", "choices": ["hot", "cold", "B"], "answer": 1},
]
TEXTS = [
    {"text": "A lock lifts a boat without a pump: water runs in until both sides are level. " * 4},
    {"text": "Tea ☕"},
]
ASKED = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "{{choices[answer]}}"}
TASKS = {
    "choice": ASKED
    | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "unprompted": ASKED | {"output_type": "loglikelihood", "doc_to_text": "{{''}}", "num_fewshot": 0},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "num_fewshot": 0,
    },
    "written": ASKED
    | {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "s"], "do_sample": False, "max_gen_toks": 12},
    },
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """The harness asks the hub for a model's commit, and `datasets` reports each load."""
    import datasets
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs `pip list`.


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, task in TASKS.items():
        rows = TEXTS if name == "rolling" else QUESTIONS
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | task))
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Written by peft, and far from zero."""
    import peft
    import torch
    import transformers

    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(text_checkpoint())
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return str(folder)


def hf(source, **options):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(source), device="cpu", dtype="float32", **options)


def evaluate(model, tasks, names=tuple(TASKS), **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return simple_evaluate(model, tasks=list(names), task_manager=manager, bootstrap_iters=0, **options)


def assert_same(ours, theirs):
    assert ours["samples"].keys() == theirs["samples"].keys()
    for name, samples in theirs["samples"].items():
        for found, expected in zip(ours["samples"][name], samples, strict=True):
            assert found["arguments"] == expected["arguments"]
            if name == "written":
                assert found["resps"] == expected["resps"]
            else:  # Log-likelihoods, each with 0 or 1 for whether greedy decoding gives its answer.
                np.testing.assert_allclose(
                    np.array(found["resps"], float), expected["resps"], rtol=2e-5, atol=2e-4
                )
        scores = {key: value for key, value in theirs["results"][name].items() if not isinstance(value, str)}
        assert len(scores) > 1
        assert {key: ours["results"][name][key] for key in scores} == pytest.approx(scores, rel=1e-3)


CHAT = {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief."}


@pytest.mark.parametrize(
    ("options", "run"),
    [
        ({}, {"num_fewshot": 2}),
        ({}, CHAT),
        ({"add_bos_token": False, "max_length": 40}, {}),
        ({"prefix_token_id": 10}, {"gen_kwargs": {"repetition_penalty": 1.5, "min_new_tokens": 2}}),
    ],
    ids=["the whole context", "chat", "no BOS and short windows", "a prefix and a penalty"],
)
def test_a_tiny_model_scores_as_through_hf(tasks, options, run):
    ours = evaluate(tm.harness_model(text_checkpoint(), **options), tasks, **run)
    assert_same(ours, evaluate(hf(text_checkpoint(), **options), tasks, **run))
    assert len({sample["resps"][0][0] for sample in ours["samples"]["written"]}) > 1


def test_an_adapter_on_a_source_a_model_or_an_engine(tasks, adapter):
    names = ["choice", "written"]
    expected = evaluate(hf(text_checkpoint(), peft=adapter), tasks, names)
    model = tm.load(text_checkpoint())
    for given in (text_checkpoint(), model, tm.LLM(model, max_lora_rank=4)):
        assert_same(evaluate(tm.harness_model(given, peft=adapter), tasks, names), expected)

    # The model has kept its own weights, and a backend follows its engine's updates.
    backend = tm.harness_model(llm := tm.LLM(model))
    with pytest.raises(AssertionError):
        assert_same(evaluate(backend, tasks, names), expected)
    tm.load_lora(model, adapter)
    llm.update_weights(model)
    assert_same(evaluate(backend, tasks, names), expected)


def test_real_weights_score_as_through_hf(tasks):
    llm, reference = tm.LLM(DEFAULT_MODEL, dtype="float32"), hf(DEFAULT_MODEL, max_length=64)
    ours = evaluate(tm.harness_model(llm, max_length=64), tasks, limit=2)
    assert_same(ours, evaluate(reference, tasks, limit=2))
    chat = {"names": ["choice", "written"], "limit": 1, **CHAT}
    assert_same(
        evaluate(tm.harness_model(llm, max_length=64), tasks, **chat), evaluate(reference, tasks, **chat)
    )


def instances(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_choices_share_their_context_and_a_greedy_answer_is_marked():
    llm, context = tm.LLM(text_checkpoint()), "x" * 63
    backend = tm.harness_model(llm)
    prompt = backend.tok_encode(context)
    greedy = llm.generate(context, tm.SamplingParams(temperature=0, max_tokens=3))[0].outputs[0].token_ids
    answers = [greedy, [*greedy[:2], greedy[2] ^ 1], [greedy[0] ^ 1, *greedy[1:]]]
    scores = backend._loglikelihood_tokens([(None, prompt, answer) for answer in answers])
    assert [is_greedy for _, is_greedy in scores] == [True, False, False]
    assert llm.stats()["cached_tokens"] == 3 * 48  # Each page before the one with the context's last token.
    assert llm.stats()["used_pages"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"num_blocks": 9, "max_num_batched_tokens": 24},
        {"backend": "xla"},
    ],
    ids=["speculation", "few pages", "xla"],
)
def test_scores_do_not_depend_on_the_engines_settings(options):
    pairs = instances(
        ("ab" * 100, "abab"), ("ab" * 100, "c"), ("a", "b" * 128), ("", "ab"), ("ab" * 30, "a" * 30)
    )
    found = tm.harness_model(text_checkpoint(), **options).loglikelihood(pairs)
    np.testing.assert_allclose(found, hf(text_checkpoint()).loglikelihood(pairs), rtol=2e-5, atol=2e-4)


def test_stops_apply_after_the_thinking():
    llm, settings = tm.LLM(text_checkpoint()), {"max_gen_toks": 60}
    (whole,) = tm.harness_model(llm).generate_until(instances(("Hm", settings)))
    stop, end = list(dict.fromkeys(char for char in whole if char.isascii() and char.isalnum()))[:2]
    thinking = tm.harness_model(llm, think_end_token=end)
    (answer,) = thinking.generate_until(instances(("Hm", settings | {"until": stop})))
    assert answer == whole.split(end)[-1].lstrip().split(stop)[0] != ""


def test_mistakes_are_named():
    llm = tm.LLM(text_checkpoint())
    for options, cause in [
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"dtype": "float32"}, "applies when an `LLM` is made"),
        ({"max_length": 129}, "at most 128"),
        ({"enable_thinking": True}, "think_end_token"),
    ]:
        with pytest.raises(tm.Error, match=cause):
            tm.harness_model(llm, **options)
    backend = tm.harness_model(llm)
    for settings, cause in [({}, "leaves no room"), ({"max_gen_toks": 4, "num_beams": 4}, "num_beams")]:
        with pytest.raises(tm.Error, match=cause):
            backend.generate_until(instances(("Hm", settings)))
    with pytest.raises(tm.Error, match="has 200 after"):
        backend.loglikelihood(instances(("Hm", "x" * 200)))


def command(*arguments, without="torch", **environment):
    script = f"""
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec  # As if the package were not installed.
PathFinder.find_spec = lambda name, *rest: None if name == {without!r} else find(name, *rest)
runpy.run_module("tpu_models")
"""
    return subprocess.run(
        [sys.executable, "-c", script, "eval", *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        capture_output=True,
        text=True,
    )


def test_the_command_needs_no_torch(tasks, adapter, tmp_path):
    flags = ["--tasks", tasks / "rolling.yaml", "--max-model-len", 50, "--model_args", f"peft={adapter}"]
    done = command(text_checkpoint(), *flags, "--output_path", tmp_path, HF_DATASETS_CACHE=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "bits_per_byte" in done.stdout
    saved = json.loads(next(tmp_path.rglob("results_*.json")).read_text())
    expected = evaluate(hf(text_checkpoint(), peft=adapter, max_length=50), tasks, ["rolling"])
    assert saved["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(
        expected["results"]["rolling"]["bits_per_byte,none"], rel=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "without", "cause"),
    [
        (["--tasks", "x", "model"], "torch", "Name the model and then"),
        (["model", "--tasks", "x"], "lm_eval", "eval extra"),
        (["model", "--config", "absent.yaml"], "torch", "absent.yaml"),
    ],
)
def test_the_command_names_mistakes(arguments, without, cause):
    done = command(*arguments, without=without)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr, done.stderr
