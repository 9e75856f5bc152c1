"""SmolLM2-135M-Instruct under grammars, with jsonschema as the judge."""

import json

import jsonschema
import pytest

import tpu_models as tm
from tpu_models.cli.options import DEFAULT_MODEL

pytestmark = pytest.mark.slow


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SHORT = {"type": "string", "minLength": 1, "maxLength": 12}
ASKED = {
    "Invent a person.": record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "List some fruit.": {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
    "Pick a colour.": record(hex={"type": "string", "pattern": "^#[0-9a-f]{3}$"}, dark={"type": "boolean"}),
    "Rate the film.": record(film={"$ref": "#/$defs/rating"})
    | {"$defs": {"rating": {"anyOf": [{"type": "null"}, record(stars={"enum": [1, 2.5, "many"]})]}}},
}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def llm():
    return tm.LLM(
        DEFAULT_MODEL, dtype="float32", max_model_len=512, max_num_seqs=64, max_num_batched_tokens=64
    )


def test_200_sampled_answers_validate_beside_free_ones_that_do_not_change(llm):
    free = [tm.SamplingParams(max_tokens=16, temperature=heat, seed=1) for heat in (0, 1)]
    story = [user("Tell me a story.")] * 2
    held = [
        tm.SamplingParams(n=50, seed=0, temperature=1, max_tokens=128, structured_outputs={"json": schema})
        for schema in ASKED.values()
    ]
    results = llm.chat([*story, *(user(f"{text} Answer in JSON.") for text in ASKED)], free + held)
    answers = [
        (output, schema)
        for result, schema in zip(results[2:], ASKED.values(), strict=True)
        for output in result.outputs
    ]
    assert [output.finish_reason for output, _ in answers] == ["stop"] * 200
    for output, schema in answers:
        jsonschema.validate(json.loads(output.content), schema)
    assert len({output.text for output, _ in answers}) > 100
    assert [each.outputs for each in results[:2]] == [each.outputs for each in llm.chat(story, free)]


def test_a_model_without_tools_makes_the_call_that_it_must(llm):
    schema = record(city=SHORT)
    tool = {
        "type": "function",
        "function": {"name": "weather", "description": "The sky.", "parameters": schema},
    }
    params = tm.SamplingParams(n=4, seed=0, temperature=1, max_tokens=128)
    (result,) = llm.chat(
        user("Weather in Oslo?"), params, [tool], tool_choice="required", parallel_tool_calls=False
    )
    assert "The sky." in result.prompt
    for output in result.outputs:
        (call,) = output.tool_calls
        jsonschema.validate(json.loads(call.arguments), schema)
        assert (call.name, output.content) == ("weather", "")
