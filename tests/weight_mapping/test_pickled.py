import pickle
import random
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from weight_mapping import arrays, pickled
from weight_mapping.errors import CheckpointError

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def random_tensor(rng):
    """Of any dtype and rank, perhaps empty, perhaps a cut and permuted view."""
    shape = [rng.choice([0, 1, 2, 3, 5, 5, 7]) for _ in range(rng.randint(0, 4))]
    tensor = torch.randint(0, 100, shape).to(rng.choice(DTYPES))
    if rng.random() < 0.5:
        tensor = tensor[tuple(slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in shape)]
        tensor = tensor.permute(rng.sample(range(len(shape)), len(shape)))
    return torch.nn.Parameter(tensor) if tensor.dtype in FLOATS and rng.random() < 0.3 else tensor


def with_pickle(path, program):
    """A file that holds the data of one small tensor, and this pickle."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", program)
        archive.writestr("archive/data/0", bytes(24))
    return path


@pytest.fixture
def path(tmp_path):
    torch.save(torch.nn.Linear(3, 2, bias=False).state_dict(), tmp_path / "model.bin")
    return tmp_path / "model.bin"


@pytest.mark.parametrize("seed", range(30))
def test_any_part_of_any_tensor_reads_as_torch_wrote_it(seed, path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    state = rng.choice([dict, OrderedDict])((f"é.{n}", random_tensor(rng)) for n in range(rng.randint(1, 12)))
    state["shared"] = state["é.0"]
    torch.save(state, path, pickle_protocol=rng.choice([2, 3, 4, 5]))
    found = pickled.read_file(path)
    assert list(found) == list(state)
    for name, tensor in state.items():
        index = tuple(slice(rng.randint(0, size // 2), size) for size in tensor.shape)
        assert (found[name].shape, f"torch.{found[name].dtype}") == (tensor.shape, str(tensor.dtype))
        read = arrays.materialize(found[name], index).astype(float)
        np.testing.assert_array_equal(read, tensor.detach()[index].double().numpy(), strict=True)


def test_a_modules_state_dict_has_metadata_which_is_passed_over(path):
    assert {name: tensor.shape for name, tensor in pickled.read_file(path).items()} == {"weight": (2, 3)}


@pytest.mark.parametrize("protocol", [2, 5])
def test_no_code_runs(protocol, path, tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"weight": Opens()}, path, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"a reference to '\w+\.open'"):
        pickled.read_file(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "value", [torch.ones(2), {"epoch": 3}, {"model": {"w": torch.ones(2)}}, {1: torch.ones(2)}, {"a": [1]}]
)
def test_only_a_dict_of_tensors_is_read(value, path):
    torch.save(value, path)
    with pytest.raises(CheckpointError, match="not a plain dict of tensors"):
        pickled.read_file(path)


def test_other_files_are_named_for_what_they_are(path):
    whole = path.read_bytes()
    for contents, message in [
        (whole[:-40], "damaged or truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (pickle.dumps({}), "not in the zip format"),
        (b"", "not in the zip format"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(CheckpointError, match=message):
            pickled.read_file(path)


def test_sizes_are_limited(path):
    with pytest.raises(CheckpointError, match="over the limit"):
        pickled.read_file(with_pickle(path, bytes(pickled.MAX_PICKLE_BYTES + 1)))
    with pytest.raises(CheckpointError, match="not a plain dict"):
        pickled.read_file(with_pickle(path, b")" + b"\x85" * 100_000 + b"."))  # A tuple, nested so deep.
    torch.save({"weight": torch.ones(1).expand(2**40)}, path)
    with pytest.raises(CheckpointError, match="larger than its data"):
        pickled.read_file(path)


@pytest.mark.parametrize("part", ["pickle", "archive"])
def test_damage_gives_a_clear_error_or_tensors_within_the_file(part, path):
    rng, refused = random.Random(0), 0
    with zipfile.ZipFile(path) as archive:
        original = archive.read("model/data.pkl") if part == "pickle" else path.read_bytes()
    for _ in range(600):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(original)])
        with_pickle(path, data) if part == "pickle" else path.write_bytes(data)
        try:
            tensors = pickled.read_file(path)
        except CheckpointError:
            refused += 1
        else:
            assert all(arrays.materialize(each).nbytes <= path.stat().st_size for each in tensors.values())
    assert 0 < refused < 600
