"""Schemas in the shapes that Zod and Pydantic write, judged by `jsonschema`."""

import enum
import json
import pathlib
import time
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import tpu_models as tm
from tests.replies import engine, play
from tpu_models.engine.frontend import grammars, schemas


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


def completion(form):
    frontend = engine().frontend
    params = tm.SamplingParams(structured_outputs=form, max_tokens=900)
    return frontend.open_completions(frontend.prepare("Hi", params))[0]


UUID = "123e4567-e89b-42d3-a456-426614174000"
CENTS = {
    "type": "object",
    "properties": {"cents": {"type": "integer"}},
    "patternProperties": {"^cents$": {"minimum": 5}},
    "additionalProperties": False,
}
OPTIONAL = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}, "additionalProperties": False}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (record({"type": "string"}), {"any": 1}, {"any": "x"}),
        (record({"enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
        (record({"type": "string", "pattern": "^[a-z]{2}$"}), {"ab": 1}, {"abc": 1}),
        (record({"minLength": 2, "maxLength": 3}), {"abc": 1}, {"a": 1}),
        (record({"format": "uuid"}), {UUID: 1}, {"a": "x"}),
        (of(dict[Colour, int]), {"red": 1}, {"green": 1}),
        (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {}),
        (of(list[pydantic.UUID4]), [UUID], [1]),
        (of(list[pathlib.Path]), ["a/b"], [1]),
        (of(list[pydantic.IPvAnyAddress]), ["127.0.0.1"], [1]),
        ({"type": "string", "format": "ulid", "pattern": "^[0-7]{3}$"}, "123", "128"),
        ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@example.org", "a..b@example.org"),
        ({"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "string"}]}}, ["a"], [1]),
        (
            {"properties": {"propertyNames": {"const": {"not": {}}}}},
            {"propertyNames": {"not": {}}},
            {"propertyNames": 1},
        ),
        (CENTS, {"cents": 7}, {"cents": 4}),
        (CENTS | {"patternProperties": {"^c": {"minimum": 5}}}, {"cents": 7, "cost": 9}, {"cost": 1}),
        (OPTIONAL, {"p0": 1, "p7": 2, "p599": 3}, {"p600": 1}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_admits_a_valid_value_and_not_an_invalid_one(schema, right, wrong):
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(right) and not validator.is_valid(wrong)
    deltas = play(completion({"json": schema}), json.dumps(right))
    assert deltas and deltas[-1].finish_reason == "stop"
    assert play(completion({"json": schema}), json.dumps(wrong)) is None


def test_a_pattern_that_only_listed_keys_match_leads_to_no_dead_end():
    params = tm.SamplingParams(
        structured_outputs={"json": CENTS}, logit_bias={44: 99, 34: 9}, n=4, max_tokens=99
    )
    assert all("," not in output.text for output in engine().generate("Hi", params)[0].outputs)


def test_a_dead_end_that_no_rewrite_removes_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(schemas, "_without_covered_patterns", lambda node: node)
    with pytest.raises(tm.Error, match=r"cents.*nothing after that"):
        completion({"json": CENTS})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": "a" * 8193}, "8192 characters"),
        ({"patternProperties": {"a" * 5000: {}}, "items": {"pattern": "b" * 5000}}, "8192 characters"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "1000 optional"),
        (record({"not": {"const": "a"}}), "propertyNames"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schema_past_a_limit_is_refused(schema, cause):
    with pytest.raises(tm.Error, match=cause):
        completion({"json": schema})


@pytest.mark.parametrize(
    "form", [{"regex": "a{100000}"}, {"json": {"const": "ab" * 60000}}, {"grammar": "start: /(a{400}){400}/"}]
)
def test_long_fixed_text_costs_no_more_than_other_masks(form):
    constraint, start = completion(form).constraint, time.thread_time()
    for _ in range(50):
        bits = np.unpackbits(constraint.allowed([]).view(np.uint8), bitorder="little")
        constraint.take(int(bits.argmax()))
    assert time.thread_time() - start < 0.1


def test_a_grammar_whose_masks_are_slow_fails_alone(monkeypatch):
    monkeypatch.setattr(grammars, "BURST_SECONDS", 0.02)
    slow = tm.SamplingParams(
        structured_outputs={"grammar": "start: x\nx: x x | /./"}, max_tokens=900, ignore_eos=True
    )
    monkeypatch.setattr(grammars, "MASK_SECONDS", 0.0)
    with pytest.raises(tm.Error, match="less ambiguous"):
        engine().generate("Hi", slow)
    assert (
        engine().generate("Hi", tm.SamplingParams(structured_outputs={"choice": ["a"]}))[0].outputs[0].text
        == "a"
    )
