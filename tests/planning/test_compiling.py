"""Two layers of each family at its real width, through the TPU compiler. One process can use it at a time."""

import json
import re
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from typer.testing import CliRunner

import tpu_models as tm
from tests.kernels.tpu_backends import needs_tokamax
from tests.planning.configs import write
from tpu_models import sharding
from tpu_models.checkpoints.formats.peft import linear_shapes
from tpu_models.cli import app
from tpu_models.engine.device.lora import Selection, factor_shapes
from tpu_models.engine.settings import Settings
from tpu_models.kernels.select import choose_backend
from tpu_models.kernels.tpu.chips import CHIPS
from tpu_models.planning import hlo, libtpu, slices
from tpu_models.planning.compiling import compile_step
from tpu_models.planning.deployment import Deployment, abstract_mesh

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu extra")]


def decode_step(folder, tpu, mesh=None, backend="tpu", quantization=None, tokens=16, **settings):
    target, model = slices.find(tpu), tm.load(folder, weights="abstract", quantization=quantization)
    mesh = sharding.make_mesh(abstract_mesh(model, target, mesh).shape, libtpu.devices_of(target))
    settings = Settings.of(**{"max_num_seqs": 16, "num_blocks": 4096} | settings)
    shapes, parts = linear_shapes(model), {}
    deployment = Deployment.of(model, target, mesh, choose_backend(backend, mesh), settings).fitted()
    if settings.max_lora_rank:
        parts["payloads"] = (
            Selection(factor_shapes(deployment.model, shapes, settings, mesh), np.zeros(16, "i4")),
        )
    program, _ = compile_step(deployment, tokens, **parts)
    assert program.cache_in_place and not program.weight_copies, program
    return program


def calls(program, word):
    return sum(count for name, count in program.kernels.items() if word in name.lower())


@needs_tokamax
@pytest.mark.parametrize(
    ("name", "tpu", "options", "attention", "experts"),
    [
        ("llama-70b", "v6e-8", {}, "rpa", 0),
        ("qwen3-8b", "v5e-4", {"quantization": "int4", "kv_cache_dtype": "fp8"}, "rpa", 0),
        ("qwen3-30b", "v6e-4", {}, "rpa", 2),
        ("gpt-oss-120b", "v6e-8", {}, "rpa", 2),
        ("scout", "v6e-16", {}, "rpa", 2),
        ("r1", "tpu7x-16", {"mesh": {"expert": 4, "model": 4}}, "mla", 1),
    ],
)
def test_the_step_has_its_kernels_and_copies_nothing(name, tpu, options, attention, experts, tmp_path):
    program = decode_step(write(tmp_path, name, num_hidden_layers=2), tpu, **options)
    assert calls(program, attention) >= 2 and calls(program, "gmm") == 3 * experts
    assert program.temporary_bytes < 0.05 * slices.find(tpu).chip.memory
    if not experts:  # Two in a layer, and one for each array of the embedding.
        assert program.collectives == {"all-reduce": 5 + ("quantization" in options)}


@needs_tokamax
def test_expanded_prefill_and_sent_tokens_compile(tmp_path):
    program = decode_step(write(tmp_path, "r1", num_hidden_layers=2), "v6e-16", tokens=512)
    assert calls(program, "latent_prefill") == 2 and program.collectives["all-to-all"] >= 2


@needs_tokamax
def test_a_step_with_adapters_on_quantized_weights_compiles(tmp_path):
    folder = write(tmp_path, "llama-70b", num_hidden_layers=1)
    program = decode_step(folder, "v6e-8", quantization="int8", max_lora_rank=16)
    assert calls(program, "rpa") and program.temporary_bytes < 2**28


@needs_tokamax
def test_heads_that_do_not_divide_the_mesh_move_no_weight(tmp_path):
    program = decode_step(
        write(tmp_path, "qwen2-7b", num_hidden_layers=1), "v6e-8", {"model": 8}, quantization="int8-w8a8"
    )
    assert calls(program, "rpa") and program.collectives["all-reduce"] >= 3


def test_the_xla_path_compiles_for_a_v6e_and_its_memory_does_not_follow_the_context(tmp_path):
    folder = write(tmp_path, "llama-8b", num_hidden_layers=1)
    short, long = (decode_step(folder, "v6e-1", backend="xla", max_model_len=n) for n in (4096, 131072))
    assert not long.kernels and long.temporary_bytes < short.temporary_bytes + 2**20


def test_a_v4_takes_the_xla_path_with_a_notice(tmp_path, caplog):
    program = decode_step(write(tmp_path, "llama-8b", num_hidden_layers=1), "v4-8", backend="auto")
    assert not program.kernels and "TPU v5 or later" in caplog.text


def test_int8_layers_and_experts_are_never_expanded_on_the_xla_path(tmp_path):
    """Layer 0 is dense."""
    folder = write(tmp_path, "qwen3-30b", num_hidden_layers=2, mlp_only_layers=[0], quantization_config=None)
    program = decode_step(folder, "v6e-1", backend="xla", quantization="int8", block_size=16)
    assert program.temporary_bytes < 2048 * 6144 * 2, "less than one dense matrix in bfloat16"


def test_training_uses_the_flash_kernel_and_gathers_scattered_parameters(tmp_path):
    mesh = sharding.make_mesh({"data": 2, "model": 2}, libtpu.devices_of(slices.find("v6e-4")))
    folder = write(
        tmp_path,
        "llama-8b",
        num_hidden_layers=1,
        hidden_size=1024,
        intermediate_size=2048,
        num_attention_heads=16,
        vocab_size=1024,
    )
    model = tm.load(folder, weights="abstract", mesh=mesh, fsdp=True)
    gradient = jax.jit(nnx.grad(lambda model, tokens: model(tokens).mean()))
    text = gradient.lower(model, jax.ShapeDtypeStruct((2, 200), jnp.int32)).compile().as_text()
    assert sum(count for name, count in hlo.kernels(text).items() if "splash" in name) == 3
    assert hlo.weight_copies(text, "args[0"), "which also shows that a gathered weight would be seen"


@pytest.mark.parametrize("chip", CHIPS.values(), ids=lambda chip: chip.name)
def test_a_chip_has_the_memory_and_the_devices_that_the_compiler_says(chip):
    target = slices.of(chip)[1]
    devices = libtpu.devices_of(target)
    assert len(devices) == target.devices
    part = jax.ShapeDtypeStruct(
        (2**15, 2**16), jnp.float32, sharding=sharding.named(sharding.make_mesh({}, devices), (), ())
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as caught:
        jax.jit(lambda *parts: [x + 1 for x in parts]).lower(*[part] * 16).compile()
    sizes = [float(size) for size in re.findall(r"([\d.]+)G", str(caught.value))]
    assert pytest.approx(chip.memory / 2**30, abs=0.02) in sizes, str(caught.value)[:600]


def test_the_command_reports_the_compilers_figures(tmp_path):
    folder, dump = write(tmp_path, "llama-8b", num_hidden_layers=1), tmp_path / "step.hlo"
    options = ["--tpu", "v6e-4", "--backend", "xla", "--max-num-seqs", "4", "--max-num-batched-tokens", "16"]
    done = CliRunner().invoke(app, ["plan", str(folder), *options, "--dump-hlo", str(dump), "--json"])
    found = json.loads(done.stdout)
    step, head = found["compiled"]["decode"], 128256 * 4096 * 2 // 4
    planned = found["weight_bytes_per_chip"] - head + found["kv_cache_bytes_per_chip"]
    assert found["fits"] and step["argument_bytes"] == pytest.approx(planned, rel=0.01)
    assert dump.read_text().startswith("HloModule jit_forward")
