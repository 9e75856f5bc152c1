"""The work of `tpu-models tune`."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from tpu_models import sharding
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.meshes import default_mesh
from tpu_models.engine.device.kernels import attention_cases, matmul_case
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend
from tpu_models.kernels.checks import tuning
from tpu_models.kernels.select import choose_backend
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.linear import GroupedLinear
from tpu_models.layers.params import axes_of
from weight_mapping import hub


def tune(
    source: hub.Source, settings: Settings, sizes: sharding.Sizes | None, context: int, **loading: Any
) -> Iterator[tuning.Timing]:
    """Times one device's share of each kernel, and keeps each result as it comes."""
    model = open_model(source, weights="abstract", **loading).model
    mesh = sharding.make_mesh(sizes) or default_mesh(model)
    backend = choose_backend("auto", mesh)
    settings = settings.for_model(model.config, model.embed_tokens.dtype.name, backend)
    for timing in _timings(backend, model, settings, mesh, context):
        if timing.seconds:
            tuning.keep(backend, timing)
        yield timing


def _timings(
    backend: Backend, model: CausalLM, settings: Settings, mesh: Any, context: int
) -> Iterator[tuning.Timing]:
    load = tuning.Workload(settings.max_num_seqs, settings.max_num_batched_tokens, context)
    for case in attention_cases(backend, model, settings, mesh):
        yield from tuning.time_attention(backend, case, load)
    sizes = {} if mesh is None else mesh.shape
    choices = (
        load.sequences * sharding.attention_ranks(mesh) * getattr(model.config, "num_experts_per_tok", 1)
    )
    stacks = {}
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, GroupedLinear):
            shape = layer.weight.get_value().shape
            splits = sharding.splits(sizes, axes_of(layer.weight), shape)
            share = tuple(n // sharding.shards(sizes, split) for n, split in zip(shape, splits, strict=True))
            stacks[matmul_case(backend, model, layer), share] = choices * share[0] // shape[0]
    for (stack, share), rows in stacks.items():
        yield from tuning.time_experts(backend, stack, share, rows)
