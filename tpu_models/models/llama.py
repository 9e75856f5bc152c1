"""Llama 2 and 3, and the many models that share their architecture."""

from dataclasses import dataclass

from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, GatedMLP, Init
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, Architecture


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    mlp_bias: bool = False


def build(config: LlamaConfig, init: Init) -> CausalLM:
    def block() -> Block:
        return Block(config, init, Attention(config, init), GatedMLP(config, init, bias=config.mlp_bias))

    return CausalLM(config, init, [block() for _ in range(config.num_hidden_layers)])


LLAMA = Architecture(("LlamaForCausalLM", "llama"), LlamaConfig, build, (*DECODER, *ATTENTION, *GATED_MLP))
