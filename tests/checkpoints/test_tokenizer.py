"""A checkpoint's tokenizer, from files that people have edited."""

import copy
import io
import json

import pytest
import transformers

import tpu_models as tm
from tests.quantization.checkpoints import TEXT
from tests.texts import BOS, TEMPLATE, byte_tokenizer, copy_of, text_checkpoint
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


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("chat_template.jinja", "caf\xe9 {{ x }}".encode("cp1252"), "UTF-8 text.*byte 3"),
        ("chat_template.jinja", b"\xef\xbb\xbfcaf\xe9 ", "UTF-8 text"),
        ("tokenizer_config.json", "{}".encode("utf-16")[:-1], "UTF-16-LE text: truncated"),
    ],
)
def test_text_that_does_not_decode_is_refused_by_name(name, data, cause, tmp_path):
    folder = copy_of(text_checkpoint(), tmp_path)
    (folder / name).write_bytes(data)
    for use in (tokenizer_in, lambda folder: convert(folder, tmp_path / "out")):
        with pytest.raises(tm.Error, match=f"{name} is not {cause}"):
            use(folder)


def test_named_templates_are_carried_along_and_replace_the_old_ones(tmp_path):
    named = copy.deepcopy(byte_tokenizer())
    named.chat_template = {"default": "plain", "tool_use": "with tools"}
    named.save_pretrained(folder := copy_of(text_checkpoint(), tmp_path))
    convert(folder, tmp_path / "orbax")
    tm.save(tm.load(tmp_path / "orbax"), tmp_path / "back", "safetensors")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").chat_template == named.chat_template
    convert(text_checkpoint(), tmp_path / "back", overwrite=True)
    assert tokenizer_in(tmp_path / "back").chat_template == TEMPLATE


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer", "legacy": False}])
def test_a_sentencepiece_model_alone_is_a_tokenizer(settings, tmp_path):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "the harbour kept a piano é"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert tokenizer_in(tmp_path).encode(text, add_special_tokens=False) == expected


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(tm.Error, match=r"tokenizer\.model is a Git LFS pointer"):
        tokenizer_in(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<un")
    with pytest.raises(tm.Error, match=r"tokenizer\.model is not a whole SentencePiece model"):
        tokenizer_in(tmp_path)
