"""The time of an SFT step and of a GRPO iteration, ours or TRL's, on the same rows and adapters.

python benchmarks/beside_trl.py sft|grpo [--peer] [--dtype float32] [--gradient-checkpointing]

SFT learns the docstrings of Python's standard library. GRPO is asked the same questions, and its reward
differs within every group, so that neither side has a completion to skip.
"""

import argparse
import inspect
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from importlib import import_module
from typing import Any

from finetune import ALPHA, RANK, TRAINING, question

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 1e-5
EXAMPLES = 8
GENERATIONS = 8


def rows(method: str) -> list[dict[str, Any]]:
    found = []
    for module in TRAINING.split():
        for name, function in inspect.getmembers(import_module(module), inspect.isroutine):
            answer = " ".join((inspect.getdoc(function) or "").split())
            if not name.startswith("_") and 0 < len(answer) < 600:
                reply = {"completion": [{"role": "assistant", "content": answer}]}
                found.append({"prompt": question(f"{module}.{name}")} | (reply if method == "sft" else {}))
    return random.Random(0).sample(found, len(found))


def plain_words(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The tokenizer's common words have low ids."""
    return [-statistics.fmean(ids) / 1e4 for ids in completion_ids]


def ours(given: argparse.Namespace, data: list[dict[str, Any]]) -> list[float]:
    import tpu_models as tm
    from tpu_models.training.tuning.loop import Loop

    ends = [time.perf_counter()]
    Loop._show = lambda *_: ends.append(time.perf_counter())
    model = tm.load(MODEL, dtype=given.dtype)
    tm.add_lora(model, rank=RANK, alpha=ALPHA)
    options = {"max_steps": given.steps, "learning_rate": RATE}
    options["gradient_checkpointing"] = given.gradient_checkpointing
    if given.method == "sft":
        tm.sft(model, data, batch_size=EXAMPLES, **options)
    else:
        options |= {"num_generations": GENERATIONS, "max_completion_length": given.completion}
        tm.grpo(model, data, plain_words, batch_size=given.prompts, **options)
    return ends


def theirs(given: argparse.Namespace, data: list[dict[str, Any]]) -> list[float]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import peft
    import transformers
    import trl

    ends = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    options = {"max_steps": given.steps, "learning_rate": RATE, "bf16": given.dtype == "bfloat16"}
    options |= {"gradient_checkpointing": given.gradient_checkpointing, "use_cpu": True, "disable_tqdm": True}
    options |= {"report_to": "none", "save_strategy": "no", "dataloader_pin_memory": False}
    parts = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=given.dtype),
        "train_dataset": datasets.Dataset.from_list(data),
        "peft_config": peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
        "callbacks": [Clock()],
    }
    with tempfile.TemporaryDirectory() as folder:
        if given.method == "sft":
            config = trl.SFTConfig(folder, per_device_train_batch_size=EXAMPLES, **options)
            trl.SFTTrainer(args=config, **parts).train()
        else:
            options |= {"num_generations": GENERATIONS, "max_completion_length": given.completion}
            config = trl.GRPOConfig(
                folder, per_device_train_batch_size=given.prompts * GENERATIONS, **options
            )
            trl.GRPOTrainer(args=config, reward_funcs=plain_words, **parts).train()
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=["sft", "grpo"])
    parser.add_argument("--peer", action="store_true", help="time TRL")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--gradient-checkpointing", action="store_true", help="which is TRL's default")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=1, help="in a GRPO iteration")
    parser.add_argument("--completion", type=int, default=64, help="the most tokens of a GRPO completion")
    given = parser.parse_args()
    # Each side shuffles in its own way, so every step takes all the rows and both see the same ones.
    data = rows(given.method)[: EXAMPLES if given.method == "sft" else given.prompts]
    ends = (theirs if given.peer else ours)(given, data)
    first, *later = (round(end - start, 2) for start, end in itertools.pairwise(ends))
    print(json.dumps(vars(given) | {"first": first, "later": later, "median": statistics.median(later)}))


if __name__ == "__main__":
    main()
