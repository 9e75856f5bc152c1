"""A checkpoint's tokenizer, from files that people have edited."""

import json

import pytest

from tests.texts import BOS, copy_of, text_checkpoint
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.tokenizer import tokenizer_in

EDITED = ("config.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture(params=["utf-8-sig", "utf-16"])
def edited(request, tmp_path):
    folder = copy_of(text_checkpoint(), tmp_path)
    for name in EDITED:
        (folder / name).write_text((folder / name).read_text(), request.param, newline="\r\n")
    return folder


def test_a_byte_order_mark_neither_stops_the_tokenizer_nor_reaches_a_prompt(edited):
    found = tokenizer_in(edited).apply_chat_template([{"role": "user", "content": "é"}])
    assert found["input_ids"] == [BOS, *"user:é;".encode()]


def test_a_conversion_writes_what_transformers_reads(edited, tmp_path):
    convert(edited, tmp_path / "out", format="safetensors")
    written, original = (
        [(folder / name).read_text("utf-8") for name in EDITED]
        for folder in (tmp_path / "out", text_checkpoint())
    )
    assert written == original and json.loads(written[0])["vocab_size"] == 258
