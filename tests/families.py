"""Tiny random checkpoints that transformers writes and runs. An architecture joins the suite with one entry."""

# ruff: noqa: E501

import atexit
import copy
import functools
import re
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
GEMMA = {"head_dim": 16, "sliding_window": 7, "final_logit_softcapping": 4.0}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 11,
    "attn_logit_softcapping": 0.5,
    "sliding_window_pattern": 2,
    "rope_scaling": LINEAR,
    "rope_local_base_freq": 50.0,
}
GEMMA4 = GEMMA | {"global_head_dim": 32, "pad_token_id": 0, "vocab_size_per_layer_input": VOCAB}
GEMMA4_SHARED = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
GEMMA4_MOE = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [1.2, 2.0, 3.5, 5.0, 7.0, 9.0]}
PHI3 = {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE | {"rope_type": "longrope"}}
DELTA = {
    "head_dim": 32,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
# With few heads, many of the indexer's scores would be exactly zero, and ties may go either way.
INDEXED = DEEPSEEK | {"q_lora_rank": 32, "index_topk": 9, "index_n_heads": 16, "index_head_dim": 16}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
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
    "gemma4": ("gemma4_text", GEMMA4_SHARED),
}
THOROUGH = tuple(FAMILIES)
"""The costliest suites take only these. The families that follow add no kind of layer that those suites probe."""
FAMILIES |= {
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma3": ("gemma3_text", GEMMA3),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3": ("phi3", PHI3 | {"original_max_position_embeddings": 64, "sliding_window": 22}),
    "glm4-moe": ("glm4_moe", ROUTING | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED_EXPERT | {"linear_conv_kernel_dim": 3}),
    "qwen3-next": ("qwen3_next", DELTA | SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "deepseek-v3.2": ("deepseek_v32", INDEXED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "glm5": ("glm_moe_dsa", INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
}
# fmt: on


def make_reference(model_type, settings, seed=0):
    """A float32 transformers model. Norms, biases and sinks are random too, or a dropped term would go unseen."""
    import torch
    import transformers

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(COMMON | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    return randomized(model)


def randomized(model):
    for name, tensor in model.state_dict().items():
        if re.search(r"(norm(_\d)?|ln_\w)\.weight$|scale$|layer_scalar$", name):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(std=1.0 if name.endswith("sinks") else 0.12)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor *= 0.25  # Nothing else scales its scores, and one ulp of input would move logits by 1e-4.
        if hasattr(model.config, "linear_key_head_dim"):
            adjust_hybrid(name, tensor)
    return model


def adjust_hybrid(name, tensor):
    if name.endswith("A_log"):
        tensor.uniform_(-6, 1)  # Heads that all forget within a few tokens would hide a lost state.
    elif name.endswith("conv1d.weight"):
        tensor *= 4
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        tensor -= 1  # These norms add one.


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
