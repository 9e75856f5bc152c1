"""Each test of a TPU kernel runs twice: through tokamax's reference anywhere, and for real with `-m tpu`."""

import pytest

from tpu_models.kernels.select import choose_backend
from tpu_models.kernels.tpu import chips
from tpu_models.kernels.tpu.backend import TpuBackend

needs_tokamax = pytest.mark.skipif(
    chips.why_no_kernels(6) is not None, reason="needs the tpu extra, on Python 3.12"
)
both_ways = pytest.mark.parametrize(
    "real",
    [
        pytest.param(False, marks=needs_tokamax, id="reference"),
        pytest.param(True, marks=pytest.mark.tpu, id="tpu"),
    ],
)


def backend_for(real):
    return choose_backend("tpu", None) if real else TpuBackend(reference=True)
