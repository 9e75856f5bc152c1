"""Post-training: SFT, DPO and GRPO. Only `loop` and what it imports need the `train` extra."""
