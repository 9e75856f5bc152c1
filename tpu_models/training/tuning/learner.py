"""The float32 master weights, the optimizer, and the compiled functions that change them."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tpu_models import sharding
from tpu_models.checkpoints.formats.peft import adaptable
from tpu_models.engine.device.weights import mesh_of
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.params import Quantized
from tpu_models.training.loss import log_probs
from tpu_models.training.tuning.batches import Batch
from tpu_models.training.tuning.halves import keep_halves
from tpu_models.training.tuning.objectives import Objective, Sums
from tpu_models.training.tuning.settings import Settings

_log = logging.getLogger("tpu_models")
Weights = dict[str, jax.Array]


class Learner:
    """Works on copies. The model changes only in `write_back`, and none of its arrays is donated."""

    def __init__(self, model: CausalLM, objective: Objective, settings: Settings) -> None:
        self._model = model
        self._objective = objective
        self._settings = settings
        self.mesh = mesh_of(model)
        self.has_adapters = any(layer.lora is not None for layer in adaptable(model).values())
        self.is_quantized = any(isinstance(each, Quantized) for _, each in nnx.iter_graph(model))
        if self.is_quantized and not self.has_adapters:
            _log.warning(
                "Quantized weights do not train, so only the float ones will. Call `add_lora` first."
            )
        self._graph = nnx.graphdef(model)
        trained, frozen = nnx.state(model, self._trains, ...)
        self._frozen, self._frozen_structure = jax.tree.flatten(frozen)
        leaves, self._structure = jax.tree.flatten(trained)
        self._names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(trained)]
        initial = dict(zip(self._names, map(jnp.asarray, leaves), strict=True))
        self._dtypes = {name: x.dtype for name, x in initial.items()}

        whole = sharding.named(self.mesh, (), ())
        places = {name: x.sharding if x.committed else whole for name, x in initial.items()}
        initial = jax.device_put(initial, places)
        layout = {"weights": places, "adam": {"count": whole, "mu": places, "nu": places}}
        self.state = jax.jit(_start, out_shardings=layout)(initial)
        # Without adapters to turn off, the reference is the weights that the run began with.
        self.reference = initial if objective.needs_reference and not self.has_adapters else {}
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=places)
        self._narrow = jax.jit(self._narrowed, out_shardings=places)
        self._accumulate = jax.jit(self._accumulated, donate_argnums=0, out_shardings=(places, whole))
        self._evaluate = jax.jit(lambda *arguments: self._sums(*arguments)[1])
        self._refer = jax.jit(self._reference_scores)
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=(layout, whole, whole))

    def fingerprint(self) -> str:
        """Tells models apart by their shapes, their adapters' scales and one small frozen matrix."""
        shapes = sorted((name, x.shape) for name, x in self.state["weights"].items())
        scales = [layer.lora.scale for layer in adaptable(self._model).values() if layer.lora is not None]
        digest = hashlib.sha256(repr((shapes, sorted(map(float, scales)))).encode())
        if self.has_adapters:
            smallest = min((x for x in self._frozen if np.ndim(x) > 1), key=lambda x: x.size)
            digest.update(np.asarray(smallest).tobytes())
        return digest.hexdigest()

    def gradient(self, batches: Iterable[Batch]) -> tuple[Weights, dict[str, float]]:
        """Both are sums over the batches."""
        total = self._zeros(self.state["weights"])
        sums: list[Sums] = []
        for batch in batches:
            total, found = self._accumulate(total, self.state["weights"], self._frozen, self._placed(batch))
            jax.block_until_ready(sums[-1:])  # Each queued call would hold its own activations.
            sums.append(found)
        return total, _added(sums)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        weights = self.state["weights"]
        return _added(
            [jax.device_get(self._evaluate(weights, self._frozen, self._placed(x))) for x in batches]
        )

    def update(self, gradient: Weights, count: float, rate: float) -> tuple[float, bool]:
        """One step of AdamW on `gradient / count`. Gives its norm, and whether the weights are finite."""
        self.state, norm, finite = self._update(self.state, gradient, np.float32(count), np.float32(rate))
        return float(norm), bool(finite)

    def policy(self) -> CausalLM:
        """A model with the present weights, which shares the frozen ones."""
        return self._merged(self._narrow(self.state["weights"]), self._frozen)

    def write_back(self) -> None:
        nnx.update(self._model, self._unflattened(self._narrow(self.state["weights"])))

    def _trains(self, path: tuple[Any, ...], variable: Any) -> bool:
        if self.has_adapters:
            return isinstance(variable, nnx.LoRAParam)
        if not isinstance(variable, nnx.Param) or path[0] in (*self._model.towers, "displaced"):
            return False
        return jnp.issubdtype(variable.get_value().dtype, jnp.floating)

    def _placed(self, batch: Batch) -> dict[str, jax.Array]:
        placed = jax.device_put(batch, sharding.named(self.mesh, ("batch", None), batch["input_ids"].shape))
        if self._objective.needs_reference:
            placed["reference"] = self._refer(self.reference or self.state["weights"], self._frozen, placed)
        return placed

    def _narrowed(self, weights: Weights) -> Weights:
        return {name: jnp.array(x, self._dtypes[name], copy=True) for name, x in weights.items()}

    def _unflattened(self, weights: Weights) -> Any:
        return jax.tree.unflatten(self._structure, [weights[name] for name in self._names])

    def _merged(self, weights: Weights, frozen: list[Any]) -> CausalLM:
        rest = jax.tree.unflatten(self._frozen_structure, frozen)
        return nnx.merge(self._graph, self._unflattened(weights), rest)

    def _scores(self, model: CausalLM, batch: Mapping[str, jax.Array], remat: bool = False) -> jax.Array:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "segment_ids")}
        temperature = self._objective.temperature
        model = keep_halves(model)
        return log_probs(model, labels=batch["labels"], temperature=temperature, remat=remat, **inputs)

    def _reference_scores(self, weights: Weights, frozen: list[Any], batch: Mapping[str, Any]) -> jax.Array:
        model = self._merged(weights, frozen)
        for layer in adaptable(model).values():
            layer.lora = None
        return self._scores(model, batch)

    def _sums(self, weights: Weights, frozen: list[Any], batch: Mapping[str, Any]) -> tuple[jax.Array, Sums]:
        model = self._merged({name: x.astype(self._dtypes[name]) for name, x in weights.items()}, frozen)
        sums = self._objective.sums(self._scores(model, batch, self._settings.gradient_checkpointing), batch)
        return sums["loss"], sums

    def _accumulated(self, total: Weights, *arguments: Any) -> tuple[Weights, Sums]:
        gradient, sums = jax.grad(self._sums, has_aux=True)(*arguments)
        return optax.tree.add(total, gradient), sums

    def _updated(self, state: Any, gradient: Weights, count: jax.Array, rate: jax.Array) -> Any:
        settings = self._settings
        weights = state["weights"]
        gradient = optax.tree.scale(1 / count, gradient)
        norm = optax.tree.norm(gradient)
        if settings.max_grad_norm:
            gradient, _ = optax.clip_by_global_norm(settings.max_grad_norm).update(
                gradient, optax.EmptyState()
            )
        steps, adam = optax.scale_by_adam().update(gradient, optax.ScaleByAdamState(**state["adam"]))
        # As in transformers, norms and biases do not decay.
        weights = {
            name: x - rate * (steps[name] + settings.weight_decay * (x.ndim > 1) * x)
            for name, x in weights.items()
        }
        finite = functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in weights.values()))
        return {"weights": weights, "adam": adam._asdict()}, norm, finite


def _start(initial: Weights) -> dict[str, Any]:
    weights = {name: jnp.array(x, jnp.float32, copy=True) for name, x in initial.items()}
    return {"weights": weights, "adam": optax.scale_by_adam().init(weights)._asdict()}


def _added(sums: list[Sums]) -> dict[str, float]:
    return {"loss": 0.0} | {
        name: sum(float(each[name]) for each in sums) for name in (sums[0] if sums else ())
    }
