"""What a checkpoint's generation_config.json says about sampling and ending."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_models.engine.requests.params import SamplingParams
from tpu_models.kernels.base import notice
from weight_mapping.errors import ConfigError
from weight_mapping.files import read_json

_SAMPLING = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_SAMPLING |= {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}

# Settings of transformers' `generate` that we lack, each with the value that turns it off.
_UNSUPPORTED = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    (
        "no_repeat_ngram_size",
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "forced_eos_token_id",
        "sequence_bias",
        "stop_strings",
        "epsilon_cutoff",
        "eta_cutoff",
        "min_length",
    ),
    0,
)


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any]
    """By the names in `SamplingParams`."""
    end_tokens: tuple[int, ...]
    """Empty where neither config names any."""

    @classmethod
    def read(cls, folder: Path | None, config: Mapping[str, Any]) -> "Defaults":
        path = None if folder is None else folder / "generation_config.json"
        given = read_json(path) if path is not None and path.is_file() else {}
        sampling = {ours: given[name] for name, ours in _SAMPLING.items() if given.get(name) is not None}
        if given.get("do_sample") is not None:
            sampling["temperature"] = sampling.get("temperature", 1.0) if given["do_sample"] else 0.0
        try:
            SamplingParams(**sampling)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        if skipped := [name for name, off in _UNSUPPORTED.items() if given.get(name) and given[name] != off]:
            notice(f"These settings of generation_config.json are not supported: {', '.join(skipped)}.")
        sources = (given, config, config.get("text_config") or {})
        ends: Any = next(
            (source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), []
        )
        ends = ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int for token in ends):
            raise ConfigError(f"`eos_token_id` must be a token id or a list of them, not {ends!r:.80}.")
        return cls(sampling, tuple(token for token in ends if token >= 0))
