"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import dataclass
from typing import Literal

from tpu_models.fields import Size
from tpu_models.layers import Attention, Block, CausalLM, Full, GatedMLP, Init, Reach, Sliding
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, Architecture
from tpu_models.models.llama import LlamaConfig


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LlamaConfig):
    default_theta = 2_000_000.0

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    pad_token_id: int | None = 128004
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[bool, ...] = ()
    """Despite the name, true where a layer does use RoPE."""
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def check(self) -> None:
        super().check()
        self.require_each_layer("no_rope_layers", "layer_types")
        self.require(
            self.sliding_window or "sliding_attention" not in self.layer_types,
            "sliding layers in `layer_types` need a `sliding_window`",
        )

    def uses_rope(self, layer: int) -> bool:
        listed = self.no_rope_layers
        return listed[layer] if listed else (layer + 1) % self.no_rope_layer_interval != 0

    def reach(self, layer: int) -> Reach:
        slides = self.use_sliding_window and not self.uses_rope(layer)
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else slides
        return Sliding(self.sliding_window) if slides and self.sliding_window else Full()


def build(config: SmolLM3Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        rope = config.rope if config.uses_rope(index) else None
        attention = Attention(config, init, reach=config.reach(index), rope=rope)
        return Block(config, init, attention, GatedMLP(config, init, bias=config.mlp_bias))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


RULES = (*DECODER, *ATTENTION, *GATED_MLP)
SMOLLM3 = Architecture(("SmolLM3ForCausalLM", "smollm3"), SmolLM3Config, build, RULES)
