"""From a checked body to submissions. It tokenizes and compiles, so it runs on a thread."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.frontend.prompts import checked_tokens
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.errors import ApiError
from tpu_models.server.openai import bodies
from tpu_models.server.openai.bodies import MAX_PROMPT_TOKENS, MAX_REPLY_ENTRIES, MAX_SEQUENCES
from tpu_models.server.parsing import MAX_VALUES, Object

_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def prompts_of(body: bodies.Completion) -> list[Any]:
    prompts: Any = body.prompt
    prompts = [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts
    if len(prompts) * body.n > MAX_SEQUENCES:
        raise ApiError(f"`n` times the number of prompts may be at most {MAX_SEQUENCES}.", param="prompt")
    return prompts


def for_completion(frontend: Frontend, body: bodies.Completion) -> list[Submission]:
    scores = body.logprobs if body.echo and body.logprobs is not None else body.prompt_logprobs
    params = _params(body, logprobs=body.logprobs, prompt_logprobs=scores)
    prompts = prompts_of(body)
    if not body.add_special_tokens and isinstance(prompts[0], str):
        prompts = [{"prompt": prompt, "add_special_tokens": False} for prompt in prompts]
    return _within_limits(frontend, body, frontend.prepare_each(prompts, params))


def echoes(frontend: Frontend, body: bodies.Completion) -> list[str]:
    """A model without a tokenizer has no text to give back."""
    decode = frontend.tokenizer.decoder(False) if frontend.tokenizer.exists else lambda _: ""
    return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in prompts_of(body)]


def for_chat(frontend: Frontend, body: bodies.Chat, messages: list[Object]) -> list[Submission]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    if body.max_tokens == 0:
        raise ApiError("`max_tokens` must be at least 1.", param="max_tokens")
    max_tokens = body.max_tokens or frontend.defaults.sampling.get("max_tokens")
    params = _params(body, max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
    choice: Object = {"tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls}
    submission = frontend.prepare_chat(messages, params, **choice, **_templating(frontend, body))
    return _within_limits(frontend, body, [submission])


def chat_tokens(frontend: Frontend, body: bodies.Chat | bodies.Tokenize, messages: list[Object]) -> list[int]:
    choice = body.tool_choice if isinstance(body, bodies.Chat) else None
    prompt = frontend.render(messages, tool_choice=choice, **_templating(frontend, body))
    tokens = prompt["prompt_token_ids"]
    if body.add_special_tokens:
        tokens = frontend.tokenizer.encode(prompt["prompt"], frontend.max_length)
    if prompt.get("multi_modal_data"):
        tokens, _ = frontend.attacher.attach(prompt, tokens, frontend.max_length)
    return tokens


def counted(frontend: Frontend, prepared: Iterable[Submission]) -> Iterator[Submission]:
    """Refuses as soon as the prompts so far are past their limit."""
    prompt_tokens = 0
    for submission in prepared:
        prompt_tokens += len(submission.tokens)
        if prompt_tokens > (limit := max(MAX_PROMPT_TOKENS, frontend.max_length)):
            raise ApiError(f"A request's prompts may have {limit:,} tokens in all.", param="prompt")
        yield submission


def nearest_effort(frontend: Frontend, effort: str) -> Object:
    """The template's own variable: levels for GPT-OSS, a switch for Qwen 3 and DeepSeek, or none."""
    words = set(re.findall(r"\w+", template_of(frontend)))
    if "reasoning_effort" in words:
        return {"reasoning_effort": _LEVELS.get(effort, effort)}
    switch = next((name for name in ("enable_thinking", "thinking") if name in words), None)
    return {switch: effort != "none"} if switch else {}


def tokenize(frontend: Frontend, body: bodies.Tokenize, messages: list[Object]) -> Object:
    if (body.prompt is None) != bool(messages):
        raise ApiError("Give either `prompt` or `messages`.", param="prompt")
    if messages:
        tokens = chat_tokens(frontend, body, messages)
    else:
        special = body.add_special_tokens is not False
        tokens = (
            frontend.tokenizer.encode(body.prompt, frontend.max_length, special=special)
            if body.prompt
            else []
        )
    pieces = frontend.tokenizer.loaded.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": frontend.max_length,
        "tokens": tokens,
        "token_strs": pieces,
    }


def detokenize(frontend: Frontend, body: bodies.Detokenize) -> Object:
    tokens = body.tokens and checked_tokens(body.tokens, frontend.vocab_size, MAX_VALUES)
    return {"prompt": frontend.tokenizer.decoder(False)(tokens)}


def template_of(frontend: Frontend) -> str:
    return str(frontend.tokenizer.loaded.chat_template)


def _params(body: bodies.Generation, **own: Any) -> SamplingParams:
    if body.best_of not in (1, body.n):
        raise ApiError("`best_of` is not supported, unless it equals `n`.", param="best_of")
    given = {
        name: value for name in bodies.Sampling.model_fields if (value := getattr(body, name)) is not None
    }
    if body.max_tokens is not None:
        given["max_tokens"] = body.max_tokens or 1
    kind = body.response_format.type
    described = body.response_format.json_schema
    if (kind == "json_schema") != (described is not None):
        raise ApiError(
            "The type `json_schema` and the field of that name go together.", param="response_format"
        )
    if kind != "text":
        if body.structured_outputs is not None:
            raise ApiError(
                "Give `response_format` or `structured_outputs`, not both.", param="response_format"
            )
        given["structured_outputs"] = {"json": described.json_schema} if described else {"json_object": True}
    return SamplingParams(**given | own)


def _within_limits(
    frontend: Frontend, body: bodies.Completion | bodies.Chat, prepared: Iterable[Submission]
) -> list[Submission]:
    """Refuses as soon as the prompts so far are past a limit."""
    submissions = []
    prompt_tokens = 0
    for submission in counted(frontend, prepared):
        length = len(submission.tokens)
        if length + (body.max_tokens or 0) > frontend.max_length:
            raise ApiError(
                f"This model's maximum context length is {frontend.max_length} tokens. The prompt has "
                f"{length}, which leaves room for {frontend.max_length - length}, and `max_tokens` asks for "
                f"{body.max_tokens}.",
                param="max_tokens",
                code="context_length_exceeded",
            )
        prompt_tokens += length
        submissions.append(submission)
        max_tokens = _max_tokens_in_reply(body, submission.params, prompt_tokens, len(submissions))
    if body.max_tokens is not None:
        max_tokens = body.max_tokens
    return [
        replace(each, max_length=min(each.max_length, len(each.tokens) + max_tokens)) for each in submissions
    ]


def _max_tokens_in_reply(
    body: bodies.Completion | bodies.Chat, params: SamplingParams, prompt_tokens: int, prompts: int
) -> int:
    """How many tokens each completion may have, for the reply to stay within `MAX_REPLY_ENTRIES`."""
    shown = body.echo + body.return_token_ids
    if params.prompt_logprobs is not None:
        shown += (1 + params.prompt_logprobs) * (body.echo + (body.prompt_logprobs is not None))
    # A chat shows its prompt once, and a completion with each choice.
    entries = MAX_REPLY_ENTRIES - shown * prompt_tokens * (1 if isinstance(body, bodies.Chat) else body.n)
    per_token = 1 if params.logprobs is None else 1 + params.logprobs
    max_tokens = entries // (per_token * prompts * body.n)
    if max_tokens < (1 if body.max_tokens is None else body.max_tokens):
        raise ApiError(
            f"The reply could have more than {MAX_REPLY_ENTRIES:,} tokens and log-probabilities. Ask for "
            "fewer prompts, choices (`n`), `max_tokens` or `logprobs`.",
            code="reply_too_large",
        )
    return max_tokens


def _templating(frontend: Frontend, body: bodies.Templated) -> Object:
    effort = _effort(frontend, body.reasoning_effort) if body.reasoning_effort else {}
    return {
        "tools": [tool.model_dump() for tool in body.tools],
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        "chat_template_kwargs": effort | body.chat_template_kwargs,
    }


def _effort(frontend: Frontend, effort: str) -> Object:
    """Refuses an effort that the template cannot give."""
    variables = nearest_effort(frontend, effort)
    if variables.get("reasoning_effort", effort) != effort:
        raise ApiError("This model's `reasoning_effort` is low, medium or high.", param="reasoning_effort")
    if variables or (effort == "none" and not re.search(r"\bthink\b", template_of(frontend))):
        return variables
    raise ApiError("This model's template has no `reasoning_effort` to set.", param="reasoning_effort")
