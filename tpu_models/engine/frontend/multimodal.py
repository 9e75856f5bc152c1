"""From a prompt's `multi_modal_data` to expanded tokens and their attachments."""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.attachments import Attachments, Piece
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.vision.tower import VisionLM
from weight_mapping.errors import ConfigError, InputError

if TYPE_CHECKING:
    from tpu_models.media.processor import Item, Processor


class Attacher:
    def __init__(self, model: CausalLM, tokenizer: Tokenizer, options: Mapping[str, Any] | None) -> None:
        folder = model.origin.folder if model.origin else None
        self.processor = (
            model.processor(folder, tokenizer.special_id) if isinstance(model, VisionLM) else None
        )
        self.tokens = self.processor.tokens if self.processor else {}
        """By kind, the tokens that only an image or a video may fill."""
        if not isinstance(options, Mapping | None) or (options and not self.processor):
            raise ConfigError("`mm_processor_kwargs` is a dict of settings, for a model that takes images.")
        if self.processor:
            self.processor.options = dict(options or {})
            self.processor.tokenize = lambda text: tokenizer.loaded.encode(text, add_special_tokens=False)

    def reserved(self) -> list[int]:
        """The tokens that a prompt of text alone must not have."""
        marks = map(self.processor.placeholder, self.tokens) if self.processor else ()
        return [token for token in (*self.tokens.values(), *marks) if token is not None]

    def attach(self, prompt: Any, tokens: list[int], max_tokens: int) -> tuple[list[int], Attachments | None]:
        """The prompt's tokens with each placeholder expanded, at most `max_tokens` of them."""
        given = prompt if isinstance(prompt, Mapping) else {}
        sources = self.sources(given.get("multi_modal_data"))
        options = given.get("mm_processor_kwargs") or {}
        if self.processor is None:
            return tokens, None
        if not isinstance(options, Mapping):
            raise InputError(f"`mm_processor_kwargs` must be a dict, not {options!r:.80}.")
        items = list["Item"]()
        capacity = max_tokens
        options = {**self.processor.options, **options}
        for kind in self.tokens:
            own = []
            for number, source in enumerate(sources.get(kind, ()), 1):
                try:
                    own.append(item := self.processor.read(kind, source, options, capacity))
                except InputError as error:
                    raise InputError(f"{kind.capitalize()} {number}: {error}") from None
                capacity -= item.rows * len(item.pieces)
            tokens = _expanded(self.processor, kind, tokens, own)
            items = items + own
        if len(tokens) > max_tokens:
            raise InputError(
                f"The prompt is too long: with its images it has {len(tokens)} tokens, and `max_model_len` "
                f"leaves room for {max_tokens}."
            )
        if not items:
            return tokens, None
        ids = np.array(tokens)
        pieces = [
            piece for kind, token in self.tokens.items() for piece in _pieces(kind, ids == token, items)
        ]
        pieces.sort(key=lambda piece: piece.start)
        return tokens, Attachments(pieces, self.processor.positions(ids, items))

    def sources(self, data: Any) -> dict[str, list[Any]]:
        """A list for each kind, which the model must take."""
        if not isinstance(data, Mapping | None):
            raise InputError('`multi_modal_data` is a dict, such as {"image": [...]}.')
        sources = {kind: _as_list(kind, value) for kind, value in (data or {}).items() if value is not None}
        if others := [kind for kind in sources if sources[kind] and kind not in self.tokens]:
            takes = " and ".join(["text", *self.tokens])
            raise InputError(f"This model takes {takes} only, and the prompt has {others[0]!r} data.")
        return sources


def _as_list(kind: str, value: Any) -> list[Any]:
    """One item, or several, as a list. A list of pictures is several images, or one video."""
    if not isinstance(value, list | tuple):
        return list(value) if getattr(value, "ndim", 0) == (5 if kind == "video" else 4) else [value]
    if kind == "video" and value:
        is_picture = hasattr(value[0], "getbands") or getattr(value[0], "ndim", 0) in (2, 3)
        if is_picture or isinstance(value[-1], Mapping):
            return [value]
    return list(value)


def _expanded(processor: "Processor", kind: str, tokens: list[int], items: list["Item"]) -> list[int]:
    """Token ids from transformers' processor are expanded already, and stay as they are."""
    filled = processor.tokens[kind]
    placeholder = processor.placeholder(kind)
    rows = sum(item.rows * len(item.pieces) for item in items)
    marks = tokens.count(placeholder)  # type: ignore[arg-type]
    if tokens.count(filled) == rows and (items or not marks):
        return tokens
    if placeholder is None:
        raise InputError(
            f"The prompt has {tokens.count(filled)} {kind} tokens (id {filled}) where {rows} are needed. "
            "Expanding a placeholder needs the model's tokenizer."
        )
    if marks != len(items):
        raise InputError(
            f"The prompt has {marks} {kind} placeholder{'s' * (marks != 1)} (token {placeholder}) and "
            f"{len(items)} {kind}{'s' * (len(items) != 1)}. Each {kind} needs one."
        )
    layouts = map(processor.expand, items)
    tokens = processor.unwrap(kind, tokens)
    tokens = [new for token in tokens for new in (next(layouts) if token == placeholder else (token,))]
    if tokens.count(filled) != rows:
        raise InputError(f"The prompt has token {filled}, which only an {kind} can fill, outside any {kind}.")
    return tokens


def _pieces(kind: str, filled: np.ndarray, items: list["Item"]) -> list[Piece]:
    places = np.flatnonzero(filled)
    pieces = []
    for item in (item for item in items if item.kind == kind):
        for pixels in item.pieces:
            own = places[: item.rows]
            places = places[item.rows :]
            if own[-1] - own[0] >= item.rows:
                raise InputError(f"The prompt's {kind} tokens are not laid out as its {kind}s need.")
            key = hashlib.sha256(f"{kind}{pixels.shape}".encode() + pixels.tobytes()).digest()
            pieces.append(Piece(int(own[0]), int(own[-1]) + 1, kind, pixels, key))
    return pieces
