"""`LLM`, the engine as users see it."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from rich.console import Console
from rich.progress import Progress

from tpu_models.checkpoints.formats.peft import linear_shapes
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.meshes import default_mesh
from tpu_models.distributed import hosts
from tpu_models.engine.device import weights as serving
from tpu_models.engine.device.encoder import Encoder
from tpu_models.engine.device.kernels import checked
from tpu_models.engine.device.lora import Slots
from tpu_models.engine.device.runner import Runner
from tpu_models.engine.device.speculation.config import SpeculativeConfig
from tpu_models.engine.engine import Engine
from tpu_models.engine.frontend.chat import named_format, with_variables
from tpu_models.engine.frontend.frontend import Intake, Loras
from tpu_models.engine.frontend.generation_config import Defaults
from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.prompts import (
    Conversation,
    Prompt,
    as_prompts,
    is_conversation,
    split_prompt,
)
from tpu_models.engine.frontend.replies.reply import Reply
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.moderation import Categories, moderate
from tpu_models.engine.requests.outputs import CompletionOutput, RequestOutput
from tpu_models.engine.requests.params import SamplingParams, check_number
from tpu_models.engine.requests.request import Request
from tpu_models.engine.settings import Settings
from tpu_models.kernels.select import choose_backend, keep_compilations
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import make_mesh
from weight_mapping import hub
from weight_mapping.errors import ConfigError, InputError

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Generates text with continuous batching over a paged cache. Threads may share one.

    Args:
        model: A hub id or a folder, whose weights are packed as they load. Or a live model, of which the
            engine takes a snapshot.
        dtype, quantization, mesh, weights, revision, calibration, language_model_only: As for `load`.
        tokenizer: A hub id or a folder to take the tokenizer from, if not the model's own.
        tensor_parallel_size: Short for `mesh={"model": size}`.
        max_model_len: The longest sequence. By default the model's context, or what the cache holds.
        max_num_seqs: The most sequences in a step.
        max_num_batched_tokens: The most tokens in a step. Longer prompts go in chunks.
        block_size: Tokens per page.
        num_blocks: Pages for each layer. By default from free memory.
        kv_cache_dtype: `auto` for the model's dtype, `int8` or `fp8`.
        enable_prefix_caching: Whether prompts reuse the pages of earlier ones that begin alike.
        speculative_config: `{"method": "eagle3", "model": draft}` or `{"method": "ngram"}`. With
            `num_speculative_tokens` every step drafts that many; without, as many as pay.
        max_lora_rank: Keeps slots for adapters up to this rank, which requests name with `lora`.
        max_loras: The most adapters in a step, 4 by default. Requests for further ones wait.
        mm_processor_kwargs: Settings for images and video, such as `max_pixels`. A prompt may have its own.
        reply_format: How the model marks up thinking and tool calls: `qwen`, `llama3`, `llama4`, `deepseek`
            or `harmony`. `auto` tells from the chat template.
        backend: `cpu` for the native kernels, `xla` for plain XLA, or `auto`.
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
        )
        speculation = None if speculative_config is None else SpeculativeConfig.of(speculative_config)
        markup = named_format(reply_format)
        if tensor_parallel_size is not None:
            check_number("tensor_parallel_size", tensor_parallel_size, Integral, 1)
            if mesh is not None:
                raise ConfigError("Give `mesh` or `tensor_parallel_size`, not both.")
            mesh = {"model": tensor_parallel_size}
        if weights == "abstract":
            raise ConfigError('An abstract model cannot generate. Use weights="checkpoint" or "random".')
        keep_compilations()
        loading = {"dtype": dtype, "quantization": quantization, "weights": weights}
        loading |= {
            "revision": revision,
            "calibration": calibration,
            "language_model_only": language_model_only,
        }
        mesh, opened = make_mesh(mesh), None
        if not isinstance(model, CausalLM):
            opened = open_model(model, **loading)
            live: CausalLM = opened.model
            mesh = mesh or (None if backend == "cpu" else default_mesh(live))
        elif given := [
            name for name, value in loading.items() if value not in (None, False, "auto", "checkpoint")
        ]:
            raise ConfigError(
                f"`{given[0]}` applies while loading: give it to `load`, or give `LLM` the source."
            )
        else:
            live, mesh = model, mesh or serving.mesh_of(model)
        kernels = choose_backend(backend, mesh, exact=live.embed_tokens.dtype == "float32")
        settings = settings.for_model(live.config, live.embed_tokens.dtype.name, kernels.platform)
        settings = replace(settings, max_context=kernels.max_context(settings.block_size))
        kernels = checked(kernels, live, settings, mesh)
        folder = live.origin.folder if live.origin else None
        defaults = Defaults.read(folder, live.origin.config if live.origin else {})
        spelling = Tokenizer(folder if tokenizer is None else hub.locate(tokenizer, None, weights=False))
        attacher = Attacher(live, spelling, mm_processor_kwargs)
        adaptable = linear_shapes(live) if max_lora_rank else {}
        draft = speculation.open_draft(live, kernels.name) if speculation else None
        live = (
            serving.snapshot(live, kernels, mesh)
            if opened is None
            else serving.load_for_serving(opened, kernels, mesh)
        )
        spelling.wait()
        encoder = Encoder(live, attacher.processor, mesh) if attacher.processor else None
        speculator = None
        if speculation:
            from tpu_models.engine.device.speculation.speculator import Speculator

            speculator = Speculator(speculation, live, draft, kernels, mesh)
            settings = replace(
                settings, max_drafts=speculation.most, lookahead=speculation.most if draft else 0
            )
        slots = Slots(live, adaptable, settings, mesh) if max_lora_rank else None
        runner = Runner(live, kernels, mesh, settings, spelling.spell, encoder, speculator, slots)
        self._engine = Engine(runner)
        self._intake = Intake(runner, spelling, attacher, defaults, markup, seed)

    @property
    def max_model_len(self) -> int:
        return self._engine.runner.settings.max_model_len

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
        return self._complete(
            [(prompt, None) for prompt in as_prompts(prompts)], sampling_params, lora, use_tqdm
        )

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
        options = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        prompt = functools.partial(self._intake.chat.open, **with_variables(options, chat_template_kwargs))
        several = isinstance(messages, list | tuple) and messages and not is_conversation(messages)
        return self._complete(
            list(map(prompt, messages if several else [messages])), sampling_params, lora, use_tqdm
        )

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora: hub.Source | None = None,
        **options: Any,
    ) -> Iterator[CompletionOutput]:
        """Yield what each step adds to the completion of a prompt, or to the answer to a conversation.

        A conversation takes the `options` of `chat`, such as `tools`. No delta splits a character or a tool
        call, or shows part of a stop string. Closing the iterator frees its pages.
        """
        prompt, sampling_params, lora, options = self._lead(prompt, sampling_params, lora, options)
        make = self._intake.chat_requests if is_conversation(prompt) or options else self._intake.requests
        requests = make(prompt, sampling_params, **options)
        self._intake.adapt([requests], lora)
        return self._stream(requests)

    def moderate(self, messages: str | Conversation | Sequence[Any], categories: Categories = None) -> Any:
        """Judge the last message of a conversation with Llama Guard: `.flagged`, `.categories` and `.score`.

        A string is a user's message. A list of conversations or strings gives a list. `categories` replaces
        the standard ones: a dict of names by code, a list of names, or a list of standard codes.
        """
        return moderate(self, messages, categories)

    def update_weights(self, model: CausalLM) -> None:
        """Go on with a snapshot of this model, adapters included. It must have the engine's config.

        The cache is emptied, and open requests compute their tokens again. Nothing compiles unless the
        model's dtypes, quantization or adapters' shapes are new.
        """
        runner = self._engine.runner
        serving.check_successor(runner.model, model)
        self._engine.update(serving.snapshot(model, runner.backend, runner.mesh))

    def warmup(self) -> None:
        """Compile every bucket now, so that no request waits for the compiler."""
        self._engine.warmup()

    def stats(self) -> dict[str, Any]:
        """Counts since the start, the pages in use, and the backend's name."""
        return {**self._engine.stats(), "backend": self._engine.runner.backend.name}

    def get_tokenizer(self) -> Any:
        """The tokenizer of transformers."""
        return self._intake.tokenizer.loaded

    def _lead(self, *arguments: Any) -> Any:
        """On many hosts, the first one's arguments. Each then schedules the same steps for itself."""
        return hosts.lead(arguments, self._engine.runner.mesh)

    def _complete(
        self, prompts: list[tuple[Any, Reply | None]], sampling_params: Params, lora: Loras, use_tqdm: bool
    ) -> list[RequestOutput]:
        prompts, sampling_params, lora = self._lead(prompts, sampling_params, lora)
        params = (
            sampling_params if isinstance(sampling_params, Sequence) else [sampling_params] * len(prompts)
        )
        if len(params) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts and {len(params)} sampling parameters.")
        families = []
        for number, ((prompt, reply), each) in enumerate(zip(prompts, params, strict=True), 1):
            try:
                families.append(self._intake.requests(prompt, each, reply))
            except InputError as error:
                raise InputError(
                    f"Prompt {number} of {len(prompts)}: {error}" if prompts[1:] else error
                ) from None
        self._intake.adapt(families, lora)
        requests = [request for family in families for request in family]
        console = Console(stderr=True)
        with Progress(
            console=console, transient=True, disable=not (use_tqdm and console.is_terminal)
        ) as progress:
            try:
                self._engine.add(requests)
                for request in progress.track(requests, description="Generating"):
                    while request.finish_reason is None:
                        self._engine.step()
                    request.check()
            finally:
                self._engine.drop(requests)
        return [_result(prompt, family) for (prompt, _), family in zip(prompts, families, strict=True)]

    def _stream(self, requests: list[Request]) -> Iterator[CompletionOutput]:
        try:
            self._engine.add(requests)
            unfinished = True
            while unfinished:
                self._engine.step()
                with self._engine.exclusive():
                    deltas = [request.take_output() for request in requests]
                    unfinished = any(request.finish_reason is None for request in requests)
                for request in requests:
                    request.check()
                yield from filter(None, deltas)
        finally:
            self._engine.drop(requests)


def _result(prompt: Any, requests: Sequence[Request]) -> RequestOutput:
    first, outputs = requests[0], [output for request in requests if (output := request.take_output())]
    tokens = first.tokens[: first.prompt_length]
    return RequestOutput(split_prompt(prompt)[0], tokens, first.prompt_logprobs, first.cached or 0, outputs)
