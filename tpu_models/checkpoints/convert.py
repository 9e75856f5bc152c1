"""From one checkpoint to another, without ever holding the model."""

import hashlib
import os
from typing import Any

from quantization.text import local_path
from tpu_models.checkpoints import writer
from tpu_models.checkpoints.checkpoint import check_dtype, declaring
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.quantized import quantize
from weight_mapping import folder, hub
from weight_mapping.errors import ConfigError
from weight_mapping.files import as_path, file_size, modified, readable


def convert(
    source: hub.Source,
    destination: hub.Source,
    *,
    format: str = "orbax",
    dtype: str = "auto",
    quantization: Any = None,
    calibration: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    max_memory: int = 2 << 30,
    overwrite: bool = False,
) -> int:
    """Returns the bytes written. With `dtype="auto"` each tensor keeps its own. A second try resumes."""
    writer.check_format(format)
    dtype = check_dtype(dtype)
    if max_memory < writer.MIN_MEMORY:
        raise ConfigError(f"The memory limit must be at least 1 MiB, not {readable(max_memory)}.")
    target = Destination(as_path(destination), overwrite)
    target.check(hub.locate(source, revision, weights=False))  # Before any long download.
    opened = open_model(
        source,
        dtype=dtype,
        quantization=quantization,
        revision=revision,
        calibration=calibration,
        cast=dtype != "auto",
    )
    if dtype != "auto":
        opened.dtype, opened.config = dtype, declaring(opened.config, dtype)
    origin = opened.model.origin.folder
    job = {
        "source": [
            (file, file_size(file), modified(file))
            for file in map(origin.joinpath, folder.file_names(origin))
        ],
        "dtype": dtype,
        "recipe": quantize.record(opened.model),
        "calibration": calibration and hashlib.sha256(local_path(calibration).read_bytes()).hexdigest(),
    }
    return writer.write(opened, target, format, origin, writer.Budget.within(max_memory), job)
