"""Batch files, and batches that run in the tests' own process."""

import json
from unittest import mock

from tests.server.servers import text_llm
from tpu_models.server.batch.running import Job
from tpu_models.server.options import Options


def line(number, url="/v1/completions", **body):
    body = body or {"prompt": f"ab{number}", "max_tokens": 3, "temperature": 0}
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": url, "body": body}) + "\n"


def rows_of(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def run_batch(source, target, any_model=True, retry_failed=False, **options):
    """Returns whether it opened the model."""
    open_engine = mock.Mock(return_value=(text_llm(), {}))
    with mock.patch("tpu_models.server.driver.favor_steps"):
        job = Job(open_engine, Options(["tiny"], **options), None, any_model, retry_failed)
        job.run(str(source), str(target))
    return open_engine.called
