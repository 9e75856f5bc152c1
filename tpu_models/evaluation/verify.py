"""A model beside transformers' own, layer by layer, in float32."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tpu_models.checkpoints.formats import orbax
from tpu_models.checkpoints.load import load
from tpu_models.layers.passes import DensePass
from weight_mapping import hub
from weight_mapping.errors import CheckpointError, Error


class Difference(NamedTuple):
    name: str
    absolute: float
    relative: float
    """The largest error over the reference's largest value."""


def compare(source: str, length: int, **loading: Any) -> Iterator[Difference]:
    """Each layer gets the reference's input, so that a fault shows where it is. The logits are end to end."""
    try:
        import torch
    except ImportError:
        raise Error(
            "`verify` runs transformers as the reference, which needs torch: pip install torch"
        ) from None
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    if orbax.holds(hub.locate(source, loading.get("revision"), weights=False)):
        raise CheckpointError(
            "transformers cannot read Orbax. Verify the result of `convert --to safetensors`."
        )
    model = load(source, **loading)
    nested = model.origin.config.get("vision_config") or "text_config" in model.origin.config
    try:
        reference = (AutoModelForImageTextToText if nested else AutoModelForCausalLM).from_pretrained(
            model.origin.folder,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
        )
    except Exception as error:  # It raises many kinds, such as ImportError for a quantized format.
        raise CheckpointError(f"transformers cannot load {source} as a reference: {error}") from error
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))
    streams: list[tuple[np.ndarray, np.ndarray]] = []

    def keep(_: Any, inputs: Any, output: Any) -> None:
        streams.append((inputs[0].numpy(), (output[0] if isinstance(output, tuple) else output).numpy()))

    decoder = reference.get_decoder()  # For Llama 4 with its tower, that still has the head.
    decoder = getattr(decoder, "model", decoder)
    for layer in decoder.h if hasattr(decoder, "h") else decoder.layers:
        layer.register_forward_hook(keep)
    with torch.no_grad():
        logits = reference(torch.tensor(tokens), use_cache=False).logits.numpy()
    del reference

    x, plain = model.prepare(tokens)
    pass_ = _Restarting(**vars(plain), inputs=[given for given, _ in streams], streams=[])
    model.decode(x, pass_)
    yield _difference("embed_tokens", pass_.streams[0], streams[0][0])
    for index, (ours, (_, wanted)) in enumerate(zip(pass_.streams[1:], streams, strict=True)):
        yield _difference(f"layers.{index}", ours, wanted)
    yield _difference("logits", model(tokens), logits)


@dataclass(kw_only=True)
class _Restarting(DensePass):
    """Gives each layer the reference's input. Keeps our first layer's own input, and each output."""

    inputs: list[np.ndarray]
    streams: list[Any]

    def run(self, index: int, layer: Any, x: Any) -> Any:
        self.streams += [] if index else [x]
        self.streams.append(layer(jnp.asarray(self.inputs[index], x.dtype), self))
        return self.streams[-1]


def _difference(name: str, ours: Any, theirs: np.ndarray) -> Difference:
    error = float(np.abs(np.asarray(ours, np.float32) - theirs).max())
    return Difference(name, error, error / max(float(np.abs(theirs).max()), 1e-30))
