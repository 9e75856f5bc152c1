"""A checkpoint's tokenizer, as transformers reads it."""

import logging
from pathlib import Path
from typing import Any

from weight_mapping.errors import CheckpointError
from weight_mapping.folder import TOKENIZERS, for_transformers


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZERS)


def tokenizer_in(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise CheckpointError(f"{folder} has no tokenizer, so it cannot read text. Add its tokenizer.json.")
    logging.getLogger("transformers").addFilter(_not_about_torch)
    from transformers import AutoTokenizer

    try:
        with for_transformers(folder) as readable:
            return AutoTokenizer.from_pretrained(readable, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise CheckpointError(f"The tokenizer in {folder} cannot be read: {error}") from error


def _not_about_torch(record: logging.LogRecord) -> bool:
    """Without torch, which we never need, transformers announces that its models are unavailable."""
    return "PyTorch" not in record.getMessage()
