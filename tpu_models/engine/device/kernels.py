"""The kernels that a model needs, each checked before an engine first uses it."""

from dataclasses import replace

from flax import nnx
from jax.sharding import Mesh

from tpu_models.cache import CacheSpec, Indexed, StateSpec
from tpu_models.distributed import hosts
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend
from tpu_models.kernels.checks import tuning, verdicts
from tpu_models.kernels.checks.cases import AttentionCase, Case, MatmulCase
from tpu_models.kernels.checks.delta import DeltaCase
from tpu_models.kernels.checks.indexer import IndexerCase
from tpu_models.kernels.recurrent.delta import GatedDelta
from tpu_models.kernels.sharded import Heads, state_share
from tpu_models.layers.decoder import CausalLM, mixer_of
from tpu_models.layers.linear import Matrix
from tpu_models.layers.mla import LatentAttention

_INDEXER_HEADS = 64
"""For an architecture whose config has another name for them."""


def checked(backend: Backend, model: CausalLM, settings: Settings, mesh: Mesh | None) -> Backend:
    """With the tiles that `tune` kept, and without the kernels that fail. The model may be abstract.

    Every host must compile the same step, so all follow the first.
    """
    tuned = tuning.kept(backend)
    cases: list[Case] = [*attention_cases(backend, model, settings, mesh), *matmul_cases(backend, model)]
    cases += [*recurrence_cases(backend, model, mesh), *indexer_cases(backend, model, settings)]
    failed, tuned = hosts.lead((sorted(verdicts.failures(backend.adjusted(tuned=tuned), cases)), tuned), mesh)
    return backend.adjusted(
        failed=frozenset(failed), tuned=tuple((key, tuple(sizes)) for key, sizes in tuned)
    )


def attention_cases(
    backend: Backend, model: CausalLM, settings: Settings, mesh: Mesh | None
) -> list[AttentionCase]:
    """With the heads that one device has."""
    cases = []
    for layer, spec in zip(model.layers, model.cache_specs, strict=True):
        if not isinstance(spec, CacheSpec) or isinstance(spec.stores, Indexed):
            continue
        heads = Heads(spec.stores.heads, 1 if mesh is None else mesh.shape.get("model", 1))
        case = AttentionCase(
            heads.share(replace(spec, source=None)),
            heads.queries_each(model.config.num_attention_heads),
            settings.block_size,
            settings.kv_cache_dtype,
            _activation_dtype(backend, model),
            sinks=getattr(mixer_of(layer), "sinks", None) is not None,
        )
        cases.append(case)
        if isinstance(mixer_of(layer), LatentAttention):
            config = mixer_of(layer).config
            cases.append(replace(case, expanded=(config.qk_nope_head_dim, config.v_head_dim)))
    return list(dict.fromkeys(cases))


def indexer_cases(backend: Backend, model: CausalLM, settings: Settings) -> list[IndexerCase]:
    """Every device has all the indexer's heads."""
    heads = getattr(model.config, "index_n_heads", _INDEXER_HEADS)
    pages = (settings.block_size, settings.kv_cache_dtype)
    return [
        IndexerCase(stores, heads, *pages, _activation_dtype(backend, model))
        for stores in dict.fromkeys(getattr(spec, "stores", None) for spec in model.cache_specs)
        if isinstance(stores, Indexed)
    ]


def recurrence_cases(backend: Backend, model: CausalLM, mesh: Mesh | None) -> list[DeltaCase]:
    devices = 1 if mesh is None else mesh.shape.get("model", 1)
    specs = dict.fromkeys(
        state_share(spec, devices) for spec in model.cache_specs if isinstance(spec, StateSpec)
    )
    return [
        DeltaCase(spec, _activation_dtype(backend, model)) for spec in specs if isinstance(spec, GatedDelta)
    ]


def matmul_cases(backend: Backend, model: CausalLM) -> list[MatmulCase]:
    """One for each format of weight."""
    matrices = (module for _, module in nnx.iter_modules(model) if isinstance(module, Matrix))
    return list(dict.fromkeys(matmul_case(backend, model, matrix) for matrix in matrices))


def matmul_case(backend: Backend, model: CausalLM, matrix: Matrix) -> MatmulCase:
    return MatmulCase.like(matrix.weight.get_value(), matrix.activations, _activation_dtype(backend, model))


def _activation_dtype(backend: Backend, model: CausalLM) -> str:
    return backend.activation_dtype or model.embed_tokens.dtype.name
