"""Whether each kernel works here. A verdict is kept until the device, a library or a kernel changes."""

import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tpu_models.kernels import records
from tpu_models.kernels.base import Backend, notice
from tpu_models.kernels.checks.cases import Case

_KIND = "checks"
_LIBRARIES = ("jax", "jaxlib", "libtpu", "qwix", "tokamax")


@dataclass(frozen=True)
class Verdict:
    error: float | None = None
    """The largest, as a share of the largest result. None if nothing ran to its end."""
    problem: str | None = None


def judge(backend: Backend, case: Case) -> Verdict:
    """Runs the case now. In a thread of its own, which no trace or mesh of the caller's reaches."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_judge, backend, case).result()


def _judge(backend: Backend, case: Case) -> Verdict:
    try:
        # The CPU's kernels may serve beside an accelerator, which is then the default device.
        with jax.default_device("cpu" if backend.platform == "cpu" else None):
            errors = [
                np.abs(np.asarray(found, np.float32) - expected).max() / np.abs(expected).max()
                for found, expected in case.compare(backend)
            ]
    except Exception as error:  # A kernel may fail in its checks, in either compiler or on the device.
        return Verdict(problem=f"{type(error).__name__}: {' '.join(str(error).split()):.300}")
    if not errors:
        return Verdict()
    if not np.isfinite(worst := float(np.max(errors))):
        return Verdict(problem="its results are not finite")
    wrong = f"it differs from its reference by {worst:.2g}, and {case.tolerance} is allowed"
    return Verdict(worst, wrong if worst > case.tolerance else None)


def failures(backend: Backend, cases: Iterable[Case]) -> frozenset[str]:
    """The kernels that fail one of these cases, with a warning for each. Only new cases are run."""
    about = _about(backend)
    problems = records.read(_KIND, about)
    failed: set[str] = set()
    for case in cases:
        if repr(case) not in problems:
            problems[repr(case)] = judge(backend, case).problem
            records.write(_KIND, about, problems)
        if problems[repr(case)] and case.kernel not in failed:
            failed.add(case.kernel.value)
            notice(
                f"The {backend.name.upper()} kernel for {case.kernel} failed its check ({case}): "
                f"{problems[repr(case)]}. Plain XLA takes its place, and is slower. `tpu-models doctor` "
                "checks again, and prints a report for a bug."
            )
    return frozenset(failed)


def renew(backend: Backend, cases: Iterable[Case]) -> Iterator[tuple[Case, Verdict]]:
    """Runs every case. Engines will check their own again, since all kept verdicts are forgotten."""
    records.forget(_KIND)
    return ((case, judge(backend, case)) for case in cases)


@functools.cache
def machine() -> dict[str, str]:
    """The device and the versions that a kernel's behaviour depends on."""
    device: Any = jax.local_devices()[0]
    about = {
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "system": f"{platform.system()} {platform.machine()}",
    }
    for name in _LIBRARIES:
        try:
            about[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            about[name] = "not installed"
    return about


def _about(backend: Backend) -> dict[str, str]:
    return machine() | {"backend": repr(backend), "kernels": _kernels()}


@functools.cache
def _kernels() -> str:
    """A digest of their source and their compiled library."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".so"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
