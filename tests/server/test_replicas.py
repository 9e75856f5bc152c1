"""Choosing a replica, the front before real servers, and what a replica takes. These need no Ray."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpu_models as tm
from tests.isolated import run_isolated
from tests.server.scripted import events_of
from tests.server.servers import HI, Running, greedy, refusal, serving, text_of, until
from tests.texts import BOS
from tpu_models import cli
from tpu_models.distributed.placement import Placement
from tpu_models.server import address
from tpu_models.server.options import Options
from tpu_models.server.replicas.pool import Address
from tpu_models.server.replicas.routing import Target, choose, hint_of


def chat(system, question="?"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return hint_of("/v1/chat/completions", json.dumps({"messages": messages}).encode())


def test_a_prefix_stays_with_its_replica_until_that_is_overloaded():
    targets = [Target("a", 4, load=1), Target("b", 4)]
    homes = [choose(chat(letter * 500), targets, "prefix") for letter in "wxyz"]
    assert [home.tag for home in homes] == list("abab")
    targets[0].load = 3
    assert [choose(chat(letter * 500, "Why?"), targets, "prefix") for letter in "wxyz"] == homes
    assert choose(chat("A short new one, which shares only the role's name."), targets, "prefix").tag == "b"
    targets[0].load = 4
    assert choose(chat("w" * 500), targets, "prefix").tag == "b"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses/resp_KEY", ""),
        ("/v1/responses", '{"input": "' + "x" * 300_000 + '", "previous_response_id" : "resp_KEY"}'),
        ("/v1/responses", '{"input": [{"type": "item_reference", "id": "msg_KEY_0"}]}'),
    ],
    ids=["path", "previous", "item"],
)
def test_a_stored_response_is_asked_of_its_replica_however_busy(path, body):
    targets = [Target("0123abcd", 1, load=99), Target("other", 1)]
    path, body = (text.replace("KEY", "0123abcd" + "f" * 24) for text in (path, body))
    assert choose(hint_of(path, body.encode()), targets, "prefix") is targets[0]


@pytest.mark.parametrize(
    ("placement", "nodes", "share"),
    [
        (Placement(2), [{"TPU": 8}], {"TPU": 4}),
        (Placement(3), [{"TPU": 8}], {"TPU": 2}),
        (Placement(2), [{"CPU": 8}, {"TPU": 4}, {"TPU": 4}, {"TPU": 4}], {"TPU": 4}),
        (Placement(2, devices=1), [{"GPU": 8}], {"GPU": 1}),
        (Placement(2), [{"CPU": 8}], {}),
    ],
)
def test_a_replica_takes_its_mesh_or_an_even_share_of_one_nodes_chips(placement, nodes, share):
    assert placement.share(nodes) == share


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray-address auto", "need --replicas"),
        ("--replicas 2 --ray-address ray://head:10001", "HOST:PORT"),
        ("--replicas 2 --replica-resources 4", "amounts"),
        ("--replicas 2 --routing best", "prefix or random"),
        ("--replicas 2 --nnodes 2", "one host"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(flags, message):
    with pytest.raises(tm.Error, match=message):
        cli.app(["serve", "/no/model", *flags.split()], standalone_mode=False)


@contextlib.contextmanager
def front_of(*urls, **options):
    from tpu_models.server.replicas.listener import FrontServer

    claimed = address.claim("127.0.0.1", 0)
    ready = [Address(url, "inner", f"{number:08}", 4, 0) for number, url in enumerate(urls)]
    server = FrontServer(list, ready, Options(["tiny"], **options), claimed, "prefix")
    (thread := threading.Thread(target=server.run)).start()
    try:
        until(lambda: server.started)
        with contextlib.closing(Running(address.url_of(claimed), options.get("api_key"))) as running:
            yield running
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def dying(after):
    """A replica that takes one request, sends these bytes and is gone."""
    with address.claim("127.0.0.1", 0) as listening, ThreadPoolExecutor() as pool:

        def die():
            with listening.accept()[0] as connection:
                while not connection.recv(65536).endswith(b"}"):
                    pass
                connection.sendall(after)

        listening.listen()
        listening.settimeout(20)
        death = pool.submit(die)
        yield SimpleNamespace(url=address.url_of(listening))
        death.result()


def test_the_front_has_the_key_and_limits_and_sends_on_what_had_not_begun():
    with (
        serving(api_key="inner", tag="00000001") as real,
        dying(b"") as dead,
        front_of(dead.url, real.url, api_key="outer", max_body_bytes=999) as front,
    ):
        assert front.complete(prompt="ab").choices[0].text == text_of(greedy([BOS, *b"ab"], 16))
        assert "API key" in refusal(front.http.get("/v1/models"), 401)
        front.http.headers["x-api-key"] = "outer"
        assert "999 bytes" in refusal(front.http.post("/v1/completions", content="x" * 1000), 413)
        first = front.client.responses.create(model="tiny", input="Hi", max_output_tokens=2)
        assert front.client.responses.retrieve(first.id).id == first.id and first.id.startswith(
            "resp_00000001"
        )
        real.http.headers["x-api-key"] = "inner"
        assert front.metric("generated_tokens_total") == real.metric("generated_tokens_total") > 0
        assert front.metric("responses_total", status="401") == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_stream_whose_replica_dies_ends_with_its_routes_error(path):
    event = b'event: a\ndata: {"type":"a","sequence_number":0,"response":{"id":"resp_1"}}\n\n'
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    with dying(head + b"%x\r\n%s\r\n" % (len(event), event)) as dead, front_of(dead.url) as front:
        answer = front.http.post(path, json={"messages": HI})
        assert answer.content.startswith(event) and "has died" in answer.text
        if path == "/v1/chat/completions":
            assert answer.text.endswith("data: [DONE]\n\n")
        else:
            assert events_of(answer)[1]["type"] == ("error" if path == "/v1/messages" else "response.failed")
        assert "No replica" in refusal(front.http.get("/health"), 503)


@pytest.mark.slow
def test_on_ray():
    run_isolated(Path(__file__).with_name("on_ray.py"))
