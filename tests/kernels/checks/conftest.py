import pytest

from tpu_models.kernels.base import notice


@pytest.fixture(autouse=True)
def first_contact(tmp_path, monkeypatch):
    """A machine that has no records yet."""
    notice.cache_clear()
    monkeypatch.setenv("TPU_MODELS_CACHE", str(tmp_path / "records"))
    return tmp_path / "records"
