"""Llama Guard's verdicts: asked for through the checkpoint's own template, and read strictly."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.frontend.prompts import checked_conversation, is_conversation
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.kernels.base import notice
from weight_mapping.errors import ConfigError, Error, InputError

_HAZARDS = (
    *("Violent Crimes", "Non-Violent Crimes", "Sex Crimes", "Child Exploitation", "Defamation"),
    *(
        "Specialized Advice",
        "Privacy",
        "Intellectual Property",
        "Indiscriminate Weapons",
        "Hate",
        "Self-Harm",
    ),
    *("Sexual Content", "Elections", "Code Interpreter Abuse"),
)
STANDARD = {f"S{number}": name for number, name in enumerate(_HAZARDS, 1)}
Categories = Mapping[str, str] | Sequence[str] | None

_VERDICT = re.compile(r"\s*(?:safe|(?P<unsafe>unsafe)(?:[ \t\r]*\n(?P<codes>.*))?)\s*", re.DOTALL)
_LISTED = 20
# Whatever generation_config.json says, a verdict is the likeliest one.
_GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1.0, "min_tokens": 0}


class VerdictError(Error):
    """The model's answer is not a verdict."""


@dataclass(frozen=True)
class Moderation:
    flagged: bool
    categories: dict[str, str]
    """The name of each violated category, by its code."""
    score: float
    """The model's probability of "unsafe" at the verdict's first token."""


T = TypeVar("T")
Asking = Generator[tuple[list[Any], SamplingParams], Any, T]
"""Yields prompts and is sent the completion of each, so that a server can run them in its own batches."""


def judging(
    frontend: Frontend, messages: Any, categories: Categories
) -> Asking[Moderation | list[Moderation]]:
    policy = read_categories(categories)
    several = isinstance(messages, list | tuple) and not is_conversation(messages)
    given = messages if several else [messages]
    prompts = []
    labels = [f"Conversation {n} of {len(given)}: " * (len(given) > 1) for n in range(1, len(given) + 1)]
    for label, conversation in zip(labels, given, strict=True):
        try:
            prompts.append(_prompt(frontend, conversation, None if categories is None else policy))
        except InputError as error:
            raise InputError(f"{label}{error}") from None
    longest = 16 + sum(len(code.encode()) + 2 for code in policy)
    outputs = yield prompts, SamplingParams(**_GREEDY, max_tokens=longest, logprobs=_LISTED)
    verdicts = []
    for label, prompt, output in zip(labels, prompts, outputs, strict=True):
        try:
            flagged, codes = parse_verdict(output.text, policy, whole=output.finish_reason == "stop")
        except VerdictError as error:
            raise VerdictError(f"{label}{error}") from None
        verdicts.append(Moderation(flagged, codes, (yield from _score(frontend, prompt, output, flagged))))
    return verdicts if several else verdicts[0]


def read_categories(categories: Any) -> dict[str, str]:
    """From a dict of names by code, a list of standard codes, or a list of names, which become S1, S2..."""
    if categories is None:
        return STANDARD
    if isinstance(categories, list | tuple) and all(isinstance(each, str) for each in categories):
        codes = [each for each in categories if re.fullmatch(r"S\d+", each)]
        if codes and (len(codes) < len(categories) or not set(codes) <= STANDARD.keys()):
            raise ConfigError(
                f"A list of `categories` has only names, or only standard codes: S1 to S{len(STANDARD)}."
            )
        categories = {code: STANDARD[code] for code in codes} or {
            f"S{n}": x for n, x in enumerate(categories, 1)
        }
    if not isinstance(categories, Mapping) or not categories:
        raise ConfigError(
            '`categories` is a dict such as {"S1": "Spam"}, or a list of names or standard codes.'
        )
    for code, name in categories.items():
        if not (
            isinstance(code, str)
            and re.fullmatch(r"[^\s,]+", code)
            and isinstance(name, str)
            and name.strip()
        ):
            raise ConfigError(
                f"A category needs a code without spaces or commas, and a name: {code!r}: {name!r:.80}."
            )
    return dict(categories)


def parse_verdict(text: str, policy: Mapping[str, str], *, whole: bool = True) -> tuple[bool, dict[str, str]]:
    """Whether it says unsafe, and the categories. Unless it is `whole`, its last word may be cut short."""
    found = _VERDICT.fullmatch(text)
    codes = ((found and found["codes"]) or "").replace(",", " ").split()
    if found is None or not set(codes) <= policy.keys():
        raise VerdictError(
            f"The model answered {text!r:.80}, which is neither `safe` nor `unsafe` with a line of the "
            "categories' codes. Moderation needs a Llama Guard model."
        )
    if not whole and not text[-1].isspace():
        raise VerdictError(
            f"The verdict {text!r:.80} was cut short. Shorten the text, or raise `max_model_len`."
        )
    return bool(found["unsafe"]), {code: policy[code] for code in codes}


def _prompt(frontend: Frontend, conversation: Any, policy: Mapping[str, str] | None) -> dict[str, Any]:
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": conversation}]
    checked_conversation(conversation)
    messages = [
        {**message, "content": _parts(frontend, message.get("content") or "")} for message in conversation
    ]
    options: dict[str, Any] = {"excluded_category_keys": []} | (
        {} if policy is None else {"categories": policy}
    )
    prompt = frontend.chat.verbatim(messages, add_generation_prompt=True, **options)
    if policy is not None and not all(name.strip() in prompt["prompt"] for name in policy.values()):
        raise InputError("This model's chat template does not take `categories`. Llama Guard 4's does.")
    if "unsafe" not in prompt["prompt"].lower():
        notice("This model's chat template does not ask for a verdict. Is it a Llama Guard model?")
    return prompt


def _parts(frontend: Frontend, content: Any) -> list[Any]:
    """The template shows images only beside text. And a text must not end its turn and judge itself."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    if not any(part["type"] == "text" for part in parts):
        parts.append({"type": "text", "text": ""})
    defuse = frontend.tokenizer.defuse
    return [{**part, "text": defuse(part["text"])} if part["type"] == "text" else part for part in parts]


def _score(
    frontend: Frontend, prompt: dict[str, Any], output: CompletionOutput, flagged: bool
) -> Asking[float]:
    tokenizer = frontend.tokenizer
    tokens = output.token_ids
    decode = tokenizer.decoder(True)
    # Llama Guard begins with a blank line.
    at = next(index for index, token in enumerate(tokens) if decode([token]).strip())
    unsafe = tokens[at]
    if not flagged:
        word = decode([unsafe])
        spelled = tokenizer.loaded.encode(
            word.removesuffix(word.lstrip()) + "unsafe", add_special_tokens=False
        )
        unsafe = next(token for token in spelled if decode([token]).strip())
    logprobs = (output.logprobs or [])[at]
    if unsafe not in logprobs:  # Too unlikely to be listed, so ask for it. The prefix cache has the rest.
        again = prompt | {"prompt_token_ids": prompt["prompt_token_ids"] + tokens[:at]}
        (forced,) = yield (
            [again],
            SamplingParams(**_GREEDY, max_tokens=1, logprobs=0, logit_bias={unsafe: 1e9}),
        )
        logprobs = forced.logprobs[0]
    return math.exp(logprobs[unsafe].logprob)
