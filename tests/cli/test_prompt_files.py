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
    [("[]", "has no prompts"), ('["a", 3]', "entry 2 must be"), ('["a",', "not a JSON list")],
)
def test_a_bad_list_is_named(text, message, tmp_path):
    (file := tmp_path / "prompts.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(str(file))
