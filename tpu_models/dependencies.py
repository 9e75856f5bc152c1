"""A clear error for an installation whose JAX, Flax and Qwix do not work together."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from weight_mapping.errors import Error

_OLDEST = {"jax": "0.10.2", "jaxlib": "0.10.2", "flax": "0.12.8", "qwix": "0.1.10"}
_NEWEST = {"jax": "0.12.1", "jaxlib": "0.12.1", "flax": "0.12.12", "qwix": "0.1.10"}
TESTED = _NEWEST if sys.version_info >= (3, 12) else _OLDEST
"""The versions in requirements/lock.txt for this Python."""


class DependencyError(Error, ImportError):
    """JAX, Flax or Qwix cannot be imported."""


@contextmanager
def explaining_broken_imports() -> Iterator[None]:
    """Replace an exception with a `DependencyError` if one of the three libraries fails to import."""
    try:
        yield
    except (ImportError, AttributeError, RuntimeError, TypeError) as original:
        if isinstance(original, DependencyError) or not _raised_by_an_import(original):
            raise
        for module in ("jax", "flax.nnx", "qwix"):
            try:
                importlib.import_module(module)
            except Exception as error:
                raise DependencyError(_advice(module, error)) from original
        raise


def _raised_by_an_import(error: Exception) -> bool:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code.co_name != "<module>":
        traceback = traceback.tb_next
    return traceback is not None or isinstance(error, ImportError)


def _advice(module: str, error: Exception) -> str:
    installed = ", ".join(f"{name} {_version(name)}" for name in TESTED)
    tested = " ".join(f"{name}=={version}" for name, version in TESTED.items())
    return (
        f"`import {module}` failed: {error}. This environment has {installed}. "
        f"These versions are known to work together: pip install {tested}"
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
