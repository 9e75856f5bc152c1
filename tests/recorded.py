"""Each family's checkpoint with transformers' logits, for processes that have no torch.

`python -m tests.recorded FOLDER` writes them, and $TPU_MODELS_RECORDED says where to find them.
"""

import functools
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from tests import families

VARIABLE = "TPU_MODELS_RECORDED"
PUBLISHED = {
    "deepseek+fp8": ("deepseek", "fp8-24x32-bf16"),
    "gpt-oss+mxfp4": ("gpt-oss", "mxfp4"),
    "qwen2+awq": ("qwen2", "awq"),
    "qwen3-moe+gptq": ("qwen3-moe", "gptq-4-act-order"),
}
NAMES = (*families.FAMILIES, *PUBLISHED)
TOKENS = families.random_tokens(4, 40)  # Beyond every family's window, chunk and original RoPE length.


def record(name, folder):
    if name in PUBLISHED:
        from tests.quantization.checkpoints import publish

        source, reference = publish(*PUBLISHED[name], families.scratch_folder(name))
    else:
        source, reference = families.checkpoint(name), families.reference(name)
    shutil.copytree(source, folder / name, dirs_exist_ok=True)
    np.save(folder / f"{name}.npy", families.reference_logits(reference, TOKENS))


@functools.cache
def recorded(name):
    """The checkpoint's folder, and transformers' logits for `TOKENS`."""
    folder = Path(os.environ[VARIABLE]) if VARIABLE in os.environ else families.scratch_folder("recorded")
    if not (folder / f"{name}.npy").exists():
        record(name, folder)
    return folder / name, np.load(folder / f"{name}.npy")


def check_engine(llm, expected, atol=1e-4):
    """Decodes `TOKENS` from prompts of several lengths, one forced token at a time, against their logits."""
    import tpu_models as tm

    expected = families.log_softmax(expected)

    def check(lengths):
        prompts = [{"prompt_token_ids": row[:n].tolist()} for row, n in zip(TOKENS, lengths, strict=True)]
        results = llm.generate(prompts, tm.SamplingParams(temperature=0, max_tokens=1, logprobs=-1))
        for row, (result, length) in enumerate(zip(results, lengths, strict=True)):
            (step,) = result.outputs[0].logprobs
            found = [step[token].logprob for token in sorted(step)]
            np.testing.assert_allclose(found, expected[row, length - 1], atol=atol, rtol=0)

    # Each round finds the last one's pages in the prefix cache, and so computes one token or a few.
    for more in range(5):
        check([length + more for length in (1, 9, 20, 35)])
    assert llm.stats()["cached_tokens"] > 0


if __name__ == "__main__":
    for each in NAMES:
        record(each, Path(sys.argv[1]))
