"""Two real processes over loopback, running the same script."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpu_models as tm
from tests.families import checkpoint, random_tokens, reference, reference_logits

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(size, seed=size).tolist() for size in (21, 3, 9)]
SIZES = {"max_num_batched_tokens": 4, "max_model_len": 40, "block_size": 4}
SCRIPT = f"""
import json, os, sys
import jax
address, host, folder, ending = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(host), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import tpu_models as tm
llm = tm.LLM(folder, mesh={{"data": 2, "model": 2}}, **{SIZES})
prompts = {PROMPTS} if host == "0" else [[1]]
params = [tm.SamplingParams(temperature=0), tm.SamplingParams(seed=1, presence_penalty=1), None]
print("RESULT", json.dumps([each.outputs[0].token_ids for each in llm.generate(prompts, params)]), flush=True)
for count, delta in enumerate(llm.stream([1, 2], tm.SamplingParams(max_tokens=30))):
    if count == 3 and ending == host == "0":
        raise RuntimeError("the first host fails")
    if count == 3 and ending == host == "1":
        os.kill(os.getpid(), 9)
print("FINISHED")
"""


def on_two_hosts(ending):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    folder = checkpoint("gpt-oss")

    def host(number):
        command = [sys.executable, "-c", SCRIPT, address, number, folder, ending]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(host, "01"))


def tokens_of(done):
    assert "RESULT" in done.stdout, done.stderr
    return json.loads(done.stdout.split("RESULT")[1].splitlines()[0])


def test_two_hosts_give_the_tokens_of_one():
    first, second = on_two_hosts("none")
    greedy, seeded, _ = tokens_of(first)
    assert tokens_of(second) == tokens_of(first) and first.returncode == second.returncode == 0
    assert (
        reference_logits(reference("gpt-oss"), [PROMPTS[0] + greedy])[0, 20:-1].argmax(-1).tolist() == greedy
    )
    (alone,) = tm.LLM(checkpoint("gpt-oss"), **SIZES).generate(
        PROMPTS[1], tm.SamplingParams(seed=1, presence_penalty=1)
    )
    assert seeded == alone.outputs[0].token_ids


@pytest.mark.parametrize("ending", ["0", "1"], ids=["the first raises", "the second is killed"])
def test_when_a_host_dies_the_other_ends_with_an_error(ending):
    for done in on_two_hosts(ending):
        assert tokens_of(done) and done.returncode != 0 and "FINISHED" not in done.stdout
