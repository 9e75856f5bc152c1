"""Steered decode as a share of plain decode: `python benchmarks/steering.py`.

The plain engine has no taps. Runs alternate, and the medians count.
"""

import statistics

import numpy as np

import tpu_models as tm
from tpu_models.evaluation.timing import decode_speed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = ["layers.10", "layers.20"]


def main() -> None:
    plain, tapped = (tm.LLM(MODEL, max_model_len=256, taps=taps) for taps in (None, TAPS))
    steer = dict.fromkeys(TAPS, np.full(plain.engine.model.config.hidden_size, 0.1))
    print("| Batch | Plain, tokens/s | Steered | Share |\n| --- | --- | --- | --- |")
    for batch in (1, 16):
        runs = [
            (decode_speed(plain, batch, 32), decode_speed(tapped, batch, 32, steer=steer)) for _ in range(6)
        ]
        before, after = map(statistics.median, zip(*runs[1:], strict=True))
        print(f"| {batch} | {before:.0f} | {after:.0f} | {after / before:.0%} |")


if __name__ == "__main__":
    main()
