"""Recipes on whole models."""

import json
import logging
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx

import tpu_models as tm
from quantization.tensor import Activations
from tests.families import checkpoint, log_softmax, random_tokens, reference, reference_logits
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import variables
from tpu_models.layers.params import Quantized

TOKENS = random_tokens(1, 24)
FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
run = jax.jit(lambda model, tokens: model(tokens))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A config whose axes every named group divides."""
    folder = tmp_path_factory.mktemp("wide")
    (folder / "config.json").write_text(
        """{"model_type": "qwen3_moe", "vocab_size": 100, "hidden_size": 512, "intermediate_size": 512,
        "moe_intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": false}"""
    )
    return folder


def form(layer):
    weight = layer.weight.get_value()
    if not isinstance(weight, qwix.QArray):
        return None
    return weight.qvalue.dtype.name, weight.scale_tile_shape[1], layer.activations


def stored(model):
    return {
        path: [(part.dtype, np.asarray(part).tobytes()) for part in jax.tree.leaves(variable.get_value())]
        for path, (_, variable) in variables(model).items()
    }


@pytest.mark.parametrize(
    ("recipe", "dense", "experts", "ends"),
    [
        ("int8", *[("int8", 512, None)] * 3),
        ("int8-w8a8", *[("int8", 512, Activations("int8"))] * 3),
        ("int8-w8a8:g32", *[("int8", 32, Activations("int8", 32))] * 3),
        ("int4", *[("int4", 128, None)] * 2, ("int8", 128, None)),
        (
            "int4-w4a8:g32",
            *[("int4", 32, Activations("int8", 32))] * 2,
            ("int8", 32, Activations("int8", 32)),
        ),
        ("fp8", *[(FP8, 512, None)] * 2, None),
        ("fp8-w8a8", *[(FP8, 512, Activations(FP8))] * 2, None),
        ("mxfp4-moe", None, (FP4, 32, None), None),
        ("fp4-moe-fp8-attention", (FP8, 512, Activations(FP8)), (FP4, 256, Activations(FP8)), None),
    ],
)
def test_named_recipes(wide, recipe, dense, experts, ends):
    model = tm.load(wide, weights="abstract", quantization=recipe)
    for path, layer in quantize.matrices(model).items():
        assert form(layer) == (experts if "experts" in path else dense if "layers" in path else ends), path
    assert type(model.layers[0].mlp.gate.weight) is type(model.norm.weight) is nnx.Param
    assert tm.count_parameters(model) == tm.count_parameters(tm.load(wide, weights="abstract"))


@pytest.mark.parametrize(
    "family",
    [
        "gpt-oss",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("deepseek", "llama", "llama4", "qwen3-moe")
        ),
    ],
)
def test_int8_stays_near_transformers(family):
    logits = run(tm.load(checkpoint(family), quantization="int8-w8a8:g32"), TOKENS)
    assert 1e-4 < np.median(np.abs(logits - reference_logits(reference(family), TOKENS))) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4:g32", "fp8"])
def test_the_engine_equals_transformers_holding_the_decoded_weights(recipe, tmp_path):
    import transformers

    from tpu_models.evaluation.scoring import log_probs

    model = tm.load(checkpoint("qwen3-moe"), quantization=recipe)
    tm.save(model, tmp_path / "saved", format="safetensors")
    decoded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", attn_implementation="eager"
    )
    llm = tm.LLM(checkpoint("qwen3-moe"), quantization=recipe, max_model_len=32, max_num_seqs=1)
    expected = log_softmax(reference_logits(decoded, TOKENS)[0])
    np.testing.assert_allclose(log_probs(llm, TOKENS[0].tolist()), expected, atol=1e-3)


@pytest.mark.parametrize(
    "recipe", ["int4-w4a8:g32", pytest.param("fp4-moe-fp8-attention", marks=pytest.mark.slow)]
)
def test_convert_equals_load(recipe, tmp_path):
    convert(checkpoint("gpt-oss"), tmp_path / "orbax", quantization=recipe)
    converted, loaded = tm.load(tmp_path / "orbax"), tm.load(checkpoint("gpt-oss"), quantization=recipe)
    assert stored(converted) == stored(loaded)
    assert converted.quantization == loaded.quantization
    assert list(map(form, quantize.matrices(converted).values())) == list(
        map(form, quantize.matrices(loaded).values())
    )


def test_codes_do_not_depend_on_the_dtype_of_the_load():
    exact, rounded = (tm.load(checkpoint("llama"), dtype, "int8") for dtype in ("float32", "bfloat16"))
    assert stored(exact)["layers.0.mlp.up_proj.weight"] == stored(rounded)["layers.0.mlp.up_proj.weight"]


def test_the_report_counts_layers_and_bytes(wide):
    rules = [
        qwix.QuantizationRule(module_path=".*/mlp/gate"),
        qwix.QuantizationRule(module_path=".*o_proj"),
        qwix.QuantizationRule(module_path="layers/0/self_attn/.*", weight_qtype=jnp.int4, tile_size=32),
    ]
    model = tm.load(wide, "bfloat16", rules, weights="abstract")
    router, spared, attention = model.quantization.matches
    assert (router.layers, spared.layers) == (("layers.0.mlp.gate",), ("layers.0.self_attn.o_proj",))
    assert set(attention.layers) == {f"layers.0.self_attn.{name}_proj" for name in "qkv"}
    assert (attention.bytes_before, attention.bytes_after) == (3 * 512 * 512 * 2, 3 * 512 * 512 // 32 * 18)
    assert "3 matched, 1.5 MiB -> 432.0 KiB: layers.0.self_attn.k_proj" in str(model.quantization)
    assert not isinstance(model.layers[0].self_attn.o_proj.weight, Quantized)


def test_halved_groups_are_reported(caplog):
    with caplog.at_level(logging.WARNING, "tpu_models"):
        tm.load(checkpoint("qwen2"), quantization="int4", weights="abstract")
    assert "do not divide 96 inputs, so these use groups of 32: layers.*.mlp.down_proj" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("mxfp4-moe", "routed experts, and this model has none"),
        (
            [{"module_path": "q_proj", "weight_qtype": "int8"}],
            r"The layers are .*layers\.\*\.self_attn\.q_proj",
        ),
        ([{"module_path": "nowhere"}], "matches nothing"),
        ([{"module_path": ".*norm", "weight_qtype": "int8"}], "norms always stay float"),
        ([{"weight_qtype": "int8"}, {"module_path": "lm_head"}], "Rule 2 .* earlier rules"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(recipe, message):
    with pytest.raises(tm.Error, match=message):
        tm.load(checkpoint("qwen2"), quantization=recipe)


@pytest.mark.slow
def test_gradients_pass_through_quantized_layers():
    def gradient(model):
        return nnx.jit(nnx.grad(lambda model: jnp.square(model(TOKENS)).mean()))(model)

    expected, got = (
        gradient(tm.load(checkpoint("qwen3-moe"), quantization=r)) for r in (None, "int8-w8a8:g32")
    )
    assert "embed_tokens" not in got
    first, second = (state["layers"][0]["input_layernorm"]["weight"][...] for state in (expected, got))
    assert np.corrcoef(first, second)[0, 1] > 0.98


PEAK = """
import resource, sys
from tpu_models import load
load(sys.argv[1], quantization="int8", weights="abstract")
before = resource.getpagesize() * int(open("/proc/self/statm").read().split()[1])
model = load(sys.argv[1], quantization="int8", weights="random")
status = dict(line.split(":") for line in open("/proc/self/status"))
print((int(status["VmHWM"].split()[0]) * 1024 - before) / model.quantization.bytes_before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_int8_loads_in_less_memory_than_bfloat16_takes(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 32, "vocab_size": 1024}
    config = {"model_type": "llama", "num_attention_heads": 8, "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = subprocess.run([sys.executable, "-c", PEAK, tmp_path], capture_output=True, check=True)
    assert float(result.stdout) < 1
