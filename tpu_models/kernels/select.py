"""Choosing the kernels."""

from typing import Any

import jax
from jax.sharding import Mesh

from tpu_models.kernels.base import Backend, notice
from tpu_models.kernels.tpu import chips
from tpu_models.kernels.xla import XlaBackend
from weight_mapping.errors import ConfigError

_NAMES = ("auto", "cpu", "gpu", "tpu", "xla")


def choose_backend(name: str, mesh: Mesh | None, *, exact: bool = False) -> Backend:
    """`auto` takes the fastest that can run here, and says so once if that is not the native one.

    With `exact`, a CPU rounds nothing below float32.
    """
    if name not in _NAMES:
        raise ConfigError(f"`backend` must be {', '.join(_NAMES[:-1])} or xla, not {name!r}.")
    device = jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]
    wanted = device.platform if name == "auto" else name
    if wanted not in ("cpu", "gpu", "tpu"):
        return XlaBackend(device.platform)
    found = (
        _native(device, mesh, exact)
        if wanted == device.platform
        else f"JAX runs on a {device.platform.upper()}"
    )
    if isinstance(found, Backend):
        return found
    if name != "auto":
        raise ConfigError(f"The native {wanted.upper()} kernels cannot be used: {found}")
    notice(f"Running on plain XLA, which is slower than the native {wanted.upper()} kernels: {found}")
    return XlaBackend(device.platform)


def takes_a_mesh(name: str) -> bool:
    """Whether a model should be spread over all devices by default. The native CPU kernels serve one."""
    return name != "cpu"


def _native(device: Any, mesh: Mesh | None, exact: bool) -> Backend | str:
    """The device's own kernels, or the reason why it has none."""
    if device.platform == "tpu":
        chip = chips.chip_of(device.device_kind)
        if reason := chips.why_no_kernels(chip.generation):
            return reason
        from tpu_models.kernels.tpu.backend import TpuBackend

        return TpuBackend(chip=chip)
    if device.platform == "gpu":
        from tpu_models.kernels.gpu import GpuBackend

        return GpuBackend()
    from tpu_models.kernels import cpu

    if mesh is not None and mesh.size > 1:
        return "they serve one CPU device"
    return cpu.CpuBackend(exact=exact) if cpu.available() else str(cpu.why_unavailable())
