import json

import pytest

from tpu_models.cli.prompt_files import read_prompts
from weight_mapping.errors import InputError

CONVERSATION = [{"role": "user", "content": "b"}]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_file_may_hold_a_list(indent, tmp_path):
    (file := tmp_path / "prompts.json").write_text(
        json.dumps(["a", {"messages": CONVERSATION}], indent=indent)
    )
    assert read_prompts(str(file)) == ["a", CONVERSATION]


def test_a_text_file_may_begin_with_a_bracket(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("[INST] a\n")
    assert read_prompts(str(file)) == ["[INST] a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("[]", "has no prompts"), ('["a", 3]', r"entry 2\) must be"), ('["a",', "line 1 is not valid JSON")],
)
def test_a_bad_list_is_named(text, message, tmp_path):
    (file := tmp_path / "prompts.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(str(file))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("formatted.jsonl", '{\n  "prompt": "Tea, or coffee?"\n}\n{\n  "prompt": "Why?"\n}\n'),
        ("excel.csv", '\ufeffPrompt,Note\r\n"Tea, or coffee?",\r\nWhy?,checked\r\n,\r\n'),
        ("declared.csv", "sep=;\nid;prompt\n1;Tea, or coffee?\n2;Why?\n"),
        ("typed.csv", 'id, prompt\n1, "Tea, or coffee?"\n  \n2, Why?\n'),
        ("no header.csv", "Tea, or coffee?\nWhy?\n"),
    ],
)
def test_a_file_as_editors_and_spreadsheets_save_it(name, text, tmp_path):
    (file := tmp_path / name).write_bytes(text.encode())
    assert read_prompts(str(file)) == ["Tea, or coffee?", "Why?"]
