"""The commands on a real Ray. test_replicas.py runs these in a network namespace that has only loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.isolated import require_isolation
from tests.server.batches import line, rows_of
from tests.server.servers import FLAGS, LONG, Running, command, greedy, text_of, until
from tests.texts import BOS, text_checkpoint


@pytest.fixture(autouse=True)
def isolated():
    require_isolation()


@contextlib.contextmanager
def replicas(*flags):
    flags = ["--served-model-name", "tiny", "--port", 0, "--no-warmup", *FLAGS, *flags]
    with command(text_checkpoint(), *flags) as process:
        log = []
        threading.Thread(target=lambda: [log.append(text) for text in process.stderr], daemon=True).start()
        until(lambda: process.poll() is not None or "Serving " in "".join(log), 300)
        assert process.poll() is None, log
        yield process, Running(re.search(r"Serving .* (\S+)/v1", "".join(log))[1]), log


def test_a_killed_replica_loses_only_begun_streams_and_is_replaced():
    with replicas("--replicas", 2) as (process, server, log), ThreadPoolExecutor(12) as pool:
        made = [server.client.responses.create(model="tiny", input=x, max_output_tokens=2) for x in "ab"]
        assert len({each.id[:13] for each in made}) == 2
        for each in made * 2:
            server.client.responses.create(
                model="tiny", input="c", previous_response_id=each.id, max_output_tokens=2
            )
        outcomes = []
        stop = threading.Event()

        def client(streams):
            while not stop.is_set():
                answer = server.http.post("/v1/completions", json=LONG | {"stream": streams})
                has_begun = streams and answer.text.startswith('data: {"id"')
                ended = '"finish_reason":"length"' in answer.text
                outcomes.append(
                    "whole" if ended else "cut" if has_begun and "died" in answer.text else "lost"
                )

        clients = [pool.submit(client, bool(n % 3)) for n in range(12)]
        try:
            until(lambda: len(outcomes) > 24, 120)
            before = server.metric("generated_tokens_total")
            os.kill(int(re.search(r"process (\d+)", "".join(log))[1]), signal.SIGKILL)
            count = len(outcomes)
            until(lambda: len(outcomes) > count + 36, 120)
        finally:
            stop.set()
        for each in clients:
            each.result()
        print(Counter(outcomes))
        assert "lost" not in outcomes and outcomes.count("cut") <= 8
        until(lambda: "".join(log).count("is ready") == 3, 200)
        until(lambda: server.metric("replicas") == 2)
        assert server.metric("generated_tokens_total") > before
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0 and "Traceback" not in "".join(log)
        until(lambda: not any(map(is_alive, children)), 60)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def cluster():
    require_isolation()
    os.environ.update(RAY_worker_niceness="0", RAY_agent_register_timeout_ms="120000")
    import ray

    context = ray.init(
        "local", num_cpus=1, resources={"slot": 2}, include_dashboard=False, log_to_driver=False
    )
    yield ["--ray-address", context.address_info["gcs_address"], "--replica-resources", '{"slot": 1}']
    ray.shutdown()


def test_a_batch_on_a_given_cluster(cluster, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(map(line, range(200))) + "{cut\n")
    flags = [*FLAGS, "--input", source, "--output", target, "--replicas", "2", *cluster]
    subprocess.run([sys.executable, "-m", "tpu_models", "batch", text_checkpoint(), *flags], check=True)
    rows = {row["custom_id"]: row for row in rows_of(target)}
    assert len(rows_of(target)) == 201 and rows.keys() == {None, *(f"r{n}" for n in range(200))}
    assert rows["r7"]["response"]["body"]["choices"][0]["text"] == text_of(greedy([BOS, *b"ab7"], 3))


def test_a_model_that_cannot_load_is_explained_and_frees_the_cluster(cluster):
    import ray

    with command("/no/model", "--port", 0, "--replicas", 1, *cluster) as process:
        log = process.stderr.read()
        assert process.wait() == 2 and "/no/model does not exist" in log and "Traceback" not in log
    until(lambda: ray.available_resources().get("slot") == 2)
