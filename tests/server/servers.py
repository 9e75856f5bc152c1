"""Real uvicorn servers on free loopback ports: on a thread of the tests, or as the command."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import warnings

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import tpu_models as tm
from tests.families import reference_logits
from tests.texts import byte_tokenizer, text_checkpoint, text_reference
from tpu_models.server import address
from tpu_models.server.options import Options
from tpu_models.server.running import Server

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 128}
FLAGS = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
HI = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": "Hi", "max_tokens": 120, "ignore_eos": True}


@functools.cache
def text_llm():
    return tm.LLM(text_checkpoint(), **SIZES)


def greedy(prompt, count, reference=None):
    """The tokens of transformers."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(reference or text_reference(), [tokens])[0, -1].argmax()))
    return tokens[len(prompt) :]


def text_of(tokens):
    return byte_tokenizer().decode(tokens, skip_special_tokens=True)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class Running:
    def __init__(self, url, key=None):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, trust_env=False, verify=False, timeout=120)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url,
            api_key=key or "none",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
        )
        self.chat = functools.partial(self.client.chat.completions.create, model="tiny", temperature=0)

    def complete(self, **given):
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # The client's, for this route.
            return self.client.completions.create(**{"model": "tiny", "temperature": 0} | given)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"tpu_models_{name}" and s.labels == labels)

    def send(self, body, path="/v1/completions", buffer=None):
        """A connection that has sent a request and read nothing."""
        connection, data = socket.socket(), json.dumps(body).encode()
        if buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def close(self):
        self.http.close()
        self.client.close()
        self.anthropic.close()


def refusal(response, status=400):
    """The message of an error, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert openai.types.ErrorObject.model_validate(error) and set(error) == {
        "message",
        "type",
        "param",
        "code",
    }
    return error["message"]


@contextlib.contextmanager
def serving(llm=None, adapters=None, *, buffer=None, **options):
    claimed = address.claim("127.0.0.1", 0)
    if buffer:
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer)
    server = Server(llm or text_llm(), adapters or {}, Options(**{"names": ["tiny"]} | options), claimed)
    running = Running(address.url_of(claimed), options.get("api_key"))
    running.server, thread = server, threading.Thread(target=server.run)
    thread.start()
    try:
        until(lambda: server.started)
        yield running
    finally:
        running.close()
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def command(*arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    line = [sys.executable, "-m", "tpu_models", "serve", *map(str, arguments)]
    with subprocess.Popen(line, env=environment | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def when_ready(process):
    said = []
    for line in process.stderr:
        if line.startswith("Serving "):
            return Running(line.split()[-1].removesuffix("/v1"))
        said.append(line)
    raise AssertionError("".join(said))
