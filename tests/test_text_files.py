import pytest

from tpu_models.text_files import csv_rows
from weight_mapping.errors import InputError


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("prompt,completion\nThe sky is, blue\n", {"prompt": "The sky is", "completion": " blue"}),
        ("prompt, completion\nThe sky is, blue\n", {"prompt": "The sky is", "completion": "blue"}),
        ("Prompt;Answer\nHalf of 3?;1,5\n", {"prompt": "Half of 3?", "Answer": "1,5"}),
        ("input_ids\tassistant_masks\n[5, 6]\t[0, 1]\n", {"input_ids": [5, 6], "assistant_masks": [0, 1]}),
    ],
)
def test_a_table_gives_what_its_writer_meant(text, row):
    assert list(csv_rows(text, "data.csv")) == [("data.csv, line 2", row)]


def test_a_conversation_that_pandas_wrote_is_not_taken_for_text():
    with pytest.raises(InputError, match=r"line 3: `prompt` is not valid JSON.*json\.dumps"):
        list(csv_rows("sep=,\nprompt\n\"[{'role': 'user', 'content': 'Hi'}]\"\n", "data.csv"))
