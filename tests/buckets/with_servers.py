"""Buckets on real servers. test_buckets.py runs these in a network namespace that has only loopback."""

import itertools
import json
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tpu_models as tm
from tests import families
from tests.buckets import servers
from tests.checkpoints.folders import bits_of, differences, state_of, tensors_of
from tests.server.batches import line, run_batch
from tests.texts import BOS
from tests.training.tuning import tiny
from tpu_models.checkpoints import destination
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.tokenizer import tokenizer_in
from tpu_models.server.batch import output
from weight_mapping import safetensors
from weight_mapping.files import as_path
from weight_mapping.tensor import InMemory

_numbers = itertools.count()


@pytest.fixture(scope="module", params=["s3", "gcs"])
def running(request, tmp_path_factory):
    with getattr(servers, request.param)(tmp_path_factory.mktemp("server")) as proxy:
        yield proxy


@pytest.fixture
def server(running):
    running.reset()
    running.folder = f"{running.root}/test {next(_numbers)}"
    return running


def put(server, folder, name):
    for file in folder.iterdir():
        server.client.pipe_file(f"{server.folder}/{name}/{file.name}", file.read_bytes())
    return f"{server.folder}/{name}"


def get(server, url, folder):
    folder.mkdir(exist_ok=True)
    for name in server.client.find(url):
        (folder / name.rpartition("/")[2]).write_bytes(server.client.cat_file(name))
    return folder


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "tpu_models", *arguments], capture_output=True, text=True)


def stop_after(patch, count):
    write, calls = destination.BucketDestination.write, itertools.count()

    def failing(*arguments):
        if next(calls) >= count:
            raise KeyboardInterrupt
        write(*arguments)

    patch.setattr(destination.BucketDestination, "write", failing)


def test_a_stopped_conversion_resumes_without_copies_and_is_exact(server, tmp_path, monkeypatch, caplog):
    source = put(server, tiny.checkpoint(), "source")
    there, back = f"{server.folder}/orbax", f"{server.folder}/back"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 7)
        convert(source, there)
    with pytest.raises(tm.Error, match="unfinished"):
        tm.load(there)
    convert(source, there)
    assert "Resuming" in caplog.text
    convert(there, back, format="safetensors")
    assert not differences(bits_of(get(server, back, tmp_path)), bits_of(tiny.checkpoint()))
    assert not [head for head in server.requests if re.search("copy-source|rewriteTo|copyTo", head)]
    assert not [name for name in server.client.find(server.folder) if ".unfinished" in name]
    assert tokenizer_in(tm.load(there).origin.folder).encode("hi") == [BOS, *b"hi"]


def test_another_job_clears_an_unfinished_one_and_only_overwrite_replaces_a_finished_one(server, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 5)
        convert(tiny.checkpoint(), server.folder)
    convert(tiny.checkpoint(), server.folder, format="safetensors")
    assert not [name for name in server.client.find(server.folder) if "params." in name]
    server.client.pipe_file(f"{server.folder}/notes.txt", b"mine")
    model = tm.load(families.checkpoint("qwen2"))
    with pytest.raises(tm.Error, match="not empty"):
        tm.save(model, server.folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 2)
        tm.save(model, server.folder, "safetensors", overwrite=True)
    assert not differences(state_of(tm.load(server.folder)), state_of(tm.load(tiny.checkpoint())))
    tm.save(model, server.folder, "safetensors", overwrite=True)
    assert not differences(state_of(tm.load(server.folder)), state_of(model))
    assert server.client.cat_file(f"{server.folder}/notes.txt") == b"mine"
    with pytest.raises(tm.Error, match="holds the source"):
        convert(server.folder, f"{server.folder}/", overwrite=True)


def test_a_folders_marker_is_no_content(server):
    bucket, _, key = server.folder.partition("://")[2].partition("/")
    if server.root.startswith("s3"):
        server.client.call_s3("put_object", Bucket=bucket, Key=f"{key}/", Body=b"")
    else:
        server.client.pipe_file(f"{server.folder}/", b"")
        assert server.client.call("GET", "b/{}/o", bucket, prefix=f"{key}/", json_out=True)["items"]
    assert as_path(server.folder).is_dir()
    convert(tiny.checkpoint(), server.folder, format="safetensors")
    assert tm.load(server.folder).config.vocab_size == 258


def test_of_two_writers_the_earlier_stops(server):
    first, second = (destination.Destination.at(server.folder, False) for _ in range(2))
    with first.writing(None), second.writing(None), pytest.raises(tm.Error, match="Another process"):
        first.write(first.stage / "a", [b"a"])


def test_large_objects_pass_through_dropped_connections_in_ranges(server):
    data = random.Random(0).randbytes(30 << 20)
    path = as_path(server.folder) / "large"
    is_s3 = server.root.startswith("s3")
    server.cut_every = 19 << 20 if is_s3 else None  # The emulator refuses a part that is sent again.
    path.upload(data[start : start + (1 << 20)] for start in range(0, len(data), 1 << 20))
    assert server.client.cat_file(str(path)) == data
    server.cut_every = 19 << 20
    with path.open("rb") as file:
        file.seek(5)
        assert file.read(len(data) + (8 << 20)) == data[5:]
    assert server.cuts["down"] and (server.cuts["up"] or not is_s3)
    assert len([head for head in server.requests if "range: bytes=" in head.lower()]) > 7


def test_a_failed_upload_leaves_no_object(server):
    def contents():
        yield bytes(21 << 20)
        raise tm.Error("The source is gone.")

    with pytest.raises(tm.Error, match="source is gone"):
        (as_path(server.folder) / "large").upload(contents())
    assert not server.client.exists(f"{server.folder}/large")


def test_a_slice_of_columns_takes_few_requests(server):
    values = np.arange(500 * 1024, dtype="f").reshape(500, 1024)
    path = as_path(server.folder) / "model.safetensors"
    path.upload(safetensors.encode({"w": InMemory(values)}))
    tensor = safetensors.read_file(path)["w"]
    server.reset()
    np.testing.assert_array_equal(tensor.read((slice(100, 300), slice(512, 1024))), values[100:300, 512:])
    assert len(server.requests) == 1 and server.passed["down"] < values.nbytes / 2


def test_pickled_weights_and_a_tree_of_plain_orbax_load(server, tmp_path):
    import orbax.checkpoint as ocp

    expected = state_of(tm.load(tiny.checkpoint()))
    (pickled := tmp_path / "pickled").mkdir()
    torch.save(tensors_of(tiny.checkpoint()), pickled / "pytorch_model.bin")
    convert(tiny.checkpoint(), tmp_path / "ours")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", checkpointer.restore(tmp_path / "ours"))
    # TensorStore, which reads such a tree, does not work with the emulator.
    for name in ("pickled", "plain") if server.root.startswith("s3") else ("pickled",):
        shutil.copy(tiny.checkpoint() / "config.json", tmp_path / name)
        for file in filter(lambda file: file.is_file(), (tmp_path / name).rglob("*")):
            server.client.pipe_file(f"{server.folder}/{file.relative_to(tmp_path)}", file.read_bytes())
        assert not differences(state_of(tm.load(f"{server.folder}/{name}")), expected)


def test_refusals_are_explained_without_a_traceback(server):
    with pytest.raises(tm.Error, match="does not exist"):
        tm.load(f"{server.folder}/absent")
    if server.root.startswith("gs"):  # SeaweedFS would create the bucket.
        with pytest.raises(tm.Error, match="does not exist"):
            convert(tiny.checkpoint(), f"{server.root}-absent/folder")
    server.denies = True
    with pytest.raises(tm.Error, match="permissions"):
        tm.load_lora(tiny.load(adapters=False), server.folder)
    done = command("convert", str(tiny.checkpoint()), server.folder)
    assert done.returncode == 2 and "permissions" in done.stderr and "Traceback" not in done.stderr


def test_a_run_resumes_from_a_bucket_and_leaves_its_adapter_there(server, caplog):
    def train(steps, folder):
        model = tiny.load()
        options = {"max_steps": steps, "save_steps": 1, "batch_size": 2, "tokenizer": tiny.checkpoint()}
        return model, tiny.losses(tm.sft(model, tiny.DEMONSTRATIONS, output_dir=folder, **options))

    train(2, server.folder)
    server.client.pipe_file(f"{server.folder}/checkpoints/7/run/metadata", b"Of a run that was killed.")
    model, losses = train(3, server.folder)
    assert f"The run in {server.folder} resumes after step 2" in caplog.text
    assert losses == train(3, None)[1]
    names = "\n".join(server.client.find(server.folder))
    assert set(re.findall(r"checkpoints/(\d+)/", names)) == {"2", "3"}
    assert "/runs/events" in names and "/tokenizer.json" in names
    loaded = tiny.load(adapters=False)
    tm.load_lora(loaded, server.folder)
    tm.save_lora(loaded, f"{server.folder} again")
    tm.load_lora(loaded, f"{server.folder} again")
    np.testing.assert_equal(tiny.weights(loaded), tiny.weights(model))


def test_a_stopped_batch_goes_on_from_its_parts(server, monkeypatch):
    source, target = f"{server.folder}/in.jsonl", f"{server.folder}/out.jsonl"
    server.client.pipe_file(source, "".join(map(line, range(9))).encode())
    append, calls = output._Object.append, itertools.count()

    def stopping(self, text):
        if next(calls) == 4:
            raise KeyboardInterrupt
        append(self, text)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output._Object, "append", stopping)
        run_batch(source, target)
    (part,) = server.client.find(f"{target}.unfinished")
    kept = server.client.cat_file(part)
    server.client.pipe_file(target, kept[: kept.index(b"\n") + 1])  # As after a kill while parts were joined.
    run_batch(source, target)
    text = server.client.cat_file(target)
    assert text.startswith(kept) and server.client.find(f"{target}.unfinished") == []
    assert sorted(json.loads(each)["custom_id"] for each in text.splitlines()) == [f"r{n}" for n in range(9)]
