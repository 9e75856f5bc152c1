import json
import re
import socket

import openai
import pytest

from tests.server.servers import HI, refusal, serving
from tpu_models.server import gate
from tpu_models.server.openai import bodies, prompts

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
BASES = {
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETE: {"prompt": "a", "max_tokens": 1},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
    "/v1/moderations": {"input": "a"},
}


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"messages": None}, "`messages` is required"),
        (CHAT, {"messages": []}, "`messages`: .*at least 1"),
        (CHAT, {"messages": ["a"]}, r"`messages\[0\]`: Input should be an object"),
        (CHAT, {"messages": [{"role": "robot"}]}, r"`messages\[0\].role`"),
        (CHAT, {"messages": [{"role": "user"}]}, "`content` is a string"),
        (CHAT, said({"type": "text"}), r"`messages\[0\].content\[0\].text` is required"),
        (CHAT, said({"type": "text", "text": 1}), r"`messages\[0\].content\[0\].text`: .*string"),
        (CHAT, said({"type": "input_audio"}), "input_audio"),
        (CHAT, said({"type": "image_url", "image_url": {"url": "data:,"}}), "takes text only"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "`chat_template` is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        ("/tokenize", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        (CHAT, {"temprature": 0}, "`temprature` is not supported"),
        (CHAT, {"functions": [{"name": "f"}]}, "`functions` is not supported"),
        (CHAT, {"store": True}, "`store`"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tools": [{"type": "custom", "function": {}}]}, r"tools\[0\].type"),
        (CHAT, {"tool_choice": "required"}, "needs `tools`"),
        (CHAT, {"reasoning_effort": "high"}, "no `reasoning_effort`"),
        (CHAT, {"top_logprobs": 2}, "needs `logprobs`"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "20"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"max_tokens": 110}, "room for 109"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "go together"),
        (CHAT, schema({}) | {"structured_outputs": {"regex": "a"}}, "not both"),
        (CHAT, schema({"type": "nothing"}), "cannot be enforced"),
        (CHAT, schema(nested(100)), "64"),
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": ["a", [1]]}, "`prompt"),
        (COMPLETE, {"prompt": [258]}, "outside the vocabulary"),
        (COMPLETE, {"prompt": [10**30]}, "token ids"),
        (COMPLETE, {"prompt": "a" * 200}, "too long"),
        (COMPLETE, {"n": 10**9}, "128"),
        (COMPLETE, {"stop": ["a"] * 65}, "`stop`: .*at most 64"),
        (COMPLETE, {"stop": "a" * 257}, "`stop`: .*at most 256"),
        (COMPLETE, {"prompt": []}, "`prompt`: .*at least 1"),
        (COMPLETE, dict.fromkeys(map(str, range(2**14)), 0), "16,384 keys"),
        (COMPLETE, {"logit_bias": dict.fromkeys(map(str, range(2**14 + 1)), "x")}, "16,384 keys"),
        (CHAT, {"messages": HI * (2**14 + 1)}, "at most 16384"),
        (CHAT, {"messages": [HI[0] | {"function_call": {"name": "f"}}]}, "function_call` is not supported"),
        (CHAT, {"tools": [{"function": nested(300)}]}, "200 deep"),
        (COMPLETE, {"prompt": ["a"] * 9, "n": 128}, "at most 1024"),
        (COMPLETE, {"temperature": "0"}, "`temperature`: .*number"),
        (COMPLETE, {"top_p": 2}, "`top_p` must be"),
        (COMPLETE, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETE, {"stop_token_ids": list(range(258)), "min_tokens": 1}, "rule out every token"),
        (COMPLETE, {"repetition_penalty": 1e-320}, "`repetition_penalty`"),
        (COMPLETE, {"suffix": "b"}, "`suffix`"),
        (COMPLETE, {"best_of": 3}, "`best_of`"),
        (COMPLETE, {"use_beam_search": True}, "`use_beam_search`"),
        ("/tokenize", {"prompt": "a"}, "either"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
        ("/v1/moderations", {}, "needs a Llama Guard model"),
    ],
)
def test_a_bad_or_unsupported_field_is_named(server, path, fields, message):
    assert re.search(message, refusal(server.http.post(path, json=BASES[path] | fields)))


def test_what_changes_nothing_passes(server):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "audio": None}
    harmless |= {"modalities": ["text"], "length_penalty": 1.0, "tools": [], "reasoning_effort": "none"}
    plain = server.chat(messages=HI, max_tokens=4).choices
    assert server.chat(messages=HI, max_tokens=4, extra_body=harmless).choices == plain


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "\\udc00": 1}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "temperature": ' + b"9" * 400 + b"}",
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": ' + b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:36]),
)
def test_broken_json_is_a_400(server, body):
    assert refusal(server.http.post(COMPLETE, content=body))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_editors_save_it_works(server, encoding):
    body = '{\r\n"prompt": "é"}\r\n'.encode(encoding)
    assert server.http.post("/tokenize", content=body).json()["tokens"][1:] == [195, 169]


@pytest.mark.slow
def test_no_value_in_any_field_is_a_server_error(server):
    odd = [
        True,
        -1,
        0,
        2**64,
        10**400,
        1e-320,
        1e308,
        "",
        "a",
        "\0",
        [],
        [[]],
        [-1],
        [""],
        [{}],
        {},
        {"a": []},
    ]
    odd += [{"json": 1}, {"regex": "("}, {"type": "function"}, [{"function": {"name": "f", "parameters": 1}}]]
    kinds = {CHAT: bodies.Chat, COMPLETE: bodies.Completion, "/tokenize": bodies.Tokenize}
    cases = [(path, {name: x}) for path, kind in kinds.items() for name in kind.model_fields for x in odd]
    cases += [(CHAT, {"messages": [HI[0] | {name: x}]}) for name in bodies.Message.model_fields for x in odd]
    cases += [(COMPLETE, {"structured_outputs": {"choice": ["a"]}, "min_tokens": 9, "max_tokens": 9})]
    for path, fields in cases:
        response = server.http.post(path, json=BASES[path] | fields)
        assert response.status_code in (200, 400, 404), fields


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert refusal(server.http.get("/v1/images"), 404) and refusal(server.http.get(CHAT), 405)


def test_bodies_are_limited_in_size_values_and_time(server, monkeypatch):
    assert "commas" in refusal(server.http.post(COMPLETE, content=b'{"prompt": [' + b"[]," * 2**20), 413)
    many = json.dumps({"prompt": "a", "metadata": {"a": [{"b": 0}] * 2**17}})
    assert "131,072 keys" in refusal(server.http.post(COMPLETE, content=many), 413)
    assert server.http.post(COMPLETE, json=BASES[COMPLETE] | {"user": many}).is_success
    monkeypatch.setattr(gate, "UPLOAD_SECONDS", 0.3)
    with serving(max_body_bytes=100) as small:
        body = json.dumps(BASES[COMPLETE]).encode().ljust(100)
        assert small.http.post(COMPLETE, content=iter([body[:9], body[9:]])).is_success
        for content in (body + b" ", iter([body, b" "]), iter([b" " * 2**16] * 64)):
            assert "100 bytes" in refusal(small.http.post(COMPLETE, content=content), 413)
        with socket.create_connection(("127.0.0.1", small.port)) as stalled:
            stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert stalled.recv(12) == b"HTTP/1.1 408"


def test_the_key_guards_everything_but_health():
    with serving(api_key="sesame") as server:
        assert server.complete(prompt="a").choices and server.http.get("/health").is_success
        assert server.client.models.list(extra_headers={"Host": "models.example"}).data
        for path in ("/v1/models", "/metrics", "/health/../v1/models"):
            assert "API key" in refusal(server.http.get(path), 401)
        for header in (b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"sesame", b"Bearer \xe9"):
            assert refusal(server.http.post("/tokenize", headers={b"Authorization": header}), 401)
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()


def test_web_pages_are_kept_out_unless_their_origin_is_listed(server):
    def call(server, **headers):
        return server.http.post("/tokenize", json={"prompt": "a"}, headers=headers)

    assert "--allowed-origins" in refusal(call(server, origin="https://page.example"), 403)
    assert refusal(call(server, origin="null"), 403)
    assert "--api-key" in refusal(server.http.get("/v1/models", headers={"host": "page.example:80"}), 403)
    assert refusal(call(server, host="localhost.page.example"), 403)
    assert call(server, host="localhost:80").is_success and call(server, host="[::1]:80").is_success
    with serving(origins=["https://page.example"]) as opened:
        asking = {"origin": "https://page.example", "access-control-request-method": "POST"}
        for response in (opened.http.options(CHAT, headers=asking), call(opened, origin=asking["origin"])):
            assert response.is_success and response.headers["access-control-allow-origin"] == asking["origin"]
        assert refusal(call(opened, origin="https://other.example"), 403)


def test_clients_own_keys_and_a_top_p_of_zero_pass(server):
    greedy = server.chat(messages=HI, max_tokens=6).choices
    own = {"id": "m1", "provider_specific_fields": {"a": 1}, "cache_control": {}, "function_call": None}
    for content in ("Hi", [{"type": "text", "text": "Hi", "annotations": []}]):
        messages = [{"role": "user", "content": content} | own]
        assert server.chat(messages=messages, max_tokens=6, temperature=2, top_p=0).choices == greedy


def test_a_reply_and_its_prompts_are_bounded(server, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_REPLY_ENTRIES", 240)
    monkeypatch.setattr(prompts, "MAX_PROMPT_TOKENS", 150)
    scored = {"prompt": [1] * 10, "max_tokens": 0, "echo": True, "logprobs": 2}
    assert len(server.complete(**scored, n=6).choices) == 6
    for body in (scored | {"n": 7}, {"prompt": "a", "n": 3, "max_tokens": 81}):
        assert "more than 240" in refusal(server.http.post(COMPLETE, json=body))
    assert "150 tokens in all" in refusal(server.http.post(COMPLETE, json={"prompt": [[1] * 80] * 2}))
    unlimited = server.chat(messages=HI, n=2, logprobs=True, top_logprobs=19, extra_body={"ignore_eos": True})
    assert [len(choice.logprobs.content) for choice in unlimited.choices] == [6, 6]
