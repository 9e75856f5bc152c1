import gc
import os
import random
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

_GIVEN = dict(os.environ)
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
os.environ.setdefault("TPU_MODELS_CACHE", str(Path(tempfile.gettempdir()) / "tpu-models-test-records"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, default=24, help="how many seeds a sweep of TPU settings takes")


def pytest_configure(config):
    if not config.option.markexpr.startswith(("gpu", "tpu")) and not find_spec("libtpu"):
        # Tiny models spend their time compiling, which this cuts to a fifth. `XLA_FLAGS=` keeps the defaults.
        quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        older = " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
        os.environ.setdefault("XLA_FLAGS", quick + older)
    if config.option.markexpr.startswith("gpu") and not _PLATFORM_GIVEN:
        os.environ.update(JAX_PLATFORMS="cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if config.option.markexpr.startswith("tpu") and not _PLATFORM_GIVEN and _on_a_tpu_machine():
        for name in {name for name in os.environ if name.startswith("TPU_")} - _GIVEN.keys():
            del os.environ[name]
        os.environ.update(_GIVEN, JAX_PLATFORMS="tpu")


def _on_a_tpu_machine():
    """By its device files and Google's PCI id, since anywhere else libtpu must not be asked."""
    vendors = {path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor")}
    return "0x1ae0" in vendors and any([*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")])


@pytest.fixture(autouse=True, scope="module")
def _frees_programs(pytestconfig):
    """A worker would otherwise hold gigabytes of the slow tests' compiled programs."""
    yield
    if pytestconfig.option.markexpr == "slow" and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def _shared_seeds():
    """The one source of seeds for this process's engines that were given none."""
    shared = random.Random()
    stand_in = mock.Mock(Random=lambda seed: shared if seed is None else random.Random(seed))
    with mock.patch("tpu_models.engine.frontend.frontend.random", stand_in):
        yield shared


@pytest.fixture(autouse=True)
def _repeatable_samples(request, _shared_seeds):
    """A test draws the same tokens in every run, whatever ran before it."""
    _shared_seeds.seed(request.node.nodeid)


@pytest.fixture(autouse=True)
def _needs_tpu(request):
    if request.node.get_closest_marker("tpu") and os.environ["JAX_PLATFORMS"] != "tpu":
        pytest.skip("needs a TPU: on one, install the tpu extra and run `pytest -m tpu`")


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
