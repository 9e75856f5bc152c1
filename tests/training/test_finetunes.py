"""Fine-tunes that hold more than plain adapters, against the `peft` package in both directions."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import tpu_models as tm
from tests.checkpoints.folders import differences, state_of, tensors_of, variant
from tests.families import VOCAB, checkpoint, log_softmax, reference, reference_logits
from tests.training.test_lora import TOKENS, adapted, forward, from_peft, in_peft
from tpu_models.evaluation.scoring import log_probs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRAINED = TOKENS[0, :3].tolist()
TABLES = ["embed_tokens", "lm_head"]
TIED, UNTIED = "llama", "qwen3"
DORA = {"use_dora": True, "use_rslora": True}
# fmt: off
KINDS = {
    "saved tables": (UNTIED, {"modules_to_save": TABLES}),
    "saved tables, tied": (TIED, {"modules_to_save": TABLES}),
    "saved embedding, tied": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved head, tied": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved blocks": (UNTIED, {"modules_to_save": ["input_layernorm", "mlp", "model.norm"]}),
    "embedding, tied": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "head, tied": (TIED, {"target_modules": ["lm_head"]}),
    "embedding kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora": ("llama-biased", DORA | {"target_modules": ["k_proj", "down_proj", *TABLES]}),
    "dora, latent": ("deepseek", {"target_modules": ["kv_b_proj", "o_proj"], "use_dora": True}),
    "tokens": (UNTIED, {"trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": [1, 2]}}),
    "tokens, tied": (TIED, {"trainable_token_indices": TRAINED}),
    "tokens of the head, tied": (TIED, {"trainable_token_indices": {"lm_head": TRAINED}}),
    "biases": ("llama-biased", {"bias": "all", "modules_to_save": ["o_proj"]}),
    "biases of adapters": ("llama-biased", {"bias": "lora_only", "lora_bias": True}),
    "resized": (UNTIED, {"resize": 140, "modules_to_save": TABLES}),
    "resized, tied": (TIED, {"resize": 140, "trainable_token_indices": [3, 139]}),
    "resized with adapters": (UNTIED, {"resize": 140, "target_modules": TABLES}),
}
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
EXPERTS = {
    "qwen3-moe": {"target_modules": "all-linear"},
    "deepseek": {"target_modules": ["o_proj"], "target_parameters": ["experts.down_proj"]},
    "gpt-oss": FUSED,
    "llama4": FUSED,
}
# fmt: on


def mostly_slow(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def finetuned(family, settings, folder):
    """The base model, and the logits of a fine-tune in which all that PEFT trains has moved."""
    base, settings = copy.deepcopy(reference(family)), dict(settings)
    if size := settings.pop("resize", None):
        base.resize_token_embeddings(size, mean_resizing=False)
    theirs = from_peft(base, **settings)
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(folder, save_embedding_layers=True if size else "auto")
    return base, reference_logits(theirs, TOKENS)


def check_merged(model, expected, folder):
    tm.merge_lora(model)
    tm.save(model, folder, "safetensors")
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    np.testing.assert_allclose(reference_logits(merged, TOKENS), expected, atol=2e-4)


@pytest.mark.parametrize(
    "kind", mostly_slow(KINDS, "saved tables, tied", "embedding, tied", "dora", "resized, tied")
)
def test_a_fine_tune_loads_saves_and_merges_as_in_peft(kind, tmp_path):
    family, settings = KINDS[kind]
    base, expected = finetuned(family, settings, tmp_path / "theirs")
    model = tm.load(checkpoint(family))
    tm.load_lora(model, tmp_path / "theirs")
    np.testing.assert_allclose(forward(model), expected, atol=2e-4)
    tm.save_lora(model, tmp_path / "ours")
    np.testing.assert_allclose(
        reference_logits(in_peft(base, tmp_path / "ours"), TOKENS), expected, atol=2e-4
    )
    again = tm.load(checkpoint(family))
    tm.load_lora(again, tmp_path / "ours")
    check_merged(again, expected, tmp_path / "merged")


@pytest.mark.parametrize("family", mostly_slow(EXPERTS, "qwen3-moe"))
def test_adapters_on_experts_and_routers_are_added_into_their_weights(family, tmp_path):
    _, expected = finetuned(family, EXPERTS[family], tmp_path / "theirs")
    model = tm.load(checkpoint(family))
    tm.load_lora(model, tmp_path / "theirs")
    with pytest.raises(tm.Error, match=r"experts.*merge_lora"):
        tm.save_lora(model, tmp_path / "ours")
    check_merged(model, expected, tmp_path / "merged")


def test_an_adapter_for_each_expert_as_transformers_4_had_them(tmp_path):
    rng, name = np.random.default_rng(0), "model.layers.1.mlp.experts.4.up_proj"
    a, b = rng.normal(size=(2, 64)).astype("f"), rng.normal(size=(32, 2)).astype("f")
    tensors = {f"base_model.model.{name}.lora_{key}.weight": x for key, x in (("A", a), ("B", b))}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 1}')
    model = tm.load(checkpoint("qwen3-moe"))
    tm.load_lora(model, tmp_path)
    stored = tensors_of(checkpoint("qwen3-moe"))
    expected = np.stack([stored[f"model.layers.1.mlp.experts.{e}.up_proj.weight"].T for e in range(6)])
    expected[4] += (b @ a).T / 2
    np.testing.assert_allclose(model.layers[1].mlp.experts.up_proj.weight[...], expected, atol=1e-6)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_next_adapter_finds_the_base_model_again(quantization, tmp_path):
    finetuned(TIED, {}, tmp_path / "plain")
    finetuned(TIED, {"resize": 140, "modules_to_save": [*TABLES, "up_proj", "model.norm"]}, tmp_path / "much")
    fresh, used = (tm.load(checkpoint(TIED), quantization=quantization) for _ in range(2))
    tm.load_lora(used, tmp_path / "much")
    assert forward(used).shape[-1] == 140
    for model in (fresh, used):
        tm.load_lora(model, tmp_path / "plain")
    assert not differences(state_of(used), state_of(fresh))
    assert (used.config, getattr(used, "quantization", 0)) == (
        fresh.config,
        getattr(fresh, "quantization", 0),
    )
    assert forward(used).shape[-1] == VOCAB


@pytest.mark.parametrize(
    ("family", "trained"),
    [
        (TIED, "embed_tokens"),
        (UNTIED, "embed_tokens"),
        (UNTIED, "q_proj"),
        ("llama-biased", "bias"),
        ("gpt-oss", "sinks"),
        ("deepseek", "gate"),
    ],
)
def test_weights_that_were_trained_beside_the_adapters_are_saved(family, trained, tmp_path):
    model, rng = adapted(checkpoint(family), ["q_proj", "o_proj"]), np.random.default_rng(0)
    state = nnx.state(model, nnx.PathContains(trained))
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), state))
    tm.save_lora(model, tmp_path)
    expected = reference_logits(in_peft(reference(family), tmp_path), TOKENS)
    np.testing.assert_allclose(forward(model), expected, atol=2e-4)
    tm.load_lora(again := tm.load(checkpoint(family)), tmp_path)
    np.testing.assert_allclose(forward(again), expected, atol=2e-4)


@pytest.mark.parametrize("loading", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"weights": "random"}])
def test_weights_that_were_not_trained_are_not_saved(loading, tmp_path):
    tm.save_lora(adapted(checkpoint("deepseek"), ["o_proj"], **loading), tmp_path)
    assert all(".lora_" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert (
        json.loads((tmp_path / "adapter_config.json").read_text())["auto_mapping"]["tpu_models_format"] == 1
    )


def test_without_its_source_a_model_saves_its_adapters_and_warns(tmp_path, caplog):
    model = adapted(source := variant(TIED, tmp_path / "source"), ["q_proj"])
    (source / "model.safetensors").unlink()
    tm.save_lora(model, tmp_path / "adapter")
    assert "Only the adapters are saved" in caplog.text


@pytest.mark.slow
def test_gradients_of_dora_and_of_an_embeddings_adapter_equal_pefts(tmp_path):
    theirs = from_peft(reference(UNTIED), target_modules=["embed_tokens", "up_proj"], use_dora=True)
    theirs.save_pretrained(tmp_path / "values")
    theirs(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    model, wanted = tm.load(checkpoint(UNTIED)), tm.load(checkpoint(UNTIED))
    tm.load_lora(model, tmp_path / "values")
    tm.load_lora(wanted, tmp_path / "gradients")
    found = nnx.jit(nnx.grad(tm.loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model, TOKENS)
    for got, want in zip(*map(jax.tree.leaves, (found, nnx.state(wanted, nnx.LoRAParam))), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


@pytest.mark.parametrize("kind", mostly_slow(["dora", "dora, latent", "resized"], "dora"))
def test_the_engine_runs_a_model_that_holds_a_fine_tune(kind, tmp_path):
    family, settings = KINDS[kind]
    _, expected = finetuned(family, settings, tmp_path)
    tm.load_lora(model := tm.load(checkpoint(family)), tmp_path)
    served = log_probs(tm.LLM(model, max_model_len=16, max_num_seqs=1), TOKENS[0])
    np.testing.assert_allclose(served, log_softmax(expected[0]), atol=2e-4)
    np.testing.assert_allclose(forward(model), expected, atol=2e-4)


def test_a_slot_refuses_what_it_cannot_hold_by_name(tmp_path):
    llm = tm.LLM(checkpoint(UNTIED), max_model_len=16, max_num_seqs=1, max_lora_rank=4)
    for message, settings in {
        "use_dora": {"use_dora": True},
        "the whole of lm_head": {"modules_to_save": ["lm_head"]},
        "embed_tokens": {"target_modules": ["embed_tokens"]},
        "trained tokens": {"trainable_token_indices": [1]},
    }.items():
        finetuned(UNTIED, settings, tmp_path / message)
        with pytest.raises(tm.Error, match=f"{message}.*load_lora"):
            llm.generate({"prompt_token_ids": [1]}, lora=tmp_path / message)


def test_the_second_format_stays_readable():
    """It doubles the first layer's `down_proj` by DoRA, and sets the final norm to 3."""
    model = tm.load(Path(__file__).parents[1] / "checkpoints" / "fixture", dtype="float32")
    before = model.layers[0].mlp.down_proj.merged()
    tm.load_lora(model, Path(__file__).with_name("adapter_v2"))
    np.testing.assert_allclose(model.layers[0].mlp.down_proj.merged(), 2 * before, rtol=1e-6)
    assert (model.norm.weight[...] == 3).all()
