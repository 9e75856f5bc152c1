"""One result for a whole prompt: an embedding, or a classifier's scores."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tpu_models.engine.frontend.pooler_config import PoolerConfig
from tpu_models.engine.frontend.prompts import is_conversation
from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.outputs import ClassificationOutput
from tpu_models.engine.requests.params import check_number
from tpu_models.engine.requests.submission import Submission
from tpu_models.layers.decoder import CausalLM
from weight_mapping.errors import InputError

Task = Literal["embed", "classify"]


class Pooler:
    def __init__(self, model: CausalLM, options: Mapping[str, Any]) -> None:
        self.model_task = model.task
        self._width = model.config.hidden_size
        self._pad_token = model.pad_token_id
        self._model_config: Mapping[str, Any] = model.origin.config if model.origin else {}
        self._folder: Path | None = model.origin.folder if model.origin else None
        self._options = options

    @functools.cached_property
    def config(self) -> PoolerConfig:
        """Read when first needed, so that unsupported files do not stop a model from generating."""
        return PoolerConfig.read(self._folder, self._options)

    def check_task(self, task: Task | Literal["generate"]) -> None:
        if task == "classify" and self.model_task != task:
            raise InputError(
                "This model has no `score` head. Classifying needs a *ForSequenceClassification."
            )
        if task == "generate" and self.model_task != task:
            raise InputError(
                f"This model has no language-model head, so it cannot generate. Use `{self.model_task}`."
            )

    def check_dimensions(self, dimensions: Any) -> None:
        if dimensions is not None:
            check_number("dimensions", dimensions, Integral, 1)
            if dimensions > self._width:
                raise InputError(f"`dimensions` is {dimensions}, and the model's vectors have {self._width}.")

    def dressed(self, prompt: Any, prompt_name: str | None) -> Any:
        """An input as the embedding model wants it: after its named prompt, and perhaps as a conversation."""
        config = self.config
        name = config.default_prompt_name if prompt_name is None else prompt_name
        if name is not None and not (isinstance(name, str) and name in config.prompts):
            raise InputError(f"The model has no prompt named {name!r:.80}. It has {list(config.prompts)}.")
        lead = str(config.prompts[name] or "") if name is not None else ""
        if lead and not config.include_prompt and config.pooling_type != "LAST":
            raise InputError(
                "A named prompt is not supported for a model that sets `include_prompt` to false."
            )
        if isinstance(prompt, str) and config.as_message:
            prompt = [{"role": "user", "content": prompt}]
        if is_conversation(prompt):
            return [{"role": "system", "content": lead}, *prompt] if lead else prompt
        if isinstance(prompt, str):
            return (lead + prompt).lower() if config.do_lower_case else lead + prompt
        if prompt_name is not None:
            raise InputError("`prompt_name` applies to texts and conversations, not to token ids or dicts.")
        return prompt

    def pooled(self, submission: Submission, task: Task) -> Submission:
        """As transformers does, a classifier reads the last token that is not its padding token."""
        tokens = submission.tokens
        if task == "classify":
            length = 1 + max((at for at, token in enumerate(tokens) if token != self._pad_token), default=0)
            return replace(submission, tokens=tokens[:length], max_length=length, readout="scores")
        if self.config.pooling_type == "CLS":
            return replace(submission, tokens=tokens[:1], max_length=1, attachments=None, readout="last")
        return replace(submission, readout="sum" if self.config.pooling_type == "MEAN" else "last")

    def embedding(self, delta: Delta, dimensions: int | None) -> np.ndarray:
        """A vector is cut to its `dimensions` before it is normalized."""
        runs = delta.readouts
        vector = runs[-1][1][0]
        if self.config.pooling_type == "MEAN":
            # A sequence that was preempted has begun again from its first token.
            begun = max(index for index, (start, _) in enumerate(runs) if start == 0)
            total = np.sum([rows[0] for _, rows in runs[begun:]], axis=0)
            vector = total / np.float32(len(delta.handle.submissions[delta.prompt].tokens))
        vector = vector[: dimensions or self.config.truncate_dim]
        return vector / max(np.linalg.norm(vector), 1e-12) if self.config.normalize else vector

    def classification(self, delta: Delta) -> ClassificationOutput:
        logits = delta.readouts[-1][1][0].astype(np.float64)
        independent = (
            len(logits) == 1 or self._model_config.get("problem_type") == "multi_label_classification"
        )
        from scipy import special  # Slow to import.

        probs = special.expit(logits) if independent else special.softmax(logits)
        best = int(np.argmax(logits))
        label = (self._model_config.get("id2label") or {}).get(str(best), f"LABEL_{best}")
        return ClassificationOutput(probs.tolist(), logits.tolist(), label)
