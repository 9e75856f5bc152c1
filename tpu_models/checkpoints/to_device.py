"""Reading weights onto devices, each of which reads only its slice."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import psutil
import qwix
from flax import nnx
from jax.sharding import Mesh

from quantization.lazy import packed_bytes
from quantization.tensor import QuantizedTensor, Stored, Weight, part_index
from tpu_models import sharding
from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.checkpoints.variables import variables
from tpu_models.layers.params import Spec
from weight_mapping import arrays, parallel, progress
from weight_mapping.errors import ConfigError
from weight_mapping.files import readable
from weight_mapping.tensor import Index, Tensor, whole

Place = Callable[[nnx.Module, nnx.Variable, Weight], Any]


def fill(opened: Opened, place: Place) -> Any:
    """Set each variable to `place(owner, variable, weight)`, called on several threads. Returns the model."""
    owners = variables(opened.model)
    device = jax.default_device.value

    def read(path: str) -> None:
        owner, variable = owners[path]
        with jax.default_device(device):  # Each thread has a setting of its own.
            variable.set_value(jax.block_until_ready(place(owner, variable, opened.weights[path])))
        advance(sizes[path])

    # The largest go first, while there is still room for what reading them takes.
    sizes = {path: packed_bytes(opened.weights[path]) for path in owners}
    _require_memory(sum(sizes.values()))
    with progress.bar("Loading", sum(sizes.values())) as advance:
        for _ in parallel.ahead(read, sorted(owners, key=sizes.__getitem__, reverse=True)):
            pass
    opened.require_unchanged()
    return opened.model


def to_device(weight: Weight, spec: Spec, mesh: Mesh | None) -> jax.Array | qwix.QArray:
    """The weight, sharded by its logical axes. A CPU adopts the array that was read, without a copy."""
    if not isinstance(weight, QuantizedTensor):
        return _put(weight.shape, lambda index: arrays.materialize(weight, index), spec, mesh)
    if isinstance(weight, Stored):
        return qwix.QArray(*(to_device(part, spec, mesh) for part in weight.parts.values()))

    # Quantizing gives codes and scales together, so this host's share of them is made once.
    box = _share(weight, spec, mesh)

    def put(part: jax.ShapeDtypeStruct, held: Any) -> jax.Array:
        covered = part_index(box, weight.shape, part.shape)
        return _put(part.shape, lambda i: arrays.contiguous(held[arrays.relative(i, covered)]), spec, mesh)

    return jax.tree.map(put, weight.abstract, _compute(weight, box))


def abstract_on(value: Any, spec: Spec, mesh: Mesh | None) -> Any:
    """What `to_device` would give for a variable of an abstract model."""
    if mesh is None:
        return value
    return jax.tree.map(lambda part: part.update(sharding=sharding.named(mesh, spec.axes, part.shape)), value)


def _require_memory(size: int) -> None:
    """Refuse a model that would not fit even if it were spread evenly over every device and host."""
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    host = psutil.virtual_memory().total + psutil.swap_memory().total
    capacity = (sum(limits) + host) * jax.process_count()
    if size > capacity:
        raise ConfigError(
            f"The model's weights take {readable(size)}, and there is {readable(capacity)} of memory in all. "
            "Check the sizes in its config, load it with a quantization recipe, or use more devices."
        )


def _group_shape(weight: QuantizedTensor) -> tuple[int, ...]:
    return tuple(weight.abstract.scale_tile_shape)


def _put(shape: tuple[int, ...], read: Callable[[Index], Any], spec: Spec, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(read(whole(shape)))
    placement = sharding.named(mesh, spec.axes, shape)
    holders = defaultdict(list)
    for device, index in _slices(placement, shape).items():
        holders[tuple((span.start, span.stop) for span in index)].append(device)
    shards = []
    for spans, devices in holders.items():
        data = read(tuple(slice(*span) for span in spans))
        shards += [jax.device_put(data, device).block_until_ready() for device in devices]
    return jax.make_array_from_single_device_arrays(shape, placement, shards)


def _slices(placement: Any, shape: tuple[int, ...]) -> dict[Any, Index]:
    held = placement.addressable_devices_indices_map(shape)
    return {device: arrays.bounded(index, shape) for device, index in held.items()}


def _share(weight: QuantizedTensor, spec: Spec, mesh: Mesh | None) -> Index:
    """The smallest block of whole groups that holds all that this host's devices need."""
    if mesh is None:
        return whole(weight.shape)
    edges: list[list[int]] = [[] for _ in weight.shape]
    for part in jax.tree.leaves(weight.abstract):
        for index in _slices(sharding.named(mesh, spec.axes, part.shape), part.shape).values():
            for axis, span in enumerate(index):
                step = weight.shape[axis] // part.shape[axis]
                edges[axis] += span.start * step, span.stop * step
    return tuple(
        slice(min(found) // group * group, math.ceil(max(found) / group) * group)
        for found, group in zip(edges, _group_shape(weight), strict=True)
    )


def _compute(weight: QuantizedTensor, box: Index) -> qwix.QArray:
    def within(part: Tensor, index: Index) -> Index:
        return arrays.relative(*(part_index(each, weight.shape, part.shape) for each in (index, box)))

    parts, structure = jax.tree.flatten(weight.abstract)
    results = [arrays.empty(arrays.extent(within(part, box)), part.dtype) for part in parts]
    block = arrays.piece_shape(arrays.extent(box), arrays.PIECE_BYTES // 8, _group_shape(weight))
    for piece in arrays.tiles(box, block):
        for part, result, data in zip(parts, results, jax.tree.leaves(weight.read(piece)), strict=True):
            arrays.copy(result[within(part, piece)], data)
    return jax.tree.unflatten(structure, results)
