"""The settings of Llama 4's vision tower, which the tower and its processor share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from tpu_models.fields import Count, Positive, Size, read
from tpu_models.layers import DecoderConfig
from tpu_models.layers.rope import Rope, read_axial_rope


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    hidden_size: Size = 768
    intermediate_size: Size = 5632
    num_hidden_layers: Annotated[int, 1, 1024] = 34
    num_attention_heads: Size = 16
    image_size: Size = 448
    patch_size: Size = 14
    norm_eps: Positive = 1e-5
    pixel_shuffle_ratio: Annotated[float, 1 / 1024, 1] = 0.5
    projector_input_dim: Size = 4096
    projector_output_dim: Size = 4096
    vision_output_dim: Size = 7680
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu"] = "gelu"
    multi_modal_projector_bias: Literal[False] = False
    vision_feature_layer: Literal[-1] = -1
    vision_feature_select_strategy: Literal["default"] = "default"
    # These three stand beside `vision_config` in the file.
    boi_token_index: Count = 200080
    eoi_token_index: Count = 200081
    image_token_index: Count = 200092
    rope: Rope

    @classmethod
    def read(cls, values: Mapping[str, Any], outer: Mapping[str, Any]) -> Self:
        tokens = {
            f"{name}_token_index": outer.get(f"{name}_token_id", outer.get(f"{name}_token_index"))
            for name in ("boi", "eoi", "image")
        }
        config = read(cls, {**values, **tokens}, rope=read_axial_rope(values))
        require = DecoderConfig.require
        require(
            config.hidden_size % (4 * config.num_attention_heads) == 0,
            "the tower's heads must be a multiple of 4 wide",
        )
        require(
            config.image_size % (config.patch_size * config.shuffle) == 0
            and config.intermediate_size == config.hidden_size / config.pixel_shuffle_ratio**2,
            "`pixel_shuffle_ratio` must fit the tower's `image_size`, `hidden_size` and `intermediate_size`",
        )
        require(
            config.projector_input_dim == config.projector_output_dim == config.vision_output_dim,
            "`projector_input_dim`, `projector_output_dim` and `vision_output_dim` must be equal",
        )
        return config

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.image_size // self.patch_size

    @property
    def shuffle(self) -> int:
        """The side of the square of patches that makes one token."""
        return round(1 / self.pixel_shuffle_ratio)
