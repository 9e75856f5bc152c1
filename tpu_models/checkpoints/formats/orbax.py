"""Our Orbax folders: a tree of `params`, `ignored` and `extras`, and a manifest that explains it."""

import dataclasses
import functools
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from quantization import views
from quantization.tensor import FP4, INT4, QuantizedTensor, Stored, Weight, part_index
from tpu_models.checkpoints.checkpoint import Config, Dialect, Opened, create
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import INPUT_ORDER, mapped_shapes
from weight_mapping import arrays, parallel, zarr
from weight_mapping.errors import CheckpointError
from weight_mapping.files import json_bytes, read_json
from weight_mapping.planning import require_fit
from weight_mapping.tensor import Index, InMemory, Tensor, whole

MANIFEST = "tpu_models.json"
VERSION = 1
_TREE, _STEP, _COMMITTED = "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_SECTIONS = ("params", "ignored", "extras")
_PAIRS = {"int4_pairs": INT4, "fp4_pairs": FP4}  # Zarr would spend a byte on each of these codes.

Key = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Job:
    """One read, which gives a shard of each of some arrays."""

    read: Callable[[], list[np.ndarray]]
    shards: list[tuple[zarr.Array, Index]]


def holds(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / _TREE).exists()


def owns(entry: Path) -> bool:
    """Whether an entry of a folder is part of an Orbax checkpoint of ours."""
    array = entry.name.startswith(tuple(f"{section}." for section in _SECTIONS))
    return entry.name in (MANIFEST, _TREE, _STEP, _COMMITTED) or (array and (entry / zarr.METADATA).exists())


def read(path: Path, config: Config, dtype: str) -> Opened:
    manifest = _read_manifest(path)
    stored, record, dialect = manifest["dtype"], manifest["quantization"], Dialect(**manifest["dialect"])
    listed = [(section, name, parts) for section in _SECTIONS for name, parts in manifest[section].items()]
    model = create(config, dtype, stored)

    def weight(entry: tuple[str, str, list[str]]) -> Any:
        first, *others = (zarr.read_array(path / ".".join(key)) for key in _keys(*entry))
        return Stored(_unpaired(first, entry[2][0]), *others) if others else first

    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for (section, name, _), value in zip(listed, parallel.ahead(weight, listed), strict=True):
        sections[section][name] = value
    weights, expected = sections["params"], mapped_shapes(model)
    found = {name: value.shape for name, value in weights.items() if not name.endswith(INPUT_ORDER)}
    require_fit(expected, found)
    return Opened(config, model, weights, stored, dialect, sections["ignored"], sections["extras"], record)


def layout(opened: Opened, stage: Path, piece_bytes: int) -> tuple[dict[str, bytes], list[Job]]:
    """The small files of a checkpoint, by their relative paths, and the jobs that write its values."""
    manifest: dict[str, Any] = {
        "format_version": VERSION,
        "dtype": opened.dtype,
        "quantization": quantize.record(opened.model),
        "dialect": dataclasses.asdict(opened.dialect),
    }
    files, jobs, tree = dict[str, bytes](), list[Job](), dict[str, Any]()
    contents: list[Mapping[str, Weight]] = [opened.weights, opened.ignored, opened.extras]
    for section, weights in zip(_SECTIONS, contents, strict=True):
        listed = manifest[section] = {name: list(_parts(weight)) for name, weight in weights.items()}
        for name, weight in weights.items():
            keys = _keys(section, name, listed[name])
            made, work = _arrays(weight, [stage / ".".join(key) for key in keys], piece_bytes)
            files |= {f"{array.path.name}/{zarr.METADATA}": json_bytes(array.metadata()) for array in made}
            tree |= {str(key): _leaf(key) for key in keys}
            jobs += work
    manifest["checksum"] = _checksum(manifest)
    now = time.time_ns()
    step = {"item_handlers": _HANDLER, "init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
    options = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    small = {MANIFEST: manifest, _STEP: step, _TREE: {"tree_metadata": tree, **options}}
    return files | {name: json_bytes(value) for name, value in small.items()} | {_COMMITTED: b"done\n"}, jobs


def leaves(opened: Opened) -> Iterator[tuple[str, str, Any]]:
    """Each array of the parameters: its name in the tree, its weight's path, and its shape and dtype."""
    for path, weight in opened.weights.items():
        parts = _parts(weight)
        for key, part in zip(_keys("params", path, list(parts)), parts.values() or [weight], strict=True):
            yield ".".join(key), path, part


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).exists():
        raise CheckpointError(
            f"{path} is an Orbax checkpoint without {MANIFEST}: it is damaged, or another program wrote it. "
            "Make one with `tpu-models convert`."
        )
    manifest = read_json(path / MANIFEST)
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise zarr.damaged(path / MANIFEST, "has no format version")
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than the {VERSION} that this release "
            "reads. Upgrade tpu-models."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise zarr.damaged(path / MANIFEST, "has been changed")
    if not (path / _TREE).exists():
        raise zarr.damaged(path / _TREE, "is missing")
    read_json(path / _TREE)
    return manifest


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _parts(weight: Weight) -> dict[str, Tensor]:
    """The shapes and dtypes of a quantized weight's arrays, by their keys."""
    if not isinstance(weight, QuantizedTensor):
        return {}
    codes, *others = jax.tree.leaves(weight.abstract)
    stored = _paired(codes)
    key = next((key for key, dtype in _PAIRS.items() if dtype == codes.dtype != stored.dtype), "qvalue")
    return dict(zip((key, "scale", "zero_point"), (stored, *others), strict=False))


def _paired(codes: Tensor) -> Tensor:
    if codes.dtype not in _PAIRS.values() or codes.shape[-1] % 2:
        return codes
    return views.packed(views.mapped(codes, np.uint8, lambda part: part.view(np.uint8) & 15), 4, np.uint8)


def _unpaired(stored: Tensor, key: str) -> Tensor:
    return views.mapped(views.unpacked(stored, 4), _PAIRS[key], np.asarray) if key in _PAIRS else stored


def _keys(section: str, name: str, parts: list[str]) -> list[Key]:
    """Where a weight's arrays are in the tree. Keys also name folders, and so are quoted."""
    name = quote(name, safe="")
    key = (section, *name.split(".")) if section == "params" else (section, name)
    return [(*key, part) for part in parts] or [key]


def _leaf(key: Key) -> dict[str, Any]:
    return {
        "key_metadata": [{"key": step, "key_type": 2} for step in key],  # Type 2 is the key of a dict.
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }


def _arrays(weight: Any, paths: list[Path], piece_bytes: int) -> tuple[list[zarr.Array], Iterator[Job]]:
    def array(path: Path, part: Any, shard: tuple[int, ...]) -> zarr.Array:
        return zarr.Array(path, part.shape, part.dtype, shard, zarr.chunk_shape(shard, part.dtype))

    if isinstance(weight, Stored) or not isinstance(weight, QuantizedTensor):
        first, *others = weight.parts.values() if isinstance(weight, Stored) else [weight]
        parts = [_paired(first), *others]
        made = [
            array(path, part, zarr.shard_shape(part.shape, piece_bytes // part.dtype.itemsize))
            for path, part in zip(paths, parts, strict=True)
        ]
        return made, (
            Job(functools.partial(_read_plain, part, shard), [(target, shard)])
            for target, part in zip(made, parts, strict=True)
            for shard in target.shards()
        )
    # A recipe computes codes and scales together, in float32, so their shards correspond.
    stored = list(_parts(weight).values())
    units = tuple(
        math.lcm(*(size // part.shape[axis] for part in stored)) for axis, size in enumerate(weight.shape)
    )
    block = zarr.shard_shape(weight.shape, piece_bytes // 4, units)
    made = [
        array(path, part, arrays.extent(part_index(whole(block), weight.shape, part.shape)))
        for path, part in zip(paths, stored, strict=True)
    ]
    return made, (
        Job(
            functools.partial(_read_quantized, weight, shard, made[0].shape != weight.shape),
            [(target, part_index(shard, weight.shape, target.shape)) for target in made],
        )
        for shard in arrays.tiles(whole(weight.shape), block)
    )


def _read_plain(tensor: Any, index: Index) -> list[np.ndarray]:
    return [np.asarray(tensor.read(index))]


def _read_quantized(weight: QuantizedTensor, index: Index, paired: bool) -> list[np.ndarray]:
    codes, *others = map(np.asarray, jax.tree.leaves(weight.read(index)))
    return [arrays.materialize(_paired(InMemory(codes))) if paired else codes, *others]
