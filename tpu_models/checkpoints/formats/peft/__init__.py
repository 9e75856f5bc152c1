"""LoRA fine-tunes in PEFT's format: adapter_config.json beside adapter_model.safetensors."""

from tpu_models.checkpoints.formats.peft.finetune import (
    Adapter,
    Finetune,
    adaptable,
    linear_shapes,
    linears,
    peft_name,
)
from tpu_models.checkpoints.formats.peft.read import largest_rank, read_adapter, read_finetune
from tpu_models.checkpoints.formats.peft.renames import to_theirs
from tpu_models.checkpoints.formats.peft.write import write_finetune

__all__ = [
    "Adapter",
    "Finetune",
    "adaptable",
    "largest_rank",
    "linear_shapes",
    "linears",
    "peft_name",
    "read_adapter",
    "read_finetune",
    "to_theirs",
    "write_finetune",
]
