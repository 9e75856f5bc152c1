"""The settings of Qwen2.5-VL's vision tower, which the tower and its processor share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from tpu_models.fields import Positive, Size, read
from tpu_models.layers import DecoderConfig
from tpu_models.layers.config import Activation
from tpu_models.layers.rope import Rope, read_axial_rope


@dataclass(frozen=True, kw_only=True)
class PatchConfig:
    """What the towers of Qwen2.5-VL and of its successors have in common."""

    depth: Annotated[int, 1, 1024] = 32
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    out_hidden_size: Size = 3584
    num_heads: Size = 16
    hidden_act: Activation = "silu"
    in_channels: Literal[3] = 3
    patch_size: Size = 14
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    rope: Rope

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        config = read(cls, values, rope=read_axial_rope(values))
        require = DecoderConfig.require
        require(
            config.hidden_size % (4 * config.num_heads) == 0, "the tower's heads must be a multiple of 4 wide"
        )
        return config

    def feeding(self, decoder: DecoderConfig) -> Self:
        """Itself, if its rows are as wide as the decoder's."""
        decoder.require(
            self.out_hidden_size == decoder.hidden_size, "`out_hidden_size` must equal `hidden_size`"
        )
        return self

    @property
    def patch_width(self) -> int:
        return self.in_channels * self.temporal_patch_size * self.patch_size**2


@dataclass(frozen=True, kw_only=True)
class TowerConfig(PatchConfig):
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: Positive = 4

    def __post_init__(self) -> None:
        DecoderConfig.require(self.window, "`window_size` must hold at least one merged patch")

    @property
    def window(self) -> int:
        """The side of a window, in tokens."""
        return self.window_size // self.spatial_merge_size // self.patch_size
