"""The gated delta network (arXiv 2412.06464): a mixer whose state does not grow with the sequence."""

from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.fields import Size
from tpu_models.kernels.recurrent.delta import DeltaInputs, DeltaWeights, GatedDelta
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Linear, project
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Init, Spec
from tpu_models.layers.passes import Pass


@dataclass(frozen=True, kw_only=True)
class DeltaConfig(DecoderConfig):
    linear_conv_kernel_dim: Annotated[int, 2, 64] = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def check(self) -> None:
        super().check()
        self.require(
            self.linear_num_value_heads % self.linear_num_key_heads == 0,
            "`linear_num_key_heads` must divide `linear_num_value_heads`",
        )
        self.require(self.hidden_act in ("silu", "swish"), "the delta rule's `hidden_act` must be silu")


class Convolution(nnx.Module):
    """The taps of each channel, in the shape that torch gives them."""

    def __init__(self, init: Init, channels: int, taps: int) -> None:
        self.weight = init((channels, 1, taps), Spec((None, None, None)))


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: DeltaConfig, init: Init) -> None:
        heads = config.linear_num_value_heads
        self.cache = GatedDelta(
            heads=config.linear_num_key_heads,
            group=heads // config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        spec = self.cache
        self.conv1d = Convolution(init, spec.heads * spec.channels, spec.taps)
        self.A_log = init((heads,), Spec((None,), "zeros", exact=True))
        self.dt_bias = init((heads,), Spec((None,), "ones", exact=True))
        self.norm = RMSNorm(init, spec.value_dim, config.rms_norm_eps)
        self.out_proj = Linear(init, ("heads", spec.heads * spec.width), ("embed", config.hidden_size))
        self.add_projections(init, config.hidden_size)

    def add_projections(self, init: Init, width: int) -> None:
        spec = self.cache
        outer = ("embed", width)
        self.in_proj_qkv = Linear(init, outer, ("heads", spec.heads * spec.channels))
        self.in_proj_z = Linear(init, outer, ("heads", spec.heads * spec.width))
        self.in_proj_b = Linear(init, outer, ("heads", spec.heads * spec.group))
        self.in_proj_a = Linear(init, outer, ("heads", spec.heads * spec.group))

    def project(self, x: jax.Array) -> tuple[DeltaInputs, jax.Array]:
        """The rule's inputs and the gate of its result, by key head."""
        qkv, *others = project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        gate, strength, step = (y.reshape(*x.shape[:-1], self.cache.heads, -1) for y in others)
        return DeltaInputs(self.cache.by_head(qkv), step, strength), gate

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        spec = self.cache
        inputs, gate = self.project(x)
        weights = DeltaWeights(
            spec.by_head(self.conv1d.weight[...][:, 0].T).swapaxes(0, 1),
            self.A_log[...].reshape(spec.heads, -1),
            self.dt_bias[...].reshape(spec.heads, -1),
        )
        y = self.norm(pass_.recur(inputs, weights, spec=spec).reshape(*x.shape[:-1], -1, spec.value_dim))
        y *= jax.nn.silu(gate.astype(jnp.float32)).reshape(y.shape)
        return self.out_proj(y.reshape(*x.shape[:-1], -1).astype(x.dtype))
