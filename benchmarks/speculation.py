"""Decode speed at batch 1 with and without speculation, at the default pace.

python benchmarks/speculation.py --draft DIR

Both engines answer each prompt greedily, in turn. The useless draft is the given one with its rows shuffled.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

import tpu_models as tm
from tpu_models.cli.options import DEFAULT_MODEL
from tpu_models.evaluation.timing import answer_speed
from weight_mapping import folder
from weight_mapping.tensor import whole

PASSAGES = (
    "The ferry leaves the north pier at a quarter past seven. Cars must be in the queue twenty minutes "
    "earlier, and dogs travel on the upper deck. In a strong west wind the crossing is cancelled, and "
    "tickets stay valid for a week. Tea is sold on board, but only for cash.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Minutes, 4 May. The roof will be repaired before winter. Marta asks for three quotes and reports in "
    "June. The garden gate stays locked after dark. Fees rise by two percent, and the next meeting is on "
    "8 June.",
)
COPIES = [f"Repeat this exactly, word for word:\n\n{passage}" for passage in PASSAGES]


def scrambled(draft: Path, into: Path) -> Path:
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    tensors = {}
    for name, tensor in folder.read_tensors(draft).items():
        values = tensor.read(whole(tensor.shape))
        tensors[name] = rng.permutation(values) if values.ndim == 2 else np.array(values)
    save_file(tensors, into / "model.safetensors")
    shutil.copy(draft / "config.json", into)
    return into


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--cases", nargs="+", default=["eagle3", "useless", "ngram"])
    arguments = parser.parse_args()
    varied = Path(__file__).with_name("held_out_prompts.txt").read_text().splitlines()
    plain = tm.LLM(arguments.model)
    print("| Proposer | Plain | Speculative | Ratio | Tokens per verification | Steps that verify |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        cases = {
            "eagle3": ({"model": arguments.draft}, varied),
            "useless": ({"model": scrambled(arguments.draft, Path(temporary))}, varied[::2]),
            "ngram": ({"method": "ngram"}, COPIES),
        }
        for name in arguments.cases:
            config, prompts = cases[name]
            fast = tm.LLM(arguments.model, speculative_config=config, max_num_batched_tokens=64)
            fast.warmup()
            answer_speed(plain, prompts[:1], 4)
            pairs = [[answer_speed(llm, [p], arguments.max_tokens) for llm in (plain, fast)] for p in prompts]
            before, after = (statistics.harmonic_mean(speeds) for speeds in zip(*pairs, strict=True))
            stats = fast.stats()
            length = 1 + stats["accepted_tokens"] / stats["verifications"]
            share = stats["verifications"] / stats["steps"]
            print(
                f"| {name} | {before:.1f} | {after:.1f} | {after / before:.2f} "
                f"| {length:.2f} | {share:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
