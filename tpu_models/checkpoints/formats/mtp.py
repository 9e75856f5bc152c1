"""A checkpoint's own multi-token prediction layer, from the tensors that its model leaves out."""

import jax.numpy as jnp

from quantization import formats
from quantization.tensor import QuantizedTensor
from tpu_models import models
from tpu_models.checkpoints.checkpoint import Dialect, Opened
from tpu_models.checkpoints.formats import huggingface, synthetic
from tpu_models.checkpoints.load import open_folder
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import mapped_shapes, variables
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.params import Init
from tpu_models.models.mtp import RULES, Predictor
from weight_mapping import arrays
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.planning import plan

_OTHERS = 'Use the method "ngram", or an Eagle3 draft.'


def open_predictor(target: CausalLM, source: Opened | None = None) -> Opened:
    """Account for every tensor, and read none. Without `source`, the target's folder is opened again."""
    origin = target.origin
    if origin is None:
        raise ConfigError("This model came from no checkpoint, so it has no multi-token prediction layer.")
    architecture = models.find(origin.config)
    if (prediction := architecture.prediction) is None:
        raise ConfigError(f"{architecture.names[0]} has no multi-token prediction layer. {_OTHERS}")
    dtype = jnp.dtype(target.embed_tokens.dtype)
    model = Predictor(target.config, Init(dtype), prediction)
    if origin.weights == "random":
        return Opened(origin.config, model, synthetic.random_weights(model), dtype.name, Dialect({"": ""}))

    source = source or open_folder(origin.folder, dtype.name, "checkpoint", origin.overrides)
    renamed = (
        (prediction.rename(target.config, name), x) for name, x in huggingface.left_out(source).items()
    )
    stored = {name: tensor for name, tensor in renamed if name}
    if "eh_proj.weight" not in stored:
        raise ConfigError(
            f"{origin.folder} holds no multi-token prediction layer. transformers drops that layer when it "
            f"saves a model, so most fine-tunes lack it. {_OTHERS}"
        )
    form = formats.find(source.config)
    rules = (*RULES, *architecture.rules_for(target.config), *([huggingface.SPARE_BIAS] if form else []))
    mapping = plan(rules, mapped_shapes(model), {name: tensor.shape for name, tensor in stored.items()})
    weights = quantize.adopt(model, huggingface.mapped(mapping, stored), form, exact=dtype == jnp.float32)
    for path, (_, variable) in variables(model).items():
        weight = weights[path]
        if isinstance(weight, QuantizedTensor) or weight.dtype == variable.get_value().dtype:
            continue
        if not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize == 1:
            raise CheckpointError(f"The prediction layer's {path} is {weight.dtype}, with no scales.")
        weights[path] = arrays.cast(weight, variable.get_value().dtype)
    return Opened(
        source.config, model, weights, source.dtype, Dialect(mapping.prefixes), stamps=source.stamps
    )
