"""test_mtp.py runs these in a process with four simulated devices."""

import pytest

from tests.engine.device.test_mtp import check_drafts


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("deepseek-v3.2", {"expert": 2, "model": 2}), ("qwen3.5-moe", {"data": 2, "model": 2})],
    ids=str,
)
def test_the_engine_drafts_what_pytorch_does(name, mesh, monkeypatch):
    llm = check_drafts(name, monkeypatch, mesh=mesh, backend="xla", num_blocks=64)
    assert llm.engine.mesh.size == 4
