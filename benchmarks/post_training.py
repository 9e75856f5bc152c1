"""Short runs of SFT, DPO and GRPO on SmolLM2-135M, with held-out measures before and after.

python benchmarks/post_training.py sft|dpo|grpo
"""

import argparse
import itertools
import json
import random
import re
import tempfile
import time
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
HELD_OUT = 24
GRPO = {"num_generations": 8, "max_completion_length": 12}
BATCH = {"sft": 8, "dpo": 8, "grpo": 4}


def rows(method: str) -> list[dict[str, Any]]:
    """Sums of two numbers up to 12, shuffled. A pair of numbers appears once, in either order."""
    pairs = list(itertools.combinations_with_replacement(range(1, 13), 2))
    random.Random(0).shuffle(pairs)
    found = []
    for a, b in pairs:
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {a} + {b}?"},
        ]
        terse = [{"role": "assistant", "content": f"Sum: {a + b}"}]
        wordy = [{"role": "assistant", "content": f"{a} + {b} = {a + b}"}]
        columns = {"sft": {"completion": terse}, "dpo": {"chosen": terse, "rejected": wordy}}
        found.append({"prompt": prompt} | columns.get(method, {"answer": str(a + b)}))
    return found


def correct(
    completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
) -> list[float]:
    """The reply ends before the limit, and its last number is the sum."""
    return [
        float(
            len(ids) < GRPO["max_completion_length"] and re.findall(r"\d+", reply[0]["content"])[-1:] == [x]
        )
        for reply, ids, x in zip(completions, completion_ids, answer, strict=True)
    ]


def ours(method: str, dtype: str, **options: Any) -> list[dict[str, Any]]:
    import tpu_models as tm

    model = tm.load(MODEL, dtype=dtype)
    tm.add_lora(model, rank=RANK)
    options |= GRPO | {"reward_funcs": correct} if method == "grpo" else {}
    return getattr(tm, method)(model, rows(method)[HELD_OUT:], batch_size=BATCH[method], **options).history


def learn(method: str, dtype: str, steps: int) -> dict[str, Any]:
    """The first step warms up with a rate of 0, so the measure after it is that of the untrained model."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "eval_dataset": rows(method)[:HELD_OUT], "logging_steps": 1}
        options |= {"learning_rate": 5e-4, "warmup_steps": 1}
        ours(method, dtype, max_steps=1, **options)
        history = ours(method, dtype, max_steps=steps, **options)
    before, after = (
        {k: round(v, 4) for k, v in history[n].items() if k.startswith("eval_")} for n in (0, -1)
    )
    return {"before": before, "after": after, "seconds": round(time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=list(BATCH))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=15)
    given = parser.parse_args()
    print(json.dumps(vars(given) | learn(given.method, given.dtype, given.steps)))


if __name__ == "__main__":
    main()
