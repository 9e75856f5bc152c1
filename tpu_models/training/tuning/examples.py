"""From rows in TRL's shapes to tokens and labels. Every row is checked before training starts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.training.loss import IGNORED
from tpu_models.training.tuning.rows import Row, read_rows
from tpu_models.training.tuning.turns import Turns, shared_length
from weight_mapping.errors import InputError

_log = logging.getLogger("tpu_models")
T = TypeVar("T")


@dataclass(frozen=True)
class Labelled:
    """One sequence."""

    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, tokens: Any, spans: list[tuple[int, int]]) -> "Labelled":
        ids = np.asarray(tokens, np.int32)
        labels = np.full_like(ids, IGNORED)
        for start, end in spans:
            labels[start:end] = ids[start:end]
        return cls(ids, labels)

    @property
    def counted(self) -> int:
        """Nothing predicts the first token."""
        return int((self.labels[1:] != IGNORED).sum())

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    row: Row


class Encoder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.turns = Turns(tokenizer)
        self._vocab_size = vocab_size
        self._max_length = max_length

    def demonstrations(self, data: Any, name: str) -> list[list[Labelled]]:
        """For SFT. An example is one sequence, unless its chat template makes that impossible."""
        return self._fitted(self._each(data, name, self._demonstration), any)

    def pairs(self, data: Any, name: str) -> list[list[Labelled]]:
        """For DPO: the chosen sequence and the rejected one."""
        return self._fitted(self._each(data, name, self._pair), all)

    def prompts(self, data: Any, name: str) -> list[Prompt]:
        return [prompt for _, prompt in self._each(data, name, self._prompt)]

    def _each(self, data: Any, name: str, encode: Callable[[Row], T]) -> list[tuple[str, T]]:
        encoded = []
        for where, row in read_rows(data, name):
            try:
                if any(row.get(column) for column in ("image", "images")):
                    raise InputError("The trainers take text only, and it has an image.")
                encoded.append((where, encode(row)))
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
        return encoded

    def _fitted(self, examples: list[tuple[str, list[Labelled]]], enough: Any) -> list[list[Labelled]]:
        limit = self._max_length
        kept = []
        cut = []
        dropped = []
        for where, whole in examples:
            parts = [Labelled(each.input_ids[:limit], each.labels[:limit]) for each in whole]
            if not enough(each.counted for each in parts):
                dropped.append(where)
                continue
            kept.append([each for each in parts if each.counted])
            if max(map(len, whole)) > limit:
                cut.append(where)
        if not kept:
            raise InputError(
                f"No row has an answer within `max_length` of {limit} tokens, from {dropped[0]} on. Raise it."
            )
        for places, fate in (
            (cut, "lose their ends"),
            (dropped, "are left out, as no answer begins in time"),
        ):
            if places:
                _log.warning(
                    f"{len(places)} of {len(examples)} rows are longer than `max_length` of {limit} tokens "
                    f"and {fate}. The first is {places[0]}."
                )
        return kept

    def _demonstration(self, row: Row) -> list[Labelled]:
        if row.get("input_ids") is not None:
            found = [self._tokenized(row)]
        elif row.get("completion") is not None:
            found = self._completed(row, _column(row, "prompt"), "completion")
        elif row.get("messages") is not None:
            found = self._conversation(row["messages"], 0, row)
        elif row.get("text") is not None:
            tokens = self._encode(self._ended(_text(row, "text")))
            found = [Labelled.of(tokens, [(0, len(tokens))])]
        else:
            raise _lacking(row, "`text`, `messages`, `prompt` and `completion`, or `input_ids`")
        return _counting(found)

    def _tokenized(self, row: Row) -> Labelled:
        ids = self._ids(row["input_ids"], "input_ids")
        labels = ids if row.get("labels") is None else self._ids(row["labels"], "labels", IGNORED)
        if len(labels) != len(ids):
            raise InputError(f"It has {len(ids)} `input_ids` and {len(labels)} `labels`.")
        masks = {}
        for name in ("completion_mask", "assistant_masks", "attention_mask"):
            mask = [1] * len(ids) if row.get(name) is None else row[name]
            if (
                not isinstance(mask, list | tuple)
                or len(mask) != len(ids)
                or any(x not in (0, 1) for x in mask)
            ):
                raise InputError(f"`{name}` must hold a 0 or a 1 for each of the {len(ids)} `input_ids`.")
            masks[name] = np.array(mask, bool)
        labels = np.where(masks["completion_mask"] & masks["assistant_masks"], labels, IGNORED)
        return Labelled(ids[masks["attention_mask"]], labels[masks["attention_mask"]])

    def _pair(self, row: Row) -> list[Labelled]:
        chosen = _column(row, "chosen")
        rejected = _column(row, "rejected")
        prompt = row.get("prompt")
        if isinstance(chosen, str) != isinstance(rejected, str):
            raise InputError("`chosen` and `rejected` must both be text, or both be lists of messages.")
        # Many data sets repeat the prompt in both conversations, with or without a column for its text.
        repeats = isinstance(prompt, str) and _is_chat(chosen) and len(chosen) > 1
        if prompt is None or repeats:
            size = _shared_prompt(chosen, rejected)
            prompt = chosen[:size]
            row = row | {"chosen": chosen[size:], "rejected": rejected[size:]}
        sides = [_counting(self._completed(row, prompt, name)) for name in ("chosen", "rejected")]
        if any(len(side) > 1 for side in sides):
            raise InputError(
                "The chat template rewrites earlier turns, so each side may hold only one answer."
            )
        return [side[0] for side in sides]

    def _prompt(self, row: Row) -> Prompt:
        name = "input_ids" if row.get("prompt") is None and row.get("input_ids") is not None else "prompt"
        prompt = _column(row, name)
        if isinstance(prompt, str):
            tokens = self._encode(_text(row, name))
        elif _is_chat(prompt):
            tokens = self._encode(self.turns.prompt(prompt, row), special=False)
        else:
            tokens = self._ids(prompt, name).tolist()
        if len(tokens) > self._max_length:
            raise InputError(
                f"The prompt has {len(tokens)} tokens. `max_length`, and the model's context less "
                f"`max_completion_length`, allow {self._max_length}."
            )
        return Prompt(tokens, row | {"prompt": prompt})

    def _completed(self, row: Row, prompt: Any, name: str) -> list[Labelled]:
        completion = _column(row, name)
        if isinstance(prompt, str) and isinstance(completion, str):
            tokens = self._encode(prompt + self._ended(_text(row, name)))
            return [Labelled.of(tokens, [(shared_length(self._encode(prompt), tokens), len(tokens))])]
        if isinstance(prompt, str) or isinstance(completion, str) or _is_chat(prompt) != _is_chat(completion):
            raise InputError(f"`prompt` and `{name}` must both be text, or both be lists of messages.")
        if _is_chat(prompt):
            return self._conversation([*prompt, *completion], len(prompt), row)
        ids = np.concatenate([self._ids(prompt, "prompt"), self._ids(completion, name)])
        return [Labelled.of(ids, [(len(prompt), len(ids))])]

    def _conversation(self, messages: Any, first: int, row: Row) -> list[Labelled]:
        self._require_tokenizer()
        found = []
        for text, spans in self.turns.spans(messages, first, row).items():
            tokens = self._encode(text, special=False)
            edges = {
                edge: shared_length(self._encode(text[:edge], special=False), tokens)
                for span in spans
                for edge in span
            }
            found.append(Labelled.of(tokens, [(edges[start], edges[end]) for start, end in spans]))
        return found

    def _ended(self, text: str) -> str:
        self._require_tokenizer()
        end = self.tokenizer.loaded.eos_token or ""
        return text if text.endswith(end) else text + end

    def _encode(self, text: str, special: bool = True) -> list[int]:
        self._require_tokenizer()
        loaded = self.tokenizer.loaded
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"Its text is not valid Unicode at character {error.start}.") from None
        tokens = loaded.encode(text, add_special_tokens=special, verbose=False)
        if max(tokens, default=0) >= self._vocab_size:
            raise InputError(
                f"The tokenizer gives token {max(tokens)}, and the model has {self._vocab_size}. Use the "
                "model's own tokenizer, or `resize_token_embeddings`."
            )
        return tokens[1:] if special and tokens[:2] == [loaded.bos_token_id] * 2 else tokens

    def _require_tokenizer(self) -> None:
        if not self.tokenizer.exists:
            raise InputError("The model has no tokenizer. Pass `tokenizer=`, or give rows of `input_ids`.")

    def _ids(self, values: Any, name: str, *others: int) -> np.ndarray:
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"`{name}` must be a list of token ids that is not empty, not {values!r:.80}.")
        for value in values:
            is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
            if not is_whole or not (0 <= value < self._vocab_size or value in others):
                raise InputError(f"`{name}` holds {value!r:.80}: token ids are 0 to {self._vocab_size - 1}.")
        return np.array(values, np.int32)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], dict)


def _shared_prompt(chosen: Any, rejected: Any) -> int:
    size = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    if size <= 0:
        raise InputError("It has no `prompt`, and `chosen` and `rejected` do not begin alike.")
    return size - (isinstance(chosen, str) and chosen[size - 1] == " ")  # A space belongs to the next word.


def _column(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise _lacking(row, f"`{name}`")
    if not isinstance(row[name], str | list | tuple):
        raise InputError(f"`{name}` must be text or a list of messages, not {row[name]!r:.80}.")
    return row[name]


def _text(row: Row, name: str) -> str:
    if not isinstance(row[name], str) or not row[name]:
        raise InputError(f"`{name}` must be text that is not empty, not {row[name]!r:.80}.")
    return row[name]


def _counting(sequences: list[Labelled]) -> list[Labelled]:
    if not any(each.counted for each in sequences):
        raise InputError("None of its tokens counts, so there is nothing to learn.")
    return sequences


def _lacking(row: Row, wanted: str) -> InputError:
    present = ", ".join(str(name) for name, value in row.items() if value is not None)
    return InputError(f"It needs {wanted}, and has {present or 'nothing':.200}.")
