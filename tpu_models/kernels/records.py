"""What is kept between runs: compiled programs, and records of the kernels. All can be made again."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tpu_models.kernels.base import notice

VERSION = 1


def folder() -> Path:
    if given := os.environ.get("TPU_MODELS_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpu-models"


def path(kind: str, about: dict[str, str]) -> Path:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()
    return folder() / kind / f"{digest[:16]}.json"


def read(kind: str, about: dict[str, str]) -> dict[str, Any]:
    """The entries of that kind for that machine. There are none in a record that is missing or damaged."""
    try:
        record = json.loads(path(kind, about).read_bytes())
        return dict(record["entries"]) if record["version"] == VERSION else {}
    except (OSError, RuntimeError, ValueError, LookupError, TypeError):
        return {}


def write(kind: str, about: dict[str, str], entries: dict[str, Any]) -> bool:
    """In one piece, since other processes may be reading. False, with a notice, if that cannot be done."""
    try:
        target = path(kind, about)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=target.parent, delete=False) as file:
            json.dump({"version": VERSION, "about": about, "entries": entries}, file, indent=1)
        Path(file.name).replace(target)
    except (OSError, RuntimeError) as error:
        notice(f"The kernels' {kind} will not be kept ({error}). Set TPU_MODELS_CACHE to a folder for them.")
        return False
    return True


def forget(kind: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        for file in (folder() / kind).glob("*.json"):
            file.unlink()


@functools.cache
def keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has configured it."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        cache = folder() / "jax"
        cache.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        notice(f"Compiled programs will not be kept ({error}). Set JAX_COMPILATION_CACHE_DIR to keep them.")
        return
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.
