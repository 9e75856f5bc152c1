"""How to sample, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from weight_mapping.errors import ConfigError

MAX_N = 4096
MAX_STOPS = 256


# A default that equals its number and can still be told from the same number given by a user.
class _UnsetFloat(float):
    pass


class _UnsetInt(int):
    pass


_ONE = _UnsetFloat(1)
_ZERO = _UnsetFloat(0)
_OFF = _UnsetInt(0)
_SIXTEEN = _UnsetInt(16)

# field: (kind, minimum, maximum)
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_N),
    "temperature": (Real, 0, math.inf),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, math.inf),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "max_tokens": (Integral, 1, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "logprobs": (Integral, -1, math.inf),
    "prompt_logprobs": (Integral, -1, math.inf),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, math.ulp(0), math.inf),
}
_OPTIONAL = {"seed", "max_tokens", "logprobs", "prompt_logprobs"}


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that a completion must have. Exactly one field is given."""

    json: Any = None
    """A JSON schema: a dict, JSON text or a Pydantic class."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None
    """Any JSON object."""
    grammar: str | None = None
    """In llguidance's dialect of Lark."""

    def __post_init__(self) -> None:
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
            # The class would discard other keys, and a small model invents them without end.
            for model in (self.json, *self.json.get("$defs", {}).values()):
                if "properties" in model:
                    model.setdefault("additionalProperties", False)
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise ConfigError(
                f"`structured_outputs` takes exactly one of {', '.join(vars(self))}, not {given or 'none'}."
            )


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's fields. Those that generation_config.json also has take its values unless given here."""

    n: int = 1
    temperature: float = _ONE
    """0 is greedy."""
    top_p: float = _ONE
    """0 keeps only the likeliest token."""
    top_k: int = _OFF
    """0 or -1 keeps every token."""
    min_p: float = _ZERO
    seed: int | None = None
    max_tokens: int | None = _SIXTEEN
    """None goes on to the end of the context."""
    min_tokens: int = _OFF
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the chosen one. See `logprobs_mode` of `LLM`."""
    prompt_logprobs: int | None = None
    """The same for the prompt, always raw. In both, -1 reports the whole vocabulary."""
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = _ONE
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    steer: Mapping[str, Any] | None = None
    """By the name of one of the engine's `taps`, a vector to add to that block's output at every position."""
    capture: Sequence[str] | None = None
    """The taps whose outputs come back as `activations`."""

    def __post_init__(self) -> None:
        if not isinstance(self.steer, Mapping | None):
            raise ConfigError(f"`steer` is a dict from a block's name to a vector, not {self.steer!r:.80}.")
        self.capture = [self.capture] if isinstance(self.capture, str) else self.capture
        if not isinstance(self.capture, list | tuple | None) or not all(
            isinstance(x, str) for x in self.capture or ()
        ):
            raise ConfigError(f"`capture` is a list of blocks' names, not {self.capture!r:.80}.")
        for field in fields(self):
            if getattr(self, field.name) is None and field.name not in _OPTIONAL:
                setattr(self, field.name, field.default)
            if field.name in _RANGES and (value := getattr(self, field.name)) is not None:
                check_number(field.name, value, *_RANGES[field.name])
        if not isinstance(self.max_tokens, _UnsetInt | None) and self.min_tokens > self.max_tokens:
            raise ConfigError(f"`min_tokens` ({self.min_tokens}) exceeds `max_tokens` ({self.max_tokens}).")
        try:
            self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
            self.stop_token_ids = [] if self.stop_token_ids is None else list(self.stop_token_ids)
            self.logit_bias = {int(token): float(bias) for token, bias in dict(self.logit_bias or {}).items()}
        except (TypeError, ValueError):
            raise ConfigError(
                "`stop` takes strings, `stop_token_ids` a list, and `logit_bias` a dict from id to number."
            ) from None
        if len(self.stop) > MAX_STOPS or not all(isinstance(stop, str) and stop for stop in self.stop):
            raise ConfigError(f"`stop` takes at most {MAX_STOPS} strings, none of them empty.")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise ConfigError("`logit_bias` must not be NaN or +infinity.")
        if not isinstance(form := self.structured_outputs, StructuredOutputsParams | None):
            names = [field.name for field in fields(StructuredOutputsParams)]
            if not isinstance(form, Mapping) or not set(form) <= set(names):
                raise ConfigError(f"`structured_outputs` takes one of {', '.join(names)}, not {form!r:.80}.")
            self.structured_outputs = StructuredOutputsParams(**form)


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any], vocab_size: int) -> SamplingParams:
    """A checked copy, with a model's defaults where the user gave nothing."""
    taken = {
        name: value
        for name, value in defaults.items()
        if isinstance(getattr(params, name), _UnsetFloat | _UnsetInt)
    }
    if isinstance(params.max_tokens, _UnsetInt):
        min_tokens = taken.get("min_tokens", params.min_tokens)
        taken["max_tokens"] = max(taken.get("max_tokens", params.max_tokens), min_tokens)
    elif "min_tokens" in taken and params.max_tokens is not None:
        taken["min_tokens"] = min(taken["min_tokens"], params.max_tokens)
    params = replace(params, **taken)
    for name in ("stop_token_ids", "logit_bias"):
        for token in getattr(params, name):
            check_number(name, token, Integral, 0, vocab_size - 1)
    return params


def check_number(name: str, value: Any, kind: type, minimum: float, maximum: float = math.inf) -> None:
    if isinstance(value, kind) and not isinstance(value, bool):
        number: Any = value
        if minimum <= number <= maximum and number != math.inf:
            return
    low = "above 0" if minimum == math.ulp(0) else f"at least {minimum}"
    wanted = f"{'a whole' if kind is Integral else 'a'} number, {low}" + f" and at most {maximum}" * (
        maximum < math.inf
    )
    raise ConfigError(f"`{name}` must be {wanted}, not {value!r:.80}.")
