"""A tiny model whose tokenizer has every family's markup, and a way to put words in its mouth."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)
import copy
import functools
import json
import re

import tpu_models as tm
from tests.families import make_reference, scratch_folder
from tests.texts import BOS, EOS, byte_tokenizer

# Special, or only added, as in each family's own tokenizer.
SPECIAL = [
    f"<|{name}|>"
    for names in (
        "start channel message constrain end call return",
        "python_tag python_start python_end eom_id",
    )
    for name in names.split()
]
SPECIAL += [f"<|tool_{name}|>" for name in ("call_begin", "call_argument_begin", "call_end", "call")]
SPECIAL += ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|/tool_call|>", "<|observation|>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
SPECIAL += ["｜DSML｜", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<｜tool▁sep｜>"]
ADDED += [f"<｜tool▁{what}▁{edge}｜>" for what in ("call", "calls") for edge in ("begin", "end")]
ADDED += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
OTHER_END = 258
VOCAB_SIZE = 330
"""More than the tokenizer has, and no multiple of 32."""

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get-time"}},
]
HI = [{"role": "user", "content": "Hi"}]


@functools.cache
def checkpoint():
    folder, tokenizer = scratch_folder("replies"), copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens(["<|other_end|>", *SPECIAL], special_tokens=True)
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(folder)
    config = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": [EOS, OTHER_END]}
    make_reference("llama", config | {"max_position_embeddings": 4096}).save_pretrained(folder)
    return folder


@functools.cache
def engine(reply_format="auto", **changes):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_model_len": 4096, "num_blocks": 512}
    return tm.LLM(checkpoint(), reply_format=reply_format, **sizes | changes)


def tokens_of(text):
    return engine().get_tokenizer().encode(text, add_special_tokens=False)


def allows(request, token, drafts=()):
    return bool(request.constraint.allowed(drafts)[token // 32] >> token % 32 & 1)


def play(request, text, split=lambda: False):
    """The deltas if the model said `text` and ended. None if the request's grammar forbids that."""
    deltas, tokens = [], [*tokens_of(text), EOS]
    while request.finish_reason is None:
        if request.constraint and not allows(request, tokens[0]):
            return None
        request.append(tokens.pop(0))
        if request.finish_reason or split():
            deltas.append(request.take_output())
    cut_short = request.constraint and tokens[1:] and request.token_ids[-1] not in request._end_tokens
    return None if cut_short else deltas


def parts(deltas):
    """The reasoning, the content, and the calls with their arguments loaded."""
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls if re.fullmatch(r"call_\w+", call.id)}) == len(calls)
    return (
        "".join(delta.reasoning_content for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def ask(reply_format="auto", messages=HI, params=None, **options):
    params = tm.SamplingParams(**{"max_tokens": None} | (params or {}))
    frontend = engine(reply_format).frontend
    return frontend.open_completions(frontend.prepare_chat(messages, params, **options))[0]
