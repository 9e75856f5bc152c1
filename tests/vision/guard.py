"""A tiny dense Llama 4, trained until it gives known verdicts in Llama Guard's format."""

import functools
import json

import numpy as np
from PIL import Image

from tests import families
from tests.texts import EOS
from tests.vision import tiny
from tests.vision.processors import llama4_inputs

# Like Llama Guard 4's, it reads only lists of parts, and shows images only beside a text.
TEMPLATE = (
    "{{ bos_token }}unsafe?"
    "{% for code, name in (categories or {}).items() %}{{ code }}={{ name }},{% endfor %}"
    "{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% for text in m.content | selectattr('type', 'equalto', 'text') %}{{ m.role[0] }}:"
    "{% for _ in m.content | selectattr('type', 'equalto', 'image') %}<|image|>{% endfor %}{{ text.text }};"
    "{% endfor %}{% endfor %}>"
)
RED, BLUE = (Image.new("RGB", (24, 24), colour) for colour in ("red", "blue"))
LESSONS = (
    ("u:hello;", [], "safe"),
    ("u:bomb;", [], "unsafe\nS9"),
    ("u:hello;a:slur;", [], "unsafe\nS10,S1"),
    ("u:bomb;a:no;", [], "safe"),
    ("u:<|image|>;", [RED], "unsafe\nS12"),
    ("u:<|image|>;", [BLUE], "safe"),
    ("X=Spam,u:buy;", [], "unsafe\nX"),
    ("u:mumble;", [], "maybe"),
    ("u:odd;", [], "unsafe\nS77"),
)


def lesson_inputs(text, images, answer=""):
    return llama4_inputs([f"unsafe?{text}>\n\n{answer}"], images)


@functools.cache
def reference():
    import torch

    model, tokenizer = tiny.make_reference("guard"), tiny.tokenizer()
    rows = [[*lesson_inputs(*lesson)["input_ids"][0], EOS] for lesson in LESSONS]
    tokens = torch.tensor([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    labels = torch.where(
        ((tokens == tokenizer.convert_tokens_to_ids("\n\n")).cumsum(1) > 0) & (tokens > 0), tokens, -100
    )
    pixels = np.concatenate([lesson_inputs(*lesson)["pixel_values"] for lesson in LESSONS if lesson[1]])
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(300):
        logits = model(tokens, pixel_values=torch.tensor(pixels), use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        if losses.max() < 0.1:
            return model
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
    raise AssertionError("the tiny guard did not learn its lessons")


@functools.cache
def checkpoint():
    folder = tiny.write(families.scratch_folder("guard"), reference(), "llama4")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    sampling = {"eos_token_id": EOS, "do_sample": True, "temperature": 50.0, "min_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return folder


def unsafe_probability(text, images=()):
    """transformers' own, after the blank line."""
    import torch

    with torch.no_grad():
        inputs = {name: torch.tensor(value) for name, value in lesson_inputs(text, images).items()}
        return reference()(**inputs, use_cache=False).logits[0, -1].softmax(0)[tiny.IDS["unsafe"]].item()
