"""Phi-3, Phi-3.5 and Phi-4: Llama, stored with fused projections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tpu_models.fields import Positive, Size
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, Full, GatedMLP, Init, Reach, Sliding
from tpu_models.layers.rope import rope_settings
from tpu_models.models.architecture import DECODER, Architecture
from weight_mapping import Rule


@dataclass(frozen=True, kw_only=True)
class Phi3Config(DecoderConfig):
    default_partial_rotary_factor = 1.0

    max_position_embeddings: Size = 4096
    pad_token_id: int | None = 32000
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Early configs have two other names for `longrope`."""
        rope = rope_settings(values)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            rope["rope_type"] = "longrope"
        return super().read({"original_max_position_embeddings": 4096, **values, "rope_scaling": rope})

    def reach(self, layer: int) -> Reach:
        return Sliding(self.sliding_window) if self.sliding_window else Full()


def build(config: Phi3Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), qkv_bias=False, out_bias=False)
        return Block(config, init, attention, GatedMLP(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


FUSED = (
    Rule(
        "{L}.self_attn.qkv_proj.weight",
        "{L}.self_attn.{p:q|k|v}_proj.weight",
        "out in -> out in",
        parts="out",
    ),
    Rule("{L}.mlp.gate_up_proj.weight", "{L}.mlp.{p:gate|up}_proj.weight", "(p out) in -> out in"),
)
RULES = (*DECODER, *FUSED, Rule("{L}.self_attn.o_proj.weight"), Rule("{L}.mlp.down_proj.weight"))
PHI3 = Architecture(("Phi3ForCausalLM", "phi3"), Phi3Config, build, RULES, renames=FUSED)
