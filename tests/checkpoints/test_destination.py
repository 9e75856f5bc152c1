"""Nothing is lost, and nothing unfinished or damaged passes for a checkpoint."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from tests import families
from tests.checkpoints.folders import differences, state_of, variant
from tpu_models.checkpoints import destination, writer
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.load import load, open_model
from tpu_models.checkpoints.save import save
from tpu_models.checkpoints.to_device import fill, to_device
from weight_mapping.errors import CheckpointError


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(writer.Budget, "within", lambda _: writer.Budget(2, 16384))
    monkeypatch.setattr(writer, "FILE_BYTES", 100_000)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def source():
    return families.checkpoint("llama")


def same_model(first, second):
    return not differences(state_of(load(first)), state_of(load(second)))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing(function, after, error):
    calls = itertools.count()

    def wrapped(*arguments):
        if next(calls) >= after:
            raise error
        return function(*arguments)

    return wrapped


@pytest.mark.parametrize("format", writer.FORMATS)
def test_a_full_disk_leaves_no_checkpoint_and_the_next_run_resumes(
    source, format, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"No space left.*resumes"):
        patch.setattr(os, "fsync", failing(os.fsync, 3, OSError(errno.ENOSPC, "No space left on device")))
        convert(source, tmp_path, format=format)
    with pytest.raises(CheckpointError, match="unfinished"):
        load(tmp_path)
    kept = {file.stat().st_ino for file in contents(tmp_path) if file.name != "job.json"}
    convert(source, tmp_path, format=format)
    assert len(kept) == 2 and kept <= {file.stat().st_ino for file in contents(tmp_path)}
    assert "Resuming" in caplog.text and same_model(tmp_path, source)
    assert not (tmp_path / ".unfinished").exists()


@pytest.mark.parametrize(
    ("step", "after"),
    [("replace", 9), ("remove", 0), ("remove", 3), ("rename", 0), ("rename", 9), ("rename", 25)],
)
def test_an_interrupted_overwrite_leaves_the_old_checkpoint_or_none(
    source, step, after, tmp_path, monkeypatch
):
    old = families.checkpoint("qwen2")
    convert(old, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        owner, name = (destination, "_remove") if step == "remove" else (Path, step)
        patch.setattr(owner, name, failing(getattr(owner, name), after, KeyboardInterrupt))
        convert(source, tmp_path, overwrite=True)
    if step == "replace" or (step, after) == ("remove", 0):
        assert same_model(tmp_path, old)
        with pytest.raises(CheckpointError, match="--overwrite"):
            convert(source, tmp_path)
    else:
        with pytest.raises(CheckpointError, match="unfinished"):
            load(tmp_path)
    convert(source, tmp_path, overwrite=True)
    assert same_model(tmp_path, source)
    assert not list(tmp_path.glob("*bias*"))


@pytest.mark.parametrize("change", ["weights", "recipe"])
def test_the_pieces_of_another_job_are_not_reused(change, tmp_path, monkeypatch, caplog):
    source, recipes = variant("llama", tmp_path / "source"), ["int8:g32", "int8:g32"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", failing(os.fsync, 20, KeyboardInterrupt))
        convert(source, tmp_path / "out", quantization=recipes[0])
    if change == "weights":
        variant("llama", source, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    else:
        recipes[1] = "int4:g32"
    convert(source, tmp_path / "out", quantization=recipes[1])
    assert "Resuming" not in caplog.text
    assert not differences(state_of(load(tmp_path / "out")), state_of(load(source, quantization=recipes[1])))


def test_free_space_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CheckpointError, match=r"needs 3\d\d\.\d KiB of disk space.*195\.3 KiB is free"):
        convert(source, tmp_path)
    assert sum(map(len, contents(tmp_path).values())) < 1000


def test_overwriting_must_be_asked_for_and_spares_other_files(source, tmp_path):
    convert(families.checkpoint("qwen2"), tmp_path, format="safetensors")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "tokenizer.json").write_text("of the old model")
    before = contents(tmp_path)
    for write in (convert, lambda source, path: save(load(source), path)):
        with pytest.raises(CheckpointError, match=r"not empty.*--overwrite"):
            write(source, tmp_path)
    assert contents(tmp_path) == before
    convert(source, tmp_path, overwrite=True)
    assert same_model(tmp_path, source) and (tmp_path / "notes.txt").read_text() == "mine"
    assert not [*tmp_path.glob("*.safetensors*"), *tmp_path.glob("tokenizer.json")]


def test_the_source_is_never_overwritten(tmp_path):
    source = variant("llama", tmp_path / "source")
    before = contents(source)
    (tmp_path / "link").symlink_to(source)
    (links := tmp_path / "links").mkdir()
    for file in before:
        (links / file.name).symlink_to(file)
    for origin, target in [
        (source, source),
        (source, tmp_path / "link"),
        (source, tmp_path),
        (links, source),
        (source, source / "new" / ".."),
    ]:
        with pytest.raises(CheckpointError, match="holds the source"):
            convert(origin, target, overwrite=True)
    with pytest.raises(CheckpointError, match="holds the source"):
        save(load(source), source, overwrite=True)
    assert contents(source) == before


def test_a_file_is_no_destination(source, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CheckpointError, match="is a file"):
        convert(source, tmp_path / "file", overwrite=True)
    with pytest.raises(CheckpointError, match="Cannot write to"):
        convert(source, tmp_path / "file" / "below")


def test_two_writers_do_not_share_a_folder(source, tmp_path):
    with (
        destination.Destination(tmp_path, False).writing(None),
        pytest.raises(CheckpointError, match="Another"),
    ):
        convert(source, tmp_path)


@pytest.mark.parametrize("second", ["convert", "save"])
def test_the_slower_of_two_writers_leaves_the_finished_checkpoint(source, second, tmp_path, monkeypatch):
    other, write = families.checkpoint("qwen2"), writer.write

    def overtaken(*arguments):
        monkeypatch.setattr(writer, "write", write)
        convert(other, tmp_path / "out")
        return write(*arguments)

    monkeypatch.setattr(writer, "write", overtaken)
    with pytest.raises(CheckpointError, match="--overwrite"):
        convert(source, tmp_path / "out") if second == "convert" else save(load(source), tmp_path / "out")
    assert same_model(tmp_path / "out", other) and not (tmp_path / "out" / ".unfinished").exists()


def negated(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("how", ["renamed over", "copied with its date"])
@pytest.mark.parametrize("format", writer.FORMATS)
def test_a_source_that_is_replaced_midway_is_refused_and_not_resumed(format, how, tmp_path, monkeypatch):
    source, new = variant("llama", tmp_path / "source"), variant("llama", tmp_path / "new", negated)
    file, calls = source / "model.safetensors", itertools.count()
    status = file.stat()

    def replace(_):
        if next(calls) == 2:
            copy = shutil.copy(new / file.name, tmp_path / "copy" if how == "renamed over" else file)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            Path(copy).replace(file)

    monkeypatch.setattr(os, "fsync", replace)
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while"):
        convert(source, tmp_path / "out", format=format)
    assert not (tmp_path / "out" / "config.json").exists()
    convert(source, tmp_path / "out", format=format)
    assert same_model(tmp_path / "out", new)


def test_a_source_that_is_replaced_during_a_load_is_refused(tmp_path):
    opened = open_model(source := variant("llama", tmp_path))
    variant("llama", source, negated)
    with pytest.raises(CheckpointError, match="changed while"):
        fill(opened, lambda _, variable, weight: to_device(weight, variable.spec, None))


SHARD = "params.embed_tokens.weight/c.1.0"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, None, "c.1.0 is missing"),
        (SHARD, lambda data: data[:-1], r"c.1.0 has [\d,]+ bytes"),
        (SHARD, lambda data: bytes([data[0] ^ 1]) + data[1:], "c.1.0 fails its checksum"),
        ("params.norm.weight/zarr.json", None, "zarr.json is missing"),
        ("params.norm.weight/zarr.json", lambda data: data.replace(b"crc32c", b"gzip"), "has been changed"),
        ("_METADATA", None, "_METADATA is missing"),
        ("tpu_models.json", None, "without tpu_models.json"),
        ("tpu_models.json", lambda data: data[:99], "not valid JSON"),
        ("tpu_models.json", lambda data: data.replace(b"prefixes", b"x"), "has been changed"),
        ("tpu_models.json", lambda data: data.replace(b'"model."', b"7"), "has been changed"),
        ("tpu_models.json", lambda _: b'{"format_version": 2}', "version 2, which is newer.*Upgrade"),
        ("config.json", lambda data: json.dumps(json.loads(data) | {"vocab_size": 9}).encode(), "misshapen"),
    ],
)
def test_damage_is_refused(source, name, change, message, tmp_path):
    convert(source, tmp_path)
    if change is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)
