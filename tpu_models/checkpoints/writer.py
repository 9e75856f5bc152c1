"""Streaming an opened model into a folder, in either format, within a budget of memory."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tpu_models.checkpoints.checkpoint import Config, Opened
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.formats import huggingface, orbax
from weight_mapping import arrays, folder, parallel, progress, safetensors
from weight_mapping.errors import ConfigError
from weight_mapping.files import json_bytes, readable

FORMATS = ("orbax", "safetensors")
MIN_MEMORY = 1 << 20
FILE_BYTES = 2 << 30
_COPIES = 16  # Of its piece, that a thread may hold at worst: quantizing works in float32, in several steps.
_log = logging.getLogger("tpu_models")


@dataclass(frozen=True)
class Budget:
    """How many pieces are under way at once, and how large each is."""

    threads: int = parallel.THREADS
    piece_bytes: int = arrays.PIECE_BYTES

    @classmethod
    def within(cls, limit: int) -> "Budget":
        """The budget that keeps this whole process within `limit` bytes."""
        used = psutil.Process().memory_info().rss
        if limit < used + 32 * MIN_MEMORY:
            _log.warning(
                f"The process takes {readable(used)} before it reads any tensor, so the limit of "
                f"{readable(limit)} applies to tensors alone."
            )
        free_bytes = max(limit - used, min(limit, 32 * MIN_MEMORY)) // _COPIES
        threads = max(2, min(parallel.THREADS, free_bytes // arrays.PIECE_BYTES))
        return cls(threads, min(arrays.PIECE_BYTES, arrays.power_of_two(free_bytes // threads)))


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise ConfigError(f"The format must be {' or '.join(FORMATS)}, not {name!r}.")


def write(
    opened: Opened, target: Destination, format: str, source: Path | None, budget: Budget, job: Any = None
) -> int:
    """Write a checkpoint, with the small files of `source`, and return the bytes of its tensors.

    `job` identifies everything that the values depend on. Without one, nothing is resumed.
    """
    digest = hashlib.sha256(json.dumps([job, format, orbax.VERSION], default=str).encode()).hexdigest()
    # The size of a piece shapes the files, and may depend on how much memory was in use at the start.
    earlier = target.earlier_job()
    if earlier.get("digest") == digest and earlier["piece_bytes"] <= 2 * budget.piece_bytes:
        budget = Budget(budget.threads, earlier["piece_bytes"])
    prepare = _orbax if format == "orbax" else _safetensors
    config, describe, tasks = prepare(opened, target.stage, budget)
    companions = _companions(source, config)

    def run(task: _Task) -> None:
        for file, contents in zip(task.files, task.contents(), strict=True):
            target.write(file, _counted(contents, advance))

    with target.writing(job and {"digest": digest, "piece_bytes": budget.piece_bytes}):
        left = [task for task in tasks if not all(target.has(*item) for item in task.files.items())]
        total, needed = (sum(sum(task.files.values()) for task in group) for group in (tasks, left))
        if needed < total:
            _log.warning(f"Resuming: {readable(total - needed)} of {readable(total)} are already written.")
        target.require_room(needed + sum(map(len, companions.values())))
        with progress.bar("Writing", total, total - needed) as advance:
            # One file of safetensors keeps every thread busy by itself.
            list(parallel.ahead(run, left, budget.threads) if format == "orbax" else map(run, left))
        opened.require_unchanged()
        small = describe(companions) | companions
        target.write_small(small)
        top = [file.name for task in tasks for file in task.files if file.parent == target.stage]
        target.publish(list(dict.fromkeys([*top, *(name.partition("/")[0] for name in small)])), is_replaced)
    return total


@dataclass(frozen=True)
class _Task:
    files: dict[Path, int]
    """With their sizes."""
    contents: Callable[[], Iterable[Iterable[Any]]]


_Prepared = tuple[Config, Callable[[dict[str, bytes]], dict[str, bytes]], list[_Task]]
"""The config; what makes the format's own small files, given the source's; and the work on the tensors."""


def _orbax(opened: Opened, stage: Path, budget: Budget) -> _Prepared:
    def task(job: orbax.Job) -> _Task:
        files = {array.file(shard): array.file_bytes(shard) for array, shard in job.shards}
        return _Task(files, lambda: layout.encode(job))

    layout = orbax.Layout(opened, stage, budget.piece_bytes)
    return opened.config, layout.small_files, list(map(task, layout.jobs))


def _safetensors(opened: Opened, stage: Path, budget: Budget) -> _Prepared:
    def task(name: str) -> _Task:
        size = {stage / name: safetensors.file_bytes(files[name])}
        return _Task(size, lambda: [safetensors.encode(files[name], budget.piece_bytes, budget.threads)])

    config, tensors = huggingface.export(opened)
    files = folder.split_into_files(tensors, FILE_BYTES)
    index = {folder.INDEX: json_bytes(folder.index_of(files))} if len(files) > 1 else {}
    return config, lambda _: index, list(map(task, files))


def _companions(source: Path | None, config: Config) -> dict[str, bytes]:
    """The tokenizer, the template and the configs, with config.json last."""
    if source is None:
        return {folder.CONFIG: json_bytes(config)}
    files = folder.companions(source)
    original = files.pop(folder.CONFIG)
    if "quantization_config" not in config:
        files = {name: data for name, data in files.items() if name not in folder.QUANTIZERS}
    return files | {folder.CONFIG: original if folder.read_config(source) == config else json_bytes(config)}


def _counted(contents: Iterable[Any], advance: Callable[[int], None]) -> Iterator[Any]:
    for data in contents:
        yield data
        advance(len(data))


def is_replaced(entry: Path) -> bool:
    """Whether this would be mistaken for a part of the new checkpoint."""
    name = entry.name
    shard = "-of-" in name and name.endswith((".safetensors", ".bin"))
    weights = shard or name in (folder.SINGLE, folder.INDEX, *folder.PICKLED)
    return weights or name in folder.SUBFOLDERS or folder.is_read_by_loaders(name) or orbax.owns(entry)
