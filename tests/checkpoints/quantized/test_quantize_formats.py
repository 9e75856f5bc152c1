"""Published formats through the loader, the dense pass, the engine and back to safetensors."""

import gzip
import json

import jax
import numpy as np
import pytest
import qwix

import tpu_models as tm
from quantization import formats
from quantization.lazy import decoded
from quantization.tensor import Activations, Stored, as_weight
from tests.families import log_softmax, random_tokens, reference_logits
from tests.quantization.checkpoints import publish
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.quantized import quantize
from tpu_models.evaluation.scoring import log_probs
from tpu_models.layers.params import Quantized
from weight_mapping import arrays, folder, safetensors

# Between them: every family, every format, partial blocks, and act-order on experts and on latent attention.
SLOW = [
    ("deepseek", "fp8-24x32-bf16"),
    ("deepseek-lite", "gptq-8-act-order"),
    ("llama", "compressed-w4a16"),
    ("llama4", "compressed-fp8-channel"),
    ("llama", "compressed-nvfp4"),
    ("qwen2", "awq"),
    ("qwen3-moe", "modelopt-nvfp4"),
    ("qwen3", "compressed-w8a8"),
    ("qwen3-moe", "gptq-4-act-order"),
]
CASES = [("gpt-oss", "mxfp4"), *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)]
TOKENS = random_tokens(1, 24)
run = jax.jit(lambda model, tokens: model(tokens))


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    source, reference = publish(*request.param, tmp_path_factory.mktemp("published"))
    return source, reference_logits(reference, TOKENS)


def quantized_layers(model):
    return {
        path: layer for path, layer in quantize.matrices(model).items() if isinstance(layer.weight, Quantized)
    }


def contents(source):
    tensors = folder.read_tensors(source)
    return {name: (t.shape, t.dtype, arrays.materialize(t).tobytes()) for name, t in tensors.items()}


def test_float32_logits_equal_those_of_the_decoded_weights(case):
    source, expected = case
    model = tm.load(source, dtype="float32")
    np.testing.assert_allclose(run(model, TOKENS), expected, atol=1e-4)
    layers = quantized_layers(model).values()
    assert layers
    assert all(
        isinstance(layer.weight.get_value(), qwix.QArray) and not layer.activations for layer in layers
    )


def test_the_float32_engine_rounds_no_input(case):
    """Inputs of 16 bits would err by 2e-4."""
    source, expected = case
    llm = tm.LLM(source, dtype="float32", max_model_len=32, max_num_seqs=1)
    np.testing.assert_allclose(log_probs(llm, TOKENS[0].tolist()), log_softmax(expected[0]), atol=3e-5)


@pytest.mark.slow
def test_the_bfloat16_engine_stays_near_the_decoded_weights(case):
    source, expected = case
    llm = tm.LLM(source, dtype="bfloat16", max_model_len=32, max_num_seqs=1)
    # The median, since a rounding that flips a router changes that position altogether.
    assert np.median(np.abs(log_probs(llm, TOKENS[0].tolist()) - log_softmax(expected[0]))) < 0.03


def test_a_live_model_exports_the_source_bit_for_bit(case, tmp_path):
    tm.save(tm.load(case[0], dtype="float32"), tmp_path / "saved", format="safetensors")
    assert contents(tmp_path / "saved") == contents(case[0])


@pytest.mark.slow
def test_orbax_and_back_is_bit_for_bit(case, tmp_path):
    source, expected = case
    convert(source, tmp_path / "orbax")
    np.testing.assert_allclose(run(tm.load(tmp_path / "orbax", dtype="float32"), TOKENS), expected, atol=1e-4)
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert contents(tmp_path / "back") == contents(source)


def test_random_weights_take_the_checkpoints_form(case):
    real, random = (quantized_layers(tm.load(case[0], weights=kind)) for kind in ("checkpoint", "random"))

    def form(layer):
        weight = layer.weight.get_value()
        order = layer.input_order and layer.input_order.get_value().shape
        return weight.qvalue.dtype, [part.shape for part in jax.tree.leaves(weight)], order

    assert {path: form(layer) for path, layer in random.items()} == {
        path: form(layer) for path, layer in real.items()
    }
    for layer in random.values():
        assert 0.01 < np.std(arrays.materialize(decoded(as_weight(layer.weight.get_value())))) < 0.04


def test_modelopt_settings_may_stand_in_a_file_of_their_own(tmp_path):
    source, reference = publish("qwen2", "modelopt-nvfp4", tmp_path)
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    convert(source, tmp_path / "orbax")
    model = tm.load(tmp_path / "orbax", dtype="float32")
    np.testing.assert_allclose(run(model, TOKENS), reference_logits(reference, TOKENS), atol=1e-4)
    tm.save(model, tmp_path / "back", format="safetensors")
    assert contents(tmp_path / "back") == contents(source)


@pytest.mark.parametrize("kind", ["modelopt-nvfp4", "compressed-nvfp4"])
def test_nvfp4_is_written_only_where_it_holds_the_scales(kind, tmp_path):
    model = tm.load(publish("llama", kind, tmp_path)[0], dtype="float32", weights="random")
    tm.save(model, tmp_path / "saved", format="safetensors")
    np.testing.assert_allclose(
        run(tm.load(tmp_path / "saved", dtype="float32"), TOKENS), run(model, TOKENS), atol=1e-5
    )
    variable = model.layers[0].mlp.down_proj.weight
    weight = variable.get_value()
    variable.set_value(weight.replace(scale=weight.scale.at[1, 1].multiply(1.03)))
    with pytest.raises(tm.Error, match="NVFP4 cannot hold"):
        tm.save(model, tmp_path / "edited", format="safetensors")


def test_w8a8_quantizes_activations_except_in_float32(tmp_path):
    source, _ = publish("qwen2", "compressed-w8a8", tmp_path)
    layers = quantized_layers(tm.load(source, dtype="bfloat16"))
    assert {layer.activations for layer in layers.values()} == {Activations("int8")}


@pytest.mark.parametrize(
    ("family", "kind", "recipe", "tolerance"),
    [
        pytest.param("qwen3-moe", "gptq-4-act-order", "int8:g16", 0.03, marks=pytest.mark.slow),
        ("gpt-oss", "mxfp4", "mxfp4-moe", 1e-5),
        pytest.param("deepseek", "fp8-128x128", "fp4-moe-fp8-attention", 0.25, marks=pytest.mark.slow),
    ],
)
def test_a_recipe_applies_to_a_quantized_checkpoint(family, kind, recipe, tolerance, tmp_path):
    import transformers

    source, reference = publish(family, kind, tmp_path)
    model = tm.load(source, dtype="float32", quantization=recipe)
    logits = run(model, TOKENS)
    assert np.median(np.abs(logits - reference_logits(reference, TOKENS))) < tolerance
    if not any(layer.activations for layer in quantized_layers(model).values()):
        tm.save(model, tmp_path / "saved", format="safetensors")
        saved = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved", attn_implementation="eager"
        )
        np.testing.assert_allclose(logits, reference_logits(saved, TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "codes"),
    [
        ("deepseek-ai--DeepSeek-R1", 61 * 8 + 58 * 3, "float8_e4m3fn"),
        ("deepseek-ai--DeepSeek-V3", 61 * 8 + 58 * 3, "float8_e4m3fn"),
        ("Qwen--Qwen3-8B-FP8", 36 * 7, "float8_e4m3fn"),
        ("Qwen--Qwen3-30B-A3B-FP8", 48 * 7, "float8_e4m3fn"),
        ("Qwen--Qwen3-32B-AWQ", 64 * 7, "int4"),
        ("openai--gpt-oss-20b", 24 * 3, "float4_e2m1fn"),
        ("openai--gpt-oss-120b", 36 * 3, "float4_e2m1fn"),
        ("meta-llama--Llama-4-Maverick-17B-128E-Instruct-FP8", 24 * 3, "float8_e4m3fn"),
        ("RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic", 48 * 6, "float8_e4m3fn"),
    ],
)
def test_published_configs_build_abstractly(published, name, count, codes):
    layers = quantized_layers(tm.load(published / name, weights="abstract"))
    assert len(layers) == count
    assert {layer.weight.get_value().qvalue.dtype.name for layer in layers.values()} == {codes}


def test_three_bit_gptq_is_refused_by_name(published):
    with pytest.raises(tm.Error, match="gptq with bits=3"):
        tm.load(published / "TheBloke--Genz-70b-GPTQ", weights="abstract")


@pytest.mark.slow
def test_every_tensor_of_deepseek_r1_decodes_and_encodes(published):
    source = published / "deepseek-ai--DeepSeek-R1"
    listing = json.loads(gzip.decompress((source / "tensors.json.gz").read_bytes()))
    stored = {n: arrays.Absent(tuple(e["shape"]), safetensors.DTYPES[e["dtype"]]) for n, e in listing.items()}
    format = formats.find(folder.read_config(source))
    tensors, extras = format.decode(stored)
    assert len(tensors) + sum(isinstance(weight, Stored) for weight in tensors.values()) == 91_991
    encoded = format.encode(tensors) | extras
    assert {n: (t.shape, t.dtype) for n, t in encoded.items()} == {
        n: (t.shape, t.dtype) for n, t in stored.items()
    }
