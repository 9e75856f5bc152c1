"""Qwen2 and Qwen2.5."""

from dataclasses import dataclass
from typing import Literal

from tpu_models.fields import Count, Size
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, Full, GatedMLP, Init, Reach, Sliding
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, Architecture


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(DecoderConfig):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Count = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")
        self.require(
            self.window or "sliding_attention" not in self.layer_types,
            "sliding layers in `layer_types` need `use_sliding_window` and a `sliding_window`",
        )

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def reach(self, layer: int) -> Reach:
        types = self.layer_types
        slides = types[layer] == "sliding_attention" if types else layer >= self.max_window_layers
        return Sliding(self.window) if slides and self.window else Full()


def build(config: Qwen2Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), qkv_bias=True, out_bias=False)
        return Block(config, init, attention, GatedMLP(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


QWEN2 = Architecture(("Qwen2ForCausalLM", "qwen2"), Qwen2Config, build, (*DECODER, *ATTENTION, *GATED_MLP))
