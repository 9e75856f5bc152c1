"""`LLM`, the engine as users see it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from tpu_models.distributed import hosts
from tpu_models.engine.build import Options, build
from tpu_models.engine.frontend.chat import with_variables
from tpu_models.engine.frontend.frontend import Loras, Params
from tpu_models.engine.frontend.moderation import Categories, judging
from tpu_models.engine.frontend.prompts import Conversation, Prompt, as_prompts, is_conversation
from tpu_models.engine.frontend.replies.reply import Reply
from tpu_models.engine.requests import logprobs, serialization
from tpu_models.engine.requests.handle import Delta, Handle
from tpu_models.engine.requests.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    PoolingOutput,
    RequestOutput,
)
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.submission import Submission
from tpu_models.engine.settings import Settings
from tpu_models.layers.decoder import CausalLM
from weight_mapping import hub
from weight_mapping.errors import ConfigError, Error, InputError

T = TypeVar("T")


class LLM:
    """Generates text with continuous batching over a paged cache. Threads may share one.

    Args:
        model: A hub id or a folder, whose weights are packed as they load. Or a loaded model, of which the
            engine takes a snapshot.
        dtype, quantization, mesh, weights, revision, calibration, language_model_only, hf_overrides: As
            for `load`.
        tokenizer: A hub id or a folder to take the tokenizer from, if not the model's own.
        tensor_parallel_size: Short for `mesh={"model": size}`.
        max_model_len: The longest sequence. By default the model's context, or what the cache holds.
        max_num_seqs: The most sequences in a step.
        max_num_batched_tokens: The most tokens in a step. Longer prompts go in chunks.
        block_size: Tokens per page.
        num_blocks: Pages for each layer. By default from free memory.
        kv_cache_dtype: `auto` for the model's dtype, `int8` or `fp8`.
        enable_prefix_caching: Whether prompts reuse the pages of earlier ones that begin alike.
        speculative_config: `{"method": "eagle3", "model": draft}`, or the method `mtp` or `ngram`. With
            `num_speculative_tokens` every step drafts that many; by default the engine adapts the
            number to the measured acceptance rate.
        max_lora_rank: Keeps slots for adapters up to this rank, which requests name with `lora`.
        max_loras: The most adapters in a step, 4 by default. Requests for further ones wait.
        mm_processor_kwargs: Settings for images and video, such as `max_pixels`. A prompt may have its own.
        reply_format: How the model marks up thinking and tool calls: a name from docs/tools.md, such as
            `qwen` or `harmony`. `auto` tells from the chat template.
        pooler_config: For `embed`: a `pooling_type` (`LAST`, `MEAN` or `CLS`) and whether to `normalize`. By
            default the checkpoint's own, or else the last token, normalized.
        logprobs_mode: `raw_logprobs` are the model's own. `processed_logprobs` are those that tokens are
            sampled with, after penalties, grammars, the temperature and truncation.
        taps: The blocks, such as `layers.10`, whose outputs requests may `steer` or `capture`.
        backend: `auto` for the platform's own kernels, or `xla` for plain XLA.
        seed: Makes the requests that have no seed of their own repeatable.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | CausalLM,
        *,
        dtype: Any = "auto",
        quantization: Any = None,
        mesh: Any = None,
        weights: str = "checkpoint",
        revision: str | None = None,
        calibration: str | os.PathLike[str] | None = None,
        language_model_only: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        tensor_parallel_size: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        kv_cache_dtype: str = "auto",
        enable_prefix_caching: bool = True,
        speculative_config: Mapping[str, Any] | None = None,
        max_lora_rank: int | None = None,
        max_loras: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        reply_format: str = "auto",
        pooler_config: Mapping[str, Any] | None = None,
        logprobs_mode: str = "raw_logprobs",
        taps: Sequence[str] | None = None,
        backend: str = "auto",
        seed: int | None = None,
    ) -> None:
        settings = Settings.of(
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_blocks=num_blocks,
            kv_cache_dtype=kv_cache_dtype,
            enable_prefix_caching=enable_prefix_caching,
            max_lora_rank=max_lora_rank,
            max_loras=max_loras,
            logprobs_mode=logprobs_mode,
        )
        loading = {
            "dtype": dtype,
            "quantization": quantization,
            "weights": weights,
            "revision": revision,
            "calibration": calibration,
            "language_model_only": language_model_only,
            "hf_overrides": hf_overrides,
        }
        options = Options(
            mesh=mesh,
            tensor_parallel_size=tensor_parallel_size,
            backend=backend,
            tokenizer=tokenizer,
            speculative_config=speculative_config,
            mm_processor_kwargs=mm_processor_kwargs,
            reply_format=reply_format,
            pooler_config=pooler_config,
            taps=taps,
            seed=seed,
        )
        self.frontend, self.engine = build(model, loading, settings, options)

    @property
    def max_model_len(self) -> int:
        return self.engine.settings.max_model_len

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        lora: Loras = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Complete each prompt: a string or `{"prompt_token_ids": [...]}`. A bad one fails the call at once.

        `lora` is an adapter's folder or hub id, or a list with one or None for each prompt. `use_tqdm` shows
        a progress bar on a terminal.
        """
        submissions = self._agreed(lambda: self._prepare(as_prompts(prompts), sampling_params, lora))
        return self._complete(submissions, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        tools: Sequence[Any] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        lora: Loras = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them, through the model's chat template.

        Beside its raw `text`, each output has `content`, `reasoning_content` and `tool_calls`. `tools`,
        `tool_choice` and `parallel_tool_calls` are as in OpenAI's API.
        """
        options: dict[str, Any] = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        options = with_variables(options, chat_template_kwargs)
        several = isinstance(messages, list | tuple) and messages and not is_conversation(messages)

        def prepare() -> list[Submission]:
            opened = [
                self.frontend.chat.open(each, **options) for each in (messages if several else [messages])
            ]
            prompts, replies = zip(*opened, strict=True)
            return self._prepare(prompts, sampling_params, lora, replies)

        return self._complete(self._agreed(prepare), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora: hub.Source | None = None,
        **options: Any,
    ) -> Iterator[CompletionOutput]:
        """Yield what each step adds to the completion of a prompt, or to the answer to a conversation.

        A conversation takes the `options` of `chat`, such as `tools`. No delta splits a character or shows
        part of a stop string. Closing the iterator frees its pages.
        """

        def prepare() -> list[Submission]:
            (adapter,) = self.frontend.adapters(lora, 1)
            if is_conversation(prompt) or options:
                return [self.frontend.prepare_chat(prompt, sampling_params, adapter=adapter, **options)]
            return [self.frontend.prepare(prompt, sampling_params, adapter=adapter)]

        return self._stream(self._agreed(prepare))

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt | Conversation],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora: Loras = None,
        use_tqdm: bool = False,
    ) -> list[PoolingOutput[EmbeddingOutput]]:
        """One vector for each prompt, in `.outputs.embedding`.

        `dimensions` keeps the first so many numbers. `prompt_name` puts one of the checkpoint's prompts, such
        as `query`, before each text. A prompt that is too long is refused unless `truncate_prompt_tokens`
        gives a length to cut it to, where -1 is the context.
        """
        pooler = self.frontend.pooler
        pooler.check_dimensions(dimensions)

        def output(delta: Delta) -> EmbeddingOutput:
            return EmbeddingOutput(pooler.embedding(delta, dimensions).tolist())

        options = {"task": "embed", "prompt_name": prompt_name, "truncate": truncate_prompt_tokens}
        return self._pool(prompts, options, output, lora, use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt | Conversation],
        *,
        truncate_prompt_tokens: int | None = None,
        lora: Loras = None,
        use_tqdm: bool = False,
    ) -> list[PoolingOutput[ClassificationOutput]]:
        """A `*ForSequenceClassification` model's `.outputs.probs` and `.outputs.logits` for each prompt."""
        options = {"task": "classify", "truncate": truncate_prompt_tokens}
        return self._pool(prompts, options, self.frontend.pooler.classification, lora, use_tqdm)

    def moderate(self, messages: str | Conversation | Sequence[Any], categories: Categories = None) -> Any:
        """Judge the last message of a conversation with Llama Guard: `.flagged`, `.categories` and `.score`.

        A string is a user's message. A list of conversations or strings gives a list. `categories` replaces
        the standard ones: a dict of names by code, a list of names, or a list of standard codes.
        """
        asking = judging(self.frontend, messages, categories)
        outputs = None
        try:
            while True:
                outputs = [result.outputs[0] for result in self.generate(*asking.send(outputs))]
        except StopIteration as end:
            return end.value

    def update_weights(self, model: CausalLM) -> None:
        """Go on with a snapshot of this model, adapters included. It must have the engine's config.

        The cache is emptied, and open requests compute their tokens again. Nothing compiles unless the
        model's dtypes, quantization or adapters' shapes are new.
        """
        self.engine.update_weights(model)

    def warmup(self) -> None:
        """Compile every bucket now, so that no request waits for the compiler."""
        self.engine.warmup()

    def stats(self) -> dict[str, Any]:
        """Counts since the start, the pages in use, and the backend's name."""
        return {**self.engine.stats(), "backend": self.engine.backend.name}

    def get_tokenizer(self) -> Any:
        """The tokenizer of transformers."""
        return self.frontend.tokenizer.loaded

    def _prepare(
        self, prompts: Sequence[Any], params: Params, lora: Loras, replies: Sequence[Reply] | None = None
    ) -> list[Submission]:
        adapters = self.frontend.adapters(lora, len(prompts))
        prepared = self.frontend.prepare_each(prompts, params, adapters=adapters, replies=replies)
        return _listed(prepared, len(prompts))

    def _pool(
        self, given: Any, options: dict[str, Any], output: Callable[[Delta], T], lora: Loras, use_tqdm: bool
    ) -> list[PoolingOutput[T]]:
        def prepare() -> list[Submission]:
            prompts = [given] if is_conversation(given) and "role" in given[0] else as_prompts(given)
            adapters = self.frontend.adapters(lora, len(prompts))
            submissions = _listed(self.frontend.prepare_pooled(prompts, **options), len(prompts))
            return [
                replace(each, adapter=adapter) for each, adapter in zip(submissions, adapters, strict=True)
            ]

        submissions = self._agreed(prepare)
        return [
            PoolingOutput(submission.tokens, delta.handle.cached_tokens(delta.prompt), output(delta))
            for submission, (delta,) in zip(submissions, self._run(submissions, use_tqdm), strict=True)
        ]

    def _agreed(self, prepare: Callable[[], list[Submission]]) -> list[Submission]:
        """On many hosts only the first one prepares. The others get its submissions, or its error."""
        if not hosts.spans_hosts(self.engine.mesh):
            return prepare()
        if not hosts.is_first():
            data = hosts.broadcast(dict[str, Any]())
            if "error" in data:
                raise {"InputError": InputError, "ConfigError": ConfigError}.get(data["kind"], Error)(
                    data["error"]
                )
            return serialization.from_data(data)
        try:
            submissions = prepare()
        except Error as error:
            hosts.broadcast({"error": str(error), "kind": type(error).__name__})
            raise
        hosts.broadcast(serialization.to_data(submissions))
        return submissions

    def _complete(self, submissions: list[Submission], use_tqdm: bool) -> list[RequestOutput]:
        finished = self._run(submissions, use_tqdm)
        return [self._result(deltas[0].handle, prompt, deltas) for prompt, deltas in enumerate(finished)]

    def _run(self, submissions: list[Submission], use_tqdm: bool) -> list[list[Delta]]:
        finished: list[list[Delta]] = [[] for _ in submissions]
        total = sum(len(submission.seeds) for submission in submissions)
        console = Console(stderr=True)
        progress = Progress(console=console, transient=True, disable=not (use_tqdm and console.is_terminal))
        with progress, closing(self.engine.complete(submissions)) as deltas:
            for delta in progress.track(deltas, total, description="Generating"):
                finished[delta.prompt].append(delta)
        return finished

    def _stream(self, submissions: list[Submission]) -> Iterator[CompletionOutput]:
        with closing(self.engine.complete(submissions, stream=True)) as deltas:
            yield from map(self._output, deltas)

    def _result(self, handle: Handle, prompt: int, deltas: Iterable[Delta]) -> RequestOutput:
        submission = handle.submissions[prompt]
        scores = handle.prompt_logprobs(prompt)
        return RequestOutput(
            prompt=submission.text,
            prompt_token_ids=submission.tokens,
            prompt_logprobs=None
            if scores is None
            else logprobs.expand(scores, self.frontend.tokenizer.spell),
            num_cached_tokens=handle.cached_tokens(prompt),
            outputs=sorted(map(self._output, deltas), key=lambda output: output.index),
        )

    def _output(self, delta: Delta) -> CompletionOutput:
        return delta.expanded(self.frontend.tokenizer.spell)


def _listed(prepared: Iterator[Submission], count: int) -> list[Submission]:
    """An error says which prompt it is about."""
    submissions: list[Submission] = []
    try:
        submissions.extend(prepared)
    except InputError as error:
        label = f"Prompt {len(submissions) + 1} of {count}: " if count > 1 else ""
        raise InputError(f"{label}{error}") from None
    return submissions
