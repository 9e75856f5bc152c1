import http.client
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import tpu_models as tm
from tests.server.servers import LONG, SIZES, greedy, refusal, serving, text_llm, text_of, until
from tests.texts import BOS, text_checkpoint
from tpu_models.engine.requests.completion import Completion
from tpu_models.server.openai.logprobs import Columns


class Brake:
    """Lets the engine take only the steps that a test allows."""

    def __init__(self, engine, monkeypatch):
        self.left, step, idle = 0, engine._step, threading.Event()

        def braked():
            if self.left <= 0:
                return idle.wait(0.002)
            self.left -= 1
            step()

        monkeypatch.setattr(engine, "_step", braked)

    def allow(self, steps):
        self.left = steps
        until(lambda: not self.left)

    def release(self):
        self.left = 10**9


@pytest.fixture
def brake(monkeypatch):
    return Brake(text_llm().engine, monkeypatch)


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    with connection:
        return response.status, response.read().decode()


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_many_clients_each_get_their_own_answer(server):
    def ask(number):
        chunks = server.complete(prompt=[number], max_tokens=6, stream=number % 2 == 0)
        return "".join(chunk.choices[0].text for chunk in (chunks if number % 2 == 0 else [chunks]))

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(24))) == [text_of(greedy([number], 6)) for number in range(24)]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_pages_and_places_without_another_step(server, brake, stream):
    abandoned = server.metric("requests_total", outcome="abandoned")
    with server.send(LONG | {"n": 6, "stream": stream}):
        until(lambda: server.metric("waiting") == 6)
        brake.allow(5)
        assert server.metric("used_pages") > 0 and server.metric("waiting") == 2
    until(lambda: server.metric("used_pages") == server.metric("running") == server.metric("waiting") == 0)
    assert server.metric("requests_total", outcome="abandoned") == abandoned + 1
    assert not text_llm().engine._requests


def test_a_whole_answer_is_taken_from_the_engine_once(server, monkeypatch):
    taken, take = [], Completion.take_output
    monkeypatch.setattr(Completion, "take_output", lambda self: taken.append(self) or take(self))
    assert server.http.post("/v1/completions", json=LONG).json()["usage"]["completion_tokens"] == 120
    assert len(taken) == 1


def test_a_reader_that_stalls_holds_nobody_up_and_then_gets_everything_in_few_chunks():
    body = LONG | {"n": 4, "temperature": 0, "logprobs": 20, "stream": True, "return_token_ids": True}
    with serving(buffer=4096, max_queue=0) as server:
        stalled = server.send(body, buffer=4096)
        until(lambda: server.metric("requests_total", outcome="finished") == 1)
        assert server.metric("used_pages") == 0
        expected = server.http.post("/v1/completions", json=body | {"stream": False}).json()["choices"][0]
        choices = [event["choices"][0] for event in events_in(answer_on(stalled)[1])]
    own = [choice["token_ids"] for choice in choices if choice["index"] == 3]
    assert [token for tokens in own for token in tokens] == expected["token_ids"]
    assert len(own[-1]) > 40


def test_a_full_queue_answers_429_until_there_is_room(brake):
    with serving(max_queue=2) as server:
        with server.send(LONG | {"n": 5}):
            until(lambda: server.metric("waiting") == 5)
            with pytest.raises(openai.RateLimitError) as caught:
                server.complete(prompt=["a", "b"])
            assert caught.value.response.headers["retry-after"] == "1"
            last = server.send({"prompt": "a"})
            until(lambda: server.metric("waiting") == 6)
        brake.release()
        assert answer_on(last)[0] == 200
        assert len(server.complete(prompt="a", n=9).choices) == 9


@pytest.mark.parametrize("where", ["append", "take_output"])
def test_a_request_that_fails_fails_alone(server, brake, monkeypatch, caplog, where):
    real = getattr(Completion, where)

    def failing(self, *arguments):
        if self._params.seed != 13 or len(self.token_ids) < 2:
            return real(self, *arguments)
        return self.fail(tm.Error("No luck.")) if where == "append" else 1 / 0

    monkeypatch.setattr(Completion, where, failing)
    bodies = [{"seed": 13}, {"seed": 13, "stream": True}, {}]
    connections = [server.send({"prompt": "a secret", "temperature": 0} | body) for body in bodies]
    until(lambda: server.metric("waiting") == 3)
    with caplog.at_level(logging.DEBUG, "tpu_models"), caplog.at_level(logging.INFO, "uvicorn"):
        brake.release()
        whole, streamed, other = map(answer_on, connections)
    assert whole[0] == 500 and json.loads(whole[1]) == events_in(streamed[1])[-1]
    assert json.loads(whole[1])["error"]["type"] == "server_error" and "division" not in whole[1]
    assert json.loads(other[1])["choices"][0]["text"] == text_of(greedy([BOS, *b"a secret"], 16))
    assert server.http.get("/health").is_success and "secret" not in caplog.text
    until(lambda: server.metric("used_pages") == 0)


def test_a_dead_engine_fails_health_and_every_request(monkeypatch, caplog):
    llm = tm.LLM(text_checkpoint(), **SIZES)
    brake = Brake(llm.engine, monkeypatch)
    with serving(llm) as server:
        whole, stream = server.send(LONG), server.complete(prompt="a", stream=True)
        until(lambda: server.metric("waiting") == 2)
        assert server.http.get("/health").is_success
        monkeypatch.setattr(llm.engine._runner, "forward", lambda plans: 1 / 0)
        brake.release()
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        assert answer_on(whole)[0] == 503
        assert refusal(server.http.get("/health"), 503)
        assert refusal(server.http.post("/v1/completions", json=LONG), 503)
    assert "ZeroDivisionError" in caplog.text


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0, 503)])
def test_draining_takes_no_new_work_and_finishes_the_old_within_its_time(brake, seconds, status):
    with serving(drain_seconds=seconds) as server:
        connection = server.send(LONG)
        until(lambda: server.metric("waiting") == 1)
        server.server.should_exit = True
        until(lambda: is_closed(server.port))
        if seconds:
            brake.release()
        found, text = answer_on(connection)
    assert found == status and ('"completion_tokens":120' if seconds else "shutting down") in text


def test_a_hung_step_fails_health_until_it_ends(monkeypatch):
    engine, released = text_llm().engine, threading.Event()
    step = engine._step
    with serving(step_timeout=0.2) as server:
        monkeypatch.setattr(engine, "_step", lambda: released.wait() and step())
        connection = server.send({"prompt": "a"})
        try:
            until(lambda: not server.http.get("/health").is_success)
            assert "0.2 seconds" in refusal(server.http.get("/health"), 503)
        finally:
            monkeypatch.setattr(server.server.driver, "_step_timeout", 60)
            released.set()
        assert answer_on(connection)[0] == 200 and server.http.get("/health").is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_written_as_it_is_read_and_no_further_than_a_hang_up(monkeypatch, stream):
    body = {"prompt": "a" * 100, "n": 128, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": stream}
    written, add = [], Columns.take
    monkeypatch.setattr(Columns, "take", lambda self: written.append(self) or add(self))
    with serving(buffer=4096) as server:
        with server.send(body, buffer=4096) as connection:
            until(lambda: written and server.metric("requests_total", outcome="finished") == 1)
            assert connection.recv(12) == b"HTTP/1.1 200"
        whole = server.http.post("/v1/completions", json=body | {"n": 2, "stream": False}).json()
    assert len(written) < 20
    first, second = (choice["logprobs"] for choice in whole["choices"])
    assert first == second and [len(top) >= 20 for top in first["top_logprobs"][1:]] == [True] * 100
    assert whole["usage"]["completion_tokens"] == 0
