import io
import sys

import pytest

from quantization.text import read_text
from tpu_models.cli.prompt_files import read_stdin
from weight_mapping.errors import ConfigError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_and_stdin_are_read_as_windows_saves_them(encoding, tmp_path, monkeypatch):
    data = "é\r\nb".encode(encoding)
    (tmp_path / "text").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_text(tmp_path / "text", 99) == read_stdin() == "é\nb"


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"caf\xe9", "text is not UTF-8 text.*at byte 3"), (b"ab\0\0c", "NUL"), (b"x" * 10, "limit of 9 bytes")],
)
def test_other_contents_are_refused(data, message, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_text(tmp_path / "text", 9)


@pytest.mark.parametrize(
    ("path", "message"),
    [("~no-such-user/text", "No such file"), ("a\0", "by its path"), (["text"], "by its path")],
)
def test_a_bad_path_is_refused(path, message):
    with pytest.raises(ConfigError, match=message):
        read_text(path, 9)
