"""`speculative_config`, checked."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from quantization.tensor import QuantizedTensor
from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.engine.requests.params import check_number
from tpu_models.kernels.policy import Policy
from tpu_models.layers.decoder import CausalLM
from weight_mapping.errors import ConfigError

MAX_DRAFTS = 16
_ONLY = {
    "eagle3": {"model", "revision", "quantization"},
    "mtp": {"quantization"},
    "ngram": {"prompt_lookup_min", "prompt_lookup_max"},
}
_DEFAULT_DRAFTS = {"eagle3": 4, "mtp": 3, "ngram": 7}


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int | None = None
    """By default the engine adapts the number to the measured acceptance rate."""
    model: Any = None
    revision: str | None = None
    quantization: Any = "auto"
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SpeculativeConfig":
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"`speculative_config` is a dict such as {{'method': 'ngram'}}, not {given!r:.80}."
            )
        given = {key: value for key, value in given.items() if value is not None}
        method = str(given.setdefault("method", "eagle3" if "model" in given else None))
        if method not in _ONLY:
            raise ConfigError(
                f"The `method` of `speculative_config` must be mtp, eagle3 or ngram, not {method}."
            )
        known = {"method", "num_speculative_tokens"} | _ONLY[method]
        if unknown := given.keys() - known:
            raise ConfigError(f"{method} takes no `{unknown.pop()}`. It takes {', '.join(sorted(known))}.")
        if method == "eagle3" and "model" not in given:
            raise ConfigError("eagle3 needs `model`: the folder or hub id of a draft.")
        for field in fields(cls):
            if field.name in given and field.name not in _ONLY["eagle3"] | {"method"}:
                check_number(field.name, given[field.name], Integral, 1, MAX_DRAFTS)
        shortest = given.get("prompt_lookup_min")
        longest = given.get("prompt_lookup_max")
        if shortest and longest and shortest > longest:
            raise ConfigError("`prompt_lookup_min` exceeds `prompt_lookup_max`.")
        lookups: dict[str, Any] = {
            "prompt_lookup_min": min(2, longest or 2),
            "prompt_lookup_max": max(4, shortest or 4),
        }
        return cls(**lookups | given)

    @property
    def max_drafts(self) -> int:
        return self.num_speculative_tokens or _DEFAULT_DRAFTS[self.method]

    def open_draft(self, target: CausalLM, policy: Policy, source: Opened | None = None) -> Opened | None:
        """From headers alone, so that a draft that does not fit is refused before the target loads."""
        from tpu_models.checkpoints.formats.eagle3 import open_draft
        from tpu_models.checkpoints.formats.mtp import open_predictor
        from tpu_models.checkpoints.quantized import quantize

        if self.method == "ngram":
            return None
        if self.method == "mtp":
            draft = open_predictor(target, source)
        else:
            draft = open_draft(self.model, target, revision=self.revision)
        recipe = self.quantization
        if recipe == "auto":
            quantized = any(isinstance(weight, QuantizedTensor) for weight in draft.weights.values())
            recipe = (
                "none" if quantized or target.embed_tokens.dtype == "float32" else policy.draft_quantization
            )
        if recipe != "none":
            draft.weights = quantize.apply(draft.model, draft.weights, recipe)
        return draft
