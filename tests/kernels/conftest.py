import jax
import pytest


@pytest.fixture
def own_traces():
    """For a test that makes a kernel wrong: no trace reaches it from another test, or outlives it."""
    jax.clear_caches()
    yield
    jax.clear_caches()
