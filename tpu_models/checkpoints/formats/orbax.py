"""Our Orbax folders: a tree of `params`, `ignored` and `extras`, and a manifest that explains it."""

import dataclasses
import functools
import json
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np

from quantization import views
from quantization.tensor import FP4, INT4, QuantizedTensor, Stored, Weight, part_index
from tpu_models.checkpoints.checkpoint import Config, Dialect, Opened, create, declared_dtype, main_dtype
from tpu_models.checkpoints.formats import huggingface, orbax_records
from tpu_models.checkpoints.formats.orbax_records import Key, array_name
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import INPUT_ORDER, mapped_shapes
from weight_mapping import arrays, folder, parallel, zarr
from weight_mapping.errors import CheckpointError
from weight_mapping.files import is_local, json_bytes, read_json
from weight_mapping.planning import require_fit
from weight_mapping.tensor import Index, InMemory, Tensor, whole

MANIFEST = "tpu_models.json"
VERSION = 1
_SECTIONS = ("params", "ignored", "extras")
_PAIRS = {"int4_pairs": INT4, "fp4_pairs": FP4}  # Zarr would spend a byte on each of these codes.

_CODES = ("qvalue", *_PAIRS)
_log = logging.getLogger("tpu_models")


@dataclasses.dataclass(frozen=True)
class Job:
    """One read, which gives a shard of each of some arrays."""

    read: Callable[[], list[np.ndarray]]
    shards: list[tuple[zarr.Array, Index]]


def holds(path: Path) -> bool:
    return (path / MANIFEST).exists() or orbax_records.tree_folder(path) is not None


def owns(entry: Path) -> bool:
    """Whether an entry of a folder is part of an Orbax checkpoint of ours."""
    return entry.name in (MANIFEST, *orbax_records.NAMES) or (
        _is_array(entry) and (entry / zarr.METADATA).exists()
    )


def files(path: Path) -> list[Path]:
    """Those that change when the checkpoint is replaced. In a bucket the records stand for the arrays."""
    tree = orbax_records.tree_folder(path) or path
    found = [file for file in (path / MANIFEST, tree / orbax_records.TREE) if file.exists()]
    folders = filter(_is_array, sorted(tree.iterdir())) if is_local(path) else ()
    return found + [file for each in folders if each.is_dir() for file in sorted(each.iterdir())]


def read(path: Path, config: Config, dtype: str) -> Opened:
    tree = orbax_records.tree_folder(path)
    resaved = tree is not None and orbax_records.written_by_orbax(tree)
    manifest = _read_manifest(path) if (path / MANIFEST).exists() or not resaved else {}
    if tree is None:
        raise zarr.damaged(path / orbax_records.TREE, "is missing")
    _report_edits(path, config, manifest)
    if resaved:
        sections = _resaved_sections(tree, bool(manifest))
        stored = main_dtype(sections["params"].values(), declared_dtype(config))
    else:
        sections = _own_sections(path, manifest)
        stored = manifest["dtype"]
    model = create(config, dtype, stored)
    weights = sections["params"]
    found = {name: value.shape for name, value in weights.items() if not name.endswith(INPUT_ORDER)}
    require_fit(mapped_shapes(model), found)
    dialect = Dialect(**manifest["dialect"]) if manifest else huggingface.usual_dialect(config)
    record = manifest.get("quantization")
    return Opened(config, model, weights, stored, dialect, sections["ignored"], sections["extras"], record)


class Layout:
    """The jobs that write a checkpoint's values, and then its small files."""

    def __init__(self, opened: Opened, stage: Path, piece_bytes: int) -> None:
        self.jobs: list[Job] = []
        self._arrays: dict[Key, zarr.Array] = {}
        self._checksums: dict[Path, bytes] = {}
        self._manifest: dict[str, Any] = {
            "format_version": VERSION,
            "dtype": opened.dtype,
            "quantization": quantize.record(opened.model),
            "dialect": dataclasses.asdict(opened.dialect),
            "config": opened.config,
        }
        contents: list[Mapping[str, Weight]] = [opened.weights, opened.ignored, opened.extras]
        for section, weights in zip(_SECTIONS, contents, strict=True):
            listed = self._manifest[section] = {
                name: list(_parts(weight)) for name, weight in weights.items()
            }
            for name, weight in weights.items():
                keys = _keys(section, name, listed[name])
                made, jobs = _arrays(weight, [stage / array_name(key) for key in keys], piece_bytes)
                self._arrays.update(zip(keys, made, strict=True))
                self.jobs += jobs

    def encode(self, job: Job) -> Iterator[Iterator[Any]]:
        """The contents of each of a job's files."""
        for (array, shard), data in zip(job.shards, job.read(), strict=True):
            yield array.encode(data, functools.partial(self._checksums.__setitem__, array.file(shard)))

    def small_files(self, companions: Mapping[str, bytes]) -> dict[str, bytes]:
        """By their relative paths. Call this once the values are written."""
        small = {f"{a.path.name}/{zarr.METADATA}": json_bytes(a.metadata()) for a in self._arrays.values()}
        manifest = self._manifest | {
            "files": {name: zlib.crc32(data) for name, data in companions.items() if name != folder.CONFIG},
            "arrays": {array.path.name: self._seal(array) for array in self._arrays.values()},
        }
        manifest["checksum"] = _checksum(manifest)
        return small | {MANIFEST: json_bytes(manifest)} | orbax_records.records(self._arrays)

    def _seal(self, array: zarr.Array) -> dict[str, Any]:
        """What ties an array's files to their places. Those of an earlier try give their own checksums."""
        chunks = {
            array.file(shard).name: (
                self._checksums.get(array.file(shard)) or array.stored_checksums(shard)
            ).hex()
            for shard in array.shards()
        }
        return {"metadata": _checksum(array.metadata()), "chunks": chunks}


def leaves(opened: Opened) -> Iterator[tuple[str, str, Any]]:
    """Each array of the parameters: its name in the tree, its weight's path, and its shape and dtype."""
    for path, weight in opened.weights.items():
        parts = _parts(weight)
        for key, part in zip(_keys("params", path, list(parts)), parts.values() or [weight], strict=True):
            yield array_name(key), path, part


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).exists():
        raise CheckpointError(f"{path} is an Orbax checkpoint without {MANIFEST}. Copy or convert it again.")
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
    return manifest


def _report_edits(path: Path, config: Config, manifest: Mapping[str, Any]) -> None:
    """A config or a template may be edited by hand. Damage looks the same, so each change is named."""
    edits = list(_changes(manifest.get("config", config), config))
    if edits:
        _log.warning(
            f"{path / folder.CONFIG} was edited after the checkpoint was written, and is used as it is now: "
            f"{', '.join(edits[:8])}."
        )
    for name, checksum in manifest.get("files", {}).items():
        if not folder.is_read_by_loaders(name):
            continue
        if not (path / name).is_file():
            _log.warning(f"{path / name} was removed after the checkpoint was written.")
        elif zlib.crc32((path / name).read_bytes()) != checksum:
            _log.warning(
                f"{path / name} was edited after the checkpoint was written, and is used as it is now."
            )


def _changes(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**before, **after}:
        old, new = (json.dumps(each[key]) if key in each else "absent" for each in (before, after))
        if isinstance(before.get(key), dict) and isinstance(after.get(key), dict):
            yield from _changes(before[key], after[key], f"{prefix}{key}.")
        elif old != new:
            yield f"`{prefix}{key}` was {old:.40} and is {new:.40}"


def _own_sections(path: Path, manifest: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    seals = manifest.get("arrays")  # The first release wrote none.

    def array(key: Key) -> zarr.Array:
        found = zarr.read_array(path / array_name(key))
        if seals is None:
            return found
        seal = seals[array_name(key)]
        if _checksum(found.metadata()) != seal["metadata"]:
            raise zarr.damaged(found.path / zarr.METADATA, "has been changed")
        return dataclasses.replace(found, checksums={n: bytes.fromhex(x) for n, x in seal["chunks"].items()})

    def weight(entry: tuple[str, str, list[str]]) -> Any:
        first, *others = map(array, _keys(*entry))
        return Stored(_unpaired(first, entry[2][0]), *others) if others else first

    listed = [(section, name, parts) for section in _SECTIONS for name, parts in manifest[section].items()]
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for (section, name, _), value in zip(listed, parallel.ahead(weight, listed), strict=True):
        sections[section][name] = value
    return sections


def _resaved_sections(tree: Path, has_manifest: bool) -> dict[str, dict[str, Any]]:
    """Of a tree that plain Orbax restored and saved again: all of it, or only its `params`."""
    found = orbax_records.open_arrays(tree)
    if not any(key[0] == "params" for key in found):
        found = {("params", *key): tensor for key, tensor in found.items()}
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    quantized = {key[:-1] for key in found if key[-1] in _CODES and (*key[:-1], "scale") in found}
    if quantized and not has_manifest:
        raise CheckpointError(
            f"{tree} holds quantized weights, and lacks the {MANIFEST} that says how they compute. Copy that "
            "from the folder which Orbax restored."
        )
    for key, tensor in found.items():
        if key[0] not in sections:  # Such as an optimizer's state.
            continue
        if key[:-1] not in quantized:
            sections[key[0]][unquote(".".join(key[1:]))] = tensor
        elif key[-1] in _CODES:
            parts = found[*key[:-1], "scale"], found.get((*key[:-1], "zero_point"))
            sections[key[0]][unquote(".".join(key[1:-1]))] = Stored(_unpaired(tensor, key[-1]), *parts)
    return sections


def _is_array(entry: Path) -> bool:
    return entry.name.startswith(tuple(f"{section}." for section in _SECTIONS))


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
