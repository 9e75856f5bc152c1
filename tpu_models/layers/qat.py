"""Quantization-aware training for routed experts, whose sparse matmul Qwix cannot intercept."""

from typing import Any

import jax
import qwix

from weight_mapping.errors import ConfigError


def rounded_by_rule(x_RI: jax.Array, weight_EIO: Any) -> tuple[jax.Array, Any]:
    """Both as the calling layer's rule for `ragged_dot` rounds them. Gradients pass straight through."""
    from qwix.pallas import get_current_rule  # Brings in Pallas.

    rule = get_current_rule("ragged_dot")
    if rule is None or rule.weight_qtype is None or not isinstance(weight_EIO, jax.Array):
        return x_RI, weight_EIO
    if rule.act_static_scale or getattr(rule, "bwd_qtype", None):
        raise ConfigError("A rule for routed experts can have neither `act_static_scale` nor `bwd_qtype`.")

    def rounded(array: jax.Array, qtype: Any, method: Any) -> jax.Array:
        codes = qwix.quantize(
            jax.lax.stop_gradient(array),
            qtype,
            channelwise_axes=[axis for axis in range(array.ndim) if axis != 1],
            tiled_axes={1: rule.tile_size} if rule.tile_size else {},
            calibration_method=method,
        )
        return qwix.dequantize(codes).astype(array.dtype) + (array - jax.lax.stop_gradient(array))

    x_RI = rounded(x_RI, rule.act_qtype, rule.act_calibration_method) if rule.act_qtype else x_RI
    return x_RI, rounded(weight_EIO, rule.weight_qtype, rule.weight_calibration_method)
