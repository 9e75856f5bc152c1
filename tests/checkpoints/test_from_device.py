import jax.numpy as jnp
import pytest

from tpu_models.checkpoints import from_device
from weight_mapping.errors import CheckpointError


def test_no_read_is_announced_after_the_other_hosts_have_left(monkeypatch):
    announced, kept = [], {}
    monkeypatch.setattr(from_device.hosts, "broadcast", announced.append)
    array = jnp.arange(4.0)
    monkeypatch.setattr(type(array), "is_fully_addressable", False)

    def fail(weights):
        kept.update(weights)
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        from_device.with_weights({"weight": array}, fail)
    with pytest.raises(CheckpointError, match="no longer answer"):
        kept["weight"].read((slice(0, 2),))
    assert announced == ["failed"]
