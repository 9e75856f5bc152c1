"""The engine's own copy of a model, with weights in the form that its backend runs fastest."""

import weakref
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from quantization.tensor import Activations, Weight, as_weight
from tpu_models import sharding
from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.checkpoints.to_device import fill, to_device
from tpu_models.kernels.base import Backend, Packed, notice
from tpu_models.layers.decoder import CausalLM, require_model
from tpu_models.layers.linear import Embedding, GroupedLinear, Linear, Matrix
from tpu_models.layers.params import axes_of
from weight_mapping.errors import ConfigError

_PACKINGS: dict[Any, tuple[Any, list[weakref.ref[Any]]]] = {}
"""By the identities of a backend and of a weight's arrays. An entry keeps none alive, and ends with any."""


def load_for_serving(opened: Opened, backend: Backend, mesh: Mesh | None) -> CausalLM:
    """Packs each weight as it is read, so that it is held once."""
    packs = _packs(backend, mesh)

    def place(owner: nnx.Module, variable: nnx.Variable, weight: Weight) -> Any:
        packed = None
        if packs and isinstance(owner, Matrix) and owner.packable and variable is owner.weight:
            packed = backend.pack(weight, owner.activations)
        return to_device(weight, variable.spec, mesh) if packed is None else packed

    fill(opened, place)
    return prepare(opened.model, backend, mesh)


def snapshot(model: CausalLM, backend: Backend, mesh: Mesh | None) -> CausalLM:
    """Leaves `model` as it is, and shares the arrays that need no packing."""
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model)):
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model)):
            raise ConfigError(
                'An abstract model cannot generate. Load it with weights="checkpoint" or "random".'
            )
        model = jax.tree.map(jnp.asarray, model)
    return prepare(jax.tree.map(lambda leaf: leaf, model), backend, mesh)


def check_successor(old: CausalLM, new: Any) -> None:
    """The pages, the tokenizer and the image processor stay, so only the weights may differ."""
    require_model(new)
    before, after = (vars(model.config) | {"towers": _towers(model)} for model in (old, new))
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        raise ConfigError(
            f"The model is not the engine's: its `{changed[0]}` is {after.get(changed[0])!r:.80}, and the "
            f"engine's is {before.get(changed[0])!r:.80}."
        )


def _towers(model: CausalLM) -> list[str]:
    return [name for name in model.towers if getattr(model, name, None) is not None]


def prepare(model: CausalLM, backend: Backend, mesh: Mesh | None) -> CausalLM:
    """Turn a model into its serving form, in place."""
    for _, module in list(nnx.iter_modules(model)):
        if hasattr(module, "prepare_for_serving"):
            module.prepare_for_serving()
    if _packs(backend, mesh):
        for _, module in nnx.iter_modules(model):
            if isinstance(module, Matrix):
                _pack(module, backend)
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable) and not isinstance(variable.get_value(), Packed):
            variable.set_value(_placed(variable.get_value(), axes_of(variable), mesh))
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Embedding | Linear | GroupedLinear):
            _arrange(module, backend, mesh)
        if isinstance(module, Embedding) and backend.activation_dtype:
            module.dtype = jnp.dtype(backend.activation_dtype)
    model.origin = None  # Models of one shape then share their compiled programs.
    return model


def mesh_of(model: CausalLM) -> Mesh | None:
    mesh = getattr(getattr(jax.tree.leaves(model)[0], "sharding", None), "mesh", None)
    return sharding.make_mesh(mesh) if isinstance(mesh, Mesh) else None


def _packs(backend: Backend, mesh: Mesh | None) -> bool:
    if backend.packs and mesh is not None and [*mesh.devices.flat] != jax.local_devices()[:1]:
        notice(
            "Matmuls run on plain XLA, which is slower than the kernels: they serve the first device alone."
        )
        return False
    return backend.packs


def _pack(layer: Matrix, backend: Backend) -> None:
    weight = layer.weight.get_value()
    if isinstance(weight, Packed):
        return
    if (packed := _packed(weight, layer.activations, backend)) is not None:
        layer.weight.set_value(packed)


def _packed(weight: Any, activations: Activations | None, backend: Backend) -> Any:
    """Arrays never change, so while an engine holds these very ones packed, its next snapshot shares that."""
    sources, form = jax.tree.flatten(weight)
    key = (id(backend), *map(id, sources), form, activations)
    if known := _PACKINGS.get(key):
        structure, references = known
        parts = [reference() for reference in references[: structure.num_leaves]]
        if all(part is not None for part in parts):
            return jax.tree.unflatten(structure, parts)
    packed = backend.pack(as_weight(weight), activations)
    if packed is not None:
        parts, structure = jax.tree.flatten(packed)
        forget = partial(_PACKINGS.pop, key)  # It gets the dead reference as its default.
        _PACKINGS[key] = structure, [weakref.ref(each, forget) for each in (*parts, *sources, backend)]
    return packed


def _arrange(layer: Matrix, backend: Backend, mesh: Mesh | None) -> None:
    weight = layer.weight.get_value()
    axes = axes_of(layer.weight)
    if isinstance(weight, Packed):
        return

    def arrange(weight: Any) -> Any:
        aligned = weight if mesh is None else sharding.align_groups(mesh.shape, axes, weight)
        if isinstance(layer, Embedding):
            return backend.arrange_table(aligned)
        return backend.arrange(aligned, layer.activations, axes)

    abstract = isinstance(jax.tree.leaves(weight)[0], jax.ShapeDtypeStruct)
    layer.weight.set_value(
        _placed(jax.eval_shape(arrange, weight) if abstract else arrange(weight), axes, mesh)
    )


def _placed(value: Any, axes: sharding.Axes, mesh: Any) -> Any:
    def place(part: Any, where: jax.sharding.Sharding) -> Any:
        if isinstance(part, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=where)
        return jax.device_put(part, where)

    parts, structure = jax.tree.flatten(value)
    if mesh is None:
        places = [sharding.named(None, (), ())] * len(parts)
    else:
        places = [NamedSharding(mesh, each) for each in sharding.part_partitions(mesh.shape, axes, value)]
    return jax.tree.unflatten(structure, map(place, parts, places))
