"""GLM-4.5 and its successors of the same architecture: DeepSeek's experts behind plain attention."""

from dataclasses import dataclass

from tpu_models.fields import Count, Positive, Size
from tpu_models.layers import Attention, Block, CausalLM, GatedMLP, Init
from tpu_models.models.architecture import ATTENTION, DECODER, QK_NORM, Architecture, Rules
from tpu_models.models.deepseek_v3 import DeepseekMoe, RoutingConfig, prediction, routing_rules


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(RoutingConfig):
    default_partial_rotary_factor = 0.5

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    n_routed_experts: Size = 128
    moe_intermediate_size: Size = 1408
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: Count = 1


def attention(config: Glm4MoeConfig, init: Init) -> Attention:
    return Attention(config, init, qk_norm=config.use_qk_norm, out_bias=False)


def build(config: Glm4MoeConfig, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        mlp = GatedMLP(config, init) if index < config.first_k_dense_replace else DeepseekMoe(config, init)
        return Block(config, init, attention(config, init), mlp)

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


def rules(config: Glm4MoeConfig) -> Rules:
    return (*DECODER, *ATTENTION, *QK_NORM, *routing_rules(config))


GLM4_MOE = Architecture(
    ("Glm4MoeForCausalLM", "glm4_moe"), Glm4MoeConfig, build, rules, prediction=prediction(attention)
)
