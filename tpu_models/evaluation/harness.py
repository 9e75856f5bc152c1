"""lm-evaluation-harness's three kinds of request, on the engine."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jinja2
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from tpu_models.checkpoints.load import load
from tpu_models.engine.frontend.prompts import checked_tokens
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.logprobs import chosen
from tpu_models.engine.requests.params import SamplingParams, check_number
from tpu_models.engine.requests.submission import Submission
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.lora import load_lora
from weight_mapping import hub
from weight_mapping.errors import ConfigError, InputError

_log = logging.getLogger("tpu_models")
_UNUSED = {"batch_size", "max_batch_size", "device", "trust_remote_code"}
"""The harness gives these to every backend. The engine makes its own batches, and runs no one's code."""
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "min_tokens", "seed", "repetition_penalty"}
_SAMPLING |= {"presence_penalty", "frequency_penalty"}
_NEW_TOKENS = 256


@register_model("tpu-models")
class HarnessModel(TemplateLM):
    tokenizer: Any

    def __init__(
        self,
        pretrained: hub.Source | CausalLM | LLM,
        *,
        peft: hub.Source | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(think_end_token, str | None) or (enable_thinking and not think_end_token):
            raise ConfigError("`think_end_token` must be the text that ends the thinking, such as </think>.")
        options = {name: value for name, value in options.items() if name not in _UNUSED}
        self.llm, self._lora = _engine(pretrained, peft, options)
        self.tokenizer = self.llm.get_tokenizer()
        config = self.llm.engine.model.config
        if max_length is None:
            max_length = min(
                self.llm.max_model_len, options.get("max_model_len") or config.max_position_embeddings
            )
        check_number("max_length", max_length, Integral, 2, self.llm.max_model_len)
        self.max_length = max_length
        self._vocab_size = config.vocab_size
        self._prefix = prefix_token_id
        self._add_bos = add_bos_token
        self._think_end = think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise ConfigError("The tokenizer has no BOS or EOS to begin a text with. Give `prefix_token_id`.")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        bos = self.tokenizer.bos_token_id
        if add_special_tokens is None:  # A chat template may have written BOS itself.
            begun = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos is not False and not begun
        tokens = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        missing = add_special_tokens and self._add_bos and bos is not None and tokens[:1] != [bos]
        return [bos, *tokens] if missing else tokens

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[dict[str, str]]) -> str:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_args,
            )

        try:
            return render(chat_history)
        except jinja2.TemplateError as error:
            _log.warning(
                "The chat template refused a conversation, so its system message is left out: %s", error
            )
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            found = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return [(None, *make_disjoint_window(window)) for window in found]

        texts = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for text in texts for window in text], disable_tqdm))
        return [sum(next(scores)[0] for _ in text) for text in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        work = []
        stops = []
        lengths = []
        texts = []
        for context, given in (request.args for request in requests):
            tokens = self.tok_encode(context) or [self.prefix_token_id]
            capacity, params, until = self._generation(given, len(tokens))
            work.append(self.llm.frontend.prepare({"prompt_token_ids": tokens[-capacity:]}, params))
            stops.append(until)
            lengths.append(len(tokens) - capacity)
        self._warn_of_cuts(lengths)
        for done, until, request in zip(
            self._run(work, "Generating", disable_tqdm), stops, requests, strict=True
        ):
            text = self.tokenizer.decode(done.output.token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, until, self._think_end))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **unused: Any
    ) -> list[tuple[float, bool]]:
        if self._template_args.get("enable_thinking"):
            raise ConfigError(
                "`enable_thinking` suits tasks that generate, not those that score a given answer."
            )
        work = [self._scoring(context, continuation) for _, context, continuation in requests]
        self._warn_of_cuts([len(context) + len(rest) - 1 - self.max_length for _, context, rest in requests])
        results = []
        for done, (key, _, continuation) in zip(
            self._run(work, "Scoring", disable_tqdm), requests, strict=True
        ):
            scores: Any = [*(done.handle.prompt_logprobs(done.prompt) or ()), *(done.logprobs or ())]
            _, logprobs, ranks = zip(*map(chosen, scores[-len(continuation) :]), strict=True)
            results.append((sum(logprobs), set(ranks) == {1}))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _scoring(self, context: list[int], continuation: list[int]) -> Submission:
        """The last token is forced and not read, so a window may have `max_length` + 1, as in `hf`."""
        if not context or not 0 < len(continuation) <= self.max_length:
            raise InputError(
                f"An answer must have 1 to {self.max_length} tokens (`max_length`) after at least one of "
                f"context. This one has {len(continuation)} after {len(context)}."
            )
        window = (context + continuation)[-self.max_length - 1 :]
        *prompt, last = checked_tokens(window, self._vocab_size, len(window))
        params = SamplingParams(
            temperature=0, max_tokens=1, logprobs=0, prompt_logprobs=0, logit_bias={last: 1e30}
        )
        # The context is not scored, so it needs no logits and may come from the prefix cache.
        return Submission(
            prompt, params, max_length=len(window), first_scored=len(window) - len(continuation)
        )

    def _generation(self, given: dict[str, Any], length: int) -> tuple[int, SamplingParams, list[str]]:
        """From a task's `generation_kwargs`: the longest prompt, how to sample, and the stops."""
        settings = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        end = self.tokenizer.eos_token
        max_tokens = settings.pop("max_gen_toks")
        until = [stop for stop in handle_stop_sequences(settings.pop("until"), end) if stop]
        if (capacity := self.max_length - max_tokens) < 1:
            raise ConfigError(
                f"`max_gen_toks` is {max_tokens}, and leaves no room in a `max_length` of {self.max_length}."
            )
        if "max_length" in settings:
            max_tokens = max(settings.pop("max_length") - min(length, capacity), 1)
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        if "min_new_tokens" in settings:
            settings["min_tokens"] = settings.pop("min_new_tokens")
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if unknown := sorted(settings.keys() - _SAMPLING):
            raise ConfigError(
                f"The task's `generation_kwargs` has `{unknown[0]}`, which the engine does not support."
            )
        stop = end if self._think_end else until  # A blank line in the thinking must not end it.
        return (
            capacity,
            SamplingParams(max_tokens=max_tokens, stop=stop, skip_special_tokens=False, **settings),
            until,
        )

    def _run(self, submissions: Sequence[Submission], doing: str, quiet: bool) -> Iterator[Delta]:
        """The result of each in turn, once it has finished."""
        (adapter,) = self.llm.frontend.adapters(self._lora, 1)
        early: dict[int, Delta] = {}
        with closing(
            self.llm.engine.complete([replace(each, adapter=adapter) for each in submissions])
        ) as deltas:
            for number in tqdm(range(len(submissions)), doing, disable=quiet):
                while number not in early:
                    delta = next(deltas)
                    early[delta.prompt] = delta
                yield early.pop(number)

    def _warn_of_cuts(self, excess: Sequence[int]) -> None:
        if count := sum(each > 0 for each in excess):
            message = "%d of %d prompts lose their first tokens, up to %d, to fit a `max_length` of %d."
            _log.warning(message, count, len(excess), max(excess), self.max_length)


def _engine(model: Any, peft: hub.Source | None, options: dict[str, Any]) -> tuple[LLM, hub.Source | None]:
    """And the adapter that its requests must name."""
    if unknown := sorted(options.keys() - (inspect.signature(LLM).parameters.keys() - {"model"})):
        raise ConfigError(f"`{unknown[0]}` is an argument neither of `LLM` nor of the harness's backend.")
    if isinstance(model, LLM):
        if options:
            raise ConfigError(f"`{next(iter(options))}` applies when an `LLM` is made, and this one exists.")
        return model, peft
    if peft is not None:
        if isinstance(model, CausalLM):
            model = jax.tree.map(lambda leaf: leaf, model)  # The user's own keeps its adapters.
        else:
            loading = {
                name: options.pop(name) for name in inspect.signature(load).parameters if name in options
            }
            if "tensor_parallel_size" in options:
                loading.setdefault("mesh", {"model": options["tensor_parallel_size"]})
            model = load(model, **loading)
        load_lora(model, peft)
    options.setdefault("seed", 0)
    return LLM(model, **options), None
