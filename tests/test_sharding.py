import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import qwix
from jax.sharding import PartitionSpec as P

import tpu_models as tm
from quantization.ops import dequantize
from tpu_models import sharding
from tpu_models.kernels.sharded import Heads

SIZES = {"data": 2, "expert": 4, "model": 8}


@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [
        (("heads", "embed"), (64, 64), P("model", None)),
        (("vocab", "embed"), (131, 64), P(None, None)),
        (("expert", "embed", "mlp"), (32, 8, 8), P("expert", None, "model")),
        (("narrow_expert", "embed", "mlp"), (32, 8, 8), P(("expert", "model"), None, None)),
        (("narrow_expert", "embed", "mlp"), (12, 8, 8), P("expert", None, "model")),
        (("expert", "batch", "mlp"), (4, 8, 8), P("expert", "data", "model")),
        (("batch",), (8, 3), P(("data", "expert"), None)),
    ],
)
def test_an_axis_takes_its_first_choice_that_divides_it(axes, shape, expected):
    assert sharding.partition(SIZES, axes, shape) == expected


def test_groups_are_cut_at_the_edges_of_devices_and_keep_their_values():
    rng = np.random.default_rng(0)
    weight = qwix.QArray(rng.integers(-8, 8, (5, 96), np.int8), rng.random((5, 3), np.float32))
    assert sharding.part_partitions(SIZES, (None, "mlp"), weight) == [P(None, "model"), P(None, None)]
    aligned = sharding.align_groups(SIZES, (None, "mlp"), weight)
    assert sharding.part_partitions(SIZES, (None, "mlp"), aligned) == [P(None, "model")] * 2
    np.testing.assert_array_equal(dequantize(aligned), dequantize(weight))


@pytest.mark.parametrize(
    ("heads", "keys", "devices"), [(28, 4, 8), (9, 3, 2), (9, 3, 8), (4, 1, 3), (8, 4, 2)]
)
def test_each_query_is_dealt_to_the_device_of_its_key(heads, keys, devices):
    dealer, q = Heads(keys, devices), np.arange(1, heads + 1)[:, None]
    queries, dealt = dealer.deal_queries(q), dealer.deal_keys(np.arange(keys)[:, None])
    assert len(dealt) == devices * dealer.keys_each
    for key, group in zip(dealt[:, 0], np.reshape(queries, (len(dealt), -1)), strict=True):
        assert all((query - 1) // (heads // keys) == key for query in group if query)
    np.testing.assert_array_equal(dealer.collect(queries, heads), q)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"tensor": 1}, "'tensor' is unknown"),
        ({"model": 0}, "positive"),
        ({"model": 4096}, "needs 4096"),
        (4, "must be"),
    ],
)
def test_a_bad_mesh_is_refused(mesh, message):
    with pytest.raises(tm.Error, match=message):
        sharding.make_mesh(mesh)


def test_sizes_may_be_numpy_integers():
    assert sharding.make_mesh({"model": np.int64(1)}).size == 1


def on_eight_devices(file, *options):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(file), *options],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulated devices are CPUs")
def test_sharded_equals_unsharded_on_eight_devices():
    """Three cases here. scripts/ci-tpu runs them all."""
    on_eight_devices("on_eight_devices.py", "-k", "mxfp4 or deepseek+fp8 or default")


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulated devices are CPUs")
def test_split_along_the_sequence_equals_unsplit():
    on_eight_devices("along_sequence.py")
