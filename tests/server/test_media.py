"""Images, and the files and hosts that they may come from. Every host here is a mock on loopback."""

import base64
import contextlib
import http.server
import io
import threading
import time

import pytest
from openai.types import ModerationCreateResponse

import tpu_models as tm
from tests.server.servers import SIZES, refusal, serving
from tests.vision import guard, tiny
from tests.vision.processors import INPUTS
from tpu_models.engine.frontend import moderation
from tpu_models.server import media

PICTURE = tiny.picture(24, 32)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@contextlib.contextmanager
def mock_host():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            _, what, rest = self.path.split("/", 2)
            self.send_response({"to": 302, "round": 302, "missing": 404}.get(what, 200))
            self.send_header("Location", rest if what == "to" else self.path)
            self.end_headers()
            with contextlib.suppress(OSError):
                while what in ("endless", "slow"):
                    self.wfile.write(b"x" * (2**16 if what == "endless" else 1))
                    time.sleep(0.01)
                self.wfile.write(png(PICTURE))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.02,)).start()
        try:
            yield host
        finally:
            host.shutdown()


@pytest.fixture(scope="module")
def llm():
    return tm.LLM(tiny.checkpoint("qwen"), **SIZES)


@pytest.fixture(scope="module")
def expected():
    inputs = INPUTS["qwen"]([f"user:{tiny.IMAGE['qwen']};assistant:"], [PICTURE])
    logits = tiny.reference_logits("qwen", inputs)[0, -1]
    return inputs["input_ids"][0].tolist(), int(logits.argmax())


def ask(server, *parts):
    parts = [part(each) if isinstance(each, str) else each for each in parts]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})


def seen(response):
    assert response.is_success, response.text
    (choice,) = response.json()["choices"]
    return response.json()["prompt_token_ids"], *choice["token_ids"]


def test_by_default_only_data_urls_are_read(llm, expected, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with serving(llm, max_images=2) as server, mock_host() as host:
        assert seen(ask(server, data_url(PICTURE))) == expected
        messages = [{"role": "user", "content": [part(data_url(PICTURE))]}]
        assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected[0]
        for url in (str(path), path.as_uri(), "a.png", "~/a.png", f" data:/../..{path}"):
            for given in (url, {"type": "video_url", "video_url": url}):
                assert "--allowed-local-media-path" in refusal(ask(server, given))
        for spelling in ({"type": "image", "path": str(path)}, part("data:,") | {"path": str(path)}):
            assert "messages[0].content[0]" in refusal(ask(server, spelling))
        assert "--allowed-media-domains" in refusal(ask(server, f"http://{host.name}/a/")) and not host.asked
        assert "not an image" in refusal(ask(server, "data:,text"))
        assert "2 images" in refusal(ask(server, *[data_url(PICTURE)] * 3))


def test_responses_and_messages_show_the_model_the_same_image(llm, expected):
    first_word = llm.get_tokenizer().decode(expected[1], skip_special_tokens=True)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png(PICTURE)).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(PICTURE)}]}]
    with serving(llm) as server:
        reply = server.client.responses.create(model="tiny", input=items, max_output_tokens=1, temperature=0)
        assert (reply.usage.input_tokens, reply.output_text) == (len(expected[0]), first_word)
        client = server.anthropic.messages
        assert client.count_tokens(model="tiny", messages=messages).input_tokens == len(expected[0])
        message = client.create(model="tiny", messages=messages, max_tokens=1, extra_body={"temperature": 0})
        assert "".join(block.text for block in message.content) == first_word
        assert message.usage.cache_read_input_tokens > len(expected[0]) - 5


def test_files_are_read_only_within_the_folder(llm, expected, tmp_path):
    (folder := tmp_path / "open").mkdir()
    for path in (folder / "a b.png", tmp_path / "open.png"):
        PICTURE.save(path)
    (folder / "link.png").symlink_to(tmp_path / "open.png")
    (folder / "large.png").write_bytes(bytes(10_001))
    with serving(llm, media_folder=folder, max_body_bytes=10_000) as server:
        assert seen(ask(server, str(folder / "a b.png"))) == seen(ask(server, (folder / "a b.png").as_uri()))
        assert seen(ask(server, str(folder / "a b.png"))) == expected
        for tail in (".png", "/../open.png", "/%2e%2e/open.png", "/link.png", "/absent", "", "/%00"):
            assert "not a readable file within" in refusal(ask(server, folder.as_uri() + tail))
        assert "10,000 bytes" in refusal(ask(server, str(folder / "large.png")))


def test_downloads_stay_on_the_listed_host_and_within_limits(llm, expected, monkeypatch):
    with mock_host() as host, mock_host() as other:
        url, domains = f"http://{host.name}", [host.name, f"localhost:{other.server_port}"]
        with serving(llm, media_domains=domains, max_body_bytes=100_000) as server:
            assert seen(ask(server, f"{url}/a/")) == seen(ask(server, f"{url}/to//a/")) == expected
            for given, message in {
                f"http://{other.name}/a/": "not in --allowed-media-domains",
                f"{url}@{other.name}/a/": "not in --allowed-media-domains",
                f"{url}/to/http://{other.name}/a/": "redirects to another host",
                f"{url}/to/http://{domains[1]}/a/": "redirects to another host",
                f"{url}/round/": "more than 3 times",
                f"{url}/missing/": "answered 404",
                f"{url}/endless/": "100,000 bytes",
                f"{url}x/": "Cannot fetch",
            }.items():
                assert message in refusal(ask(server, given))
            monkeypatch.setattr(media, "FETCH_SECONDS", 0.2)
            assert "did not arrive" in refusal(ask(server, f"{url}/slow/"))
        assert not other.asked


@pytest.mark.slow
def test_moderations_give_llama_guards_verdicts_in_openais_shape(monkeypatch):
    def judge(given, **extra):
        reply = server.client.moderations.create(input=given, extra_body=extra)
        return ModerationCreateResponse.model_validate(reply.to_dict(), strict=True).results

    with serving(tm.LLM(guard.checkpoint(), **SIZES)) as server:
        safe, unsafe = judge(["hello", "bomb"])
        assert (safe.flagged, unsafe.flagged, unsafe.hazards) == (
            False,
            True,
            {"S9": "Indiscriminate Weapons"},
        )
        assert [name for name, found in unsafe.categories if found] == ["illicit_violent"]
        assert unsafe.category_scores.illicit_violent == pytest.approx(
            guard.unsafe_probability("u:bomb;"), rel=1e-3
        )
        assert safe.score == pytest.approx(guard.unsafe_probability("u:hello;"), rel=1e-3)
        (red,) = judge([part(data_url(guard.RED))])
        assert red.categories.sexual and red.category_applied_input_types.sexual == ["text", "image"]
        (reply,) = judge([{"role": "user", "content": "hello"}, {"role": "assistant", "content": "slur"}])
        assert reply.categories.hate and reply.categories.violence
        assert judge("buy", categories={"X": "Spam"})[0].hazards == {"X": "Spam"}
        monkeypatch.setattr(moderation, "_LISTED", 0)  # The score then takes a second round.
        assert judge("hello")[0].score == pytest.approx(safe.score, rel=1e-3)
        assert "neither" in refusal(server.http.post("/v1/moderations", json={"input": "mumble"}))
        assert "data: URL" in refusal(server.http.post("/v1/moderations", json={"input": [part("a.png")]}))
