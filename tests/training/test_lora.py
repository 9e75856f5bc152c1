"""Adapters against the `peft` package, in both directions."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx

import tpu_models as tm
from tests.families import FAMILIES, checkpoint, log_softmax, random_tokens, reference, reference_logits
from tests.quantization.checkpoints import publish
from tests.vision import tiny
from tests.vision.processors import INPUTS
from tests.weight_mapping.hub_mock import downloaded, serving
from tpu_models.checkpoints.formats.peft import adaptable, linears, read_adapter
from tpu_models.evaluation.scoring import log_probs

TOKENS = random_tokens(1, 12)
FIXTURE = Path(__file__).with_name("adapter_v1")
forward = jax.jit(lambda model, inputs=None: model(**(inputs or {"input_ids": TOKENS})))


def adapted(source, targets="all-linear", **loading):
    """A model whose adapters have an effect, as if trained."""
    model, rng = tm.load(source, **loading), np.random.default_rng(1)
    tm.add_lora(model, rank=4, targets=targets, alpha=6)
    for layer in linears(model).values():
        if layer.lora is not None:
            layer.lora.b[...] += rng.normal(0, 0.1, layer.lora.b.shape).astype("f")
    return model


def adapted_paths(model):
    return [path for path, layer in adaptable(model).items() if layer.lora is not None]


def in_peft(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(Unexpected keyword|missing adapter keys).*")
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)


def from_peft(base, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings)).eval()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "deepseek" else pytest.mark.slow) for name in FAMILIES]
)
def test_peft_loads_our_adapters(name, tmp_path):
    model = adapted(checkpoint(name))
    tm.save_lora(model, tmp_path)
    theirs = in_peft(reference(name), tmp_path)
    expected = reference_logits(theirs, TOKENS)
    assert np.abs(expected - reference_logits(reference(name), TOKENS)).max() > 0.1
    np.testing.assert_allclose(forward(model), expected, atol=1e-4)
    assert tm.count_parameters(model) == theirs.num_parameters() or name in ("gpt2", "phi3")  # Fused there.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4"])
def test_adapters_on_towers_go_to_peft_and_back(name, tmp_path):
    model, inputs = adapted(tiny.checkpoint(name)), INPUTS[name]([tiny.IMAGE[name]], [tiny.picture(24, 32)])
    assert any(path.startswith(model.towers) for path in adapted_paths(model))
    tm.save_lora(model, tmp_path / "ours")
    theirs = in_peft(tiny.reference(name), tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    tm.load_lora(model := tm.load(tiny.checkpoint(name)), tmp_path / "theirs")
    expected = theirs(**{key: torch.tensor(x) for key, x in inputs.items()}, use_cache=False).logits.detach()
    np.testing.assert_allclose(forward(model, inputs), expected, atol=1e-4)
    with pytest.raises(tm.Error, match="vis"):
        tm.load_lora(tm.load(tiny.checkpoint(name), language_model_only=True), tmp_path / "theirs")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("form", ["safetensors", "bin", "bfloat16"])
def test_we_load_peft_adapters_and_save_them_again(form, tmp_path):
    theirs = from_peft(
        reference("qwen3"),
        target_modules=r".*(1\.mlp\.\w+_proj|[qv]_proj|lm_head)",
        rank_pattern={"v_proj": 2, "^model.layers.1.mlp.up_proj": 6},
        alpha_pattern={r"0\.self_attn\.q_proj": 3},
        use_rslora=True,
    )
    for name, parameter in theirs.named_parameters():
        if form == "bfloat16" and "lora_" in name:
            parameter.data = parameter.data.bfloat16()
    theirs.save_pretrained(tmp_path, safe_serialization=form != "bin")
    expected = reference_logits(theirs.float(), TOKENS)
    model = adapted(checkpoint("qwen3"), ["o_proj"])
    tm.load_lora(model, tmp_path)
    tm.save_lora(model, tmp_path)
    assert sorted(file.name for file in tmp_path.glob("a*")) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    np.testing.assert_allclose(forward(model), expected, atol=1e-4)
    np.testing.assert_allclose(
        reference_logits(in_peft(reference("qwen3"), tmp_path), TOKENS), expected, atol=1e-4
    )


def test_the_first_format_stays_readable():
    found = read_adapter(FIXTURE, {"layers.0.mlp.up_proj": (3, 2), "lm_head": (3, 2), "unused": (1, 1)})
    products = {path: (scale * b @ a).tolist() for path, (a, b, scale) in found.items()}
    assert products == {
        "layers.0.mlp.up_proj": [[0, 0], [0, 2], [0, 4]],
        "lm_head": [[1, 1.5], [3, 5.5], [5, 9.5]],
    }


def test_an_adapter_comes_from_the_hub_once(tmp_path):
    files, shapes = {file.name: file.read_bytes() for file in FIXTURE.iterdir()}, {"lm_head": (3, 2)}
    shapes["layers.0.mlp.up_proj"] = (3, 2)
    with serving(
        {"org/lora": files | {"adapter_model.bin": b"1"}, "org/model": {"a": b"2"}}, tmp_path
    ) as server:
        assert read_adapter("org/lora", shapes).keys() == shapes.keys() and downloaded(server) == files.keys()
        server.requests.clear()
        assert read_adapter("org/lora", shapes) and not downloaded(server)
        with pytest.raises(tm.Error, match="no adapter_config"):
            read_adapter("org/model", shapes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "needs.*lora_magnitude_vector"),
        ({"modules_to_save": "norm"}, "modules_to_save"),
        ({"bias": "some"}, "`bias`"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"invented_next_year": 1}, "invented_next_year"),
        ({"auto_mapping": {"tpu_models_format": 3}}, "format 3"),
        ({"r": 5}, "does not fit"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"rank_pattern": {"layers.1.self_attn.q_proj": 2}}, r"layers\.1\.self_attn\.q_proj needs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_changes_nothing(change, message, tmp_path):
    tm.save_lora(adapted(checkpoint("qwen3"), ["q_proj"]), tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change), encoding="utf-16")
    model = adapted(checkpoint("qwen3"), "layers.0.mlp.up_proj")
    with pytest.raises(tm.Error, match=message):
        tm.load_lora(model, tmp_path)
    assert adapted_paths(model) == ["layers.0.mlp.up_proj"]


@pytest.mark.filterwarnings("ignore")
def test_foreign_and_damaged_adapters_are_refused(tmp_path):
    model = adapted(checkpoint("qwen3"), ["q_proj"])
    from_peft(reference("deepseek"), target_modules=["kv_b_proj"]).save_pretrained(tmp_path / "foreign")
    from_peft(reference("llama")).save_pretrained(tmp_path / "other")
    model.layers[1].self_attn.q_proj.lora.a[...] *= np.nan
    tm.save_lora(model, tmp_path / "diverged")
    shutil.copytree(FIXTURE, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    faults = {
        "foreign": "no place for.*kv_b_proj",
        "other": "not fit",
        "diverged": "finite",
        "bare": "neither",
    }
    for folder, message in (faults | {"absent": "no adapter_config"}).items():
        with pytest.raises(tm.Error, match=message):
            tm.load_lora(model, tmp_path / folder)


@pytest.mark.parametrize(
    "targets",
    [
        "all-linear",
        ["v_proj", "mlp.up_proj", "lm_head", "embed_tokens"],
        ["model.layers.1.self_attn.o_proj"],
        r"model.*0.*j",
    ],
)
def test_targets_match_as_in_peft(targets):
    model = tm.load(checkpoint("qwen3"), weights="abstract")
    tm.add_lora(model, targets=targets)
    expected = from_peft(reference("qwen3"), target_modules=targets).targeted_module_names
    assert set(adapted_paths(model)) == {name.removeprefix("model.") for name in expected}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("llama", {"targets": ["qproj"]}, r"Near names: layers\.\*\.self_attn\.q_proj"),
        ("llama", {"targets": ["lm_head"]}, "tied head"),
        ("gpt-oss", {"targets": ["up_proj"]}, r"layers\.\*\.mlp\.experts\.up_proj"),
        ("llama", {"targets": "("}, "regex"),
        ("llama", {"targets": []}, "empty"),
        ("llama", {"rank": 0}, "rank"),
        ("llama", {"alpha": float("nan")}, "alpha"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(tm.Error, match=message):
        tm.add_lora(tm.load(checkpoint(name), weights="abstract"), **arguments)


def test_new_adapters_change_nothing_and_must_be_merged_to_be_saved(tmp_path, caplog):
    model = tm.load(checkpoint("llama"))
    tm.add_lora(model, targets=["q_proj", "w_proj"])
    assert "'w_proj' matches no" in caplog.text
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 4
    np.testing.assert_allclose(forward(model), reference_logits(reference("llama"), TOKENS), atol=1e-4)
    with pytest.raises(tm.Error, match="already has"):
        tm.add_lora(model)
    assert len(adapted_paths(model)) == 2
    with pytest.raises(tm.Error, match="merge_lora"):
        tm.save(model, tmp_path / "saved")


@pytest.mark.slow
def test_permuted_quantized_weights_take_adapters_serve_merge_and_export(tmp_path):
    import transformers

    source, decoded = publish("deepseek-lite", "gptq-4-act-order", tmp_path)
    model = adapted(source, dtype="float32")
    assert model.layers[0].self_attn.kv_b_proj.input_order is not None
    tm.save_lora(model, tmp_path / "adapter")
    expected = reference_logits(in_peft(decoded, tmp_path / "adapter"), TOKENS)
    np.testing.assert_allclose(forward(model), expected, atol=1e-4)
    served = log_probs(tm.LLM(model, max_model_len=16, max_num_seqs=1), TOKENS[0])
    np.testing.assert_allclose(served, log_softmax(expected[0]), atol=1e-4)
    tm.merge_lora(model)
    assert not adapted_paths(model)
    tm.save(model, tmp_path / "orbax")
    tm.save(tm.load(tmp_path / "orbax", dtype="float32"), tmp_path / "merged", format="safetensors")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(reference_logits(merged, TOKENS), expected, atol=1e-4)


def test_fused_projections_in_the_engine_keep_their_adapters(tmp_path):
    model = adapted(checkpoint("llama-biased"), ["k_proj", "up_proj", "lm_head"])
    tm.save_lora(model, tmp_path)
    expected = reference_logits(in_peft(reference("llama-biased"), tmp_path), TOKENS)
    served = log_probs(tm.LLM(model, max_model_len=16, max_num_seqs=1), TOKENS[0])
    np.testing.assert_allclose(served, log_softmax(expected[0]), atol=1e-4)
