"""Our calls of tokamax's gated delta rule, against NumPy."""

import numpy as np

from tests.kernels.tpu_backends import backend_for, both_ways
from tpu_models.kernels.checks.delta import DeltaCase
from tpu_models.kernels.recurrent.delta import GatedDelta


@both_ways
def test_prefill_decode_snapshots_and_drafts(real):
    case = DeltaCase(GatedDelta(heads=2, group=3, key_dim=128, value_dim=128, taps=4), "float32")
    steps = list(case.compare(backend_for(real)))
    assert len(steps) == 3
    for found, expected in steps:
        np.testing.assert_allclose(found, expected, atol=case.tolerance * np.abs(expected).max())
