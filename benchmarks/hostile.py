"""Requests that could hurt others, each beside a probe of the server: `python benchmarks/hostile.py`.

While a case runs, one client asks for `/health` and another for four tokens, again and again. A case that has
not ended after a few seconds hangs up, and the probes go on a little longer. The server is killed if its
resident memory passes the cap. The exit status is 1 if a case misses a bound.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from load import Server, ours

from weight_mapping import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
MAX_HEALTH_SECONDS = 1
MAX_SMALL_SECONDS = 2
MAX_GROWTH = 500e6
SMALL = json.dumps({"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}).encode()
SCORED = {"n": 128, "max_tokens": 0, "echo": True, "logprobs": 20}
LETTERS = "abcdefghij" * 400
WORDS = "lorem ipsum dolor sit amet, "


@contextlib.contextmanager
def long_context_model() -> Iterator[str]:
    """The model with a config that admits long prompts. What it answers to them does not matter here."""
    with tempfile.TemporaryDirectory() as folder:
        for path in hub.locate(MODEL, None).iterdir():
            Path(folder, path.name).symlink_to(path)
        config = Path(folder, "config.json")
        values = json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}
        config.unlink()
        config.write_text(json.dumps(values))
        yield folder


def with_schema(schema: Any, **others: Any) -> dict[str, Any]:
    return {"prompt": "Hi", "max_tokens": 64, "structured_outputs": {"json": schema}} | others


def cases() -> dict[str, list[dict[str, Any]]]:
    """The bodies of each case are sent at once."""
    endless = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True}
    optional = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}, "type": "object"}
    return {
        "4,000 letters scored, `n` of 128": [SCORED | {"prompt": LETTERS}],
        "The same with 8 prompts": [SCORED | {"prompt": [f"{n}{LETTERS}" for n in range(8)]}],
        "300 tokens scored, `n` of 128": [SCORED | {"prompt": list(range(100, 400))}],
        "Three prompts of 16 MB": [{"prompt": WORDS * (16_000_000 // len(WORDS))}] * 3,
        "Three prompts of 2 MB": [{"prompt": WORDS * (2_000_000 // len(WORDS))}] * 3,
        "A prompt of 100,000 tokens that fits": [{"prompt": [1000 + n % 9000 for n in range(100_000)]}],
        "900,000 unknown keys": [{"prompt": "Hi"} | dict.fromkeys(map(str, range(900_000)), 0)],
        "A `pattern` of 200,000 characters": [with_schema({"type": "string", "pattern": "(a|b)" * 40_000})],
        "600 optional properties, `n` of 32": [with_schema(optional, n=32)],
        "`a{100000}`, `n` of 32": [endless | {"structured_outputs": {"regex": "a{100000}"}, "n": 32}],
        "16,384 biases, 1,000 prompts": [
            {
                "prompt": ["Hi"] * 1000,
                "logit_bias": dict.fromkeys(map(str, range(16_384)), 1),
                "max_tokens": 4,
            }
        ],
        "`n` of 64": [endless | {"n": 64}],
    }


async def call(server: Server, method: str, path: str, body: bytes = b"") -> int:
    """The status, after the whole reply has been read and thrown away."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    with contextlib.closing(writer):
        writer.write(f"{head}\r\n\r\n".encode() + body)
        status = int((await reader.readline()).split()[1])
        while await reader.read(2**20):
            pass
    return status


async def beside(
    server: Server, bodies: list[bytes], seconds: float, cap: float
) -> tuple[str, float, float, int]:
    """What the bodies got, the slowest answer to each probe, and the most resident memory."""
    end = time.monotonic() + seconds + 1

    async def probe(*request: Any) -> float:
        slowest = 0.0
        while (start := time.monotonic()) < end:
            assert await call(server, *request) == 200
            slowest = max(slowest, time.monotonic() - start)
            await asyncio.sleep(0.1)
        return slowest

    async def watch() -> int:
        peak = 0
        while time.monotonic() < end:
            peak = max(peak, server.process.memory_info().rss)
            if peak > cap:
                server.process.kill()
                sys.exit("The server passed the memory cap.")
            await asyncio.sleep(0.02)
        return peak

    async def hostile() -> str:
        try:
            async with asyncio.timeout(seconds):
                statuses = await asyncio.gather(*(call(server, "POST", "/v1/completions", x) for x in bodies))
        except TimeoutError:
            return "hung up"
        return ", ".join(map(str, sorted(set(statuses))))

    return await asyncio.gather(
        hostile(), probe("GET", "/health"), probe("POST", "/v1/completions", SMALL), watch()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5, help="after which a case hangs up")
    parser.add_argument("--memory-cap", type=float, default=4e9, help="in bytes")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    arguments = parser.parse_args()
    missed = False
    with long_context_model() as folder, ours(folder, max_model_len=CONTEXT) as server:
        asyncio.run(call(server, "POST", "/v1/completions", SMALL))
        idle = server.process.memory_info().rss
        print(
            "| Request | Status | `/health`, s | Small request, s | Above idle, MB |\n" + "| --- " * 5 + "|"
        )
        for name, bodies in cases().items():
            if arguments.only not in name:
                continue
            encoded = [json.dumps(body).encode() for body in bodies]
            status, health, small, peak = asyncio.run(
                beside(server, encoded, arguments.seconds, arguments.memory_cap)
            )
            print(
                f"| {name} | {status} | {health:.2f} | {small:.2f} | {(peak - idle) / 1e6:.0f} |", flush=True
            )
            missed |= health > MAX_HEALTH_SECONDS or small > MAX_SMALL_SECONDS or peak - idle > MAX_GROWTH
    sys.exit(missed)


if __name__ == "__main__":
    main()
