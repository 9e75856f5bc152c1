"""From a checked body to the engine's requests. It tokenizes and compiles, so it runs on a thread."""

import re
from typing import Any

from tpu_models.engine.frontend.prompts import checked_tokens
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.server.errors import ApiError
from tpu_models.server.openai import bodies
from tpu_models.server.openai.bodies import MAX_SEQUENCES, Object

Families = list[list[Request]]


def prompts_of(body: bodies.Completion) -> list[Any]:
    prompts: Any = body.prompt
    prompts = [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts
    if len(prompts) * body.n > MAX_SEQUENCES:
        raise ApiError(f"`n` times the number of prompts may be at most {MAX_SEQUENCES}.", param="prompt")
    return prompts


def for_completion(llm: LLM, body: bodies.Completion) -> Families:
    scores = body.logprobs if body.echo and body.logprobs is not None else body.prompt_logprobs
    params, prompts = _params(body, logprobs=body.logprobs, prompt_logprobs=scores), prompts_of(body)
    if not body.add_special_tokens and isinstance(prompts[0], str):
        prompts = [
            llm._intake.tokenizer.encode(prompt, llm.max_model_len, special=False) for prompt in prompts
        ]
    return [_fitting(llm, body, llm._intake.requests(prompt, params)) for prompt in prompts]


def echoes(llm: LLM, body: bodies.Completion) -> list[str]:
    """A model without a tokenizer has no text to give back."""
    decode = llm._intake.tokenizer.decoder(False) if llm._intake.tokenizer.exists else lambda _: ""
    return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in prompts_of(body)]


def for_chat(llm: LLM, body: bodies.Chat, messages: list[Object]) -> Families:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    if body.max_tokens == 0:
        raise ApiError("`max_tokens` must be at least 1.", param="max_tokens")
    most = body.max_tokens or llm._intake.defaults.sampling.get("max_tokens")
    params = _params(body, max_tokens=most, logprobs=body.top_logprobs if body.logprobs else None)
    choice = {"tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls}
    return [
        _fitting(llm, body, llm._intake.chat_requests(messages, params, **choice, **_templating(llm, body)))
    ]


def tokenize(llm: LLM, body: bodies.Tokenize, messages: list[Object]) -> Object:
    tokenizer, text = llm._intake.tokenizer, body.prompt
    if (text is None) != bool(messages):
        raise ApiError("Give either `prompt` or `messages`.", param="prompt")
    prompt: Object = {}
    if text is None:
        prompt = llm._intake.render(messages, **_templating(llm, body))
        text = prompt["prompt"]
    special = not messages if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokenizer.encode(text, llm.max_model_len, special=special) if text else []
    if prompt.get("multi_modal_data"):
        tokens, _ = llm._intake.attacher.attach(prompt, tokens, llm.max_model_len)
    pieces = tokenizer.loaded.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": llm.max_model_len, "tokens": tokens, "token_strs": pieces}


def detokenize(llm: LLM, body: bodies.Detokenize) -> Object:
    tokens = body.tokens and checked_tokens(body.tokens, llm._engine.runner.vocab_size, bodies.MAX_VALUES)
    return {"prompt": llm._intake.tokenizer.decoder(False)(tokens)}


def template_of(llm: LLM) -> str:
    return str(llm.get_tokenizer().chat_template)


def _params(body: bodies.Generation, **own: Any) -> SamplingParams:
    if body.best_of not in (1, body.n):
        raise ApiError("`best_of` is not supported, unless it equals `n`.", param="best_of")
    given = {
        name: value for name in bodies.Sampling.model_fields if (value := getattr(body, name)) is not None
    }
    if body.max_tokens is not None:
        given["max_tokens"] = body.max_tokens or 1
    kind, described = body.response_format.type, body.response_format.json_schema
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


def _fitting(llm: LLM, body: bodies.Generation, requests: list[Request]) -> list[Request]:
    length, most = requests[0].prompt_length, llm.max_model_len
    if length + (body.max_tokens or 0) > most:
        raise ApiError(
            f"This model's maximum context length is {most} tokens. The prompt has {length}, which leaves "
            f"room for {most - length}, and `max_tokens` asks for {body.max_tokens}.",
            param="max_tokens",
            code="context_length_exceeded",
        )
    return requests


def _templating(llm: LLM, body: bodies.Templated) -> Object:
    effort = _effort(llm, body.reasoning_effort) if body.reasoning_effort else {}
    return {
        "tools": [tool.model_dump() for tool in body.tools],
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        "chat_template_kwargs": effort | body.chat_template_kwargs,
    }


def _effort(llm: LLM, effort: str) -> Object:
    """As the template's own variable: levels for GPT-OSS, and a switch for Qwen 3 and DeepSeek."""
    words = set(re.findall(r"\w+", template_of(llm)))
    if "reasoning_effort" in words:
        if effort in ("low", "medium", "high"):
            return {"reasoning_effort": effort}
        raise ApiError("This model's `reasoning_effort` is low, medium or high.", param="reasoning_effort")
    if switch := next((name for name in ("enable_thinking", "thinking") if name in words), None):
        return {switch: effort != "none"}
    if effort == "none" and "think" not in words:
        return {}
    raise ApiError("This model's template has no `reasoning_effort` to set.", param="reasoning_effort")
