"""The quantized formats in which checkpoints are published."""

from collections.abc import Mapping
from typing import Any

from quantization.formats.awq import AWQ
from quantization.formats.base import Format
from quantization.formats.compressed import CompressedTensors
from quantization.formats.fp8 import BlockFP8
from quantization.formats.gptq import GPTQ
from quantization.formats.modelopt import ModelOpt
from quantization.formats.mxfp4 import MXFP4
from weight_mapping.errors import ConfigError

__all__ = ["Format", "find"]

_FORMATS = {format.method: format for format in (AWQ, CompressedTensors, BlockFP8, GPTQ, ModelOpt, MXFP4)}


def find(config: Mapping[str, Any]) -> Format | None:
    """The format that a config.json declares, or None for a float checkpoint."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings and isinstance(text, Mapping):
        settings = text.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise ConfigError(f"quantization_config must be an object, not {settings!r}.")
    method = settings.get("quant_method") or _unnamed(settings)
    if not isinstance(method, str) or method.lower() not in _FORMATS:
        raise ConfigError(
            f"The checkpoint is quantized as {method!r}, which is not supported. The supported formats are "
            f"{', '.join(_FORMATS)}. Load the unquantized checkpoint with a quantization recipe instead."
        )
    return _FORMATS[method.lower()](settings)


def _unnamed(settings: Mapping[str, Any]) -> str:
    """A name for the formats whose configs give none."""
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if settings.keys() & {"quant_algo", "quantization"}:
        return "modelopt"
    return "mlx" if {"bits", "group_size"} <= settings.keys() else "a format with no quant_method"
