"""Greedy tokens through the engine against transformers', on real weights in float32.

The slow lane takes GPT-2. For a larger model: `python -m tests.test_real_families HuggingFaceTB/SmolLM3-3B`.
"""

import json
import subprocess
import sys

import pytest

QUESTIONS = ["What is the capital of France?", "Write a haiku about rain 🌧.", "def binary_search(items, x):"]
COUNT = 24


def reference_tokens(name):
    """Each prompt, and what follows it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text in QUESTIONS:
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=COUNT)
        yield prompt, whole[0, len(prompt) :].tolist()


def check(name):
    """transformers runs in a process of its own, so that the two copies are never in memory together."""
    import tpu_models as tm

    command = [sys.executable, "-m", "tests.test_real_families", name, "reference"]
    pairs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    llm = tm.LLM(name, dtype="float32", max_model_len=512, max_num_seqs=4)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in pairs]
    results = llm.generate(prompts, tm.SamplingParams(temperature=0, max_tokens=COUNT))
    assert [result.outputs[0].token_ids for result in results] == [expected for _, expected in pairs]
    return results


@pytest.mark.slow
def test_gpt2():
    check("openai-community/gpt2")


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(list(reference_tokens(sys.argv[1]))))
    else:
        for each in check(sys.argv[1]):
            print(f"Equal after {len(each.prompt_token_ids)} tokens: {each.outputs[0].text!r}")
