"""Qwen2.5-VL-7B, whole, through the TPU compiler."""

import json
from importlib.util import find_spec

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.planning.configs import CONFIGS
from tpu_models import sharding
from tpu_models.engine.device.batches import padding_batch
from tpu_models.engine.device.encoder import Encoder, encoder_program
from tpu_models.engine.device.programs import programs
from tpu_models.engine.settings import Settings
from tpu_models.kernels.select import choose_backend
from tpu_models.planning import hlo, libtpu, slices
from tpu_models.planning.deployment import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu extra")]
TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584, "tokens_per_second": 2}


def deployed(folder, chips, **changes):
    config = CONFIGS["qwen2-7b"] | {"model_type": "qwen2_5_vl", "vision_config": TOWER} | changes
    (folder / "config.json").write_text(json.dumps(config))
    target, model = slices.find(f"v6e-{chips}"), tm.load(folder, weights="abstract")
    mesh = sharding.make_mesh({"model": chips}, libtpu.devices_of(target))
    settings = Settings.of(max_num_seqs=16, num_blocks=256)
    return Deployment.of(model, target, mesh, choose_backend("auto", mesh), settings).fitted()


def compiled(deployment, program, *arguments):
    with jax.sharding.use_abstract_mesh(deployment.mesh.abstract_mesh):
        return program.lower(jax.tree.leaves(deployment.model), *arguments).compile()


def encoder(deployment, patches):
    program = encoder_program(jax.tree.structure(deployment.model), deployment.mesh)
    return compiled(deployment, program, np.zeros((patches, 1176), np.float32), np.ones((1, 3), np.int32))


def test_the_encoder_and_a_step_with_an_image_compile_for_one_v6e(tmp_path):
    deployment = deployed(tmp_path, 1)
    model, settings = deployment.model, deployment.settings
    assert tm.count_parameters(model) == 8_292_166_656
    assert encoder(deployment, 1024).memory_analysis().temp_size_in_bytes < 2**28

    step_input = Encoder(model.processor(None, None), deployment.mesh)
    step_input.set_model(model, [])
    batch = step_input.blank(padding_batch(512, 1, 1, settings))
    assert (batch.positions.shape, batch.payloads[0].rows_TD.shape) == ((512, 3), (512, 3584))
    step = programs(jax.tree.structure(model), deployment.backend, deployment.layout, deployment.mesh).forward
    memory = compiled(deployment, step, deployment.pools(), batch).memory_analysis()
    assert memory.alias_size_in_bytes >= deployment.pool_bytes() and memory.temp_size_in_bytes < 2**30


def test_the_largest_image_fits_a_sharded_tower(tmp_path):
    """Two blocks. Scores for all pairs of these patches would take 64 GiB on each chip."""
    tower = TOWER | {"depth": 2, "fullatt_block_indexes": [1]}
    program = encoder(deployed(tmp_path, 4, num_hidden_layers=1, vision_config=tower), 65536)
    assert program.memory_analysis().temp_size_in_bytes < 2**32
    assert hlo.collectives(program.as_text())["all-reduce"] >= 4
