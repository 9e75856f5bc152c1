"""One step of each trainer has the loss and the gradient of TRL's, from the same rows."""

import copy
import json
import shutil

import numpy as np
import pytest

import tpu_models as tm
from tests.texts import byte_tokenizer
from tests.training.tuning import tiny
from tpu_models.training.tuning.learner import Learner

pytestmark = pytest.mark.slow


@pytest.fixture
def trl(monkeypatch):
    from huggingface_hub import constants

    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import trl

    return trl


@pytest.fixture
def gradients(monkeypatch):
    """Ours, at each step."""
    seen = []

    def update(self, gradient, count, rate, update=Learner.update):
        seen.append({name: np.array(x) / count for name, x in gradient.items()})
        return update(self, gradient, count, rate)

    monkeypatch.setattr(Learner, "update", update)
    return seen


def twins(adapters, folder):
    import peft

    model = tiny.load(adapters)
    twin = copy.deepcopy(tiny.reference())
    if adapters:
        tm.save_lora(model, folder)
        twin = peft.PeftModel.from_pretrained(twin, folder, is_trainable=True)
    return model, twin


def their_step(trl, method, model, rows, folder, arguments=None, **options):
    import datasets
    import transformers

    found = {}

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    name = name.removeprefix("base_model.model.").removeprefix("model.")
                    name = name.replace("lora_A.default.weight", "lora.a")
                    found[name.replace("lora_B.default.weight", "lora.b")] = parameter.grad.numpy().copy()

    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False}
    plain |= {"max_steps": 1, "max_grad_norm": 0, "report_to": "none", "save_strategy": "no"}
    config = getattr(trl, f"{method}Config")(str(folder), **plain, **options)
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Watch()],
        **arguments or {},
    )
    if "ref" in getattr(model, "peft_config", ()):  # TRL's copy of adapters that it is given.
        model.delete_adapter("ref")
    return trainer.train().training_loss, found


def assert_same(run, gradients, theirs):
    loss, expected = theirs
    assert run.history[0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert gradients[0].keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(values).max() > 1e-4, name
        np.testing.assert_allclose(gradients[0][name], values, atol=1e-4 * min(np.abs(values).max(), 1))


@pytest.mark.parametrize(
    ("rows", "adapters"), [(tiny.DEMONSTRATIONS, False), ([{"text": word * 3} for word in tiny.WORDS], True)]
)
def test_sft(trl, gradients, tmp_path, rows, adapters):
    model, twin = twins(adapters, tmp_path)
    run = tm.sft(model, rows, max_steps=1, batch_size=3, gradient_accumulation_steps=2)
    theirs = their_step(trl, "SFT", twin, rows, tmp_path, per_device_train_batch_size=6)
    assert_same(run, gradients, theirs)


@pytest.mark.parametrize("adapters", [True, False])
def test_dpo(trl, gradients, tmp_path, adapters):
    model, twin = twins(adapters, tmp_path)
    run = tm.dpo(model, tiny.PAIRS, beta=0.3, max_steps=1)
    arguments = {} if adapters else {"ref_model": copy.deepcopy(twin)}
    options = {"beta": 0.3, "per_device_train_batch_size": 6}
    assert_same(run, gradients, their_step(trl, "DPO", twin, tiny.PAIRS, tmp_path, arguments, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8},
        {"beta": 0.5, "loss_type": "grpo", "reward_weights": [1.0, 0.25]},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ],
    ids=["dapo", "grpo", "dr_grpo"],
)
def test_grpo(trl, gradients, tmp_path, options):
    _, twin = twins(True, tmp_path)
    # Many tokens end a completion, so that their lengths differ.
    folder = shutil.copytree(tiny.checkpoint(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 256, 5))}))
    model = tm.load(folder)
    tm.load_lora(model, tmp_path)
    sampled = {}

    def parity(prompts, completion_ids, **_):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(prompt, []).append(ids)
        return [None if ids[0] % 3 == 0 else ids[0] % 2 for ids in completion_ids]

    def replay(prompts, trainer):
        ids = [sampled[prompt].pop(0) for prompt in prompts]
        return {"prompt_ids": byte_tokenizer()(prompts)["input_ids"], "completion_ids": ids, "logprobs": None}

    options = options | {"num_generations": 4, "max_completion_length": 6}
    run = tm.grpo(model, tiny.PROMPTS, [tiny.nearness, parity], max_steps=1, **options)
    assert len({len(ids) for group in sampled.values() for ids in group}) > 1
    arguments = {"reward_funcs": [tiny.nearness, parity], "rollout_func": replay}
    options |= {"per_device_train_batch_size": 12}
    assert_same(run, gradients, their_step(trl, "GRPO", twin, tiny.PROMPTS, tmp_path, arguments, **options))
