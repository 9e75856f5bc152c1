"""Tiny vision models that transformers writes and runs, with a byte tokenizer and preprocessor settings."""

import copy
import functools
import json

import numpy as np
from PIL import Image

from tests import families
from tests.texts import BOS, EOS, byte_tokenizer

SPECIALS = (
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|image|>", "<|patch|>"),
    *("<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>"),
)
WORDS = ("unsafe", "safe", "\n\n")
LATER = ("<image>",)
"""The last token of the tiny vocabulary."""
IDS = {name: 258 + number for number, name in enumerate(SPECIALS + WORDS + LATER)}
TEXT = families.COMMON | {
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

# Windows are 3 tokens wide, so most images end in partial ones.
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 44, "num_heads": 4, "out_hidden_size": 64}
QWEN_TOWER |= {"patch_size": 4, "window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
LLAMA_TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_TOWER |= {"image_size": 24, "patch_size": 4, "rope_parameters": {"rope_theta": 50.0}}
LLAMA_TOWER |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 48)
LLAMA_IDS = {"boi_token_index": IDS["<|image_start|>"], "eoi_token_index": IDS["<|image_end|>"]}
LLAMA_IDS |= {"image_token_index": IDS["<|patch|>"], "vision_config": LLAMA_TOWER}

QWEN3_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 44, "num_heads": 4, "out_hidden_size": 64}
QWEN3_TOWER |= {"patch_size": 4, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
QWEN3 = {
    "vision_config": QWEN3_TOWER,
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
}
QWEN3_TEXT = TEXT | {"head_dim": 16, "rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}}
SIGLIP = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 4}
SIGLIP |= {"image_size": 32, "patch_size": 4}

QWEN35_TOWER = {key: value for key, value in QWEN3_TOWER.items() if "deepstack" not in key}
QWEN35_TEXT = TEXT | families.DELTA | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1]}}

CONFIGS = {
    "qwen3.5": QWEN3 | {"model_type": "qwen3_5", "text_config": QWEN35_TEXT, "vision_config": QWEN35_TOWER},
    "qwen3": QWEN3 | {"model_type": "qwen3_vl", "text_config": QWEN3_TEXT},
    "qwen3-moe": QWEN3
    | {
        "model_type": "qwen3_vl_moe",
        "text_config": QWEN3_TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    },
    "smolvlm": {
        "model_type": "idefics3",
        "text_config": TEXT | {"model_type": "llama", "pad_token_id": 0},
        "vision_config": SIGLIP,
        "image_token_id": IDS["<image>"],
        "scale_factor": 4,
        "pad_token_id": 0,
    },
    "qwen": {
        "model_type": "qwen2_5_vl",
        "text_config": TEXT | {"rope_parameters": MROPE},
        "vision_config": QWEN_TOWER,
        "image_token_id": IDS["<|image_pad|>"],
        "video_token_id": IDS["<|video_pad|>"],
    },
    "llama4": LLAMA_IDS | {"model_type": "llama4", "text_config": TEXT | families.FAMILIES["llama4"][1]},
    "guard": LLAMA_IDS | {"model_type": "llama4", "text_config": TEXT | families.FAMILIES["llama4-dense"][1]},
}
PREPROCESSORS = {
    "qwen": {
        "patch_size": 4,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "min_pixels": 256,
        "max_pixels": 8000,
    },
    "llama4": {"size": {"height": 24, "width": 24}, "max_patches": 6},
}
PREPROCESSORS["smolvlm"] = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 32}}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PREPROCESSORS["qwen3"] = PREPROCESSORS["qwen3-moe"] = PREPROCESSORS["qwen"] | HALVES
IMAGE = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "llama4": "<|image|>"}
IMAGE |= {"qwen3": IMAGE["qwen"], "qwen3-moe": IMAGE["qwen"], "smolvlm": "<image>"}
IMAGE["qwen3.5"] = IMAGE["qwen"]
PREPROCESSORS["qwen3.5"] = PREPROCESSORS["qwen3"]
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def template(image):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for p in m.content %}}{{{{ {{'image': '{image}', 'video': '{VIDEO}'}}.get(p.type, p.text) }}}}"
        "{% endfor %}{% endif %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


@functools.cache
def tokenizer():
    made = copy.deepcopy(byte_tokenizer())
    made.add_tokens(list(SPECIALS), special_tokens=True)
    made.add_tokens(list(WORDS))
    made.add_tokens(list(LATER), special_tokens=True)
    assert made.convert_tokens_to_ids(list(IDS)) == list(IDS.values())
    return made


def make_reference(name):
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for key, tensor in model.float().eval().state_dict().items():
        if key.endswith("weight") and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(std=0.12)
        if name == "qwen3.5" and "language_model" in key:
            families.adjust_hybrid(key, tensor)
    return model


reference = functools.cache(make_reference)


def write(folder, model, name):
    """As Qwen publishes them, the processor's template lies beside the tokenizer's text-only one."""
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder, save_jinja_files=False)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template(IMAGE[name])}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSORS[name]))
    return folder


@functools.cache
def checkpoint(name):
    """Shared between tests: copy it before changing it."""
    return write(families.scratch_folder(name), reference(name), name)


def picture(height, width, seed=0):
    """Smooth, like a photograph, and different everywhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def clip(frames, height, width):
    return np.stack([picture(height, width, seed) for seed in range(100, 100 + frames)])


def reference_logits(name, inputs):
    import torch

    model = reference(name)
    if name.startswith("qwen"):
        model.model.rope_deltas = None  # It remembers them from the call before.
    with torch.no_grad():
        return model(
            **{key: torch.tensor(np.asarray(x)) for key, x in inputs.items()}, use_cache=False
        ).logits.numpy()
