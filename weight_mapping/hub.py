"""Finding a source: a folder, or a hub id whose files are fetched once."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weight_mapping import folder, safetensors
from weight_mapping.arrays import Absent
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.files import as_path
from weight_mapping.folder import TOKENIZERS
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
        exists, is_folder = path.exists(), path.is_dir()
    except (OSError, ImportError) as error:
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
        entry = folder.entry_file(folder.file_names(path), path)
        shards = set(folder.read_index(path / entry).values()) if entry == folder.INDEX else {entry}
    except CheckpointError:
        return False
    return all((path / name).exists() for name in shards)


def remote_tensors(repo: str, revision: str | None = None) -> dict[str, Tensor]:
    """The names, shapes and dtypes of a hub model's tensors, from range requests for the headers."""
    import huggingface_hub

    with _explained(repo, revision):
        files = huggingface_hub.get_safetensors_metadata(repo, revision=revision).files_metadata
    return {
        name: Absent(tuple(info.shape), safetensors.dtype_named(info.dtype, name))
        for file in files.values()
        for name, info in file.tensors.items()
    }


def remote_files(repo: str, revision: str | None) -> list[str]:
    import huggingface_hub

    with _explained(repo, revision):
        files = huggingface_hub.model_info(repo, revision=revision, timeout=10).siblings
    return [file.rfilename for file in files or ()]


def download(repo: str, name: str, revision: str | None) -> Path:
    """One file, into the hub's cache."""
    import huggingface_hub

    with _explained(repo, revision):
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))


class _Unreachable(CheckpointError):
    """The hub gave no answer."""


def _fetch(repo: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub

    with _explained(repo, revision):
        config = huggingface_hub.try_to_load_from_cache(repo, folder.CONFIG, revision=revision)
    cached = Path(config).parent if isinstance(config, str) else None
    if cached and weights and not has_weights(cached):
        cached = None
    # Another program may have cached the weights alone. The cache also records files that do not exist.
    if cached and any(huggingface_hub.try_to_load_from_cache(repo, n, revision=revision) for n in TOKENIZERS):
        return cached
    try:
        with _explained(repo, revision):
            return _download(repo, revision, weights)
    except _Unreachable:
        if cached:
            return cached
        raise


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    names = remote_files(repo, revision)
    if folder.CONFIG not in names:
        raise folder.no_config(names, repo)
    entry = [folder.entry_file(names, repo)] if weights else []
    # One file first, so that a refusal comes before any progress bar.
    path = download(repo, folder.CONFIG, revision).parent
    if not any(name in names for name in TOKENIZERS):
        with suppress(EntryNotFoundError):  # The cache notes the absence, so that no later load asks.
            huggingface_hub.hf_hub_download(repo, TOKENIZERS[0], revision=revision)
    wanted = [name for name in names if folder.is_companion(name)]
    if entry == [folder.INDEX]:
        entry = sorted(set(folder.read_index(download(repo, folder.INDEX, revision)).values()))
    # The tokenizer comes after the other small files and the weights last, as each marks a step complete.
    for step in ([n for n in wanted if n not in TOKENIZERS], [n for n in wanted if n in TOKENIZERS], entry):
        if absent := [name for name in step if not (path / name).exists()]:
            huggingface_hub.snapshot_download(repo, revision=path.name, allow_patterns=absent)
    return path


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login` "
            "or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repo} has no revision {revision!r}. Give a branch, tag or commit.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{repo} is neither a folder here nor a model on the Hugging Face hub. Check the spelling; for a "
            "private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's HTTP client, and so the type of its errors, varies by release.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise _Unreachable(
            f"{repo} is not a folder here, and it could not be fetched from the Hugging Face hub: {reason}. "
            "Check the name, the network and the free disk space."
        ) from error
