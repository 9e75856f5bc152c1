"""From what a user asks for to the engine's requests. Any thread may call it, without waiting for a step."""

import functools
import os
import random
from collections.abc import Sequence
from typing import Any

from tpu_models.distributed import hosts
from tpu_models.engine.device.runner import Runner
from tpu_models.engine.frontend.chat import Chat
from tpu_models.engine.frontend.generation_config import Defaults
from tpu_models.engine.frontend.grammars import Compiler
from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.prompts import checked_tokens, split_prompt
from tpu_models.engine.frontend.replies.formats import Format
from tpu_models.engine.frontend.replies.reply import Reply
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from weight_mapping import hub
from weight_mapping.errors import ConfigError, InputError

Loras = hub.Source | Sequence[hub.Source | None] | None


class Intake:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        attacher: Attacher,
        defaults: Defaults,
        markup: Format | None,
        seed: int | None,
    ) -> None:
        self.tokenizer, self.attacher, self.defaults = tokenizer, attacher, defaults
        self._most, self._vocab_size, self._slots = (
            runner.settings.max_model_len,
            runner.vocab_size,
            runner.slots,
        )
        self.chat = Chat(tokenizer, attacher, self._most, markup)
        self._grammars = Compiler(tokenizer, runner.vocab_size)
        self._seeds = hosts.lead(random.Random(seed), runner.mesh)

    def render(self, conversation: Any, **options: Any) -> dict[str, Any]:
        return self.chat.open(conversation, **options)[0]

    def chat_requests(
        self, conversation: Any, params: SamplingParams | None, **options: Any
    ) -> list[Request]:
        prompt, reply = self.chat.open(conversation, **options)
        return self.requests(prompt, params, reply)

    def requests(
        self, prompt: Any, params: SamplingParams | None, reply: Reply | None = None
    ) -> list[Request]:
        """One for each of the prompt's `n` completions."""
        if not isinstance(params, SamplingParams | None):
            raise ConfigError(f"Sampling parameters are a `SamplingParams`, not {params!r:.80}.")
        tokenizer, vocab_size = self.tokenizer, self._vocab_size
        params = (params or SamplingParams())._resolved(self.defaults.sampling, vocab_size)
        text, tokens = split_prompt(prompt)
        if text is not None and tokens is None:
            tokens = tokenizer.encode(text, self._most)
        tokens = checked_tokens(tokens, vocab_size, self._most - 1)
        tokens, attachments = self.attacher.attach(prompt, tokens, self._most - 1)
        ends = self.defaults.end_tokens
        if not ends and tokenizer.exists and tokenizer.loaded.eos_token_id is not None:
            ends = (tokenizer.loaded.eos_token_id,)
        reply, named_ends = reply or Reply(), params.stop_token_ids
        params = reply.steer(params, tokenizer, self._grammars)
        constraint = self._grammars.constraints(params, ends)
        return [
            Request(
                tokens,
                params,
                max_length=self._most,
                end_tokens=ends,
                named_ends=named_ends,
                seed=self._seeds.getrandbits(64) if params.seed is None else int(params.seed) + index,
                index=index,
                attachments=attachments,
                constraint=constraint(),
                **reply.reading(tokens, params, tokenizer),
            )
            for index in range(params.n)
        ]

    def adapter(self, source: hub.Source) -> Adapter:
        if self._slots is None:
            raise ConfigError("An adapter needs an engine with slots for it: give `max_lora_rank`.")
        return self._slots.read(source)

    def adapt(self, families: Sequence[list[Request]], lora: Loras) -> None:
        """Adapters are read anew in each call, so one that was saved again is never stale."""
        sources: Any = lora if isinstance(lora, list | tuple) else [lora] * len(families)
        if len(sources) != len(families):
            raise InputError(f"There are {len(families)} prompts and {len(sources)} adapters.")
        if wrong := [each for each in sources if not isinstance(each, str | os.PathLike | None)]:
            raise InputError(f"`lora` takes folders or hub ids, not {wrong[0]!r:.80}.")
        read = functools.cache(self.adapter)
        for family, source in zip(families, sources, strict=True):
            for request in family:
                request.adapter = None if source is None else read(source)
