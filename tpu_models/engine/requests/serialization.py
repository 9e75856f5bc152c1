"""Submissions as numbers, strings, arrays, lists and dicts, for sending to other hosts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments, Piece
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.submission import Markup, Submission


def to_data(submissions: Sequence[Submission], known_adapters: Iterable[Adapter] = ()) -> dict[str, Any]:
    """Shared parameters and adapters are sent once, and adapters that the receiver knows not at all."""
    params = {id(each.params): _fields(each.params) for each in submissions}
    adapters = {each.adapter for each in submissions if each.adapter} - set(known_adapters)
    return {
        "params": params,
        "adapters": {adapter.key: dict(adapter.factors) for adapter in adapters},
        "submissions": [
            _fields(each)
            | {
                "params": id(each.params),
                "adapter": each.adapter and each.adapter.key,
                "end_tokens": sorted(each.end_tokens),
                "attachments": each.attachments and _fields(each.attachments),
                "markup": each.markup and _fields(each.markup),
                "extras": dict(each.extras),
            }
            for each in submissions
        ],
    }


def from_data(data: Mapping[str, Any], known_adapters: Iterable[Adapter] = ()) -> list[Submission]:
    params = {key: SamplingParams(**values) for key, values in data["params"].items()}
    adapters = {adapter.key: adapter for adapter in known_adapters}
    adapters |= {key: Adapter(factors, key) for key, factors in data["adapters"].items()}
    return [
        Submission(
            **each
            | {
                "tokens": list(each["tokens"]),
                "params": params[each["params"]],
                "adapter": each["adapter"] and adapters[each["adapter"]],
                "end_tokens": frozenset(each["end_tokens"]),
                "attachments": each["attachments"] and _attachments(**each["attachments"]),
                "markup": each["markup"] and Markup(**each["markup"]),
            }
        )
        for each in data["submissions"]
    ]


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _attachments(pieces: Sequence[Any], **others: Any) -> Attachments:
    return Attachments([Piece(*piece) for piece in pieces], **others)
