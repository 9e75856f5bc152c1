"""Conversations with tools, through the published chat templates."""

import json

import pytest

from tests.replies import HI, TOOLS, ask, engine, parts, play

TEMPLATES = {
    "meta-llama--Llama-3.1-8B-Instruct/chat_template.jinja": "<|eot_id|>",
    "meta-llama--Llama-3.2-3B-Instruct/chat_template.jinja": "<|eot_id|>",
    "meta-llama--Llama-3.2-3B-Instruct/tokenizer_config.json": "<|eot_id|>",
    "meta-llama--Llama-3.3-70B-Instruct/chat_template.jinja": "<|eot_id|>",
    "meta-llama--Llama-4-Scout-17B-16E-Instruct/chat_template.jinja": "<|eot|>",
    "Qwen--Qwen2.5-7B-Instruct/chat_template.jinja": "<|im_end|>",
    "Qwen--Qwen2.5-VL-3B-Instruct/tokenizer_config.json": "<|im_end|>",
    "Qwen--Qwen2.5-VL-3B-Instruct/chat_template.json": "<|im_end|>",
    "Qwen--Qwen2.5-VL-7B-Instruct/chat_template.jinja": "<|im_end|>",
    (QWEN3 := "Qwen--Qwen3-0.6B/chat_template.jinja"): "<|im_end|>",
    "Qwen--Qwen3-8B/tokenizer_config.json": "<|im_end|>",
    "Qwen--Qwen3-VL-2B-Instruct/chat_template.jinja": "<|im_end|>",
    "google--gemma-3-27b-it/chat_template.jinja": "<end_of_turn>",
    "microsoft--Phi-3-mini-128k-instruct/chat_template.jinja": "<|end|>",
    (XML := "Qwen--Qwen3.5-27B/chat_template.jinja"): "<|im_end|>",
    (GLM := "zai-org--GLM-4.5/chat_template.jinja"): "<|observation|>",
    (R1 := "deepseek-ai--DeepSeek-R1/tokenizer_config.json"): "<\uff5cend▁of",
    (OSS := "openai--gpt-oss-20b/chat_template.jinja"): "<|call|>",
}
"""With what ends a turn of calls."""
ARGUMENTS = {"city": 'Å "}'}


def template(published, name):
    text = (published / name).read_text(encoding="utf-8")
    return json.loads(text)["chat_template"] if name.endswith(".json") else text


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def render(messages, **options):
    return engine().frontend.render(messages, **{"tools": TOOLS} | options)["prompt"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_is_read_back(published, name):
    options = {"chat_template": template(published, name), "tools": TOOLS}
    turn = {"role": "assistant", "content": None, "tool_calls": [call("a", "weather", ARGUMENTS)]}
    prompt = render(HI, **options).removesuffix("<think>\n")
    whole = render([*HI, turn], **options, add_generation_prompt=False)
    assert whole.startswith(prompt)
    answer = "</think>\n\n" * (name == R1) + whole[len(prompt) :].partition(TEMPLATES[name])[0]
    answer = answer.removeprefix("<think>\n" * (name == XML)).rstrip("\n" * (name == GLM))
    expected = ("", "", [("weather", ARGUMENTS)])
    assert parts(play(ask(**options), answer)) == expected
    if name != OSS and "Llama-4" not in name:  # Those two are held to the order that the models write in.
        assert parts(play(ask(**options, tool_choice="required"), answer)) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_in_a_conversation_is_dropped(published, name):
    calls = [call("a", "weather", {"city": "Oslo"}), call("b", "weather", {"city": "Rome"})]
    messages = [
        {"role": "developer", "content": "RULES"},
        {"role": "user", "content": "FIRST"},
        {"role": "assistant", "content": "REPLY", "tool_calls": None, "reasoning_content": None},
        {"role": "user", "content": "SECOND"},
        {"role": "assistant", "content": "WAIT", "reasoning_content": "THOUGHT", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "SUNNY"}]},
        {"role": "tool", "tool_call_id": "a", "content": "SNOWY"},
    ]
    given = json.dumps([messages, TOOLS])
    prompt = render(messages, chat_template=template(published, name))
    for order in (
        ["RULES", "FIRST", "REPLY", "SECOND", "WAIT", "Oslo", "SNOWY", "SUNNY"],
        ["Oslo", "Rome", "SUNNY"],
        ["The sky.", "get-time", "REPLY"],
    ):
        assert [prompt.count(text) for text in order] == [1] * len(order)
        assert sorted(order, key=prompt.index) == order
    assert ("THOUGHT" in prompt) == (("Qwen3" in name and "VL" not in name) or name in (OSS, GLM))
    assert name in (XML, GLM) or '{"city": "Oslo"}' in prompt
    assert json.dumps([messages, TOOLS]) == given


def test_the_prompt_decides_whether_the_model_thinks(published):
    def answer(name, text, **options):
        params = {"structured_outputs": {"choice": ["yes", "no"]}}
        deltas = play(ask(params=params, chat_template=template(published, name), **options), text)
        return deltas and parts(deltas)[:2]

    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert answer(R1, "Hm.\n</think>\n\nyes") == ("Hm.", "yes")
    assert answer(R1, "yes") is None
    assert answer(QWEN3, "<think>\nHm.\n</think>\n\nyes") == ("Hm.", "yes")
    assert answer(QWEN3, "<think>\nHm.\n</think>\n\nyes", **off) is None
    assert answer(QWEN3, "no", **off) == ("", "no")


def test_a_template_without_tools_gets_them_as_text():
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    (output,) = play(ask(tools=TOOLS), '<tool_call>{"name": "get-time"}</tool_call>')
    turn = {"role": "assistant", "content": output.content, "tool_calls": output.tool_calls}
    messages = [{"role": "system", "content": "Be brief."}, *HI, turn, {"role": "tool", "content": "Noon"}]
    system, rest = render(messages, chat_template=plain).split("[user]", 1)
    assert system.startswith("[system]Be brief.\n\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS)
    assert rest == (
        'Hi[assistant]<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\nNoon\n</tool_response>"
    )
    assert render(HI, chat_template=plain, tools=[]) == "[user]Hi"
