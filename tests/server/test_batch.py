"""`tpu-models batch` in one process."""

import fcntl
import json
import random
import subprocess
import sys
from unittest import mock

import openai
import pytest

import tpu_models as tm
from tests.server.batches import line, rows_of, run_batch
from tests.server.servers import FLAGS, HI, greedy, text_llm, text_of, until
from tests.texts import BOS, text_checkpoint
from tpu_models.server.batch.requests import Parser


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("".join(map(line, range(4))))
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new" / "out.jsonl"


def names(path):
    return sorted(str(row["custom_id"]) for row in rows_of(path))


def test_each_route_answers_in_openais_shape(source, target, caplog):
    chat = line(1, "/v1/chat/completions", model="gpt-4o", messages=HI, max_tokens=2)
    response = line(2, "/v1/responses", input="Hi", max_output_tokens=2, temperature=0)
    source.write_text(line(0) + chat + response)
    run_batch(source, target)
    rows = {row["custom_id"]: row for row in rows_of(target)}
    assert all(row["error"] is None and row["response"]["status_code"] == 200 for row in rows.values())
    first, second, third = (rows[f"r{n}"]["response"]["body"] for n in range(3))
    assert first["choices"][0]["text"] == text_of(greedy([BOS, *b"ab0"], 3))
    assert openai.types.chat.ChatCompletion.model_validate(second).model == "tiny"
    assert third["usage"]["output_tokens"] == 2
    assert "names the model 'gpt-4o'" in caplog.text


def test_a_bad_line_gets_an_error_of_its_own_and_only_once(source, target):
    lines = {
        b"{cut": (None, "invalid_json_line"),
        b"[" * 3000: (None, "invalid_json_line"),
        b"[]": (None, "missing_required_parameter"),
        b"x" * 9000: (None, "too_large"),
        line(5, "/v1/files").encode(): ("r5", "invalid_url"),
        line(6, prompt="a", stream=True).encode(): ("r6", "invalid_request"),
        line(7, prompt="a" * 200).encode(): ("r7", "context_length_exceeded"),
        line(8, prompt="a", model="other").encode(): ("r8", "model_not_found"),
        line(9, prompt="@").encode().replace(b"@", b"\xe9"): ("r9", "invalid_json_line"),
        line(10).encode(): ("r10", None),
        line(10, prompt="b").encode(): (None, "duplicate_custom_id"),
    }
    source.write_bytes(b"".join(text.strip() + b"\n" for text in lines))
    assert run_batch(source, target, any_model=False, max_body_bytes=4000)
    errors = {row["error"]["line"]: row for row in rows_of(target) if row["error"]}
    found = {number: (row["custom_id"], row["error"]["code"]) for number, row in errors.items()}
    assert found == {number: each for number, each in enumerate(lines.values(), 1) if each[1]}
    assert errors[7]["response"]["status_code"] == 400 and len(rows_of(target)) == len(lines)
    before = target.read_bytes()
    assert not run_batch(source, target, any_model=False, max_body_bytes=4000)
    assert target.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_people_save_them(source, encoding):
    text = line(0, prompt="@").replace("@", "Tromsø\u2028") + "\n" + line(1).strip()
    source.write_text(text, encoding, newline="\r\n")
    first, second = Parser(1000, None).read(source)
    assert json.loads(first.body) == {"prompt": "Tromsø\u2028"} and (second.line, second.fault) == (3, None)


def test_an_output_that_is_cut_anywhere_is_completed(source, target):
    run_batch(source, target)
    whole = target.read_bytes()
    first = whole.index(b"\n")
    for cut in (2, first, first + 1, *random.Random(0).sample(range(len(whole)), 4)):
        target.write_bytes(whole[:cut])
        run_batch(source, target)
        assert names(target) == ["r0", "r1", "r2", "r3"]
        assert target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut + 1) + 1])


def test_mended_lines_replace_their_errors_and_a_changed_request_is_refused(source, target):
    source.write_text(line(0) + "{cut\n" + line(2, "/v2") + line(3, prompt="a", model="other"))
    run_batch(source, target, any_model=False)
    source.write_text(line(0) + line(1) + line(2) + line(3, prompt="a", model="other", max_tokens=1))
    run_batch(source, target, any_model=False)
    assert [row["custom_id"] for row in rows_of(target) if row["error"]] == ["r3"]
    run_batch(source, target, retry_failed=True)
    assert names(target) == ["r0", "r1", "r2", "r3"] and not any(row["error"] for row in rows_of(target))
    before = target.read_bytes()
    source.write_text(line(0, prompt="another"))
    with pytest.raises(tm.Error, match="answers another request"):
        run_batch(source, target)
    assert target.read_bytes() == before


def test_an_output_of_version_1_is_recognized(source, tmp_path):
    source.write_text(line(0))
    (target := tmp_path / "out.jsonl").write_text(
        '{"id":"batch_req_v1_9cc896e7c85eb3755fe779db44f6e1ee","custom_id":"r0","response":{},"error":null}\n'
    )
    assert not run_batch(source, target)


def test_files_that_are_not_ours_are_left_alone(source, tmp_path):
    (link := tmp_path / "link").symlink_to(source)
    (notes := tmp_path / "notes").write_text("Mine")
    for given, target, message in [
        (source, link, "is the input"),
        (source, notes, "no answer of a batch"),
        (source, tmp_path, "must be a file"),
        (tmp_path / "absent", notes, "There is no file"),
    ]:
        with pytest.raises(tm.Error, match=message):
            run_batch(given, target)
    with notes.open() as held, pytest.raises(tm.Error, match="Another run"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run_batch(source, notes)
    assert notes.read_text() == "Mine" and len(rows_of(source)) == 4


def test_a_failed_engine_leaves_its_requests_for_the_next_run(source, target):
    with (
        mock.patch.object(text_llm().engine, "add", side_effect=MemoryError),
        pytest.raises(RuntimeError, match="engine has failed"),
    ):
        run_batch(source, target)
    assert not rows_of(target)


@pytest.mark.slow
def test_after_a_kill_the_command_answers_each_request_once(source, target):
    source.write_text("".join(map(line, range(1500))))
    command = [sys.executable, "-m", "tpu_models", "batch", text_checkpoint(), *FLAGS]
    command += ["--input", source, "--output", target]
    with subprocess.Popen(command) as process:
        until(lambda: target.exists() and target.stat().st_size > 10_000, 120)
        process.kill()
    kept = target.read_bytes().rpartition(b"\n")[0]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert kept.count(b"\n") < 1400 and "answers already" in done.stderr
    assert target.read_bytes().startswith(kept) and names(target) == sorted(f"r{n}" for n in range(1500))
