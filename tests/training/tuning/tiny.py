"""A tiny model that reads text, and rows for it."""

import functools

import numpy as np
from flax import nnx

import tpu_models as tm
from tests.families import make_reference, scratch_folder
from tests.texts import BOS, EOS, byte_tokenizer

WORDS = ("herring", "a piano", "no", "the ferry at dawn", "tin", "salt and rope")
DEMONSTRATIONS = [{"prompt": f"Say {n}: ", "completion": word} for n, word in enumerate(WORDS)]
PAIRS = [{"prompt": f"Pick {n}: ", "chosen": word, "rejected": WORDS[n - 1]} for n, word in enumerate(WORDS)]
PROMPTS = [{"prompt": f"{word}?", "target": 40 * n} for n, word in enumerate(WORDS[:3])]


@functools.cache
def reference():
    sizes = {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS, "num_hidden_layers": 1}
    return make_reference("llama", sizes)


@functools.cache
def checkpoint():
    folder = scratch_folder("tuning")
    reference().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(adapters=True, **loading):
    """Its adapters have an effect, so that it differs from its reference."""
    model = tm.load(checkpoint(), **loading)
    if adapters:
        tm.add_lora(model, rank=4, targets=["q_proj", "down_proj"], alpha=6)
        random = np.random.default_rng(1)
        for layer in (model.layers[0].self_attn.q_proj, model.layers[0].mlp.down_proj):
            layer.lora.b[...] += random.normal(0, 0.1, layer.lora.b.shape).astype("f")
    return model


def weights(model):
    state = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(variable[...]) for path, variable in state}


def nearness(completion_ids, target, **_):
    return [-abs(np.mean(ids) - wanted) / 100 for ids, wanted in zip(completion_ids, target, strict=True)]


def losses(run):
    return [entry["loss"] for entry in run.history]
