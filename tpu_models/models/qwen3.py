"""Qwen3, the dense models."""

from dataclasses import dataclass

from tpu_models.fields import Size
from tpu_models.layers import Attention, Block, CausalLM, GatedMLP, Init
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, QK_NORM, Architecture
from tpu_models.models.qwen2 import Qwen2Config


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(Qwen2Config):
    head_dim: Size = 128


def build(config: Qwen3Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        attention = Attention(config, init, reach=config.reach(index), qk_norm=True)
        return Block(config, init, attention, GatedMLP(config, init))

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


QWEN3 = Architecture(
    ("Qwen3ForCausalLM", "qwen3"), Qwen3Config, build, (*DECODER, *ATTENTION, *QK_NORM, *GATED_MLP)
)
