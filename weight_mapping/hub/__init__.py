"""Finding a source: a folder, or a hub id whose files are kept in the hub's cache."""

import os
import re
from pathlib import Path

from weight_mapping import folder, safetensors
from weight_mapping.arrays import Absent
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.files import as_path
from weight_mapping.hub import downloads
from weight_mapping.tensor import Tensor

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(source: Source) -> bool:
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not os.path.lexists(source)


def locate(source: Source, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder of a source. For a hub id, what is needed and not yet cached is downloaded."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"A source is a folder or a hub id such as Qwen/Qwen3-0.6B, not {source!r}.")
    if is_hub_id(source):
        return _fetch(str(source), revision, weights)
    path = as_path(source)
    try:
        exists = path.exists()
        is_folder = path.is_dir()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from None
    if not exists:
        raise CheckpointError(f"{path} does not exist. Give a folder, or a hub id such as Qwen/Qwen3-0.6B.")
    if not is_folder:
        gguf = " GGUF files are not supported." if path.suffix == ".gguf" else ""
        raise CheckpointError(
            f"{path} is a file.{gguf} Give the folder that holds config.json and the weights."
        )
    if revision is not None:
        raise ConfigError(f"A revision applies to a hub id, and {path} is a folder.")
    return path.absolute() if isinstance(path, Path) else path


def has_weights(path: Path) -> bool:
    """Whether a folder has all of its weight files."""
    try:
        return all((path / name).exists() for name in folder.weight_files(path))
    except CheckpointError:
        return False


def remote_tensors(repo: str, revision: str | None = None) -> dict[str, Tensor] | None:
    """The names, shapes and dtypes of a hub model's tensors, from range requests for the headers.

    Pickled weights have no such header, and give None.
    """
    import huggingface_hub

    if folder.entry_file(downloads.listing(repo, revision).sizes, repo) in folder.PICKLED:
        return None
    files = downloads.request(
        repo, revision, lambda: huggingface_hub.get_safetensors_metadata(repo, revision=revision)
    ).files_metadata
    return {
        name: Absent(tuple(info.shape), safetensors.dtype_named(info.dtype, name))
        for file in files.values()
        for name, info in file.tensors.items()
    }


def _fetch(repo: str, revision: str | None, weights: bool) -> Path:
    def choose(files: downloads.Listing) -> list[str]:
        if folder.CONFIG not in files.sizes:
            raise folder.no_config(files.sizes, repo)
        wanted = [name for name in files.sizes if folder.is_companion(name)]
        if not weights:
            return wanted
        entry = folder.entry_file(files.sizes, repo)
        shards = folder.read_index(files.get(entry)).values() if entry in folder.INDEXES else [entry]
        return [*wanted, *sorted(set(shards))]

    return downloads.snapshot(repo, revision, folder.CONFIG, choose, has_weights, weights=weights)
