"""The engine's choices that depend on the platform."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """The defaults suit an accelerator."""

    max_num_batched_tokens: int = 2048
    max_num_seqs: int = 256
    block_size: int = 16
    shared_prompt_tokens: int | None = None
    """The most prompt tokens in a step that serves several callers, where a whole step would be slow."""
    max_chunk: int | None = None
    """The most tokens in a step for a prompt that needs several steps."""
    max_overlapped_tokens: float = math.inf
    """A step with more tokens is committed at once, and not while the next one runs."""
    draft_quantization: str = "none"
    """The recipe for a draft model whose target is not float32."""
    skips_padding: bool = False
    """Whether trailing rows of zeros cost the matmuls nothing."""

    def token_buckets(self, max_tokens: int, drafting: bool) -> tuple[int, ...]:
        """Each bucket is a compilation, so they grow fourfold wherever padding is cheap."""
        if self.skips_padding:
            # Only one sequence and its few drafts are worth a bucket under 16.
            small = [size for size in ((1, 4, 8) if drafting else (1,)) if size < max_tokens]
            return (*small, *_sizes(min(16, max_tokens), max_tokens))
        # Never one row, for which XLA widens every weight to float32.
        return _sizes(4, max_tokens, doubling_from=256)

    def row_buckets(self, max_rows: int) -> tuple[int, ...]:
        return _sizes(1 if self.skips_padding else 4, max_rows)


POLICIES = {
    "cpu": Policy(max_num_batched_tokens=512, max_num_seqs=64, shared_prompt_tokens=64, max_chunk=256),
    "tpu": Policy(block_size=256),
}


def _sizes(smallest: int, largest: int, doubling_from: float = math.inf) -> tuple[int, ...]:
    sizes = [smallest]
    while sizes[-1] < largest:
        sizes.append(min(largest, sizes[-1] * (4 if sizes[-1] < doubling_from else 2)))
    return tuple(sizes)
