"""Reading and writing Hugging Face folders with torch and the safetensors library, apart from our readers."""

import json
import re
import shutil

import jax
import numpy as np
import torch
from flax import nnx
from safetensors.torch import load_file, save_file

from tests import families
from tests.quantization.published import FORMATS


def tensors_of(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def variant(family, folder, change=None, **settings):
    """A copy of a family's checkpoint, with other tensors or settings."""
    source = families.checkpoint(family)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(source) | settings))
    if change:
        save_file(change(tensors_of(source)), folder / "model.safetensors", {"format": "pt"})
    return folder


def in_dtype(dtype):
    """As models are published: the router's bias stays in float32."""
    return lambda tensors: {n: t if "e_score" in n else t.to(dtype) for n, t in tensors.items()}


def with_mtp(tensors):
    """DeepSeek's extra layer: a whole one, and a few tensors of its own."""
    layer = {name.replace("layers.1.", "layers.2."): -t for name, t in tensors.items() if "layers.1." in name}
    return tensors | layer | {"model.layers.2.enorm.weight": torch.rand(64)}


def quantized(family, folder, format, pattern=r".*_proj(_with_mqa)?\.weight", before=dict, **settings):
    """A bfloat16 checkpoint whose matrices hold random codes in a published format."""
    config, write = FORMATS[format]
    rng = np.random.default_rng(0)

    def change(tensors):
        tensors = in_dtype(torch.bfloat16)(before(tensors))
        for name in [name for name in tensors if re.fullmatch(pattern, name)]:
            for key, value in write(rng, name, tuple(tensors.pop(name).shape))[0].items():
                raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
                tensors[key] = raw.view(getattr(torch, value.dtype.name)).reshape(value.shape)
        return tensors

    return variant(family, folder, change, quantization_config=config, dtype="bfloat16", **settings)


def bits_of(folder):
    return {
        name: (t.dtype, tuple(t.shape), t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors_of(folder).items()
    }


def state_of(model):
    """Everything that decides what a model computes."""
    leaves = jax.tree.leaves_with_path(nnx.state(model))
    state = {jax.tree_util.keystr(path): (x.dtype, x.shape, np.asarray(x).tobytes()) for path, x in leaves}
    return state | {path: m.activations for path, m in nnx.iter_modules(model) if hasattr(m, "activations")}


def differences(first, second):
    return sorted(str(key) for key in first.keys() | second.keys() if first.get(key, 0) != second.get(key, 1))
