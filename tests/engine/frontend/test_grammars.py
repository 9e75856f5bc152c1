import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import tpu_models as tm
from tests.replies import OTHER_END, VOCAB_SIZE, WEATHER, allows, checkpoint, engine, play, tokens_of
from tests.texts import EOS
from tpu_models.engine.frontend import grammars, schemas

SCHEMA = {
    "type": "object",
    "properties": {
        "place": {"$ref": "#/$defs/place"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 31}, "maxItems": 2},
    },
    "required": ["place", "days"],
    "additionalProperties": False,
    "$defs": {"place": WEATHER | {"additionalProperties": False}},
}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=8)


class Model(pydantic.BaseModel):
    place: Place
    days: list[Literal[1, 31]] = pydantic.Field(max_length=2)


def params(form, **others):
    return tm.SamplingParams(**{"structured_outputs": form, "max_tokens": 600, "seed": 0} | others)


def request(form, **others):
    frontend = engine().frontend
    return frontend.open_completions(frontend.prepare("Hi", params(form, **others)))[0]


def valid(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def chained(count):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


FORMS = [
    ({"json": SCHEMA}, valid),
    ({"json": json.dumps(SCHEMA)}, valid),
    (tm.StructuredOutputsParams(json=Model), valid),
    ({"regex": r"^\d{2}/[a-cé]+\n$"}, re.compile(r"\d{2}/[a-cé]+\n").fullmatch),
    ({"choice": (choices := ["no", 'not "yet"', "🌧\n\x7f", "a|b", "<think></s>"])}, choices.__contains__),
    ({"grammar": 'start: "(" start ")" | WORD\nWORD: /[xy]/'}, re.compile(r"\(*[xy]\)*").fullmatch),
]


def test_every_form_holds_beside_a_free_request_that_does_not_change():
    free = params(None, max_tokens=20)
    *results, beside = engine().generate(["Hi"] * 7, [*(params(form, n=3) for form, _ in FORMS), free])
    for result, (_, check) in zip(results, FORMS, strict=True):
        assert all(output.finish_reason == "stop" and check(output.text) for output in result.outputs)
    assert len({output.text for output in results[0].outputs}) == 3
    assert beside.outputs == engine().generate("Hi", free)[0].outputs
    assert beside.outputs[0].content == beside.outputs[0].text


def test_speculation_gives_the_same_text():
    llm = tm.LLM(
        checkpoint(), max_model_len=256, speculative_config={"method": "ngram", "num_speculative_tokens": 3}
    )
    for form in ({"regex": "(abc[de]){8}"}, {"choice": ["abcdab"]}):
        greedy = params(form, temperature=0, min_tokens=50)
        assert llm.generate("abcdabce", greedy)[0].outputs == engine().generate("abcdabce", greedy)[0].outputs
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]


def test_drafts_leave_no_trace():
    asked = request({"regex": "abc?"})
    assert allows(asked, ord("b"), b"a") and not allows(asked, EOS, b"a") and allows(asked, EOS, b"ab")
    assert all(asked.constraint.allowed(drafts).any() for drafts in (b"x", b"abc", b"abcd", [*b"ab", EOS]))
    assert play(asked, "abc")[0].text == "abc"


def test_only_tokens_with_text_and_only_ends_at_an_end():
    def allowed(asked):
        bits = np.unpackbits(asked.constraint.allowed([]).view(np.uint8), bitorder="little")
        assert len(bits) == -(-VOCAB_SIZE // 32) * 32
        return set(np.flatnonzero(bits[256:]) + 256)

    (own,) = tokens_of("<|end|>")
    for others, ends in [({}, {EOS, OTHER_END}), ({"ignore_eos": True, "stop_token_ids": [own]}, {own})]:
        asked = request({"regex": "(?s).+"}, **others)
        assert allowed(asked) == set()
        asked.append(ord("a"))
        assert allowed(asked) == ends


@pytest.mark.parametrize(
    ("others", "length"), [({}, 1), ({"min_tokens": 3}, 3), ({"min_tokens": 9}, 5), ({"ignore_eos": True}, 5)]
)
def test_the_grammar_has_the_last_word_on_ending(others, length):
    (result,) = engine().generate("Hi", params({"regex": "a{1,5}"}, logit_bias={OTHER_END: 50}, **others))
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("a" * length, "stop")


def test_a_pydantic_class_gets_no_other_keys():
    assert play(request({"json": Model}), text := '{"place": {"city": ""}, "days": []}')
    assert play(request({"json": Model}), text.replace('""', '"", "x": 1')) is None


def test_whitespace_is_bounded():
    form = {"json_object": True}
    assert play(request(form), json.dumps({"a": [1, {"b": None}]}, indent=4))
    assert play(request(form), '{"a":1}')
    for text in ("{\n\n}", "{  }", "{\n" + " " * 41 + "}", " {}", "{} ", "[]"):
        assert play(request(form), text) is None


def test_a_forbidden_token_fails_its_request_alone():
    asked = request({"regex": "a"})
    asked.append(ord("b"))
    assert isinstance(asked.error, tm.Error) and "could not go on" in str(asked.error)
    assert play(request({"regex": "a"}), "a")


def test_threads_share_one_compiled_grammar():
    first = request({"json": SCHEMA})
    with ThreadPoolExecutor(4) as pool:
        others = list(pool.map(lambda _: request({"json": SCHEMA}), range(8)))
        assert all(pool.map(lambda each: play(each, '{"place": {"city": ""}, "days": []}'), others))
    assert all(each.constraint._compiled is first.constraint._compiled for each in others)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"schema": {}}, "takes one of"),
        ({"json": "{oops"}, "not JSON"),
        ({"json": {"const": {1}}}, "not JSON"),
        ({"json": 3}, "is a dict"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json": nested(schemas.MAX_DEPTH + 1)}, "64 deep"),
        ({"json": {"const": "a" * schemas.MAX_CHARACTERS}}, "characters in all"),
        ({"json": chained(schemas.MAX_OBJECTS)}, "1000 objects"),
        ({"json": {"$ref": "#"}}, "no text"),
        ({"json": {"required": [*map(str, range(schemas.MAX_KEYS))]}}, "4000 keys"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "()"}, "no text"),
        ({"regex": "a" * (schemas.MAX_PATTERN + 1)}, "8192"),
        ({"choice": "yes"}, "list of"),
        ({"choice": ["a"] * (grammars.MAX_CHOICES + 1)}, "4096"),
        ({"choice": ["\ud800"]}, "Unicode"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_cause(form, cause):
    with pytest.raises(tm.Error, match=cause):
        request(form)


def test_fixed_text_may_spell_a_special_token():
    (result,) = engine().generate("Hi", params({"json": {"const": "<think>a</s>"}}))
    assert result.outputs[0].text == '"<think>a</s>"' and EOS not in result.outputs[0].token_ids


def test_the_limits_themselves_are_accepted():
    assert play(request({"json": chained(schemas.MAX_OBJECTS // 2 - 2)}), "[[1]]")
    assert play(request({"json": nested(schemas.MAX_DEPTH)}), "[[1]]")
    assert play(request({"choice": [f"item {n}" for n in range(grammars.MAX_CHOICES)]}), "item 4095")


def test_a_draft_that_leads_to_a_dead_end_harms_nothing():
    constraint = request({"grammar": 'start: "c" | "d" A\nA: /a+/ & /b+/'}).constraint
    (c,), (d,) = tokens_of("c"), tokens_of("d")
    before = constraint.allowed([]).copy()
    constraint.allowed([d])
    assert (constraint.allowed([]) == before).all() and constraint.take(c)
