"""Choosing the kernels, once, and keeping compiled programs between runs."""

import functools
import logging
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from tpu_models.kernels.base import Backend
from tpu_models.kernels.xla import XlaBackend
from weight_mapping.errors import ConfigError

_log = logging.getLogger("tpu_models")


def choose_backend(name: str, mesh: Mesh | None) -> Backend:
    """`auto` takes the fastest that can run here, and says so once if that is not the native one."""
    if name not in ("auto", "cpu", "xla"):
        raise ConfigError(f"`backend` must be auto, cpu or xla, not {name!r}.")
    platform = (jax.local_devices()[0] if mesh is None else mesh.devices.flat[0]).platform
    if name == "xla" or (name == "auto" and platform != "cpu"):
        return XlaBackend(platform)
    from tpu_models.kernels import cpu

    if platform != "cpu" or (mesh is not None and mesh.size > 1):
        reason = "they serve one CPU device"
    elif not cpu.available():
        reason = cpu.why_unavailable()
    else:
        return cpu.CpuBackend()
    if name == "cpu":
        raise ConfigError(f"The native CPU kernels cannot be used: {reason}")
    notice(f"Running on plain XLA, which is several times slower than the native CPU kernels: {reason}")
    return XlaBackend(platform)


@functools.cache
def notice(message: str) -> None:
    _log.warning(message)


@functools.cache
def keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has configured it."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpu-models" / "jax"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        notice(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR to keep them.")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.
