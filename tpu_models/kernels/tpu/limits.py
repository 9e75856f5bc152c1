"""What the attention kernels take, how they lay out pages, and which tiles fit a chip. Needs no tokamax."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp

from quantization.tensor import FP8
from tpu_models.cache import CacheSpec, Chunked, Latent
from tpu_models.kernels.tpu.chips import LANES, SCALAR_MEMORY, Chip
from weight_mapping.arrays import round_up

MAX_PAGES = 2**15
"""In one sequence. The kernels hold two sequences' page tables in scalar memory, beside their schedule."""
LATENT_TABLE = 3 * SCALAR_MEMORY // 4 // 4
"""The entries of a page table that one call of the latent kernel may copy into scalar memory."""
SCALE = jnp.dtype(jnp.float32)
"""Of an fp8 page's scales."""
SMALLEST_PAGE = 16

_LARGEST_PAGE = 512
_PAGES_IN_A_TILE = 16
"""Each is a transfer of its own, which is traced, compiled and listed in the schedule."""
_MAX_HEADS = 256
"""Query heads on one device for which the smallest tiles must fit."""
_SHARE = 0.75
"""Of vector memory. The rest is for what the compiler spills."""


class Tiles(NamedTuple):
    """One turn of a kernel takes `batch` tiles, each of `queries` tokens against `keys` tokens."""

    queries: int
    keys: int
    batch: int

    @property
    def chunk(self) -> int:
        """The queries whose scores exist at once."""
        return min(self.queries, 64)


@dataclass(frozen=True)
class Paging:
    """One device's pages of one kind of layer."""

    spec: CacheSpec
    size: int
    dtype: jnp.dtype

    @property
    def latent(self) -> bool:
        return isinstance(self.spec.stores, Latent)

    @property
    def tokens_in_lanes(self) -> bool:
        """Whether a page's last axis is its tokens. Else it is a head's numbers, padded to whole lanes."""
        narrow = self.spec.stores.dim % LANES > 0 and self.size % LANES == 0
        return self.latent or self.dtype == FP8 or narrow

    @property
    def head_size(self) -> int:
        """As the kernel gets it. It would read an fp8 head's scale as numbers, if the scale were in reach."""
        stores = self.spec.stores
        if self.latent:
            return round_up(stores.value_dim, LANES) + round_up(stores.dim - stores.value_dim, LANES)
        return round_up(stores.dim, 32) if self.dtype == FP8 else stores.dim

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one page. Numbers narrower than 32 bits are packed into words along an axis of their own."""
        packing = 4 // self.dtype.itemsize
        vectors = 2 * self.spec.stores.heads
        if self.latent:
            return self.head_size, self.size
        if not self.tokens_in_lanes:
            return self.size, vectors // packing, packing, round_up(self.head_size, LANES)
        stored = self.head_size + (SCALE.itemsize if self.dtype == FP8 else 0)
        return vectors, round_up(stored, 8 * packing) // packing, packing, self.size

    def obstacle(self, chip: Chip, any_size: bool = False) -> str | None:
        """Why no kernel serves these pages."""
        stores = self.spec.stores
        reach = self.spec.reach
        if self.dtype not in (jnp.bfloat16, jnp.float32) and (self.latent or self.dtype != FP8):
            name = "fp8" if self.dtype == FP8 else self.dtype.name
            return f"it takes no {'latent pages' if self.latent else 'pages'} of {name}"
        if self.latent and chip.generation < 6:
            return "latent attention needs a TPU v6e or later"
        if self.latent and stores.dim == stores.value_dim:
            return "latent attention needs a rotary part"
        if isinstance(reach, Chunked) and reach.size % self.size:
            return f"`block_size` must divide the model's attention chunks of {reach.size} tokens"
        if any_size:
            return None
        least = LANES if self.tokens_in_lanes else SMALLEST_PAGE
        if self.size & (self.size - 1) or not least <= self.size <= _LARGEST_PAGE:
            return f"`block_size` must be a power of two from {least} to {_LARGEST_PAGE}"
        if not self.choices(chip, max(_MAX_HEADS, stores.heads), decode=False):
            return "one page of this `block_size` is too large for the chip's vector memory"
        return None

    def choices(self, chip: Chip, heads: int, *, decode: bool) -> list[Tiles]:
        """Every tiling that fits, for so many query heads. A tile of keys is a whole number of pages."""
        keys = [n for n in (128, 256, 512, 1024, 2048) if self.size <= n <= _PAGES_IN_A_TILE * self.size]
        if decode:
            tiles = product([1], keys, (1, 2, 4, 8))
        elif self.latent:
            tiles = product((2, 4, 8, 16, 32), keys, [1])
        else:
            tiles = product((2, 4, 8, 16, 32, 64, 128, 256), keys, (1, 2))
        budget = _SHARE * chip.vector_memory
        return [each for each in map(Tiles._make, tiles) if self.vector_bytes(each, heads) <= budget]

    def default(self, chip: Chip, heads: int, *, decode: bool) -> Tiles | None:
        """tokamax's own tiles where they fit, else the most work a turn within them."""
        if self.latent:
            usual = Tiles(1, 2048, 4) if decode else Tiles(16, 1024, 1)
        else:
            usual = Tiles(1, 512, 8) if decode else Tiles(128, 512, 2)
        within = [
            each
            for each in self.choices(chip, heads, decode=decode)
            if all(size <= limit for size, limit in zip(each, usual, strict=True))
        ]
        return max(within, key=lambda t: (t.queries * t.keys * t.batch, t.queries, t.keys), default=None)

    def vector_bytes(self, tiles: Tiles, heads: int) -> int:
        """An upper estimate: the kernel's buffers, and a turn's intermediates in float32."""
        width = round_up(self.head_size, LANES)
        vectors = 1 if self.latent else 2 * self.spec.stores.heads
        rows = tiles.queries * heads
        if self.tokens_in_lanes:  # New tokens are staged in two more registers' width.
            pages = (tiles.keys + 2 * LANES) * vectors * (self.head_size + 32) * self.dtype.itemsize
        else:  # One more word keeps strided loads off each other's banks.
            pages = tiles.keys * width * (vectors * self.dtype.itemsize + 4)
        buffers = tiles.batch * (3 * pages + 5 * rows * width * 4) + rows * (2 * LANES + width) * 4
        loaded = tiles.keys * vectors * width + 3 * rows * width
        scores = 2 * tiles.chunk * heads * tiles.keys
        return buffers + tiles.batch * (loaded + scores) * 4


def max_tiles(tiles: Tiles, tokens: int, sequences: int, context: int, window: int | None) -> int:
    """That any step of these sizes has. Sequences may share pages, so the pool's size bounds nothing."""
    query_tiles = sequences if tiles.queries == 1 else min(tokens, sequences + tokens // tiles.queries)
    key_tiles = -(-context // tiles.keys)
    if window is not None:
        key_tiles = min(key_tiles, (window + tiles.queries) // tiles.keys + 2)
    return query_tiles * key_tiles
