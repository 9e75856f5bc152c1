"""The models and files that examples name, made small in the folder where they run.

A folder wins over a hub id of the same name, so `Qwen/Qwen3-8B` there is a tiny random Qwen3.
"""

import functools
import json
import re
import shutil

from tests import families
from tests.quantization.checkpoints import TEXT
from tests.texts import BOS, EOS, byte_tokenizer
from tests.vision import guard, tiny

_HUB_ID = re.compile(r"\b(?:Qwen|meta-llama|openai|deepseek-ai)/\w[\w.-]*\w")
_FILE = re.compile(r"""(?<![^\s"'=])[\w-]+\.(txt|jsonl|png|jpg|mp4)\b""")
_FAMILIES = {
    "Guard": "guard",
    "-VL": "vision",
    "Llama-4": "llama4",
    r"Qwen3-\w+-A\d": "qwen3-moe",
    "Qwen3": "qwen3",
    "Qwen": "qwen2",
    "DeepSeek": "deepseek",
    "gpt-oss": "gpt-oss",
    "Llama": "llama",
}
_CONTEXT = 4096


def provide(text, folder):
    """Make what this text names, unless an earlier example has."""
    for name in _HUB_ID.findall(text):
        family = next((family for word, family in _FAMILIES.items() if re.search(word, name)), None)
        if family and not (folder / name).exists():
            shutil.copytree(_checkpoint(family), folder / name)
    for found in _FILE.finditer(text):
        if not (file := folder / found[0]).exists():
            _write(file)


def _write(file):
    match file.suffix:
        case ".txt":  # Its lines serve as prose, as prompts and as categories.
            file.write_text(TEXT)
        case ".jsonl":
            lines = ({"messages": [{"role": "user", "content": line}]} for line in TEXT.splitlines())
            file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        case ".mp4":
            from tests.media.test_video import film

            file.write_bytes(film(4, 2))
        case _:
            tiny.picture(24, 24).save(file)


@functools.cache
def _checkpoint(family):
    folder = families.scratch_folder(family)
    if family == "vision":
        return tiny.checkpoint("qwen")
    if family == "guard":
        tiny.write(folder, _always_safe(), "llama4")
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": guard.TEMPLATE}))
        return folder
    model_type, settings = families.FAMILIES[family]
    sizes = {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": _CONTEXT}
    families.make_reference(model_type, settings | sizes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def _always_safe():
    """Its layers add nothing, so each token alone decides the next: `safe`, and after that the end."""
    model, safe = tiny.make_reference("guard"), tiny.IDS["safe"]
    decoder = model.language_model
    for name, tensor in decoder.state_dict().items():
        tensor.fill_(name.endswith("norm.weight"))
    embedding, head = decoder.model.embed_tokens.weight.data, decoder.lm_head.weight.data
    embedding[:, 0], embedding[safe, 0], embedding[safe, 1] = 1, 0, 1
    head[safe, 0] = head[EOS, 1] = 1
    return model
