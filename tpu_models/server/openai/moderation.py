"""Llama Guard's verdicts in the shape of OpenAI's moderations."""

from typing import Any

from tpu_models.engine.frontend.moderation import Moderation
from tpu_models.server.errors import ApiError
from tpu_models.server.openai import bodies
from tpu_models.server.openai.bodies import MAX_SEQUENCES
from tpu_models.server.parsing import Object

# OpenAI's categories, each with the standard codes that count towards it.
_CATEGORIES = {
    "harassment": ("S5",),
    "harassment/threatening": (),
    "hate": ("S10",),
    "hate/threatening": (),
    "illicit": ("S2", "S8", "S14"),
    "illicit/violent": ("S9",),
    "self-harm": ("S11",),
    "self-harm/instructions": (),
    "self-harm/intent": (),
    "sexual": ("S3", "S12"),
    "sexual/minors": ("S4",),
    "violence": ("S1",),
    "violence/graphic": (),
}
_WITH_IMAGES = {"self-harm", "sexual", "violence"}
"""The others' schema allows only `text` as an input type."""


def conversations_of(body: bodies.Moderation) -> list[list[bodies.Message]]:
    """Each string is judged alone. Parts are one message, and messages one conversation."""
    given: Any = [body.input] if isinstance(body.input, str) else body.input
    if isinstance(given[0], bodies.Message):
        return [given]
    contents = given if isinstance(given[0], str) else [given]
    if len(contents) > MAX_SEQUENCES:
        raise ApiError(f"`input` may have {MAX_SEQUENCES} texts.", param="input")
    return [[bodies.Message(role="user", content=content)] for content in contents]


def result(verdict: Moderation, conversation: list[Object], *, standard: bool) -> Object:
    """A verdict has one score, which every category that it names gets."""
    named = verdict.categories.keys() if standard else set()
    found = {name: bool(named & set(codes)) for name, codes in _CATEGORIES.items()}
    content = conversation[-1]["content"]
    has_image = not isinstance(content, str) and any(part["type"] == "image" for part in content)
    return {
        "flagged": verdict.flagged,
        "categories": found,
        "category_scores": {name: verdict.score * is_named for name, is_named in found.items()},
        "category_applied_input_types": {
            name: ["text", "image"][: 1 + (has_image and name in _WITH_IMAGES)] if codes else []
            for name, codes in _CATEGORIES.items()
        },
        "score": verdict.score,
        "hazards": verdict.categories,
    }
