"""A device's activations in a training step, with and without the `sequence` axis, on simulated devices.

    JAX_NUM_CPU_DEVICES=8 python benchmarks/sequence.py [--length 8192]

The figure is the compiler's own count of the temporary memory that one device needs for the loss and its
gradient. Nothing runs, so the weights are only shapes.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import tpu_models as tm

# The widths of SmolLM2-135M.
LLAMA = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 8}
LLAMA |= {"tie_word_embeddings": True, "max_position_embeddings": 2**17}


def temporary_bytes(config: dict[str, Any], mesh: dict[str, int], length: int, remat: bool) -> int:
    model = tm.load(config, dtype="float32", weights="abstract", mesh=mesh)
    tokens = jax.ShapeDtypeStruct((2, length), jnp.int32)

    def step(model: Any, tokens: jax.Array, segments: jax.Array) -> Any:
        return nnx.value_and_grad(tm.loss)(model, tokens, None, None, segments, remat)

    return jax.jit(step).lower(model, tokens, tokens).compile().memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    length = parser.parse_args().length
    for remat in (False, True):
        whole, split = (temporary_bytes(LLAMA, {"data": 2, "sequence": n}, length, remat) for n in (1, 4))
        print(f"remat={remat}: {whole / 2**20:.0f} MiB, {split / 2**20:.0f} MiB split, {whole / split:.2f}x")


if __name__ == "__main__":
    main()
