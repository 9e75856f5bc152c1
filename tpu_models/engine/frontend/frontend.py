"""From what a user asks for to submissions, and from a submission to the objects that build its output."""

import functools
import hashlib
import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tpu_models.engine.frontend.chat import Chat
from tpu_models.engine.frontend.detokenizer import Detokenizer
from tpu_models.engine.frontend.generation_config import Defaults
from tpu_models.engine.frontend.grammars import Compiler
from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.pooling import Pooler, Task
from tpu_models.engine.frontend.prompts import checked_tokens, is_conversation, split_prompt
from tpu_models.engine.frontend.replies.parser import Parser
from tpu_models.engine.frontend.replies.reply import PLAIN, Reply
from tpu_models.engine.frontend.taps import Taps
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.activations import Activations
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.completion import Completion
from tpu_models.engine.requests.params import SamplingParams, check_number, with_defaults
from tpu_models.engine.requests.submission import Submission
from weight_mapping import hub
from weight_mapping.errors import ConfigError, InputError

Loras = hub.Source | Sequence[hub.Source | None] | None
Params = SamplingParams | Sequence[SamplingParams | None] | None
_Resolved = tuple[SamplingParams, Any, dict[str, Any]]


class Frontend:
    """Any thread may call it, without waiting for a step."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        attacher: Attacher,
        defaults: Defaults,
        pooler: Pooler,
        taps: Taps,
        *,
        max_length: int,
        vocab_size: int,
        reply_format: str,
        seed: int | None,
        read_adapter: Callable[[hub.Source], Adapter] | None,
        timed_grammars: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.attacher = attacher
        self.defaults = defaults
        self.pooler = pooler
        self._taps = taps
        self.max_length = max_length
        self.vocab_size = vocab_size
        self.chat = Chat(tokenizer, attacher, max_length, reply_format)
        self._grammars = Compiler(tokenizer, vocab_size, timed=timed_grammars)
        self._seeds = random.Random(seed)
        self._read_adapter = read_adapter

    def prepare(
        self, prompt: Any, params: SamplingParams | None = None, *, adapter: Adapter | None = None
    ) -> Submission:
        return next(self.prepare_each([prompt], params, adapters=[adapter]))

    def prepare_chat(
        self,
        conversation: Any,
        params: SamplingParams | None = None,
        *,
        adapter: Adapter | None = None,
        **options: Any,
    ) -> Submission:
        """`options` are those of `Chat.open`."""
        self.pooler.check_task("generate")
        prompt, reply = self.chat.open(conversation, **options)
        return next(self.prepare_each([prompt], params, adapters=[adapter], replies=[reply]))

    def prepare_each(
        self,
        prompts: Sequence[Any],
        params: Params = None,
        *,
        adapters: Sequence[Adapter | None] | None = None,
        replies: Sequence[Reply] | None = None,
    ) -> Iterator[Submission]:
        """A submission for each prompt. What the prompts share is checked once."""
        self.pooler.check_task("generate")
        each_params = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each_params) != len(prompts):
            raise InputError(f"There are {len(prompts)} prompts and {len(each_params)} sampling parameters.")
        return self._submissions(
            prompts, each_params, adapters or [None] * len(prompts), replies or [PLAIN] * len(prompts)
        )

    def prepare_pooled(
        self,
        prompts: Sequence[Any],
        task: Task,
        *,
        prompt_name: str | None = None,
        truncate: int | None = None,
    ) -> Iterator[Submission]:
        """Submissions that sample nothing. A text is cut to `truncate` tokens, or with -1 to the context."""
        self.pooler.check_task(task)
        if truncate not in (None, -1):
            check_number("truncate_prompt_tokens", truncate, Integral, 1)
        limit = truncate and (self.max_length if truncate == -1 else min(truncate, self.max_length))
        params = self._resolve(SamplingParams(temperature=0, repetition_penalty=1, min_tokens=0))[0]
        for prompt in prompts:
            if task == "embed":
                prompt = self.pooler.dressed(prompt, prompt_name)
            if is_conversation(prompt):
                opens = task == "embed" and self.pooler.config.add_generation_prompt
                prompt = self.render(prompt, add_generation_prompt=opens)
            text, tokens = split_prompt(prompt)
            if text is not None and tokens is None:
                special = isinstance(prompt, str) or prompt.get("add_special_tokens", True)
                tokens = self.tokenizer.encode(
                    text, limit or self.max_length, special=special, cut=bool(limit)
                )
            tokens = checked_tokens(tokens, self.vocab_size, self.max_length, cut_to=limit)
            tokens, attachments = self.attacher.attach(prompt, tokens, self.max_length)
            submission = Submission(tokens, params, len(tokens), text=text, attachments=attachments)
            yield self.pooler.pooled(submission, task)

    def render(self, conversation: Any, **options: Any) -> dict[str, Any]:
        """A conversation as a prompt."""
        return self.chat.open(conversation, **options)[0]

    def render_turn(self, conversation: Any, params: SamplingParams) -> tuple[dict[str, Any], SamplingParams]:
        """A conversation as a prompt, with parameters that end its completion where a chat's answer ends."""
        prompt, reply = self.chat.open(conversation)
        ends = () if params.ignore_eos else reply.end_tokens
        return prompt, replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends])

    def adapters(self, lora: Loras, count: int) -> list[Adapter | None]:
        """One for each of `count` prompts. They are read in each call, so one saved again is never stale."""
        sources: Any = lora if isinstance(lora, list | tuple) else [lora] * count
        if len(sources) != count:
            raise InputError(f"There are {count} prompts and {len(sources)} adapters.")
        if wrong := [each for each in sources if not isinstance(each, str | os.PathLike | None)]:
            raise InputError(f"`lora` takes folders or hub ids, not {wrong[0]!r:.80}.")
        read = functools.cache(self.adapter)
        return [None if source is None else read(source) for source in sources]

    def adapter(self, source: hub.Source) -> Adapter:
        if self._read_adapter is None:
            raise ConfigError("An adapter needs an engine with slots for it: give `max_lora_rank`.")
        return self._read_adapter(source)

    def open_completions(self, submission: Submission) -> list[Completion]:
        """The engine calls this when it is given a submission, on whichever host it runs."""
        constraint = self._grammars.constraints(submission.grammar, submission.end_tokens)
        completions = []
        for index in range(len(submission.seeds)):
            text = self._detokenizer(submission)
            parse = text.parse if isinstance(text, Parser) else None
            completion = Completion(submission, index, text, constraint(), parse)
            if capture := submission.params.capture:
                columns = self._taps.columns(capture)
                completion.activations = Activations(columns, len(submission.tokens), self._taps.width)
            completions.append(completion)
        return completions

    def _submissions(
        self,
        prompts: Sequence[Any],
        each_params: Sequence[SamplingParams | None],
        adapters: Sequence[Adapter | None],
        replies: Sequence[Reply],
    ) -> Iterator[Submission]:
        resolved: dict[int, _Resolved] = {}
        grammars: dict[tuple[int, int], str | None] = {}
        for prompt, given, adapter, reply in zip(prompts, each_params, adapters, replies, strict=True):
            if id(given) not in resolved:
                resolved[id(given)] = self._resolve(given)
            params, form, vectors = resolved[id(given)]
            text, tokens = split_prompt(prompt)
            if text is not None and tokens is None:
                special = isinstance(prompt, str) or prompt.get("add_special_tokens", True)
                tokens = self.tokenizer.encode(text, self.max_length, special=special)
            tokens = checked_tokens(tokens, self.vocab_size, self.max_length - 1)
            tokens, attachments = self.attacher.attach(prompt, tokens, self.max_length - 1)
            if (key := (id(given), id(reply))) not in grammars:
                grammars[key] = reply.grammar(form, self._grammars)
            model_ends = () if params.ignore_eos else (*self._end_tokens, *reply.end_tokens)
            yield Submission(
                tokens,
                params,
                max_length=min(self.max_length, len(tokens) + (params.max_tokens or self.max_length)),
                seeds=[self._seed(params, index) for index in range(params.n)],
                end_tokens=frozenset((*(params.stop_token_ids or ()), *model_ends)),
                text=text,
                attachments=attachments,
                adapter=adapter,
                grammar=grammars[key],
                markup=reply.markup,
                readout="states" if params.capture else None,
                extras=vectors,
            )

    def _resolve(self, params: SamplingParams | None) -> _Resolved:
        """The parameters with the model's defaults, and apart from them `structured_outputs` and `steer`."""
        if not isinstance(params, SamplingParams | None):
            raise ConfigError(f"Sampling parameters are a `SamplingParams`, not {params!r:.80}.")
        params = with_defaults(params or SamplingParams(), self.defaults.sampling, self.vocab_size)
        if params.stop:
            self.tokenizer.require()
        self._taps.columns(params.capture or ())
        vectors = self._taps.vectors(params.steer or {})
        return replace(params, structured_outputs=None, steer=None), params.structured_outputs, vectors

    def _seed(self, params: SamplingParams, index: int) -> int:
        """Later completions hash the seed, so that they repeat none of a neighbouring seed's."""
        if params.seed is None:
            return self._seeds.getrandbits(64)
        seed = int(params.seed) % 2**64
        return int.from_bytes(hashlib.sha256(b"%d %d" % (seed, index)).digest()[:8]) if index else seed

    @functools.cached_property
    def _end_tokens(self) -> tuple[int, ...]:
        """The tokenizer's counts too. A base model that was tuned for chat often has it nowhere else."""
        own = self.tokenizer.loaded.eos_token_id if self.tokenizer.exists else None
        return self.defaults.end_tokens if own is None else (*self.defaults.end_tokens, own)

    def _detokenizer(self, submission: Submission) -> Detokenizer | None:
        if not self.tokenizer.exists:
            return None
        params = submission.params
        markup = submission.markup
        # A chat's answer is a text of its own, whose first word has no space before it.
        context = self.tokenizer.context(submission.tokens[-1:] if markup else submission.tokens)
        decode = self.tokenizer.decoder(params.skip_special_tokens)
        special = self.tokenizer.special_tokens if params.skip_special_tokens else {}
        arguments = (decode, context, params.stop or (), params.include_stop_str_in_output, special)
        return Parser(markup, *arguments) if markup and Parser.is_needed(markup) else Detokenizer(*arguments)
