"""SmolLM2's greedy answers in transformers, for processes that have no torch and no network.

`python -m tests.kernels.recorded_answers FOLDER` writes them beside those of tests/recorded.py.
"""

import json
import os
import sys
from pathlib import Path

from tests.recorded import VARIABLE

NEW_TOKENS = 12
_FILE = "answers.json"
_QUESTIONS = [
    "What is the capital of France?",
    "Explain binary search briefly.",
    "Which number is missing? " + ", ".join(str(n) for n in range(1, 36) if n != 17),
]


def compute():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tpu_models.cli.options import DEFAULT_MODEL
    from weight_mapping import hub

    folder = str(hub.locate(DEFAULT_MODEL, None))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for question in _QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS)
        answers.append((prompt, tokens[0, len(prompt) :].tolist()))
    return folder, answers


def recorded_answers():
    """The model's folder, and each prompt's tokens with its answer's."""
    return json.loads(Path(os.environ[VARIABLE], _FILE).read_text()) if VARIABLE in os.environ else compute()


if __name__ == "__main__":
    Path(sys.argv[1], _FILE).write_text(json.dumps(compute()))
