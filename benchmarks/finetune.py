"""LoRA on real weights: whether a short run learns, and how long a step takes beside transformers with peft.

    python benchmarks/finetune.py learn
    python benchmarks/finetune.py time [--dtype bfloat16] [--peer]
    python benchmarks/finetune.py sample [--dtype bfloat16] [--batch 16]

The task needs no download: say what a function of Python's standard library does, as its docstring does.
The held-out functions come from other modules.
"""

import argparse
import importlib
import inspect
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

TRAINING = "os os.path math operator itertools functools inspect ast calendar codecs logging re shutil signal"
TRAINING += " socket sys tempfile threading time traceback gc locale platform curses.ascii dis pydoc"
HELD_OUT = "statistics heapq base64 textwrap urllib.parse secrets fnmatch gzip"
SHOWN = ("statistics.median", "heapq.heappop", "base64.b64encode")
RANK = 8
ALPHA = 16
RATE = 1e-3


def question(name: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Python"}, {"role": "user", "content": f"What does {name} do?"}]


def examples(modules: str, tokenizer: Any, length: int) -> dict[str, np.ndarray]:
    """Packed conversations, in which only the answers count."""
    import tpu_models as tm

    sequences = []
    labels = []
    for module in modules.split():
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            answer = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if not name.startswith("_") and answer.endswith(".") and len(answer) < 120:
                asked = question(f"{module}.{name}")
                prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
                reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
                sequences.append(prompt + reply)
                labels.append([-100] * len(prompt) + reply)
    return tm.pack(sequences, length, labels)


def ours(arguments: argparse.Namespace) -> tuple[Any, Callable[[dict[str, np.ndarray]], float]]:
    """The model, and a function that trains it on one batch."""
    import optax
    from flax import nnx

    import tpu_models as tm

    model = tm.load(arguments.model, dtype=arguments.dtype)
    tm.add_lora(model, rank=RANK, alpha=ALPHA)
    optimizer = nnx.Optimizer(model, optax.adamw(RATE), wrt=nnx.LoRAParam)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: nnx.Optimizer, batch: dict[str, np.ndarray]) -> Any:
        loss, gradient = nnx.value_and_grad(tm.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, **batch)
        optimizer.update(model, gradient)
        return loss

    return model, lambda batch: float(step(model, optimizer, batch))


def theirs(arguments: argparse.Namespace) -> tuple[Any, Callable[[dict[str, np.ndarray]], float]]:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], RATE, fused=True
    )

    def step(batch: dict[str, np.ndarray]) -> float:
        tokens = torch.tensor(batch["input_ids"])
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def learn(arguments: argparse.Namespace) -> None:
    import jax
    import transformers

    import tpu_models as tm

    model, step = ours(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    training, held_out = (examples(modules, tokenizer, arguments.length) for modules in (TRAINING, HELD_OUT))
    held_out_loss = jax.jit(tm.loss)

    def report(when: str) -> None:
        print(f"{when}: held-out loss {held_out_loss(model, **held_out):.3f}")
        llm = tm.LLM(model, max_model_len=128)
        params = tm.SamplingParams(temperature=0, max_tokens=32)
        for name, result in zip(SHOWN, llm.chat([question(name) for name in SHOWN], params), strict=True):
            print(f"  {name}: {result.outputs[0].text!r}", flush=True)

    print(
        *(f"{each['segment_ids'].max() + 1} examples," for each in (training, held_out)),
        "to train and held out",
    )
    report("Before")
    rows = itertools.cycle(np.random.default_rng(0).permutation(len(training["labels"])))
    start = time.time()
    for _ in range(arguments.steps):
        picked = list(itertools.islice(rows, arguments.batch))
        step({name: array[picked] for name, array in training.items()})
    report(f"After {arguments.steps} steps in {time.time() - start:.0f} s")


def time_steps(arguments: argparse.Namespace) -> None:
    _, step = (theirs if arguments.peer else ours)(arguments)
    batch = {"input_ids": np.random.default_rng(0).integers(1000, size=(arguments.batch, arguments.length))}
    seconds = []
    losses = []
    for _ in range(1 + arguments.repeats):
        start = time.perf_counter()
        losses.append(step(batch))
        seconds.append(time.perf_counter() - start)
        print(f"{seconds[-1]:.2f} s, loss {losses[-1]:.4f}", flush=True)
    print(f"First step {seconds[0]:.1f} s, then a median of {statistics.median(seconds[1:]):.2f} s")


def time_sampling(arguments: argparse.Namespace) -> None:
    import tpu_models as tm

    model = tm.load(arguments.model, dtype=arguments.dtype)
    tm.add_lora(model, rank=RANK, alpha=ALPHA)
    own = tm.LLM(model)
    slots = tm.LLM(arguments.model, dtype=arguments.dtype, max_lora_rank=RANK)
    params = tm.SamplingParams(temperature=1, max_tokens=32, ignore_eos=True)
    prompts = [[n] for n in range(arguments.batch)]
    with tempfile.TemporaryDirectory() as folder:
        tm.save_lora(model, folder)
        works = {
            "No adapter": lambda: slots.generate(prompts, params),
            "The model's own": lambda: own.generate(prompts, params),
            "In a slot": lambda: slots.generate(prompts, params, lora=folder),
            "update_weights": lambda: own.update_weights(model),
        }
        rounds = [
            [timeit.timeit(work, number=1) for work in works.values()] for _ in range(1 + arguments.repeats)
        ]
    for name, seconds in zip(works, np.median(rounds[1:], axis=0), strict=True):
        print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("learn", "time", "sample"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peer", action="store_true", help="time transformers with peft")
    for flag, default in (("batch", 4), ("length", 128), ("steps", 30), ("repeats", 3)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    given = parser.parse_args()
    {"learn": learn, "time": time_steps, "sample": time_sampling}[given.what](given)
