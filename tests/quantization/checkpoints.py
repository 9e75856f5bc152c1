"""Tiny checkpoints in the published formats, and transformers holding their decoded weights."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import families
from tests.quantization.published import FORMATS
from weight_mapping import safetensors
from weight_mapping.tensor import InMemory

TEXT = """The harbour master kept a ledger of every boat that left before dawn. Some came back with herring,
some with nothing but wet rope and a story, and one, in the spring of a cold year, with a piano.
Nobody could say how it had stayed afloat, or why it was still in tune when they dragged it up the slip.
"""


def publish(family, kind, folder):
    """Write the family's checkpoint in that format. Returns its folder and the reference model."""
    import transformers

    settings, write = FORMATS[kind]
    rng, stored = np.random.default_rng(0), {}
    floats = load_file(families.checkpoint(family) / "model.safetensors")
    for name, tensor in floats.items():
        fused = tensor.ndim == 3
        if (fused and kind == "mxfp4") or ("_proj" in name and name.endswith(".weight") and kind != "mxfp4"):
            parts, floats[name] = write(rng, name, tensor.shape)
        elif fused and family == "llama4":
            parts, floats[name] = _per_expert(write, rng, name, tensor.shape)
        else:
            parts = {name: tensor}
        stored |= parts
    quantized, decoded = (
        shutil.copytree(families.checkpoint(family), folder / n) for n in ("quantized", "decoded")
    )
    save_file(
        {name: np.ascontiguousarray(value) for name, value in floats.items()}, decoded / "model.safetensors"
    )
    with (quantized / "model.safetensors").open("wb") as file:
        file.writelines(safetensors.encode({name: InMemory(value) for name, value in stored.items()}))
    config = json.loads((quantized / "config.json").read_text()) | {"quantization_config": settings}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, transformers.AutoModelForCausalLM.from_pretrained(decoded, attn_implementation="eager")


def _per_expert(write, rng, name, shape):
    """Quantized Llama 4 stores each expert's projections apart, where the float model fuses them."""
    prefix, _, fused = name.rpartition(".")
    projections = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
    stored, experts = {}, []
    for expert in range(shape[0]):
        each = (shape[2] // len(projections), shape[1])
        written = [write(rng, f"{prefix}.{expert}.{projection}.weight", each) for projection in projections]
        for parts, _ in written:
            stored |= parts
        experts.append(np.concatenate([values for _, values in written]).T)
    return stored, np.stack(experts)


def with_tokenizer(family, folder):
    """A copy of the family's checkpoint, whose tokens are ASCII codes."""
    import tokenizers

    shutil.copytree(families.checkpoint(family), folder)
    vocabulary = {chr(code): code for code in range(128)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder
