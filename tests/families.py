"""Tiny random checkpoints that transformers writes and runs. An architecture joins the suite with one entry."""

# ruff: noqa: E501

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

VOCAB = 131
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 3.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
LATENT = {
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "num_key_value_heads": 4,
}
ROUTING = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
DEEPSEEK = LATENT | ROUTING | {"first_k_dense_replace": 1}
LLAMA4 = {
    "head_dim": 16,
    "intermediate_size_mlp": 128,
    "floor_scale": 5,
    "attn_scale": 0.4,
    "no_rope_layer_interval": 2,
}

# fmt: off
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "head_dim": 24, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", WINDOW | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", WINDOW | {"head_dim": 32, "num_key_value_heads": 1}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "deepseek": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": 32, "n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek-lite": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "norm_topk_prob": False, "rope_interleave": False, "attention_bias": True}),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 7, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}}),
    "llama4": ("llama4_text", LLAMA4 | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "attention_chunk_size": 10, "rope_parameters": LLAMA3}),
    "llama4-dense": ("llama4_text", LLAMA4 | {"moe_layers": [], "attention_chunk_size": None, "use_qk_norm": False}),
}
# fmt: on


def make_reference(model_type, settings, seed=0):
    """A float32 transformers model. Norms, biases and sinks are random too, or a dropped term would go unseen."""
    import torch
    import transformers

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight"):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(std=1.0 if name.endswith("sinks") else 0.12)
    return model


@functools.cache
def reference(name):
    return make_reference(*FAMILIES[name])


def scratch_folder(name):
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def checkpoint(name):
    """The family's folder. Shared between tests: copy it before changing it."""
    folder = scratch_folder(name)
    reference(name).save_pretrained(folder)
    return folder


def reference_logits(model, tokens, **inputs):
    import torch

    with torch.no_grad():
        inputs = {name: torch.tensor(np.asarray(value)) for name, value in inputs.items()}
        return model(torch.tensor(np.asarray(tokens)), use_cache=False, **inputs).logits.float().numpy()


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, shape)
