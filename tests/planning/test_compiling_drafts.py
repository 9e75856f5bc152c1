"""The speculative step of Llama 3.1 8B with a draft of the published sizes, through the TPU compiler."""

from dataclasses import replace
from importlib.util import find_spec

import jax
import pytest

import tpu_models as tm
from tests.kernels.tpu_backends import needs_tokamax
from tests.planning.configs import CONFIGS, write
from tpu_models import sharding
from tpu_models.checkpoints.formats.eagle3 import read_config
from tpu_models.engine.device.batches import padding_batch
from tpu_models.engine.device.programs import programs
from tpu_models.engine.device.speculation.eagle import EagleProposer
from tpu_models.engine.device.weights import prepare
from tpu_models.engine.settings import Settings
from tpu_models.kernels.select import choose_backend
from tpu_models.layers import Init
from tpu_models.models.eagle3 import Eagle3
from tpu_models.planning import hlo, libtpu, slices
from tpu_models.planning.deployment import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libtpu"), reason="needs the tpu extra")]


@needs_tokamax
def test_verifying_and_drafting_compile_for_a_v6e(tmp_path):
    chip, target = slices.find("v6e-1"), tm.load(write(tmp_path, "llama-8b"), weights="abstract")
    mesh = sharding.make_mesh({}, libtpu.devices_of(chip))
    backend = choose_backend("tpu", mesh)
    settings = replace(
        Settings.of(max_num_seqs=16, num_blocks=256, max_model_len=8192), max_drafts=4, lookahead=4
    )
    served = Deployment.of(target, chip, mesh, backend, settings).fitted()
    values = CONFIGS["llama-8b"] | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    draft = prepare(
        Eagle3(read_config(values, target, "draft"), Init(target.embed_tokens.dtype)), backend, mesh
    )
    proposer = EagleProposer(served.model, draft, backend, mesh, 4)
    pools = proposer.abstract_pools(257, served.settings)
    batch = padding_batch(16, 1, 1, served.settings)
    weights, structure = jax.tree.flatten(served.model)

    def compiled(program, *arguments):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            result = program.lower(*arguments).compile()
        assert hlo.kernels(result.as_text()) and result.memory_analysis().alias_size_in_bytes > 0
        assert result.memory_analysis().temp_size_in_bytes < 0.05 * chip.chip.memory
        return result.out_info[0]

    forward = programs(structure, backend, served.layout, mesh, draft.taps).forward
    _, tapped = compiled(forward, weights, served.pools(), batch)
    states = compiled(proposer.programs.extend, proposer.weights, pools, batch, tapped)
    guesses = compiled(proposer.programs.chain, proposer.weights, pools, batch, states, 3)
    assert (tapped.shape, guesses.shape) == ((16, 3 * 4096), (4, 16))
