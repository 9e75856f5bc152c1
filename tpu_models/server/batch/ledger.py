"""What is answered and what is still to do. It lies in temporary files, so that memory stays level."""

import hashlib
import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from tpu_models.server.batch.output import Output
from tpu_models.server.batch.requests import ID_PREFIX, Request
from weight_mapping.errors import InputError

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -512;
CREATE TABLE answers (key BLOB PRIMARY KEY, place INTEGER, id TEXT, failed INTEGER) WITHOUT ROWID;
CREATE TABLE requests (key BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;
CREATE TABLE dropped (place INTEGER PRIMARY KEY);
"""


class Spool:
    """Requests in a file without a name, which even a kill does not leave behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        self._file.seek(0)
        return (Request(*json.loads(line)) for line in self._file)

    def append(self, request: Request) -> None:
        self._file.write(json.dumps(request).encode() + b"\n")
        self._count += 1

    def close(self) -> None:
        self._file.close()


class Ledger:
    def __init__(self, retry_failed: bool) -> None:
        self.pending = Spool()
        self.faulty = Spool()
        """Lines whose error is still to be written."""
        self.answered = 0
        self.failed = 0
        """Both count the input's lines that an earlier run has dealt with."""
        self._retry_failed = retry_failed
        self._unterminated = False
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)

    def close(self) -> None:
        for each in (self.pending, self.faulty, self._database):
            each.close()

    def reconcile(self, requests: Iterable[Request], output: Output, where: object) -> None:
        """Sort the requests, and only then clear the output of answers that no longer hold."""
        for place, line in enumerate(output.lines(), 1):
            self._note_answer(place, line, where)
        for request in requests:
            self._note_request(request, where)
        # The error of a line without a `custom_id` goes once that line is mended.
        self._run(
            "INSERT OR IGNORE INTO dropped SELECT place FROM answers "
            "WHERE substr(key, 1, 1) = x'00' AND key NOT IN (SELECT key FROM requests)"
        )
        if self._unterminated or self._run("SELECT 1 FROM dropped"):
            output.replace(
                line.rstrip(b"\r\n") + b"\n"
                for place, line in enumerate(output.lines(), 1)
                if not self._run("SELECT 1 FROM dropped WHERE place = ?", place)
            )

    def _note_answer(self, place: int, line: bytes, where: object) -> None:
        self._unterminated |= not line.endswith(b"\n")
        if not line.strip():
            return self._drop(place)
        try:
            answer = json.loads(line)
        except (ValueError, RecursionError):
            if not line.endswith(b"\n") and (place > 1 or line.startswith(b'{"id"'[: len(line)])):
                return self._drop(place)  # A kill cut it short.
            answer = None
        match answer:
            case {"custom_id": str() | None as name, "response": _}:
                id = str(answer.get("id"))
                row = (
                    _key(name, id),
                    place,
                    id if id.startswith(ID_PREFIX) else None,
                    bool(answer.get("error")),
                )
                if not self._database.execute(
                    "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row
                ).rowcount:
                    self._drop(place)
            case _:
                raise InputError(f"Line {place} of {where} is no answer of a batch. Choose another --output.")

    def _note_request(self, request: Request, where: object) -> None:
        key = _key(request.custom_id, request.id)
        if first := self._run("SELECT line FROM requests WHERE key = ?", key):
            message = f"Line {first[0]} already has the custom_id {request.custom_id!r:.200}."
            request = request._replace(custom_id=None).refused("duplicate_custom_id", message)
            key = _key(None, request.id)
        self._run("INSERT INTO requests VALUES (?, ?)", key, request.line)
        if earlier := self._run("SELECT place, id, failed FROM answers WHERE key = ?", key):
            place, id, failed = earlier
            changed = id not in (None, request.id)
            if changed and not failed:
                raise InputError(
                    f"Line {place} of {where} answers another request with the custom_id "
                    f"{request.custom_id!r:.200}. Choose another --output, or delete that line."
                )
            if not (changed or (failed and self._retry_failed)):
                self.answered += 1
                self.failed += failed
                return
            self._drop(place)
        (self.faulty if request.fault else self.pending).append(request)

    def _drop(self, place: int) -> None:
        self._run("INSERT INTO dropped VALUES (?)", place)

    def _run(self, statement: str, *values: Any) -> Any:
        return self._database.execute(statement, values).fetchone()


def _key(custom_id: str | None, id: str) -> bytes:
    """The first byte says whether there is a `custom_id`."""
    return bytes([custom_id is not None]) + hashlib.sha256(json.dumps(custom_id or id).encode()).digest()[:16]
