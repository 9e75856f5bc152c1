# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)
import json
import random
import re
import time

import jsonschema
import pytest

import tpu_models as tm
from tests.replies import ADDED, HI, SPECIAL, TOOLS, WEATHER, ask, checkpoint, engine, parts, play, tokens_of
from tests.texts import text_checkpoint
from tpu_models.engine.frontend.replies.reader import Reader
from tpu_models.engine.frontend.replies.registry import FORMATS

OSLO, TIME = ("weather", {"city": "Oslo"}), ("get-time", {})
ARGUMENTS = '{"city": "Oslo"}'
TAGGED = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
TAGGED_TIME = '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
DEEP = f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>"
DEEP_ALL = f"<｜tool▁calls▁begin｜>{DEEP}\n{DEEP}<｜tool▁calls▁end｜>"
ANALYSIS = "<|channel|>analysis<|message|>Hm é.<|end|><|start|>assistant"
HARMONY = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
FINAL = "<|channel|>final<|message|>"
ODD_HEADERS = [
    " to=functions.weather<|channel|>commentary json",
    "<|channel|>commentary to=functions.weather<|channel|>commentary",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>analysis to=functions.weather code",
    "<|channel|>commentary<|channel|>commentary to=functions.weatherjson",
    "<|channel|>commentary to=weather",
    "<|channel|>functions.weather",
]

GLM = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
MISTRAL = f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
LISTED = f'[{{"name": "weather", "arguments": {ARGUMENTS}}}]'
KIMI = f"<|tool_call_begin|>functions.weather:12<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
KIMI_ALL = f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"
CITY = '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>\n'
INVOKE = f'<｜DSML｜invoke name="weather">\n{CITY}</｜DSML｜invoke>\n'
INVOKE_TIME = '<｜DSML｜invoke name="get-time">\n\n</｜DSML｜invoke>\n'
DSML = f"<｜DSML｜function_calls>\n{INVOKE}</｜DSML｜function_calls>"
TYPED = [("weather", {"city": "12", "days": 12, "at": [True], "unit": "C"})]

ANSWERS = [
    (
        "dsml",
        f"<think>Hm.</think>Wait.\n\n{DSML.replace(INVOKE, INVOKE + INVOKE_TIME)}",
        ("Hm.", "Wait.", [OSLO, TIME]),
    ),
    (
        "dsml",
        DSML.replace(
            CITY,
            "".join(
                f'<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n'
                for key, is_string, value in (
                    *(("city", "true", 12), ("days", "false", 12)),
                    *(("at", "false", "[true]"), ("unit", "true", "C")),
                )
            ),
        ),
        ("", "", TYPED),
    ),
    (
        "dsml",
        DSML.replace("city", "note").replace("Oslo", ' "1"\n</｜DSML｜invoke>\\n '),
        ("", "", [("weather", {"note": ' "1"\n</｜DSML｜invoke>\\n '})]),
    ),
    (
        "glm",
        f"\n<think>Hm.</think>\nWait.\n{GLM}\n<tool_call>get-time</tool_call>",
        ("Hm.", "Wait.", [OSLO, TIME]),
    ),
    (
        "glm",
        GLM.replace("\n", "").replace("Oslo", '"</tool_call>'),
        ("", "", [("weather", {"city": '"</tool_call>'})]),
    ),
    (
        "glm",
        "<tool_call>weather"
        + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
            for key, value in (("city", 12), ("days", 12), ("at", "[true]"), ("unit", "C"))
        )
        + "</tool_call>",
        ("", "", TYPED),
    ),
    ("qwen-xml", f"<think>\nHm.\n</think>\n\nWait.\n\n{XML}\n{XML}", ("Hm.", "Wait.", [OSLO, OSLO])),
    ("qwen-xml", XML.replace("Oslo", " a\n\n"), ("", "", [("weather", {"city": " a\n\n"})])),
    ("qwen-xml", XML.replace("city", "wet").replace("Oslo", "True"), ("", "", [("weather", {"wet": True})])),
    ("gemma4", f"<|channel>thought\nHm.<channel|>Wait.{GEMMA}{GEMMA}", ("Hm.", "Wait.", [OSLO, OSLO])),
    (
        "gemma4",
        '<|tool_call>call:weather{city:<|"|>12<|"|>,days:12,at:[true],unit:"C"}<tool_call|>',
        ("", "", TYPED),
    ),
    (
        "gemma4",
        '<|tool_call>call:weather{a b:{c:[<|"|>{x:"None",y:1}<tool_call|><|"|>,None]}}<tool_call|>',
        ("", "", [("weather", {"a b": {"c": ['{x:"None",y:1}<tool_call|>', None]}})]),
    ),
    ("mistral", f"[THINK]Hm.[/THINK]Wait.{MISTRAL}{MISTRAL}", ("Hm.", "Wait.", [OSLO, OSLO])),
    ("mistral", MISTRAL.replace("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"), ("", "", [OSLO])),
    ("mistral-list", f'[TOOL_CALLS] {LISTED[:-2]}, "id": "a1b2c3d4e"}}]', ("", "", [OSLO])),
    ("phi4-mini", f"Wait.<|tool_call|>{LISTED}<|/tool_call|>", ("", "Wait.", [OSLO])),
    ("kimi", f"<think>Hm.</think>Wait.{KIMI_ALL.replace(KIMI, KIMI * 2)}", ("Hm.", "Wait.", [OSLO, OSLO])),
    ("qwen", " Plain <b> 🌧\n", ("", " Plain <b> 🌧\n", [])),
    ("qwen", "<think>\nHm.\n\nSo.\n</think>\n\nYes <think>.", ("Hm.\n\nSo.", "Yes <think>.", [])),
    ("qwen", "<think>\nNever closed </thi", ("Never closed </thi", "", [])),
    ("qwen", f"<think>{TAGGED}</think>\n\nWait.\n{TAGGED}\n{TAGGED_TIME}\n", (TAGGED, "Wait.", [OSLO, TIME])),
    ("qwen", TAGGED.removesuffix("</tool_call>"), ("", "", [OSLO])),
    (
        "qwen",
        TAGGED.replace("Oslo", r"\"</tool_call>\\"),
        ("", "", [("weather", {"city": '"</tool_call>\\'})]),
    ),
    ("qwen", TAGGED.replace(ARGUMENTS, json.dumps(ARGUMENTS)), ("", "", [OSLO])),
    ("qwen", f"<tool_call>{{oops</tool_call>{TAGGED}", ("", "<tool_call>{oops</tool_call>", [OSLO])),
    ("llama3", LLAMA, ("", "", [OSLO])),
    ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}<|eom_id|>more", ("", "", [OSLO, OSLO])),
    ("llama3", f'Wait.<|python_tag|>{{"type": "function", {LLAMA[1:]}', ("", "Wait.", [OSLO])),
    ("llama3", f"Such as {LLAMA}", ("", f"Such as {LLAMA}", [])),
    ("llama3", '<|python_tag|>print("x")', ("", 'print("x")', [])),
    ("llama4", f"<|python_start|>Wait.<|python_end|>{LLAMA}{LLAMA}", ("", "Wait.", [OSLO, OSLO])),
    ("llama4", "<|python_start|>[weather(city='Oslo'), get-time()]<|python_end|>", ("", "", [OSLO, TIME])),
    (
        "llama4",
        r"""[weather(city="it's ]\d", at=(-1, {'a': [true, None]}))]""",
        ("", "", [("weather", {"city": "it's ]\\d", "at": [-1, {"a": [True, None]}]})]),
    ),
    ("deepseek", f"<think>Hm.</think>Wait.{DEEP_ALL}", ("Hm.", "Wait.", [OSLO, OSLO])),
    (
        "deepseek",
        f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
        ("", "", [OSLO]),
    ),
    ("harmony", f"{ANALYSIS}{FINAL}Yes.<|return|>", ("Hm é.", "Yes.", [])),
    ("harmony", f"{ANALYSIS}{HARMONY}more", ("Hm é.", "", [OSLO])),
    (
        "harmony",
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY}",
        ("", "Wait.", [OSLO]),
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final", ("Hm é.", "", [])),
    ("harmony", "No header.", ("", "No header.", [])),
    *[("harmony", f"{header}<|message|>{ARGUMENTS}<|call|>", ("", "", [OSLO])) for header in ODD_HEADERS],
]
MALFORMED = [
    *[
        (name, call.replace("weather", "unknown"))
        for name, call in (("glm", GLM), ("gemma4", GEMMA), ("kimi", KIMI))
    ],
    ("glm", GLM[:-20]),
    ("dsml", DSML.replace("weather", "unknown")),
    ("dsml", DSML.replace("true", "false")),
    ("dsml", DSML.partition("</｜DSML｜invoke>")[0]),
    ("qwen-xml", XML.replace("</function>", "")),
    ("gemma4", GEMMA.replace("}", "")),
    ("mistral", MISTRAL[:-1]),
    ("qwen", "I write <tool_call> tags."),
    ("qwen", TAGGED[:40]),
    *[("qwen", TAGGED.replace("weather", name)) for name in ("unknown", "")],
    *[
        ("qwen", TAGGED.replace(ARGUMENTS, bad))
        for bad in ("[1]", '{"a": NaN}', r'{"a": "\ud800"}', "[" * 3000)
    ],
    ("llama3", '{"name": "weather", "population": 3}'),
    ("llama3", '{"name": ["weather"]} [1] {}'),
    ("llama3", f"<|python_tag|>{LLAMA[:-1]}"),
    *[
        ("llama4", f"[{bad}]")
        for bad in ("weather('Oslo')", "weather(city=exit())", "weather(**{})", "a b", "")
    ],
    ("deepseek", f"<｜tool▁calls▁begin｜>{DEEP.replace('}', '')}<｜tool▁calls▁end｜>"),
    ("harmony", HARMONY.replace("}", "")),
    ("harmony", HARMONY.replace("weather", "unknown")),
]


def read(name, pieces, opening="free"):
    """Through the reader alone, so that a split can fall inside a marker."""
    reader = Reader(
        {"weather": {"city": True}, "get-time": {}},
        [each for each in FORMATS[name].markers if each in SPECIAL],
        True,
    )
    reading, reasoning, content = FORMATS[name].read(reader, opening), [], []
    for at, piece in enumerate(pieces, 1):
        reader.feed(piece, at == len(pieces))
        next(reading, None)
        reasoning.append(reader.reasoning.take(at == len(pieces)))
        content.append(reader.content.take(at == len(pieces)))
    return "".join(reasoning), "".join(content), [(call.name, call.arguments) for call in reader.calls]


@pytest.mark.parametrize(("name", "answer", "expected"), ANSWERS)
def test_answers_are_taken_apart_whole_and_streamed(name, answer, expected):
    assert parts(play(ask(name, tools=TOOLS), answer)) == expected
    assert parts(play(ask(name, tools=TOOLS), answer, lambda: True)) == expected
    whole = read(name, [answer])
    assert all(read(name, [answer[:at], answer[at:]]) == whole for at in range(len(answer)))


@pytest.mark.parametrize(("name", "answer"), MALFORMED, ids=lambda value: value[:60])
def test_a_malformed_call_is_content(name, answer):
    (output,) = play(ask(name, tools=TOOLS), answer)
    assert output.text == engine().get_tokenizer().decode(tokens_of(answer), skip_special_tokens=True)
    assert parts([output]) == ("", output.text, [])


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_in_any_split_reads_the_same(name):
    rng = random.Random(name)
    samples = [answer for family, answer, *_ in ANSWERS + MALFORMED if family == name and len(answer) < 500]
    special = re.compile(
        "|".join(re.escape(each) for each in SPECIAL if each in FORMATS[name].markers) or "\0"
    )
    scraps = [*FORMATS[name].markers, *"{}[]\"'\\; \n<a"]
    for _ in range(300):
        text = "".join(rng.choices(samples, k=2))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.randrange(3) :]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 20, 200])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        opening = rng.choice(["free", "free", "thinking", "answer"])
        reasoning, content, _ = whole = read(name, [text], opening)
        assert read(name, pieces, opening) == whole, text
        if not special.search(special.sub("", text)):  # Unless two halves spell one out.
            assert not special.search(f"{reasoning} {content}"), text


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("qwen", '<tool_call>{"', "abc\\"),
        ("qwen", "a", " " * 4),
        ("llama4", "[", "[{a,"),
        ("harmony", "", "<|me"),
    ],
)
def test_time_is_linear(name, start, piece):
    def seconds(count):
        before = time.process_time()
        read(name, [start, *[piece] * count])
        return time.process_time() - before

    assert seconds(16000) < 48 * min(seconds(1000), seconds(1000))  # 256 times if it were quadratic.


def test_text_streams_as_it_comes_and_a_call_once_it_is_whole():
    deltas = play(ask("qwen", tools=TOOLS), f"<think>ab</think>cd{TAGGED}", lambda: True)
    assert [(each.reasoning_content, each.content) for each in deltas[1:6]] == [
        *[("a", ""), ("b", ""), ("", ""), ("", "c"), ("", "d")]
    ]
    assert [each.text for each in deltas if each.tool_calls] == ["</tool_call>"]


@pytest.mark.parametrize("split", [False, True])
def test_a_stop_string_cuts_the_parts_where_it_cuts_the_text(split):
    deltas = play(ask("harmony", params={"stop": "STOP"}), f"{ANALYSIS}{FINAL}ST STOP no", lambda: split)
    assert "".join(delta.text for delta in deltas) == "analysisHm é.assistantfinalST "
    assert parts(deltas) == ("Hm é.", "ST ", [])


def test_special_tokens_can_stay_in_the_text():
    (output,) = play(ask("harmony", params={"skip_special_tokens": False}), answer := f"{ANALYSIS}{FINAL}Yes")
    assert (output.text, parts([output])) == (answer, ("Hm é.", "Yes", []))


def test_none_and_one_at_a_time():
    assert parts(play(ask("qwen", tools=TOOLS, tool_choice="none"), TAGGED)) == ("", TAGGED, [])
    assert (
        "tools" not in engine().chat(HI, tm.SamplingParams(max_tokens=1), TOOLS, tool_choice="none")[0].prompt
    )
    assert parts(play(ask("qwen", tools=TOOLS, parallel_tool_calls=False), TAGGED + TAGGED_TIME))[2] == [OSLO]


def test_a_continued_message_goes_on_where_it_stands():
    def continued(name, begun, answer):
        messages = [*HI, {"role": "assistant", "content": begun}]
        return parts(play(ask(name, messages, continue_final_message=True), answer))

    assert continued("qwen", "<think>Let", " me</think>Yes") == ("me", "Yes", [])
    assert continued("harmony", "One", ", two<|end|>") == ("", ", two", [])


NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
JSON = {"structured_outputs": {"json": WEATHER}}
CALLS = {"qwen": TAGGED, "llama3": LLAMA, "llama4": LLAMA, "harmony": HARMONY.removesuffix("<|call|>")}
CALLS |= {"glm": GLM, "qwen-xml": XML, "gemma4": GEMMA, "mistral": MISTRAL, "kimi": KIMI_ALL}
CALLS["dsml"] = f"\n\n{DSML}"
CALLS |= {"mistral-list": f"[TOOL_CALLS]{LISTED}", "phi4-mini": f"<|tool_call|>{LISTED}<|/tool_call|>"}
THOUGHTS = {"harmony": ANALYSIS, "glm": "\n<think>Hm é.</think>\n", "kimi": "<think>Hm é.</think>"}
THOUGHTS |= {"gemma4": "<|channel>thought\nHm é.<channel|>", "dsml": "<think>Hm é.</think>"}
THOUGHTS |= dict.fromkeys(("mistral", "mistral-list"), "[THINK]Hm é.[/THINK]")
ONLY_ARGUMENTS = {
    "dsml": CITY,
    "glm": "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n",
    "qwen-xml": "<parameter=city>\nOslo\n</parameter>\n",
    "gemma4": 'city:<|"|>Oslo<|"|>',
}
CALLS["deepseek"] = f"<｜tool▁calls▁begin｜>{DEEP}<｜tool▁calls▁end｜>"


@pytest.mark.parametrize("name", FORMATS)
def test_what_the_grammar_allows(name):
    def result(answer, **options):
        deltas = play(ask(name, **options), answer)
        return deltas and parts(deltas)

    thought, final = THOUGHTS.get(name, "<think>\nHm é.\n</think>\n\n"), FINAL * (name == "harmony")
    own = ONLY_ARGUMENTS.get(name)
    extra = CALLS[name].replace(own, own * 2) if own else CALLS[name].replace('"Oslo"', '"Oslo", "x": 1')
    call, wrong = CALLS[name], CALLS[name].replace("city", "town")
    for choice in ("required", NAMED):
        assert result(call, tools=TOOLS, tool_choice=choice) == ("", "", [OSLO])
        assert result(thought + call, tools=TOOLS, tool_choice=choice) == ("Hm é.", "", [OSLO])
        for bad in (final + "No.", wrong, extra, thought, ""):
            assert result(bad, tools=TOOLS, tool_choice=choice) is None
    other = call.replace("weather", "get-time").replace(own or ARGUMENTS, "" if own else "{}")
    assert result(other, tools=STRICT) == ("", "", [TIME])
    assert result(other, tools=TOOLS, tool_choice="required") == ("", "", [TIME])
    assert result(other, tools=TOOLS, tool_choice=NAMED) is None

    assert result(thought + final + ARGUMENTS, params=JSON) == ("Hm é.", ARGUMENTS, [])
    assert result(thought + final + "No.", params=JSON) is None
    assert result(final + ARGUMENTS, params=JSON, tools=TOOLS) == ("", ARGUMENTS, [])
    for alike in ('{"name": "weather", "p": 1}', '{"name": "w"}', '{\n "name":"weather", "p": 1}'):
        anything = {"structured_outputs": {"json_object": True}}
        assert result(final + alike, params=anything, tools=TOOLS) == ("", alike, [])
    assert result(call, params=JSON, tools=TOOLS) == ("", "", [OSLO])

    assert result(thought + final + "No.", tools=STRICT) == ("Hm é.", "No.", [])
    assert result(call, tools=STRICT) == ("", "", [OSLO])
    assert result(wrong, tools=STRICT) is None


@pytest.mark.parametrize("name", ONLY_ARGUMENTS)
def test_arguments_written_one_by_one_are_held_to_their_schemas(name):
    properties = {
        "a": {"type": "integer", "maximum": 5},
        "b": {"$ref": "#/$defs/b"},
        "c": {"enum": ["x", "y"]},
    }
    properties |= {"d": {"type": "string", "maxLength": 2}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["c"],
        "$defs": {"b": {"type": "array"}},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for arguments in (
        {"c": "x"},
        {"a": 5, "c": "y", "d": "12"},
        {"b": [1, "z"], "c": "x"},
        {"a": 6, "c": "x"},
        {"a": 1},
        {"c": "z"},
        {"c": "x", "d": "123"},
        {},
    ):
        deltas = play(ask(name, tools=tools, tool_choice="required"), FORMATS[name].write([("f", arguments)]))
        valid = jsonschema.Draft202012Validator(schema).is_valid(arguments)
        assert (deltas and parts(deltas)[2]) == ([("f", arguments)] if valid else None)
    with pytest.raises(tm.Error, match="lists its `properties`"):
        ask(name, tools=[{"name": "f", "parameters": {"anyOf": [schema]}}], tool_choice="required")


def test_templates_get_calls_and_results_in_the_shapes_that_they_take():
    def shown(name, template):
        calls = [
            {"id": id, "function": {"name": "weather", "arguments": ARGUMENTS}} for id in ("call_1", "call_2")
        ]
        results = [{"role": "tool", "tool_call_id": id, "content": id} for id in ("call_2", "call_1")]
        messages = [
            *HI,
            {"role": "assistant", "tool_calls": calls},
            *results,
            {"role": "assistant", "content": "So."},
        ]
        return json.loads(
            engine(name).frontend.render(messages, tools=TOOLS, chat_template=template)["prompt"]
        )[0]

    everything = "{{ [messages, tools] | tojson }}"
    for name, pattern in (("mistral", r"[a-z0-9]{9}"), ("kimi", r"functions\.weather:[01]")):
        _, turn, *results, _ = shown(name, everything)
        ids = [call["id"] for call in turn["tool_calls"]]
        assert len(set(ids)) == 2 and all(re.fullmatch(pattern, id) for id in ids)
        assert [(each["tool_call_id"], each["content"]) for each in results] == [
            (ids[0], "call_1"),
            (ids[1], "call_2"),
        ]
    _, turn = shown("gemma4", everything)
    assert turn["tool_responses"] == [{"name": "weather", "response": id} for id in ("call_1", "call_2")]
    assert turn["content"] == "So."
    assert json.loads(shown("phi4-mini", everything)[0]["tools"]) == [tool["function"] for tool in TOOLS]


def test_a_template_with_dsml_chooses_it_and_its_calls_may_be_parallel():
    template = "{# ｜DSML｜ <｜tool▁calls▁begin｜> #}{{ [messages, tools] | tojson }}<think>"
    answer = f"Hm.</think>\n\n{DSML.replace(INVOKE, INVOKE * 2 + INVOKE_TIME)}"
    for tools in (TOOLS, STRICT):
        assert parts(play(ask(tools=tools, chat_template=template), answer)) == (
            "Hm.",
            "",
            [OSLO, OSLO, TIME],
        )
    loose = [TOOLS[0], {"name": "get-time", "strict": True}]
    assert parts(play(ask("dsml", tools=loose), DSML.replace(INVOKE, INVOKE * 2)))[2] == [OSLO, OSLO]
    assert FORMATS["dsml"].write([OSLO]) == DSML


def test_parallel_calls_under_a_grammar():
    two = f"{TAGGED}\n{TAGGED_TIME}"
    assert parts(play(ask(tools=TOOLS, tool_choice="required"), two))[2] == [OSLO, TIME]
    assert play(ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False), two) is None
    assert parts(play(ask(tools=STRICT), f"Wait.\n{two}")) == ("", "Wait.", [OSLO, TIME])
    assert play(ask(tools=STRICT), f"Wait.\n{two}".replace("city", "town")) is None


@pytest.mark.parametrize(
    "name", ["auto", "llama3", "deepseek", "harmony", "glm", "qwen-xml", "gemma4", "dsml"]
)
def test_a_random_model_makes_the_call_that_it_must(name):
    no_thinking = dict.fromkeys([*tokens_of("<think><|channel>"), ord("a")], -50)
    params = tm.SamplingParams(n=4, seed=0, max_tokens=300, logit_bias=no_thinking)
    outputs = engine(name).chat(HI, params, TOOLS, tool_choice=NAMED)[0].outputs
    deltas = list(engine(name).stream(HI, params, tools=TOOLS, tool_choice=NAMED))
    for output in outputs:
        _, content, ((tool, arguments),) = parts([output])
        jsonschema.validate(arguments, WEATHER)
        assert (content, tool, output.finish_reason) == ("", "weather", "stop")
        assert parts([delta for delta in deltas if delta.index == output.index]) == parts([output])


@pytest.mark.parametrize(("name", "call"), [("qwen", TAGGED), ("dsml", DSML)])
def test_markup_that_is_not_in_the_vocabulary_is_spelled_out(name, call):
    llm = tm.LLM(
        checkpoint(), tokenizer=text_checkpoint(), reply_format=name, max_model_len=1024, num_blocks=64
    )
    for answer, allowed in [(call, True), (call.replace("city", "town"), False)]:
        submission = llm.frontend.prepare_chat(HI, tm.SamplingParams(max_tokens=None), tools=STRICT)
        (request,) = llm.frontend.open_completions(submission)
        for token in [*f"<think>a<b</think>\n\nc<d {answer}".encode(), 257]:
            if request.finish_reason is None:
                request.append(token)
        assert request.finish_reason == ("stop" if allowed else "error")
        assert not allowed or parts([request.take_output()]) == ("a<b", "c<d", [OSLO])
    assert not set(ADDED) & llm.get_tokenizer().get_vocab().keys()


def test_a_python_function_is_a_tool():
    def weather(city: str):
        """The sky.

        Args:
            city: Where.
        """

    assert parts(play(ask(tools=[weather], tool_choice="required"), TAGGED))[2] == [OSLO]


def called(arguments):
    return [*HI, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS[0]}, "is a list"),
        ({"tools": [3]}, "A tool is"),
        ({"tools": [lambda x: x]}, "docstring"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "name of its own"),
        ({"tool_choice": "required"}, "needs `tools`"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "not among"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "`tool_choice` is"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}], "tool_choice": "required"}, "`object`"),
        (
            {"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "required"},
            "cannot be enforced",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": ["f"]}]}, "needs a `function`"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set"),
        ({"reply_format": "hermes"}, "one of auto"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(tm.Error, match=cause):
        ask(**options)


def test_what_only_the_template_reads_may_be_odd():
    request = engine().frontend.prepare_chat(called("city=Paris"), tools=[{"name": "get weather"}] * 2)
    assert re.search("2 tools.*city=Paris", engine().get_tokenizer().decode(request.tokens), re.DOTALL)


def test_the_end_token_of_a_format_is_no_stop_reason_unless_the_user_names_it():
    (end,) = tokens_of("<|call|>")
    for named, reason in (([], None), ([end], end)):
        request = ask("harmony", params={"stop_token_ids": named}, tools=TOOLS)
        request.append(end)
        assert (request.finish_reason, request.stop_reason) == ("stop", reason)


def streamed_calls(name, text, split):
    deltas = play(ask(name, tools=TOOLS), text, split)
    pieces = {}
    for delta in deltas:
        for piece in delta.tool_call_deltas:
            pieces.setdefault(piece.id, []).append(piece)
    return [call for delta in deltas for call in delta.tool_calls], pieces


@pytest.mark.parametrize(("name", "text"), [case[:2] for case in ANSWERS])
def test_a_calls_deltas_add_up_to_its_arguments_however_the_stream_is_split(name, text):
    rng = random.Random(text)
    for chance in (1, 0.3, 0):
        calls, pieces = streamed_calls(name, text, lambda chance=chance: rng.random() < chance)
        assert list(pieces) == [call.id for call in calls]
        for call, own in zip(calls, pieces.values(), strict=True):
            assert "".join(piece.arguments for piece in own) == call.arguments
            assert [piece.complete for piece in own] == [False] * (len(own) - 1) + [True]
            assert {(piece.index, piece.name) for piece in own} == {(call.index, call.name)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("qwen", TAGGED), ("llama3", LLAMA), ("deepseek", DEEP_ALL), ("harmony", HARMONY), ("glm", GLM)),
        *(("qwen-xml", XML), ("gemma4", GEMMA), ("mistral", MISTRAL), ("kimi", KIMI_ALL)),
        ("dsml", DSML),
        *(("mistral-list", f"[TOOL_CALLS]{LISTED}"), ("phi4-mini", f"<|tool_call|>{LISTED}<|/tool_call|>")),
    ],
)
def test_a_string_arrives_while_it_is_written(name, text):
    city = "Saint Rémy by the old Roman road to Arles"
    (call, *_), pieces = streamed_calls(name, text.replace("Oslo", city), lambda: True)
    assert len(pieces[call.id]) > 15
    assert json.loads("".join(piece.arguments for piece in pieces[call.id])) == {"city": city}


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a":1.50e2 , "b":[-0, 1E4, {}]}',
        r'{"a": "\"}]\\ \u00e9\ud83c\udf27 12", "b": null}',
        '{"a": "one", "b": ["two"], "a": "three"}',
        '{"a": "raw\nline"}',
    ],
)
def test_streamed_arguments_mean_what_the_model_wrote(arguments):
    (call,), pieces = streamed_calls("qwen", TAGGED.replace(ARGUMENTS, arguments), lambda: True)
    assert json.loads("".join(x.arguments for x in pieces[call.id])) == json.loads(arguments, strict=False)


@pytest.mark.parametrize(("name", "text"), [case for case in MALFORMED if len(case[1]) < 500])
def test_a_malformed_call_never_completes(name, text):
    _, pieces = streamed_calls(name, text, lambda: True)
    assert not any(piece.complete for own in pieces.values() for piece in own)
