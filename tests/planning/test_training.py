"""A training step on two layers at their real width, through the TPU compiler."""

from importlib.util import find_spec

import jax
import numpy as np
import pytest
from flax import nnx

import tpu_models as tm
from tests.planning.configs import write
from tpu_models import sharding
from tpu_models.planning import libtpu, slices

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu extra")]


def test_a_lora_step_has_flash_attention_and_a_fraction_of_the_logits(tmp_path):
    mesh = sharding.make_mesh({"data": 2, "model": 2}, libtpu.devices_of(slices.find("v6e-4")))
    folder = write(tmp_path, "qwen3-8b", num_hidden_layers=2)
    model = tm.load(folder, weights="abstract", quantization="int8", mesh=mesh)
    tm.add_lora(model)
    tokens = jax.ShapeDtypeStruct((8, 4096), np.int32, sharding=sharding.named(mesh, ("batch",), (8, 4096)))
    gradient = nnx.grad(lambda m, x: tm.loss(m, x, remat=True), argnums=nnx.DiffState(0, nnx.LoRAParam))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        compiled = jax.jit(gradient).lower(model, tokens).compile()
    scratch, logits = compiled.memory_analysis().temp_size_in_bytes, 8 * 4096 * model.config.vocab_size * 4
    assert "splash" in compiled.as_text() and scratch < logits / mesh.size / 2
