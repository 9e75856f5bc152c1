"""All that depends on how Orbax lays out a folder, which is private to Orbax.

Its public API writes and reads whole arrays, and cannot resume, so it would not hold `convert` to its memory
limit. Tests compare this file with what the installed Orbax writes.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weight_mapping import arrays, parallel, zarr
from weight_mapping.buckets import EXTRAS
from weight_mapping.files import is_local, json_bytes, read_json
from weight_mapping.tensor import Index, Tensor

TREE = "_METADATA"
_STEP = "_CHECKPOINT_METADATA"
_COMMITTED = "commit_success.txt"
NAMES = (TREE, _STEP, _COMMITTED)
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_OPTIONS = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
_DICT_KEY = 2
_ITEMS = ("", "state", "pytree", "default")
"""Where a checkpointer, `v1.save` and a checkpoint manager put the tree."""

Key = tuple[str, ...]


def array_name(key: Key) -> str:
    """That of the folder which holds a leaf of the tree."""
    return ".".join(key)


def records(keys: Iterable[Key]) -> dict[str, bytes]:
    """The files that make Zarr arrays with these keys a finished Orbax checkpoint."""
    now = time.time_ns()
    step = {"item_handlers": _HANDLER, "init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
    tree = {
        str(key): {
            "key_metadata": [{"key": part, "key_type": _DICT_KEY} for part in key],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for key in keys
    }
    return {
        _STEP: json_bytes(step),
        TREE: json_bytes({"tree_metadata": tree, **_OPTIONS}),
        _COMMITTED: b"done\n",
    }


def tree_folder(path: Path) -> Path | None:
    return next((path / item for item in _ITEMS if (path / item / TREE).exists()), None)


def written_by_orbax(folder: Path) -> bool:
    """Whether the library wrote this tree, and not `records`. It always adds keys of its own."""
    return read_json(folder / TREE).keys() != {"tree_metadata", *_OPTIONS}


def open_arrays(folder: Path) -> dict[Key, Tensor]:
    """The arrays of a tree that the library wrote, in any of its layouts, to be read in slices."""
    import tensorstore

    found = read_json(folder / TREE)
    try:
        keys = [
            tuple(str(part["key"]) for part in leaf["key_metadata"])
            for leaf in found["tree_metadata"].values()
            if not leaf["value_metadata"]["skip_deserialize"]
        ]
    except (LookupError, TypeError, AttributeError):
        raise zarr.damaged(folder / TREE, "does not describe a tree") from None
    base = {"driver": "file", "path": f"{folder}/"} if is_local(folder) else _bucket_store(folder)
    context = tensorstore.Context()

    def open_one(key: Key) -> Tensor:
        name = array_name(key)
        try:
            store = tensorstore.KvStore.Spec(
                {"driver": "ocdbt", "base": base} if found.get("use_ocdbt") else base
            )
            spec = {
                "driver": "zarr3" if found.get("use_zarr3") else "zarr",
                "kvstore": (store / f"{name}/").to_json(),
            }
            # Orbax stores every chunk, so one that is absent was lost.
            spec["fill_missing_data_reads"] = not found.get("store_array_data_equal_to_fill_value")
            array = tensorstore.open(spec, read=True, context=context).result()
        except ValueError as error:
            raise zarr.damaged(folder / name, f"cannot be opened ({error!s:.200})") from None
        return _Stored(folder / name, tuple(array.shape), array.dtype.numpy_dtype, array)

    return dict(zip(keys, parallel.ahead(open_one, keys), strict=True))


def _bucket_store(folder: Any) -> dict[str, str]:
    """TensorStore has clients of its own, which must be told of a server other than the cloud's."""
    bucket, *parts = folder.key.parts
    spec = {"driver": EXTRAS[folder.scheme], "bucket": bucket, "path": "".join(f"{part}/" for part in parts)}
    if endpoint := folder.endpoint():
        if folder.scheme == "gs":
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", endpoint)
        else:
            spec["endpoint"] = endpoint
    return spec


@dataclass(frozen=True, eq=False)
class _Stored:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    array: Any
    reads_in_place = True  # A chunk may be the whole array, which reading in pieces would decode many times.

    def read(self, index: Index) -> np.ndarray:
        try:
            return self.array[arrays.bounded(index, self.shape)].read().result()
        except ValueError as error:
            raise zarr.damaged(self.path, f"cannot be read ({error!s:.200})") from None
