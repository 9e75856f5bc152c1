"""The one place that maps logical axes to a mesh.

`model` splits heads, feed-forward widths and the vocabulary. `data` and `expert` both split the batch, and
`expert` also splits the routed experts. `sequence` splits the tokens of each row in the dense pass.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from weight_mapping.errors import ConfigError

MESH_AXES = ("data", "expert", "sequence", "model")

Axes = Sequence[str | None]
"""The logical name of each axis of an array."""
Sizes = Mapping[str, int]
Split = tuple[str, ...]
"""The mesh axes over which one axis of an array is split."""

_CHOICES: dict[str | None, tuple[Split, ...]] = {
    **dict.fromkeys(("heads", "kv_heads", "mlp", "vocab"), (("model",),)),
    "batch": (("data", "expert"), ("data",), ("expert",)),
    "sequence": (("sequence",),),
    "scattered": (
        *(("data", "expert", "sequence"), ("data", "expert"), ("data", "sequence")),
        *(("data",), ("expert",), ("sequence",)),
    ),
    "expert": (("expert",),),
    # Slices of a narrow expert would be too thin for the matrix unit, so devices take whole ones.
    "narrow_expert": (("expert", "model"), ("expert",), ("model",)),
    "device": (MESH_AXES,),
}


def make_mesh(mesh: Mesh | Sizes | None, devices: Sequence[Any] | None = None) -> Mesh | None:
    """A mesh over the first devices, from a user's mesh or sizes. None stands for the default device."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh | Mapping):
        raise ConfigError(f"`mesh` must be a jax Mesh or sizes such as {{'model': 4}}, not {mesh!r}.")
    if isinstance(mesh, Mesh):
        check_sizes(mesh.shape)
        # `jax.make_mesh` gives explicit axes; the models leave intermediate shardings to the compiler.
        return Mesh(mesh.devices, mesh.axis_names)
    names, sizes = zip(*check_sizes(mesh).items(), strict=True)
    devices = devices or jax.devices()
    if math.prod(sizes) > len(devices):
        raise ConfigError(f"The mesh {dict(mesh)} needs {math.prod(sizes)} devices; JAX sees {len(devices)}.")
    if math.prod(sizes) == len(devices):
        # On a TPU, neighbours in the mesh are then neighbours on the slice's links.
        return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), names)
    return Mesh(np.reshape(np.array(devices[: math.prod(sizes)]), sizes), names)


def check_sizes(sizes: Sizes) -> dict[str, int]:
    """The size of every mesh axis, in order. A mesh has `sequence` only if that splits something."""
    if unknown := set(sizes) - set(MESH_AXES):
        raise ConfigError(f"Mesh axis {unknown.pop()!r} is unknown. The axes are {', '.join(MESH_AXES)}.")
    if not all(isinstance(size, Integral) and size > 0 for size in sizes.values()):
        raise ConfigError(f"Mesh sizes must be positive whole numbers, not {dict(sizes)}.")
    return {
        axis: int(sizes.get(axis, 1)) for axis in MESH_AXES if axis != "sequence" or sizes.get(axis, 1) > 1
    }


def shards(sizes: Sizes, split: Split) -> int:
    return math.prod(sizes.get(name, 1) for name in split)


def attention_ranks(mesh: Mesh | AbstractMesh | None) -> int:
    """Into how many parts the engine splits a step's sequences, each with pages of its own."""
    return 1 if mesh is None else shards(mesh.shape, _CHOICES["batch"][0])


def splits(sizes: Sizes, axes: Axes, shape: Sequence[int]) -> list[Split]:
    """Each axis takes its first choice that divides it and that no earlier axis took, or is replicated."""
    result: list[Split] = []
    for axis, size in zip(axes, shape, strict=False):
        taken = {name for split in result for name in split}
        choices = (tuple(n for n in choice if sizes.get(n, 1) > 1) for choice in _CHOICES.get(axis, ()))
        result.append(next((s for s in choices if size % shards(sizes, s) == 0 and not taken & set(s)), ()))
    return result + [()] * (len(shape) - len(result))


def partition(sizes: Sizes, axes: Axes, shape: Sequence[int]) -> PartitionSpec:
    return PartitionSpec(*(split or None for split in splits(sizes, axes, shape)))


def part_partitions(sizes: Sizes, axes: Axes, weight: Any) -> list[PartitionSpec]:
    """One for each array of a weight. Scales follow their codes, wherever the mesh divides them too."""
    whole = splits(sizes, axes, weight.shape)
    parts = jax.tree.leaves(weight)
    orders = getattr(weight, "part_axes", None) or [range(len(whole))] * len(parts)

    def follow(axis: int | None, size: int) -> Split | None:
        return None if axis is None or size % shards(sizes, whole[axis]) else whole[axis] or None

    return [PartitionSpec(*map(follow, order, x.shape)) for order, x in zip(orders, parts, strict=True)]


def align_groups(sizes: Sizes, axes: Axes, weight: Any) -> Any:
    """The same values, with the scales of a `QArray` repeated until no group lies across two devices."""
    counts = [shards(sizes, split) for split in splits(sizes, axes, weight.shape)]

    def align(part: jax.Array) -> jax.Array:
        for axis, (groups, count) in enumerate(zip(part.shape, counts, strict=True)):
            if groups > 1 and groups % count:
                part = jnp.repeat(part, count // math.gcd(groups, count), axis)
        return part

    return weight if hasattr(weight, "part_axes") else jax.tree.map(align, weight)


def named(mesh: Any, axes: Axes, shape: Sequence[int]) -> Sharding:
    """The sharding of an array with these logical axes."""
    if mesh is None:
        # JAX 0.12 deprecates the class for a function that earlier versions lack.
        make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        return make(jax.local_devices()[0])
    return NamedSharding(mesh, partition(mesh.shape, axes, shape))


def mesh_under(x: Any) -> AbstractMesh | None:
    """Our mesh of several devices that an array lies on, even while it is traced. None in `shard_map`."""
    mesh = jax.typeof(x).sharding.mesh
    ours = not mesh.empty and mesh.are_all_axes_auto and set(mesh.axis_names) <= set(MESH_AXES)
    return mesh if ours and mesh.size > 1 else None


def constrain(x: jax.Array, axes: Axes) -> jax.Array:
    """Have the compiler split `x` by these axes, if it lies on one of our meshes."""
    mesh = mesh_under(x)
    return x if mesh is None else jax.lax.with_sharding_constraint(x, named(mesh, axes, x.shape))


def sequence_shards(x_BT: jax.Array) -> int:
    """Over how many devices the tokens of each row are split. Rows too short to share out stay whole."""
    mesh = mesh_under(x_BT)
    count = 1 if mesh is None else mesh.shape.get("sequence", 1)
    return count if x_BT.shape[1] >= count else 1


def pad_tokens(x_BT: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x_BT, [(0, 0), (0, -x_BT.shape[1] % multiple), *[(0, 0)] * (x_BT.ndim - 2)])


def constrain_tokens(x_BT: jax.Array) -> jax.Array:
    """Have the compiler split rows over the batch's axes, and their tokens over `sequence`."""
    mesh = mesh_under(x_BT)
    if mesh is None or x_BT.ndim < 3 or sequence_shards(x_BT) == 1:
        return constrain(x_BT, ("batch",))
    (rows,) = partition(mesh.shape, ("batch",), x_BT.shape[:1])
    return _constrain_unevenly(x_BT, NamedSharding(mesh, PartitionSpec(rows, "sequence")))


@functools.partial(jax.jit, static_argnums=1)
def _constrain_unevenly(x: jax.Array, place: Sharding) -> jax.Array:
    """Only inside a compiled program may an axis be split that the devices do not divide."""
    return jax.lax.with_sharding_constraint(x, place)
