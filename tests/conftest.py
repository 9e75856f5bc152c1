import os
import tempfile
from pathlib import Path

import pytest

_PLATFORM_GIVEN = bool(os.environ.get("JAX_PLATFORMS"))
# Off a TPU, libtpu asks a cloud metadata address unless these say otherwise.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] != "tpu":
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
    )
# Tests compile the same small programs many times, and stay out of the user's own cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "tpu-models-test-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_configure(config):
    if config.option.markexpr.startswith("gpu") and not _PLATFORM_GIVEN:
        os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")


@pytest.fixture(autouse=True)
def _needs_gpu(request):
    if request.node.get_closest_marker("gpu"):
        import jax

        try:
            jax.devices("gpu")
        except RuntimeError:
            pytest.skip("JAX sees no GPU: install the cuda extra, unset JAX_PLATFORMS, run `pytest -m gpu`")


@pytest.fixture(scope="session")
def published():
    """Real configs, tensor lists and templates, one folder per model. They are not ours to ship."""
    folder = Path(os.environ.get("TPU_MODELS_PUBLISHED", Path(__file__).parents[2] / "shared" / "published"))
    if not folder.is_dir():
        pytest.skip("no published configs: set TPU_MODELS_PUBLISHED to a folder of them")
    return folder
