"""A checkpoint's tokenizer, as transformers reads it."""

import logging
from pathlib import Path
from typing import Any

from weight_mapping.errors import CheckpointError
from weight_mapping.files import refuse_pointer
from weight_mapping.folder import TOKENIZERS, for_transformers


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZERS)


def tokenizer_in(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise CheckpointError(f"{folder} has no tokenizer, so it cannot read text. Add its tokenizer.json.")
    logging.getLogger("transformers").addFilter(_not_about_torch)
    from transformers import AutoTokenizer

    with for_transformers(folder) as readable:
        try:
            return AutoTokenizer.from_pretrained(readable, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # tokenizers raises bare Exceptions.
            raise _unreadable(folder, error) from error


def _unreadable(folder: Path, error: Exception) -> CheckpointError:
    for file in (folder / name for name in TOKENIZERS):
        if file.is_file():
            with file.open("rb") as stream:
                refuse_pointer(file, stream.read(64))
    # transformers takes any file that SentencePiece cannot parse for one of tiktoken's.
    if "tiktoken" in str(error) and (folder / "tokenizer.model").is_file():
        return CheckpointError(
            f"{folder / 'tokenizer.model'} is not a whole SentencePiece model. Download it again, or add the "
            "model's tokenizer.json."
        )
    return CheckpointError(f"The tokenizer in {folder} cannot be read: {error}")


def _not_about_torch(record: logging.LogRecord) -> bool:
    """Without torch, which we never need, transformers announces that its models are unavailable."""
    return "PyTorch" not in record.getMessage()
