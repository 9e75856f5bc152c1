"""The sizes of published models, with no more of their configs than decides a plan."""

import json

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
_FIELDS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)


def _sizes(*values, **others):
    return dict(zip(_FIELDS, values, strict=True)) | others


CONFIGS = {
    "llama2-7b": _sizes("llama", 32, 4096, 11008, 32, 32, 32000, 4096),
    "llama-1b": _sizes("llama", 16, 2048, 8192, 32, 8, 128256, 131072),
    "llama-8b": _sizes("llama", 32, 4096, 14336, 32, 8, 128256, 131072),
    "llama-70b": _sizes("llama", 80, 8192, 28672, 64, 8, 128256, 131072),
    "qwen2-7b": _sizes("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768),
    "qwen3-8b": _sizes("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960),
    "qwen3-30b": _sizes(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, head_dim=128, quantization_config=FP8
    ),
    "gpt-oss-120b": _sizes("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072, quantization_config=MXFP4),
    "scout": _sizes("llama4_text", 48, 5120, 8192, 40, 8, 202048, 262144, no_rope_layer_interval=2),
    "r1": _sizes(
        "deepseek_v3",
        61,
        7168,
        18432,
        128,
        128,
        129280,
        163840,
        first_k_dense_replace=1,
        quantization_config=FP8,
    ),
}
CONFIGS["kimi-k2"] = CONFIGS["r1"] | {
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
}


def write(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return folder
