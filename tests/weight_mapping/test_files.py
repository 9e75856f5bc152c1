"""The safetensors and Zarr readers and writers, against the libraries that define the formats."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy as library
import tensorstore

from weight_mapping import arrays, folder, parallel, safetensors, zarr
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import InMemory

SINGLE, INDEX = folder.SINGLE, folder.INDEX


def random_array(rng, dtype):
    shape = rng.integers(1, 13, rng.integers(0, 4)) * rng.choice([1, 1, 1, 5])
    return np.asarray(rng.integers(0, 2 if dtype is bool else 7, shape)).astype(dtype)


def assert_slices_match(rng, tensor, expected):
    np.testing.assert_array_equal(arrays.materialize(tensor), expected, strict=True)
    for _ in range(6):
        index = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in expected.shape)
        np.testing.assert_array_equal(tensor.read(index), expected[index], strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_safetensors_agree_with_the_library_both_ways(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(safetensors, "_SHORTEST_RUN", rng.choice([1, 1024]))
    tensors = {f"t{i}": random_array(rng, kind) for i, kind in enumerate(["f4", "f2", "i1", "i8", bool])}
    tensors["empty"] = np.zeros((0, 3), "f4")
    library.save_file(tensors, tmp_path / SINGLE)
    found = folder.read_tensors(tmp_path)
    for name, expected in tensors.items():
        assert_slices_match(rng, found[name], expected)

    (tmp_path / "ours").write_bytes(b"".join(safetensors.encode(found, piece_bytes=512)))
    assert (tmp_path / "ours").stat().st_size == safetensors.file_bytes(found)
    np.testing.assert_equal(library.load_file(tmp_path / "ours"), tensors)


def test_bfloat16_and_fp8_are_read_as_torch_wrote_them(tmp_path):
    import torch
    from safetensors.torch import save_file

    values = torch.linspace(-400, 400, 60).reshape(6, 10)
    tensors = {
        str(kind): values.to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    }
    save_file(tensors, tmp_path / SINGLE)
    for name, tensor in folder.read_tensors(tmp_path).items():
        assert f"torch.{tensor.dtype}" == name
        np.testing.assert_array_equal(arrays.materialize(arrays.cast(tensor, "f4")), tensors[name].float())


@pytest.fixture
def sharded(tmp_path):
    for name in "ab":
        library.save_file({name: np.ones((4, 100), "f4")}, tmp_path / f"{name}-of-2.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {n: f"{n}-of-2.safetensors" for n in "ab"}}))
    return tmp_path


def test_only_the_files_that_the_index_lists_are_read(sharded):
    library.save_file({"other": np.ones(1)}, sharded / "consolidated.safetensors")
    assert list(folder.read_tensors(sharded)) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("b-of-2.safetensors", None, "lacks 1 of the 2 shards.*b-of-2.*Finish the download"),
        ("b-of-2.safetensors", lambda data: data[:-1], "b-of-2.safetensors is truncated"),
        ("b-of-2.safetensors", lambda data: data[:20], "truncated"),
        ("b-of-2.safetensors", lambda _: b"", "truncated"),
        ("b-of-2.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("b-of-2.safetensors", lambda _: b"<html>Not found</html>", "not a safetensors file"),
        ("b-of-2.safetensors", lambda data: data.replace(b"[4,100]", b"[5,100]"), "entry for b is invalid"),
        ("b-of-2.safetensors", lambda data: data.replace(b"F32", b"C64"), "dtype 'C64'"),
        ("b-of-2.safetensors", lambda data: data.replace(b'"b"', b'"c"'), "lacks b, which the index lists"),
        (INDEX, None, "no model.safetensors.index.json"),
        (INDEX, lambda data: data[:-5], "not valid JSON"),
        (INDEX, lambda _: b"[" * 100_000, "nested too deeply"),
        (INDEX, lambda _: b"{}", "needs a weight_map"),
        (INDEX, lambda data: data.replace(b"a-of", b"../a-of"), "outside its folder"),
    ],
)
def test_a_broken_folder_says_what_to_do(sharded, name, change, message):
    if change is None:
        (sharded / name).unlink()
    else:
        (sharded / name).write_bytes(change((sharded / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        folder.read_tensors(sharded)


def test_any_change_to_a_header_is_read_or_refused_cleanly(tmp_path):
    rng = np.random.default_rng(0)
    original = library.save({"a": np.ones((2, 3), "f4"), "b": np.ones(5, "i1")})
    refused = 0
    for _ in range(400):
        data = bytearray(original)
        data[rng.integers(len(data) - 29)] = rng.choice(list(b'0189-.e[]{}",:\xff\0'))
        (tmp_path / SINGLE).write_bytes(data)
        try:
            assert all(arrays.materialize(t).shape == t.shape for t in folder.read_tensors(tmp_path).values())
        except CheckpointError:
            refused += 1
    assert 300 < refused < 400


@pytest.mark.parametrize(
    ("name", "message"), [("model.pth", "save_pretrained"), ("m.gguf", "GGUF"), ("x", "random")]
)
def test_a_folder_without_safetensors_is_explained(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=message):
        folder.read_tensors(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{\n"name": "é"\n}\n', encoding, newline="\r\n")
    assert folder.read_config(tmp_path) == {"name": "é"}


def write_zarr(path, values, shard):
    array = zarr.Array(path, values.shape, values.dtype, shard, zarr.chunk_shape(shard, values.dtype))
    (path / zarr.METADATA).write_text(json.dumps(array.metadata()))
    for index in array.shards():
        array.file(index).write_bytes(b"".join(map(bytes, array.encode(np.asarray(values[index])))))


@pytest.mark.parametrize("seed", range(35))
def test_zarr_arrays_are_read_by_tensorstore_and_by_us(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(zarr, "CHUNK_BYTES", 256)
    rng = np.random.default_rng(seed)
    narrow = [ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn]
    values = random_array(rng, ["f4", "i8", bool, *narrow][seed % 7])
    write_zarr(tmp_path, values, zarr.shard_shape(values.shape, max(1, values.size // rng.integers(1, 9))))
    theirs = (
        tensorstore.open({"driver": "zarr3", "kvstore": tmp_path.as_uri() + "/"}).result().read().result()
    )
    np.testing.assert_array_equal(theirs.astype("f4"), values.astype("f4"))
    assert_slices_match(rng, zarr.read_array(tmp_path), values)


def test_a_change_to_any_byte_of_a_shard_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr, "CHUNK_BYTES", 16)
    write_zarr(tmp_path, np.arange(16, dtype="f4").reshape(4, 4), (4, 4))
    original = (tmp_path / "c.0.0").read_bytes()
    for position in range(len(original)):
        data = bytearray(original)
        data[position] ^= 1
        (tmp_path / "c.0.0").write_bytes(data)
        with pytest.raises(CheckpointError, match="fails its checksum"):
            arrays.materialize(zarr.read_array(tmp_path))


def test_large_transposes_and_casts_are_assembled_from_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 500_000)
    values = np.random.default_rng(0).random((2, 300, 700), "f4").transpose(0, 2, 1)
    result = arrays.materialize(arrays.cast(InMemory(values), ml_dtypes.bfloat16))
    np.testing.assert_array_equal(result, values.astype(ml_dtypes.bfloat16))
    assert result.flags.c_contiguous and result.ctypes.data % 64 == 0


def test_threads_keep_the_order_and_never_run_far_ahead():
    started = []
    for position, result in enumerate(parallel.ahead(lambda n: started.append(n) or n, range(50), threads=3)):
        assert result == position and len(started) <= position + 6
