import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy as library
from huggingface_hub import constants

from tests.weight_mapping.hub_mock import downloaded, serving
from weight_mapping import folder, hub, progress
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
    assert [path for _, path, _ in server.requests] == ["/api/models/org/model"]


def publish_another(server):
    server.commit = "b" * 40
    server.repos["org/model"] |= {"b-of-2.safetensors": library.save({"b": np.zeros((5,), "f2")})}


def shape_of_b():
    return folder.read_tensors(hub.locate("org/model"))["b"].shape


def test_a_cached_model_follows_a_new_commit_and_keeps_it_for_offline_use(server, monkeypatch):
    assert shape_of_b() == (2, 3)
    publish_another(server)
    server.requests.clear()
    assert shape_of_b() == (5,) and downloaded(server) == {"b-of-2.safetensors"}
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert shape_of_b() == (5,) and not server.requests


def test_the_cached_commit_serves_until_the_new_one_is_whole(server, monkeypatch, caplog):
    hub.locate("org/model")
    publish_another(server)
    hub.locate("org/model", weights=False)
    server.refuse = lambda method, path: (403, {}) if "b-of-2" in path else None
    assert shape_of_b() == (2, 3) and "cached commit aaaaaaa" in caplog.text
    server.refuse = lambda method, path: (429, {})
    assert shape_of_b() == (2, 3) and "Trying again" not in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert shape_of_b() == (2, 3)


@pytest.mark.parametrize("where", ["/api/", "config.json", "a-of-2"])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "401.*hf auth login"),
        (401, {}, "401.*hf auth login"),
        (403, {}, "403.*permission"),
        (429, {"Retry-After": "0"}, "rate limit.*429"),
    ],
)
def test_a_status_is_explained_and_the_network_is_not_blamed(
    server, where, status, headers, message, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda _: None)
    server.refuse = lambda method, path: (status, headers) if where in path else None
    with pytest.raises(CheckpointError, match=message) as caught:
        hub.locate("org/model")
    assert "network" not in str(caught.value)


def test_a_busy_hub_is_asked_again_after_the_wait_that_it_names(server, monkeypatch):
    answers, waits = [(429, {"Retry-After": "7"}), (503, {})], []
    monkeypatch.setattr("time.sleep", waits.append)
    server.refuse = lambda method, path: answers.pop(0) if answers else None
    assert shape_of_b() == (2, 3) and waits == [7, 2]


def test_the_client_draws_no_bars_and_ours_counts_every_byte(server, monkeypatch, capfd):
    counted = []
    monkeypatch.setattr(progress, "bar", lambda *_: contextlib.nullcontext(counted.append))
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The client then draws its bars off a terminal too.
    hub.locate("org/model")
    behind_the_bar = (SMALL | WEIGHTS).keys() - {"config.json", folder.INDEX}
    assert sum(counted) == sum(len((SMALL | WEIGHTS)[name]) for name in behind_the_bar)
    assert capfd.readouterr().err == ""


def test_every_file_of_a_tokenizer_and_pickled_weights_are_downloaded(server):
    names = ["additional_chat_templates/tool_use.jinja", "spiece.model", "vocab.txt", "pytorch_model.bin"]
    server.repos["org/old"] = {"config.json": b"{}", "training_args.bin": b"6"} | {
        n: n.encode() for n in names
    }
    hub.locate("org/old")
    assert downloaded(server) == {"config.json", *names}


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
