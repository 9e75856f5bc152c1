"""The examples of README.md and docs/*.md run, and their links lead somewhere.

A page's blocks run in order, in one namespace and one empty folder. SmolLM2-135M is real, and other models
are tiny stand-ins. Every `tpu-models` command is parsed, and it runs unless it has an UPPERCASE placeholder
or is `ONLY_PARSED`. Other shell commands do not run. A comment just above a block changes that:

    <!-- not run: REASON -->    It is only parsed.
    <!-- on 8 devices -->       It runs by itself, in a process with eight simulated devices.
"""

import contextlib
import itertools
import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from urllib.parse import unquote, urlsplit

import pytest
import typer
import yaml
from typer.testing import CliRunner

from tests.docs import pages
from tpu_models.cli import app
from tpu_models.cli.options import DEFAULT_MODEL

SHELLS = ("sh", "bash", "shell")
ONLY_PARSED = {"bench", "train-draft", "eval", "--coordinator"}
"""These take minutes, or need data sets or other hosts."""
ON_EIGHT = "on 8 devices"
PROGRAM = re.compile(r"(?:^|[\s|(])(?:tpu-models|scripts/run|-m tpu_models) +(.*)")
PLACEHOLDER = re.compile(r"(?:.*[=/])?[A-Z][A-Z_]*\d?(?:[:/].*)?|.*\$.*")
LOCAL_SERVER = re.compile(r"(?:localhost|127\.0\.0\.1):8000")

every_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)


def commands(block):
    """The arguments of each call of our command, up to any pipe or redirection."""
    lines = block.text.replace("\\\n", " ").splitlines() if block.language in SHELLS else []
    for line in lines:
        if found := PROGRAM.search(line.partition("# ")[0]):
            words = shlex.shlex(found[1], posix=True, punctuation_chars=True)
            words.whitespace_split, words.commenters = True, ""
            yield list(itertools.takewhile(lambda word: word.strip("|&;<>()") or not word, words))


def parse(arguments):
    command = typer.main.get_command(app)
    if not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    with contextlib.suppress(typer.Exit):  # As after --help.
        command.make_context("tpu-models", list(arguments))


def broken_links(page):
    for link in pages.links(page):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (parts.fragment and parts.fragment not in pages.anchors(target)):
            yield link


@every_page
def test_links_lead_somewhere(page):
    assert not list(broken_links(page))


@every_page
def test_examples_parse(page):
    from quantization import recipes

    for block in pages.blocks(page):
        assert re.fullmatch(rf"|{ON_EIGHT}|not run: \S.*", block.marker, re.DOTALL), block
        if block.language == "python":
            compiled(block)
        if block.language == "yaml" and "rules" in (data := yaml.safe_load(block.text)):
            recipes.resolve(data)
        for arguments in commands(block):
            parse(arguments)


@pytest.mark.slow
@every_page
def test_examples_run(page, reader):
    for block in pages.blocks(page):
        if not block.marker.startswith("not run"):
            reader.run(block)


def compiled(block, text=None):
    """A traceback then shows the page's own lines."""
    return compile("\n" * block.line + (text or block.text), block.page, "exec")


class Reader:
    """Follows one page, in the current folder."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.namespace = folder, cleanup, {"__name__": "__main__"}
        self.serve, self.address = ["serve", DEFAULT_MODEL], None
        self.servers = []

    def run(self, block):
        from tests.docs.stand_ins import provide

        if block.language == "python":
            provide(block.text, self.folder)
            self._run_python(block)
        for arguments in commands(block):
            if ONLY_PARSED & {word.partition("=")[0] for word in arguments} or any(
                map(PLACEHOLDER.fullmatch, arguments)
            ):
                continue
            provide(" ".join(arguments), self.folder)
            if arguments[0] == "serve":
                self.serve, self.address = arguments, None
                continue
            done = CliRunner().invoke(app, arguments, input="Hello\n", catch_exceptions=False)
            assert done.exit_code == 0, (arguments, done.output)

    def _run_python(self, block):
        if block.marker == ON_EIGHT:
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
            subprocess.run([sys.executable, "-c", block.text], env=environment, check=True)
        else:
            exec(compiled(block, LOCAL_SERVER.sub(lambda _: self._server(), block.text)), self.namespace)

    def _server(self):
        """The address of the page's last `serve` command, which starts on a free port when first needed."""
        if self.address is None:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            self.servers.append(("127.0.0.1", port))
            flags = ["--host", "127.0.0.1", "--port", str(port), "--no-warmup"]
            server = subprocess.Popen([sys.executable, "-m", "tpu_models", *self.serve, *flags])
            self.cleanup.callback(server.wait)
            self.cleanup.callback(server.kill)
            deadline = time.monotonic() + 300
            while not _answers(port):
                assert server.poll() is None and time.monotonic() < deadline, "The server did not start."
                time.sleep(0.3)
            self.address = f"127.0.0.1:{port}"
        return self.address


def _answers(port):
    with (
        contextlib.suppress(OSError),
        contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=5)) as server,
    ):
        server.request("GET", "/health")
        return server.getresponse().status == 200
    return False


@pytest.fixture
def reader(tmp_path, monkeypatch):
    from huggingface_hub import constants

    from tpu_models import models
    from weight_mapping import hub

    hub.locate(DEFAULT_MODEL)
    # A model that has no stand-in is an error, and no download.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(pages.ROOT), prepend=os.pathsep)
    monkeypatch.setattr(models, "_KNOWN", list(models._KNOWN))
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("tpu_models")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(log.setLevel, log.level)
        following = Reader(tmp_path, cleanup)
        cleanup.callback(following.namespace.clear)  # Its functions would keep its models alive.

        def connect(self, address, connect=socket.socket.connect):
            assert address in following.servers, f"An example connects to {address}, which it did not start."
            return connect(self, address)

        monkeypatch.setattr(socket.socket, "connect", connect)
        yield following


def test_the_checks_find_planted_faults(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `b`: c\n[fine](#a-b-c) [anchor](#d) ![file](e.png) [web](https://example.org/f)\n\n"
        "<!-- not run: why -->\n```sh\ntpu-models inspect 'a b' \\\n  --alll > out  # A comment's end.\n```\n"
    )
    assert list(broken_links(page)) == ["#d", "e.png"]
    (block,) = pages.blocks(page)
    assert (block.marker, list(commands(block))) == ("not run: why", [["inspect", "a b", "--alll"]])
    with pytest.raises(Exception, match="--alll"):
        parse(*commands(block))
