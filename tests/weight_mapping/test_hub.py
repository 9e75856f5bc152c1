import json

import numpy as np
import pytest
import safetensors.numpy as library
from huggingface_hub import constants

from tests.weight_mapping.hub_mock import downloaded, serving
from weight_mapping import folder, hub
from weight_mapping.errors import CheckpointError, ConfigError

SMALL = {"config.json": b'{"a": 1}', "tokenizer.json": b"{ }", "generation_config.json": b"{  }"}
WEIGHTS = {
    folder.INDEX: json.dumps(
        {"metadata": {}, "weight_map": {n: f"{n}-of-2.safetensors" for n in "ab"}}
    ).encode(),
    **{f"{n}-of-2.safetensors": library.save({n: np.ones((2, 3), "f2")}) for n in "ab"},
}
SPARE = {
    "original/model.safetensors": b"1",
    "pytorch_model.bin": b"2",
    "onnx/config.json": b"3",
    "run.py": b"4",
}


@pytest.fixture
def server(tmp_path):
    repos = {"org/model": SMALL | WEIGHTS | SPARE, "org/gated": SMALL | WEIGHTS, "org/gguf": {"m.gguf": b"5"}}
    with serving(repos, tmp_path) as running:
        yield running


def test_only_what_is_needed_is_downloaded_and_only_once(server):
    hub.locate("org/model", weights=False)
    assert downloaded(server) == SMALL.keys()
    path = hub.locate("org/model")
    assert downloaded(server) == (SMALL | WEIGHTS).keys()
    assert list(folder.read_tensors(path)) == ["a", "b"]
    server.requests.clear()
    assert hub.locate("org/model") == path
    assert not server.requests


def test_an_interrupted_download_is_finished(server):
    (hub.locate("org/model") / "b-of-2.safetensors").unlink()
    assert list(folder.read_tensors(hub.locate("org/model"))) == ["a", "b"]


def test_shapes_come_without_the_weights(server):
    assert {n: (t.shape, t.dtype) for n, t in hub.remote_tensors("org/model").items()} == dict.fromkeys(
        "ab", ((2, 3), np.float16)
    )
    assert downloaded(server) == {folder.INDEX}


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("org/gated", None, "org/gated is gated. Accept its terms.*hf auth login"),
        ("org/modle", None, "org/modle is neither a folder here nor a model.*spelling"),
        ("org/model", "v9", "has no revision 'v9'"),
        ("org/gguf", None, "GGUF files are not supported"),
    ],
)
def test_a_refusal_of_the_hub_says_what_to_do(server, source, revision, message):
    with pytest.raises(CheckpointError, match=message):
        hub.locate(source, revision)


def test_offline_and_not_cached(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"could not be fetched.*network"):
        hub.locate("org/model")


def test_a_name_too_long_for_any_folder_is_refused(server):
    with pytest.raises(CheckpointError, match="neither a folder here nor a model"):
        hub.locate("a" * 300 + "/b")


def test_wrong_local_sources(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(CheckpointError, match="does not exist"):
        hub.locate(tmp_path / "absent")
    with pytest.raises(CheckpointError, match=r"is a file\. GGUF"):
        hub.locate(tmp_path / "model.gguf")
    with pytest.raises(ConfigError, match="revision applies to a hub id"):
        hub.locate(tmp_path, "main")
    with pytest.raises(ConfigError, match="not None"):
        hub.locate(None)
