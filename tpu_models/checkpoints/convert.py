"""From one checkpoint to another, without ever holding the model."""

import functools
import hashlib
import logging
import os
from typing import Any

import psutil

from quantization.text import local_path
from tpu_models.checkpoints import writer
from tpu_models.checkpoints.checkpoint import check_dtype, declaring
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.quantized import quantize
from weight_mapping import hub
from weight_mapping.errors import ConfigError
from weight_mapping.files import readable

DEFAULT_MEMORY = 2 << 30
_log = logging.getLogger("tpu_models")


def convert(
    source: hub.Source,
    destination: hub.Source,
    *,
    format: str = "orbax",
    dtype: str = "auto",
    quantization: Any = None,
    calibration: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    max_memory: int | None = None,
    overwrite: bool = False,
) -> int:
    """Returns the bytes written. With `dtype="auto"` each tensor keeps its own. A second try resumes."""
    writer.check_format(format)
    dtype = check_dtype(dtype)
    if max_memory is not None and max_memory < writer.MIN_MEMORY:
        raise ConfigError(f"The memory limit must be at least 1 MiB, not {readable(max_memory)}.")
    target = Destination.at(destination, overwrite)
    target.check(hub.locate(source, revision, weights=False))  # Before any long download.
    opened = open_model(
        source,
        dtype=dtype,
        quantization=quantization,
        revision=revision,
        calibration=calibration,
        cast=dtype != "auto",
        admit_calibration=functools.partial(_admit_calibration, max_memory),
    )
    if dtype != "auto":
        opened.dtype = dtype
        opened.config = declaring(opened.config, dtype)
    origin = opened.model.origin.folder
    job = {
        "source": list(opened.stamps.items()),
        "dtype": dtype,
        "recipe": quantize.record(opened.model),
        "calibration": calibration and hashlib.sha256(local_path(calibration).read_bytes()).hexdigest(),
    }
    return writer.write(
        opened, target, format, origin, writer.Budget.within(max_memory or DEFAULT_MEMORY), job
    )


def _admit_calibration(limit: int | None, size: int) -> None:
    """A limit that was asked for holds. The default gives way, since calibration cannot be split."""
    needed = psutil.Process().memory_info().rss + size
    if limit is not None and needed > limit:
        enough = (needed // 2**26 + 2) * 64  # With room for the next run to start a little larger.
        raise ConfigError(
            f"Calibration needs up to {readable(needed)} of memory, which is over the limit of "
            f"{readable(limit)}. Pass --max-memory {enough}MiB, or calibrate on a shorter text."
        )
    if limit is None and needed > DEFAULT_MEMORY:
        _log.warning(
            f"Calibration takes up to {readable(needed)} of memory, which is over the default limit."
        )
