"""The settings that every decoder has, under the names of Hugging Face's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from tpu_models.cache import Full, Reach
from tpu_models.fields import NonNegative, Positive, Size, read
from tpu_models.layers.rope import Rope, read_rope
from weight_mapping.errors import ConfigError

Activation = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A subclass adds its architecture's fields, with the defaults that transformers gives them."""

    default_theta: ClassVar[float] = 10_000.0
    default_partial_rotary_factor: ClassVar[float | None] = None
    """The share of a head that RoPE turns. None refuses a config that gives one other than 1."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, 1, 1024]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    attention_dropout: NonNegative = 0.0
    """Never applied. Training warns if it is set."""
    tie_word_embeddings: bool = False
    pad_token_id: Any = None
    """As in transformers, looking this token up gives its row no gradient."""
    is_causal: Literal[True] = True
    rope: Rope

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        config = read(cls, values, rope=Rope(rope_theta=cls.default_theta))
        context = config.max_position_embeddings
        rope = read_rope(values, cls.default_theta, context, cls.default_partial_rotary_factor)
        padding = config.pad_token_id if type(config.pad_token_id) is int else None
        config = replace(config, rope=rope, pad_token_id=padding)
        config.check()
        return config

    def check(self) -> None:
        """Refuse values that contradict each other."""
        self.require(
            self.num_attention_heads % self.kv_heads == 0,
            "`num_key_value_heads` must divide `num_attention_heads`",
        )
        self.check_rope()

    def check_rope(self) -> None:
        self.rope.check(self.head_size)

    @staticmethod
    def require(holds: object, rule: str) -> None:
        if not holds:
            raise ConfigError(f"The config is inconsistent: {rule}.")

    def require_each_layer(self, *names: str) -> None:
        for name in names:
            values = getattr(self, name)
            self.require(
                not values or len(values) >= self.num_hidden_layers, f"`{name}` must list every layer"
            )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def reach(self, layer: int) -> Reach:
        """How far back that layer's attention sees."""
        return Full()
