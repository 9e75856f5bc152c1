"""`tpu-models serve`, as a process."""

import contextlib
import copy
import signal
import socket
import time
from types import SimpleNamespace

import pytest

import tpu_models as tm
from tests.server.servers import FLAGS, HI, LONG, command, greedy, text_llm, text_of, until, when_ready
from tests.texts import BOS, text_checkpoint, text_reference
from tpu_models import cli
from tpu_models.cli import serve
from tpu_models.server import address

NAMED = ["--served-model-name", "tiny", "--port", 0, *FLAGS]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Written and run by PEFT."""
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, folder = (
        peft.get_peft_model(copy.deepcopy(text_reference()), config),
        tmp_path_factory.mktemp("lora"),
    )
    model.save_pretrained(folder)
    return SimpleNamespace(folder=folder, text=text_of(greedy([BOS, *b"abcde"], 16, model)))


def refused(*arguments):
    """The model does not exist, so any other complaint came before loading."""
    with pytest.raises(tm.Error) as caught:
        cli.app(["serve", "/no/model", *map(str, arguments)], standalone_mode=False)
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--api-key", ""], "--api-key is empty"),
        (["--allowed-local-media-path", "/no/folder"], "not a folder"),
        (["--allowed-media-domains", "https://a.example"], "HOST"),
        (["--allowed-origins", "a.example"], "--allowed-origins"),
        (["--lora-modules", "folder"], "NAME=FOLDER"),
        (["--lora-modules", "a=x", "--lora-modules", "a=y"], "second model"),
        (["--nnodes", 2], "--coordinator"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(arguments, message):
    assert message in refused(*arguments)


def test_a_port_is_taken_even_by_a_server_that_is_still_loading():
    with socket.create_server(("127.0.0.1", 0)) as listening, address.claim("127.0.0.1", 0) as loading:
        for taken in (listening, loading):
            assert "already in use" in refused("--port", taken.getsockname()[1])


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(serve, "find_spec", lambda name: name != "uvicorn")
    assert "pip install '.[server]'" in refused()


def test_the_command_serves_adapters_and_drains_on_sigterm(adapter):
    flags = ["--no-warmup", "--access-log", "--lora-modules", f"tuned={adapter.folder}"]
    with command(text_checkpoint(), *NAMED, *flags) as process:
        server = when_ready(process)
        assert {model.id: model.parent for model in server.client.models.list()} == {
            "tiny": None,
            "tuned": "tiny",
        }
        texts = [server.complete(model=name, prompt="abcde").choices[0].text for name in ("tiny", "tuned")]
        assert texts[0] != texts[1] == adapter.text
        stream = server.complete(
            prompt="a secret", n=8, max_tokens=100, stream=True, extra_body={"ignore_eos": True}
        )
        process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
        log = process.stderr.read()
        assert process.wait(20) == 0 and "Traceback" not in log
        assert "POST /v1/completions" in log and "secret" not in log
        address.claim("127.0.0.1", server.port).close()


@contextlib.contextmanager
def two_hosts(*flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--nnodes", 2]
    shared += [text_checkpoint(), *NAMED, "--mesh", "data=2,model=2", "--no-warmup", *flags]
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    with command(*shared, **variables) as first, command(*shared, "--node-rank", 1, **variables) as second:
        yield when_ready(first), first, second


@pytest.mark.slow
def test_the_first_of_two_hosts_serves_and_the_other_follows(adapter):
    with two_hosts("--lora-modules", f"tuned={adapter.folder}") as (server, first, second):
        assert server.complete(model="tuned", prompt="abcde").choices[0].text == adapter.text
        texts = [choice.text for choice in server.complete(prompt=["ab", "c"]).choices]
        assert texts == [text_of(greedy([BOS, *prompt], 16)) for prompt in (b"ab", b"c")]
        time.sleep(2.5)  # Through heartbeats.
        with server.send(LONG | {"n": 8}):
            until(lambda: server.metric("used_pages"))
        until(lambda: not server.metric("used_pages"))
        # Where these end depends on seeds, stop strings and the grammar, which both hosts must agree on.
        form = {"structured_outputs": {"regex": "[ab]{3,30}"}}
        given = {"n": 3, "temperature": 1, "stop": "bb", "max_tokens": 40}
        (alone,) = text_llm().chat(HI, tm.SamplingParams(**given, **form, seed=4))
        choices = server.chat(messages=HI, **given, seed=4, extra_body=form).choices
        assert [choice.message.content for choice in choices] == [output.text for output in alone.outputs]
        assert len(server.chat(messages=HI, **given, extra_body=form).choices) == 3
        assert server.complete(prompt="ab", echo=True, logprobs=0, n=2).choices[1].text == "ab" + texts[0]
        for process in (second, first):
            process.terminate()
        assert first.wait(30) == second.wait(30) == 0


@pytest.mark.slow
def test_when_a_following_host_dies_the_server_ends_with_an_error():
    with two_hosts() as (server, first, second):
        assert server.complete(prompt="a", max_tokens=1).choices
        second.kill()
        assert first.wait(120) != 0
