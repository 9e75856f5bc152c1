"""Files as people save them, the tokens that count, and rows that are refused."""

import copy
import json

import numpy as np
import pyarrow.parquet
import pytest

import tpu_models as tm
from tests.texts import TEMPLATE, byte_tokenizer
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.training.tuning.batches import Work, micro_batches
from tpu_models.training.tuning.examples import Encoder, Labelled
from tpu_models.training.tuning.rows import read_rows

ROWS = [{"prompt": 'Café, "au lait"?\n', "completion": "Oui;\u2028bien"}, {"prompt": "b", "completion": "4"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS)
CSV = 'prompt,completion\r\n"Café, ""au lait""?\r\n","Oui;\u2028bien"\r\nb,4\r\n,\r\n'
CHAT = [
    {"role": "system", "content": "Yes"},
    {"role": "user", "content": "Say Yes"},
    {"role": "assistant", "content": "<think>hm</think>Yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "<think>so</think>No"},
]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ BODY }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
PLAIN = CHATML.replace("BODY", "m.content")
BOTH = "<think>hm</think>Yes</s><think>so</think>No</s>"


def encoder(template=PLAIN, max_length=999):
    tokenizer = Tokenizer(None)
    tokenizer.exists = True
    tokenizer.loaded = copy.copy(byte_tokenizer())
    tokenizer.loaded.chat_template = template
    return Encoder(tokenizer, 258, max_length)


def counted(sequences):
    return [byte_tokenizer().decode(each.labels[1:][each.labels[1:] >= 0]) for each in sequences]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.jsonl", LINES, "utf-8-sig"),
        ("a.JSONL", LINES.strip(), "utf-16"),
        ("a.json", LINES, "utf-8"),
        ("a.json", json.dumps(ROWS, indent=2), "utf-8-sig"),
        ("a.csv", CSV, "utf-8-sig"),
        ("a.csv", 'prompt;completion;\r"Café, ""au lait""?\n";"Oui;\u2028bien";\rb;4;', "utf-8"),
        ("a.tsv", 'prompt\tcompletion\n"Café, ""au lait""?\n"\tOui;\u2028bien\nb\t4', "utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [row for _, row in read_rows(tmp_path / name, "data")] == ROWS


def test_conversations_in_parquet_and_csv(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": CHAT}]), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text('messages\n"' + json.dumps(CHAT).replace('"', '""') + '"')
    for name in ("a.parquet", "a.csv"):
        assert counted(*encoder().demonstrations(str(tmp_path / name), "data")) == [BOTH]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: It needs .* has txt"),
        ("a.jsonl", '{"text": "a"}\n7', "line 2 must be an object"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .* Unicode"),
        ("a.jsonl", '{"input_ids": [1, 258]}', "line 1: `input_ids` holds 258"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 `input_ids` and 1 `labels`"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, -100]}', "None of its tokens counts"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: .*`assistant`"),
        ("a.jsonl", '{"prompt": "a", "completion": 4}', "line 1: `completion` must be text"),
        ("a.json", '[\n{"text": "a"},\n{"text": ""}\n]', r"line 3 \(entry 2\): `text` must be text"),
        ("a.csv", 'text\n"a\nb"\nc,d', "line 4 has 2 cells"),
        ("a.csv", 'text\na\n"b', "line 3 is not valid CSV"),
        ("a.csv", "text\n", "has no rows"),
        ("a.parquet", "text", "as Parquet"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(tm.Error, match=message):
        encoder().demonstrations(tmp_path / name, "data")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, [BOTH]),
        (PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"), [BOTH]),
        (TEMPLATE, [BOTH.replace("</s>", ";")]),
        (PLAIN.replace("add_generation_prompt", "true"), [BOTH]),
        (
            CHATML.replace("BODY", "m.content if loop.last else m.content.split('</think>')[-1]"),
            ["Yes</s><think>so</think>No</s>"],
        ),
        ("{{ (messages | length + 1) // 2 > 2 or messages | length > 3 }}" + PLAIN, None),
    ],
    ids=["plain", "marked", "no end token", "always prompts", "drops thinking", "rewrites its start"],
)
def test_only_the_assistant_counts(template, expected):
    (found,) = encoder(template).demonstrations([{"messages": CHAT}], "data")
    assert counted(found) == (expected or ["<think>hm</think>Yes</s>", "<think>so</think>No</s>"])
    assert byte_tokenizer().decode(found[-1].input_ids) == byte_tokenizer().apply_chat_template(
        CHAT, chat_template=template, tokenize=False
    )


def test_a_turn_without_an_end_token_ends_with_the_next_role():
    opening = "{{ '</s>' if m.role == 'user' else '<s>' }}"
    template = (
        "{% for m in messages %}" + opening + "{{ m.content }}{% endfor %}{{ '<s>' * add_generation_prompt }}"
    )
    assert counted(*encoder(template).demonstrations([{"messages": CHAT}], "data")) == [BOTH]


def test_a_call_that_the_template_drops_is_refused():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]}
    with pytest.raises(tm.Error, match="leaves out the call of `weather`"):
        encoder().demonstrations([{"messages": [CHAT[1], call]}], "data")


def test_the_other_shapes():
    rows = [
        {"prompt": CHAT[:4], "completion": CHAT[4:]},
        {"prompt": "a", "completion": "b</s>", "text": None},
        {"text": "ab"},
        {"input_ids": np.array([97, 98, 99]), "labels": [-100, -100, 99]},
    ]
    found = [counted(each) for each in encoder().demonstrations(rows, "data")]
    assert found == [["<think>so</think>No</s>"], ["b</s>"], ["ab</s>"], ["c"]]
    other = [*CHAT[:4], {"role": "assistant", "content": "Hm"}]
    rows = [{"chosen": CHAT, "rejected": other}, {"chosen": "It is red", "rejected": "It is blue"}]
    found = [counted(each) for each in encoder().pairs(rows, "data")]
    assert found == [["<think>so</think>No</s>", "Hm</s>"], [" red</s>", " blue</s>"]]


def test_long_rows_are_cut_or_left_out_with_a_warning(caplog):
    rows = [{"prompt": "a", "completion": "bcdef"}, {"prompt": "abcdef", "completion": "g"}]
    assert [counted(each) for each in encoder(max_length=4).demonstrations(rows, "data")] == [["bc"]]
    assert "ends. The first is data[0]" in caplog.text and "time. The first is data[1]" in caplog.text
    with pytest.raises(tm.Error, match="No row has an answer"):
        encoder(max_length=4).demonstrations(rows[1:], "data")


def test_every_token_is_packed_once_and_pairs_stay_together():
    units = [[Labelled.of([n] * (1 + n % 5), []), Labelled.of([n] * 2, [])] for n in range(1, 12)]
    batches = list(micro_batches(Work(units, 1), (2, 8)))
    assert {batch["input_ids"].shape for batch in batches} == {(2, 8)}
    for number, unit in enumerate(units):
        (batch,) = [batch for batch in batches if (batch["segment_ids"] // 2 == number).any()]
        for side, each in enumerate(unit):
            assert list(batch["input_ids"][batch["segment_ids"] == 2 * number + side]) == list(each.input_ids)
