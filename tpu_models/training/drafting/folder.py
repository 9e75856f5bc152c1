"""The output folder: a draft in the speculators dialect, and under `training` what a run resumes from."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.checkpoints.checkpoint import Config
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.variables import variables
from tpu_models.engine.settings import context_of
from tpu_models.layers.decoder import CausalLM
from tpu_models.models.eagle3 import Eagle3, default_taps
from tpu_models.training.drafting.examples import Example
from weight_mapping import arrays, folder, safetensors
from weight_mapping.errors import CheckpointError
from weight_mapping.files import is_local, json_bytes
from weight_mapping.tensor import InMemory

_JOB = {"kind": "train-draft", "version": 1}


class DraftFolder(Destination):
    def __init__(self, path: Path) -> None:
        if not is_local(path):
            raise CheckpointError(
                f"Training needs a local folder, not {path}. Copy the draft there afterwards."
            )
        super().__init__(path, overwrite=True)  # `held` decides what may be there.
        self.stage = self.path / "training"
        self.state = self.stage / "state.safetensors"

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._explained():
            if self.path.is_file():
                raise CheckpointError(f"{self.path} is a file. Give a folder to write the draft to.")
            if self.earlier_job() != _JOB and any(entry.is_file() for entry in self.path.rglob("*")):
                raise CheckpointError(
                    f"{self.path} is not empty, and holds no run that this version of train-draft can "
                    "resume. Choose another folder."
                )
        with self.writing(_JOB):
            yield

    def example(self, *identity: object) -> Example:
        """Named by all that its contents depend on, so that it serves any later run that needs the same."""
        return Example(self.stage / "answers" / f"{digest(identity)}.safetensors")

    def save_state(self, values: Mapping[str, Any]) -> None:
        self._save(self.state, values)

    def load_state(self) -> dict[str, np.ndarray]:
        stored = safetensors.read_file(self.state) if self.state.exists() else {}
        return {name: arrays.materialize(tensor) for name, tensor in stored.items()}

    def save_draft(self, config: Config, draft: Eagle3) -> None:
        tensors = {path: np.asarray(variable[...]) for path, (_, variable) in variables(draft).items()}
        tensors = {name: x.astype(np.int64 if name == "d2t" else jnp.bfloat16) for name, x in tensors.items()}
        if "d2t" in tensors:
            ids = tensors["d2t"] + np.arange(len(tensors["d2t"]))
            tensors["t2d"] = np.isin(np.arange(draft.config.vocab_size), ids)
        self._save(self.path / folder.SINGLE, tensors)
        self.write(self.path / folder.CONFIG, [json_bytes(config)])

    def _save(self, file: Path, values: Mapping[str, Any]) -> None:
        self.write(
            file, safetensors.encode({name: InMemory(x) for name, x in jax.device_get(values).items()})
        )


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def draft_config(target: CausalLM, verifier: Config, tokens: int, mlp_size: int | None) -> Config:
    """The config.json of a new draft. `verifier` names the target."""
    theirs = target.config
    layer = {
        "model_type": "llama",
        "vocab_size": theirs.vocab_size,
        "hidden_size": theirs.hidden_size,
        "intermediate_size": mlp_size or 2 * theirs.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": theirs.num_attention_heads,
        # Values are the token's only way into the stream, so grouping them would be a bottleneck.
        "num_key_value_heads": theirs.num_attention_heads,
        "head_dim": theirs.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": context_of(theirs),
        "rms_norm_eps": theirs.rms_norm_eps,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
    greedy = {
        "proposal_type": "greedy",
        "speculative_tokens": 3,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": verifier,
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": min(tokens, theirs.vocab_size),
        "eagle_aux_hidden_state_layer_ids": list(default_taps(theirs.num_hidden_layers)),
        "norm_before_residual": True,
        "torch_dtype": "bfloat16",
        "train_draft_version": _JOB["version"],
    }
