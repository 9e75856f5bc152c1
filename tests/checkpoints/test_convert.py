"""What `convert` and `save` write."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from tests import families
from tests.checkpoints.folders import (
    bits_of,
    config_of,
    differences,
    in_dtype,
    quantized,
    state_of,
    tensors_of,
    variant,
    with_mtp,
)
from tests.quantization.published import FORMATS
from tests.texts import text_checkpoint
from tpu_models.checkpoints import writer
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.load import load
from tpu_models.checkpoints.save import save
from weight_mapping.errors import ConfigError

FIXTURE = Path(__file__).parent / "fixture"
MXFP4 = r".*experts\.(gate_up|down)_proj"
QUICK = ("fp8-128x128", "awq", "gptq-4-act-order", "compressed-fp8-tensor")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small enough that even these tensors are split, and quick on any disk."""
    monkeypatch.setattr(writer.Budget, "within", lambda _: writer.Budget(2, 8192))
    monkeypatch.setattr(writer, "FILE_BYTES", 100_000)
    monkeypatch.setattr("os.fsync", lambda _: None)


def assert_round_trip(source, tmp_path):
    convert(source, tmp_path / "orbax")
    assert not differences(state_of(load(tmp_path / "orbax")), state_of(load(source)))
    expected, config = bits_of(source), (source / "config.json").read_bytes()
    shutil.rmtree(source)
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), expected)
    assert (tmp_path / "back" / "config.json").read_bytes() == config


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_comes_back_bit_for_bit(family, tmp_path):
    assert_round_trip(variant(family, tmp_path / "source", in_dtype(torch.float16)), tmp_path)


@pytest.mark.parametrize(
    "format", [name if name in QUICK else slow(name) for name in FORMATS if name != "mxfp4"]
)
def test_every_published_format_comes_back_bit_for_bit(format, tmp_path):
    dense = r".*layers\.0\.mlp\..*|.*layers\.1\.self_attn\.[qo]_proj\.weight"
    assert_round_trip(quantized("qwen3-moe", tmp_path / "source", format, dense + r"|.*experts.*"), tmp_path)


def test_mxfp4_comes_back_bit_for_bit(tmp_path):
    assert_round_trip(quantized("gpt-oss", tmp_path / "source", "mxfp4", MXFP4), tmp_path)


def test_fp8_with_an_mtp_layer_comes_back_bit_for_bit(tmp_path):
    source = quantized(
        "deepseek", tmp_path / "source", "fp8-24x32-bf16", before=with_mtp, num_nextn_predict_layers=1
    )
    assert "model.layers.2.mlp.experts.7.up_proj.weight_scale_inv" in tensors_of(source)
    assert_round_trip(source, tmp_path)


def test_a_quantized_router_comes_back_bit_for_bit(tmp_path):
    assert_round_trip(
        quantized("qwen3-moe", tmp_path / "source", "compressed-w8a8", r".*gate\.weight"), tmp_path
    )


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}),
        (
            "llama",
            lambda tensors: {n.replace("model.embed_tokens", "lm_head"): t for n, t in tensors.items()},
        ),
        ("llama", lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()}),
        ("llama", lambda tensors: tensors | {"model.../../rotary_emb.inv_freq": torch.arange(4)}),
        (
            "llama4",
            lambda ts: {f"language_model.{n}": t for n, t in ts.items()} | {"vision_model.w": torch.rand(())},
        ),
        (
            "qwen3-moe",
            lambda _: {n: t.clone() for n, t in families.reference("qwen3-moe").state_dict().items()},
        ),
    ],
    ids=["head stored too", "head alone", "no prefix", "odd name", "vision tower", "fused experts"],
)
def test_a_dialect_comes_back_bit_for_bit(family, change, tmp_path):
    assert_round_trip(variant(family, tmp_path / "source", change), tmp_path)


@pytest.mark.parametrize(
    ("family", "format", "recipe"),
    [
        ("llama", None, "int8-w8a8:g32"),
        ("qwen3-moe", None, "int4-w4a8:g16"),
        slow("llama4", None, "fp8-w8a8"),
        slow("gpt-oss", None, "mxfp4-moe"),
        ("deepseek", "fp8-24x32-bf16", "fp4-moe-fp8-attention"),
        slow("qwen3", "gptq-4-act-order", "int8"),
    ],
)
def test_quantizing_while_converting_equals_quantizing_while_loading(family, format, recipe, tmp_path):
    source = quantized(family, tmp_path / "source", format) if format else families.checkpoint(family)
    convert(source, tmp_path / "orbax", quantization=recipe)
    expected = load(source, quantization=recipe)
    save(expected, tmp_path / "saved")
    for folder in ("orbax", "saved"):
        model = load(tmp_path / folder)
        assert not differences(state_of(model), state_of(expected))
        assert str(model.quantization) == str(expected.quantization)
    abstract = load(tmp_path / "orbax", weights="abstract")
    assert [x.dtype for x in jax.tree.leaves(abstract)] == [x.dtype for x in jax.tree.leaves(expected)]


@pytest.mark.slow
def test_a_recipe_reaches_transformers_as_the_values_it_stands_for(tmp_path, caplog):
    source = quantized(
        "deepseek", tmp_path / "source", "fp8-tensor", before=with_mtp, num_nextn_predict_layers=1
    )
    convert(source, tmp_path / "orbax", quantization="int8", dtype="float32")
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert "decoded" in caplog.text and "quantization_config" not in config_of(tmp_path / "back")
    assert {t.dtype for t in tensors_of(tmp_path / "back").values()} <= {torch.float32, torch.bfloat16}
    tokens, theirs = (
        families.random_tokens(1, 9),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back"),
    )
    ours = jax.jit(lambda model: model(tokens))(load(tmp_path / "orbax"))
    np.testing.assert_allclose(ours, families.reference_logits(theirs, tokens), atol=1e-4)


def test_4_bit_codes_take_half_a_byte_unless_their_axis_is_odd(tmp_path):
    families.make_reference("llama", {"intermediate_size": 33}).save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "orbax", quantization="int4")
    assert not differences(
        state_of(load(tmp_path / "orbax")), state_of(load(tmp_path / "source", quantization="int4"))
    )
    expected = {
        "up_proj.weight.int4_pairs": ("uint8", [33, 32]),
        "down_proj.weight.qvalue": ("int4", [64, 33]),
    }
    for name, kind in expected.items():
        found = json.loads((tmp_path / "orbax" / f"params.layers.0.mlp.{name}" / "zarr.json").read_text())
        assert (found["data_type"], found["shape"]) == kind


@pytest.mark.slow
def test_calibrating_while_converting_equals_calibrating_while_loading(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"{n} squared is {n * n}." for n in range(60)))
    options = {"quantization": "int4:g32", "calibration": text}
    convert(text_checkpoint(), tmp_path / "orbax", **options)
    state = state_of(load(tmp_path / "orbax"))
    assert not differences(state, state_of(load(text_checkpoint(), **options)))
    assert differences(state, state_of(load(text_checkpoint(), quantization="int4:g32")))


def test_a_dtype_is_applied_and_declared(tmp_path):
    convert(families.checkpoint("deepseek"), tmp_path, format="safetensors", dtype="bfloat16")
    found = tensors_of(tmp_path)
    assert config_of(tmp_path)["dtype"] == "bfloat16"
    assert found["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    assert torch.equal(found["lm_head.weight"], families.reference("deepseek").lm_head.weight.bfloat16())


def test_the_result_is_self_contained(tmp_path):
    source = variant("llama", tmp_path / "source")
    small = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE.txt"]
    for name in [*small, "modeling.py"]:
        (source / name).write_text(name)
    convert(source, tmp_path / "orbax")
    save(load(tmp_path / "orbax"), tmp_path / "back", "safetensors")
    assert [(tmp_path / "back" / name).read_text() for name in small] == small
    assert (tmp_path / "back" / "generation_config.json").exists()
    assert not (tmp_path / "orbax" / "modeling.py").exists()


def test_plain_orbax_reads_it(tmp_path):
    import orbax.checkpoint as ocp

    source = variant("deepseek", tmp_path / "source", with_mtp, num_nextn_predict_layers=1)
    convert(source, tmp_path / "plain", dtype="bfloat16")
    convert(source, tmp_path / "int4", quantization="int4:g16")
    tensors = tensors_of(source)
    stacked = torch.stack([tensors[f"model.layers.1.mlp.experts.{e}.up_proj.weight"].T for e in range(8)])

    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "plain")
    weight = tree["params"]["layers"]["1"]["mlp"]["experts"]["up_proj"]["weight"]
    np.testing.assert_array_equal(weight.astype("f4"), stacked.bfloat16().float())
    np.testing.assert_array_equal(tree["ignored"][name := "model.layers.2.enorm.weight"], tensors[name])

    tree = ocp.StandardCheckpointer().restore(tmp_path / "int4")
    weight = tree["params"]["layers"]["1"]["mlp"]["experts"]["up_proj"]["weight"]
    pairs = np.asarray(weight["int4_pairs"]).view("i1")
    codes = np.stack([pairs << 4 >> 4, pairs >> 4], -1).reshape(stacked.shape)
    values = codes * weight["scale"].astype("f4").repeat(16, axis=1)
    assert np.std(values - stacked.numpy()) < 0.1 * stacked.std()


@pytest.mark.parametrize("family", ["llama", "deepseek", "gpt-oss", "llama4"])
def test_transformers_loads_a_model_that_was_changed_and_saved(family, tmp_path):
    model = load(families.checkpoint(family))
    nnx.update(model, jax.tree.map(lambda x: jax.device_put(np.asarray(x) * 0.5), nnx.state(model)))
    save(model, tmp_path, "safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for name, tensor in families.reference(family).state_dict().items():
        assert torch.equal(theirs[name], tensor * 0.5), name


@pytest.mark.parametrize(
    "make",
    [
        lambda path: quantized("gpt-oss", path, "mxfp4", MXFP4),
        lambda path: quantized("deepseek", path, "fp8-128x128", before=with_mtp, num_nextn_predict_layers=1),
        lambda path: quantized("qwen3-moe", path, "gptq-4-act-order"),
    ],
)
def test_saving_an_unchanged_model_gives_its_source_back(make, tmp_path):
    save(load(make(tmp_path / "source")), tmp_path / "back", "safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(tmp_path / "source"))


@pytest.mark.parametrize("format", writer.FORMATS)
@pytest.mark.parametrize("published", [None, "fp8-128x128", "compressed-fp8-channel", "awq"])
def test_a_random_model_is_saved(format, published, tmp_path):
    settings = {"quantization_config": FORMATS[published][0]} if published else {}
    model = load(variant("qwen3-moe", tmp_path / "source", **settings), weights="random", dtype="bfloat16")
    save(model, tmp_path / "saved", format)
    assert not differences(state_of(load(tmp_path / "saved")), state_of(model))


def test_random_fp8_experts_are_stored_apart_as_llama_4_publishes_them(tmp_path):
    source = variant("llama4", tmp_path / "source", quantization_config=FORMATS["compressed-fp8-channel"][0])
    save(load(source, weights="random"), tmp_path / "saved", "safetensors")
    scale = tensors_of(tmp_path / "saved")["model.layers.1.feed_forward.experts.3.up_proj.weight_scale"]
    assert scale.shape == (96, 1)


def test_a_model_outlives_its_source(tmp_path, caplog):
    model = load(variant("qwen2", tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    save(model, tmp_path / "saved")
    assert "without the tokenizer" in caplog.text
    assert not differences(state_of(load(tmp_path / "saved")), state_of(model))


def test_what_could_not_be_loaded_again_is_not_saved(tmp_path):
    source = families.checkpoint("llama")
    with pytest.raises(ConfigError, match="abstract"):
        save(load(source, weights="abstract"), tmp_path / "saved")
    model = load(source)
    with pytest.raises(ConfigError, match="orbax or safetensors, not 'gguf'"):
        save(model, tmp_path / "saved", "gguf")
    model.layers[0].mlp.adapter = nnx.Param(jnp.ones(3))
    with pytest.raises(ConfigError, match=r"layers\.\*\.mlp\.adapter"):
        save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


ON_TWO_HOSTS = """
import sys
import jax
port, host, source, folder = sys.argv[1:]
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, int(host), cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)
import tpu_models as tm
model = tm.load(source, mesh={"expert": 2, "model": 2})
assert not model.layers[0].mlp.experts.up_proj.bias[...].is_fully_addressable
tm.save(model, folder, "safetensors")
try:
    tm.save(model, folder)
except tm.Error as error:
    print(error)
"""


@pytest.mark.slow
def test_two_hosts_save_one_model_and_both_hear_of_a_refusal(tmp_path):
    source = quantized("gpt-oss", tmp_path / "source", "mxfp4", MXFP4)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}

    def host(number):
        command = [sys.executable, "-c", ON_TWO_HOSTS, port, number, source, tmp_path / "saved"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(host, "01")
    assert "is not empty" in first.stdout, first.stderr
    assert "first host could not save" in second.stdout, second.stderr
    assert not differences(bits_of(tmp_path / "saved"), bits_of(source))


def test_format_version_1_stays_readable(tmp_path):
    """Each tensor of its source counts from -7 to 7 and wraps. The head is int8, and up_proj int4."""
    assert json.loads((FIXTURE / "tpu_models.json").read_text())["format_version"] == 1
    model = load(FIXTURE)
    assert model.lm_head.weight.get_value().qvalue.dtype == jnp.int8
    assert model.layers[0].mlp.up_proj.weight.get_value().qvalue.dtype == jnp.int4
    convert(FIXTURE, tmp_path, format="safetensors")
    tensors = tensors_of(tmp_path)
    assert len(tensors) == 13 and "model.rotary_emb.inv_freq" in tensors
    for name, tensor in tensors.items():
        expected = np.arange(tensor.numel()) % 15 - 7
        half_a_step = {"lm_head.weight": 0.05, "model.layers.0.mlp.up_proj.weight": 0.5}.get(name, 0)
        np.testing.assert_allclose(tensor.float().ravel(), expected, atol=half_a_step)
