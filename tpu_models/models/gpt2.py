"""GPT-2. Its modules go by the names that the other families have."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from tpu_models.fields import Size
from tpu_models.layers import MLP, Attention, Block, CausalLM, DecoderConfig, Init, LayerNorm
from tpu_models.models.architecture import Architecture, Rules
from weight_mapping import Ignore, Rule

_SPELLINGS = {
    "hidden_size": ("n_embd", 768),
    "num_hidden_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "max_position_embeddings": ("n_positions", 1024),
}


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(DecoderConfig):
    vocab_size: Size = 50257
    tie_word_embeddings: bool = True
    n_inner: Size | None = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        own = {name: values.get(name, values.get(*theirs)) for name, theirs in _SPELLINGS.items()}
        own["rms_norm_eps"] = values.get("layer_norm_epsilon", 1e-5)
        own["hidden_act"] = values.get("activation_function") or "gelu_new"
        own["pad_token_id"] = None  # Its embedding treats no token apart.
        own["attention_dropout"] = values.get("attn_pdrop")
        config = super().read(
            {**values, **own, "intermediate_size": 1, "num_key_value_heads": None, "head_dim": None}
        )
        cls.require(config.hidden_size % config.num_attention_heads == 0, "`n_head` must divide `n_embd`")
        return replace(config, intermediate_size=config.n_inner or 4 * config.hidden_size)

    def check_rope(self) -> None:
        """It has none."""


def build(config: Gpt2Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        scale = config.head_size**-0.5 if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = Attention(config, init, qkv_bias=True, out_bias=True, rope=None, scale=scale)
        return Block(config, init, attention, MLP(config, init, bias=True), norm=LayerNorm)

    blocks = [block(index) for index in range(config.num_hidden_layers)]
    return CausalLM(config, init, blocks, norm=LayerNorm, learned_positions=True)


_LINEAR = {"attn.c_proj": "self_attn.o_proj", "mlp.c_fc": "mlp.up_proj", "mlp.c_proj": "mlp.down_proj"}
RENAMES = (
    Rule("wte.weight", to="embed_tokens.weight"),
    Rule("wpe.weight", to="embed_positions.weight"),
    Rule("ln_f.{kind:weight|bias}", to="norm.{kind}"),
    Rule("h.{n}.ln_1.{kind:weight|bias}", to="layers.{n}.input_layernorm.{kind}"),
    Rule("h.{n}.ln_2.{kind:weight|bias}", to="layers.{n}.post_attention_layernorm.{kind}"),
    Rule("h.{n}.attn.c_attn.weight", "layers.{n}.self_attn.{p:q|k|v}_proj.weight", "in (p out) -> out in"),
    Rule("h.{n}.attn.c_attn.bias", "layers.{n}.self_attn.{p:q|k|v}_proj.bias", "(p out) -> out"),
    *(
        Rule(f"h.{{n}}.{a}.weight", f"layers.{{n}}.{b}.weight", "in out -> out in")
        for a, b in _LINEAR.items()
    ),
    *(Rule(f"h.{{n}}.{a}.bias", f"layers.{{n}}.{b}.bias") for a, b in _LINEAR.items()),
)
RULES: Rules = (*RENAMES, Rule("lm_head.weight"), Ignore(r".*\.attn\.(masked_)?bias", why="the causal mask"))
PREFIXES = ({"": "transformer.", "lm_head.": ""}, {"": ""})
GPT2 = Architecture(("GPT2LMHeadModel", "gpt2"), Gpt2Config, build, RULES, PREFIXES, RENAMES)
