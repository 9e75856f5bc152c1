"""The one place that maps logical axes to a mesh."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from weight_mapping.errors import ConfigError

MESH_AXES = ("data", "expert", "model")
_MESH_AXIS = {"heads": "model", "kv_heads": "model", "mlp": "model", "vocab": "model", "expert": "expert"}


def make_mesh(mesh: Mesh | Mapping[str, int] | None) -> Mesh | None:
    """A mesh over the first devices, from a user's mesh or sizes. None stands for the default device."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh | Mapping):
        raise ConfigError(f"`mesh` must be a jax Mesh or sizes such as {{'model': 4}}, not {mesh!r}.")
    if unknown := set(mesh.axis_names if isinstance(mesh, Mesh) else mesh) - set(MESH_AXES):
        raise ConfigError(f"Mesh axis {unknown.pop()!r} is unknown. The axes are {', '.join(MESH_AXES)}.")
    if isinstance(mesh, Mesh):
        # `jax.make_mesh` gives explicit axes; the models leave intermediate shardings to the compiler.
        return Mesh(mesh.devices, mesh.axis_names)
    sizes, devices = [mesh.get(axis, 1) for axis in MESH_AXES], jax.devices()
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ConfigError(f"Mesh sizes must be positive whole numbers, not {dict(mesh)}.")
    if math.prod(sizes) > len(devices):
        raise ConfigError(f"The mesh {dict(mesh)} needs {math.prod(sizes)} devices; JAX sees {len(devices)}.")
    return Mesh(np.reshape(np.array(devices[: math.prod(sizes)]), sizes), MESH_AXES)


def named(mesh: Mesh | None, axes: Sequence[str | None], shape: Sequence[int]) -> Sharding:
    """The sharding of an array with these logical axes. An axis that the mesh does not divide is replicated."""
    if mesh is None:
        return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def over(axis: str | None, size: int) -> str | None:
        name = _MESH_AXIS.get(axis or "")
        return name if name in mesh.shape and size % mesh.shape[name] == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(over, axes, shape)))


def attention_ranks(mesh: Mesh | None) -> int:
    """Into how many parts the engine splits a step's sequences, each with pages of its own."""
    return 1
