"""A batch from its start to its end: what is missing is answered, and written as it comes."""

import sqlite3
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tpu_models.distributed.placement import Placement
from tpu_models.server.batch.answers import Answer
from tpu_models.server.batch.ledger import Ledger
from tpu_models.server.batch.output import Output, open_output
from tpu_models.server.batch.requests import Parser
from tpu_models.server.options import Options
from weight_mapping.errors import InputError
from weight_mapping.files import as_path, is_local

_LOG_SECONDS = 10


@dataclass(frozen=True)
class Job:
    open_engine: Callable[[], Any]
    """Gives an `LLM` and its adapters. It is not called if nothing is missing."""
    options: Options
    placement: Placement | None
    any_model: bool
    """Whether a request is answered whatever model it names."""
    retry_failed: bool

    def run(self, input: str, output: str) -> None:
        source, target = as_path(input), as_path(output)
        parser = Parser(self.options.max_body_bytes, self.options.names[0] if self.any_model else None)
        try:
            _require_apart(source, target)
            with open_output(target) as file, closing(Ledger(self.retry_failed)) as ledger:
                ledger.reconcile(parser.read(source), file, target)
                if not (total := ledger.answered + len(ledger.pending) + len(ledger.faulty)):
                    raise InputError(f"{source} has no requests.")
                if ledger.answered:
                    print(f"{target} has {ledger.answered:,} of {total:,} answers already.", file=sys.stderr)
                errors = self._write(ledger, file, total)
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(
                f"Cannot write {target}, or the temporary files for it: {error}. The answers so far are kept."
            ) from None
        print(f"{target} has all {total:,} answers{errors}", file=sys.stderr)

    def _write(self, ledger: Ledger, file: Output, total: int) -> str:
        """Shows a bar on a terminal, and lines in a log. Returns what there is to say of errors."""
        failed = ledger.failed
        example = ""
        logged = time.monotonic()
        with (
            closing(self._answers(ledger)) as answers,
            tqdm(desc="batch", total=total, initial=ledger.answered, unit="request", disable=None) as bar,
        ):
            for done, answer in enumerate(answers, ledger.answered + 1):
                file.append(answer.text.encode())
                bar.update()
                if answer.error:
                    failed += 1
                    example = example or f" For example, {answer.error}"
                if bar.disable and time.monotonic() - logged >= _LOG_SECONDS:
                    logged = time.monotonic()
                    print(f"Answered {done:,} of {total:,}; errors: {failed:,}.", file=sys.stderr, flush=True)
        return f"; errors: {failed:,}.{example}"

    def _answers(self, ledger: Ledger) -> Generator[Answer, None, None]:
        yield from map(Answer.of_fault, ledger.faulty)
        if ledger.pending:
            yield from self._generated(ledger)

    def _generated(self, ledger: Ledger) -> Iterator[Answer]:
        if self.placement:
            from tpu_models.server.batch.on_ray import answers_on_ray

            yield from answers_on_ray(self.open_engine, self.options, self.placement, ledger.pending)
            return
        from tpu_models.server.batch.worker import Worker
        from tpu_models.server.driver import favor_steps

        llm, adapters = self.open_engine()
        with closing(Worker(llm, adapters, self.options)) as worker:
            favor_steps()
            yield from worker.answers(ledger.pending)


def _require_apart(source: Path, target: Path) -> None:
    if not source.exists() or source.is_dir():
        raise InputError(f"There is no file {source}.")
    on_disk = is_local(source) and is_local(target) and target.exists()
    if source == target or (on_disk and source.samefile(target)):
        raise InputError(f"--output is the input, {source}. Choose another file.")
