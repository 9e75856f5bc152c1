"""`tpu-models serve` under load: against `LLM.generate`, or against llama-server.

python benchmarks/load.py stress
python benchmarks/load.py routes
python benchmarks/load.py versus --llama-server llama.cpp/build/bin/llama-server --gguf q8_0.gguf

`stress` sends 1,000 chats from 64 clients. A tenth hang up, a tenth are malformed, and half of the rest
stream. `generate` then gets the same prompts, and the number of tokens that each client received.
`routes` spreads the same mix over chats, responses, messages and embeddings.
`versus` streams the same chats to both servers from 16 clients. Each `--setting` is a set of llama-server's
flags, and the best one counts. The client shares the cores, so it is plain sockets and parses little.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
import uvloop

QUESTIONS = Path(__file__).with_name("held_out_prompts.txt").read_text().splitlines()
RECIPE = "int8-w8a8:g32"
THREADS = len(os.sched_getaffinity(0))
HANG_UP_AFTER = 4
SETTINGS = [f"-fa {flash} {kv}" for flash in ("on", "off") for kv in ("-kvu", "-no-kvu")]
MALFORMED = (
    b'{"messages": [{"role": "user", "content": "Hi"',
    b'{"messages": "Hi"}',
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": NaN}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "n": 1000000}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000000}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "("}}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "model": "another"}',
    b'{"messages": ' + b"[" * 10_000,
    b"\xff" * 1000,
)


class Call(NamedTuple):
    body: bytes
    messages: list[dict[str, str]] | None = None
    tokens: int = 0
    """That the client receives."""
    hangs_up: bool = False
    path: str = "/v1/chat/completions"


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def get(self, path: str) -> httpx.Response:
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", trust_env=False, verify=False)

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^tpu_models_{name} (.+)", self.get("/metrics").text, re.MULTILINE)[0])


def chat(number: int, tokens: int, *, stream: bool, hangs_up: bool = False) -> Call:
    """Prompts begin with their number, so that they share the template's system message and nothing else."""
    messages = [{"role": "user", "content": f"{str(number)[::-1]}. {QUESTIONS[number % len(QUESTIONS)]}"}]
    body: dict[str, Any] = {"messages": messages, "max_tokens": tokens, "stream": stream, "ignore_eos": True}
    body |= {"temperature": 0, "top_k": 1, "stream_options": {"include_usage": True}}
    return Call(json.dumps(body).encode(), messages, HANG_UP_AFTER if hangs_up else tokens, hangs_up)


def mixed(number: int) -> Call:
    if number % 10 == 3:
        return Call(MALFORMED[number // 10 % len(MALFORMED)])
    if number % 10 == 7:
        return chat(number, 512, stream=True, hangs_up=True)
    return chat(number, random.Random(number).randint(4, 28), stream=number // 10 % 2 == 0)


def rerouted(call: Call, path: str) -> Call:
    """The same request in another route's words. A malformed one stays malformed."""
    if call.messages is None:
        body = call.body if path == "/v1/messages" else call.body.replace(b'"messages"', b'"input"')
        return call._replace(body=body.replace(b'"Hi"}', b"7}").replace(b"1000000", b"-1"), path=path)
    asked = json.loads(call.body)
    del asked["stream_options"]
    if path == "/v1/responses":
        asked["input"] = asked.pop("messages")
        asked["max_output_tokens"] = asked.pop("max_tokens")
    elif path == "/v1/embeddings":
        asked = {"input": [call.messages[0]["content"]] * (16 if call.hangs_up else 1)}
        call = call._replace(tokens=0)
    return call._replace(body=json.dumps(asked).encode(), path=path)


async def send(port: int, call: Call) -> tuple[int, int]:
    """The status, and the number of prompt tokens. It fails unless exactly the expected tokens came."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {call.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(call.body)}\r\n\r\n"
    with contextlib.closing(writer):
        writer.write(head.encode() + call.body)
        if call.hangs_up and not call.tokens:  # No stream shows when the work has begun.
            await asyncio.sleep(0.2)
            return 200, 0
        status = int((await reader.readline()).split()[1])
        if call.hangs_up and status == 200:
            for _ in range(HANG_UP_AFTER):
                await reader.readuntil(b"data: {")
            return status, 0
        usage = dict(re.findall(rb'"(prompt|completion|output)_tokens":(\d+)', await reader.read()))
    assert int(usage.get(b"completion", usage.get(b"output", 0))) == call.tokens, (status, usage, call)
    return status, int(usage.get(b"prompt", 0))


def run(
    server: Server, calls: list[Call], clients: int, each: Callable[[int], None] = lambda _: None
) -> tuple[float, list[tuple[int, int]]]:
    """Tokens per second, and the answers. Each client sends its next call when the last has ended."""
    left = iter(calls)
    answers: list[tuple[int, int]] = []

    async def client() -> None:
        for call in left:
            answers.append(await send(server.port, call))
            each(len(answers))

    async def together() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    start = time.perf_counter()
    uvloop.run(together())
    return sum(call.tokens for call in calls) / (time.perf_counter() - start), answers


@contextlib.contextmanager
def started(*command: Any) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, psutil.Process(process.pid))
            while True:
                assert process.poll() is None, f"This failed: {' '.join(line)}"
                with contextlib.suppress(httpx.TransportError):
                    if server.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def ours(model: str, **sizes: int) -> contextlib.AbstractContextManager[Server]:
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    return started(sys.executable, "-m", "tpu_models", "serve", model, "--quantization", RECIPE, *flags)


def stress(arguments: argparse.Namespace) -> None:
    import tpu_models as tm

    # A pool that fills early, since the prefix cache would otherwise keep touching new memory.
    model = arguments.model
    sizes = {"max_model_len": 1024, "num_blocks": 512}
    memory: list[int] = []

    def watch(count: int) -> None:
        if count % (arguments.requests // 4) == 0:
            memory.append(server.process.memory_info().rss >> 20)

    with ours(model, **sizes) as server:
        llm = tm.LLM(model, quantization=RECIPE, **sizes)
        llm.warmup()
        for turn in range(arguments.rounds):
            calls = [mixed(turn * arguments.requests + number) for number in range(arguments.requests)]
            served, answers = run(server, calls, arguments.clients, watch)
            good = [call for call in calls if call.messages]
            params = [tm.SamplingParams(temperature=0, max_tokens=x.tokens, ignore_eos=True) for x in good]
            start = time.perf_counter()
            llm.chat([call.messages for call in good], params)
            direct = sum(call.tokens for call in good) / (time.perf_counter() - start)
            statuses = Counter(status for status, _ in answers)
            pages = server.metric("used_pages")
            print(f"served {served:.0f} tokens/s, generate {direct:.0f}, ratio {served / direct:.3f}")
            print(f"  statuses {dict(statuses)}, pages in use {pages:.0f}, MiB {memory}", flush=True)
            assert statuses[200] == len(good) and max(statuses) < 500 and not pages


def routes(arguments: argparse.Namespace) -> None:
    paths = random.Random(0).choices(
        [None, "/v1/responses", "/v1/messages", "/v1/embeddings"], k=arguments.requests
    )
    calls = [rerouted(mixed(number), path) if path else mixed(number) for number, path in enumerate(paths)]
    with ours(arguments.model, max_model_len=1024, num_blocks=512) as server:
        for _ in range(arguments.rounds):
            _, answers = run(server, calls, arguments.clients)
            time.sleep(1)  # For the last hang-up.
            statuses = Counter(status for status, _ in answers)
            pages = server.metric("used_pages")
            hang_ups = sum(call.hangs_up for call in calls)
            print(f"statuses {dict(statuses)}, of which {hang_ups} hung up; pages in use {pages:.0f}")
            assert statuses[200] == sum(bool(call.messages) for call in calls)
            assert max(statuses) < 500 and not pages


def versus(arguments: argparse.Namespace) -> None:
    clients = arguments.clients
    llama = [arguments.llama_server, "-m", arguments.gguf, "-t", THREADS, "-np", clients, "-c", 256 * clients]
    llama += ["--offline", "--cache-ram", 0]  # No prompt comes twice, so saving slots would only cost time.
    with contextlib.ExitStack() as stack:
        servers = {"tpu-models": stack.enter_context(ours(arguments.model, max_num_seqs=clients))}
        for setting in arguments.setting or SETTINGS:
            servers[f"llama-server {setting}"] = stack.enter_context(started(*llama, *setting.split()))
        for server in servers.values():  # Every slot then has the system message.
            run(server, [chat(number, 2, stream=True) for number in range(clients)], clients)
        speeds: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(1, arguments.rounds + 1):
            numbers = range(1000 * turn, 1000 * turn + arguments.requests)
            calls = [chat(number, random.Random(number).randint(32, 96), stream=True) for number in numbers]
            prompt_tokens = set()
            for name, server in servers.items():
                speed, answers = run(server, calls, clients)
                speeds[name].append(speed)
                prompt_tokens.add(sum(count for _, count in answers))
            assert len(prompt_tokens) == 1, f"The servers read different prompts: {prompt_tokens}"
            print(f"{prompt_tokens.pop()} prompt tokens, {sum(call.tokens for call in calls)} generated")
    for name, found in speeds.items():
        print(f"{name}: {' '.join(f'{speed:.1f}' for speed in found)} tokens/s")
    own, *others = map(statistics.median, speeds.values())
    print(f"ratio {own / max(others):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for job, size, requests, clients in (
        (stress, "135M", 1000, 64),
        (routes, "135M", 1000, 64),
        (versus, "360M", 32, 16),
    ):
        command = commands.add_parser(job.__name__)
        command.set_defaults(job=job)
        command.add_argument("--model", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        command.add_argument("--requests", type=int, default=requests)
        command.add_argument("--clients", type=int, default=clients)
        command.add_argument("--rounds", type=int, default=1)
    command.add_argument("--llama-server", type=Path, required=True)
    command.add_argument("--gguf", type=Path, required=True)
    command.add_argument("--setting", action="append", help="such as --setting='-fa on -kvu'")
    arguments = parser.parse_args()
    arguments.job(arguments)


if __name__ == "__main__":
    main()
