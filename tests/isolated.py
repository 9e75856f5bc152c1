"""Ray and the clients of buckets ask cloud metadata addresses, so they run where only loopback exists."""

import functools
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
}


def require_isolation():
    """Call this before anything starts that might call out."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("This needs a network namespace with only loopback. Use scripts/isolated.")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(QUIET)


def skip_loudly(reason):
    warnings.warn(f"NOT TESTED: {reason}", stacklevel=2)
    pytest.skip(reason)


@functools.cache
def _refusal():
    return subprocess.run([ROOT / "scripts/isolated", "true"], capture_output=True, text=True)


def run_isolated(file, *options):
    """The tests of a file that pytest does not collect by itself."""
    if _refusal().returncode:
        skip_loudly(f"{file.name} needs a network namespace: {_refusal().stderr.strip()}")
    command = [ROOT / "scripts/isolated", sys.executable, "-m", "pytest", "-q", file, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
