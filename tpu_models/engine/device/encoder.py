"""Runs a model's tower, apart from its step, and keeps the rows that it gives."""

import functools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.programs import Batch, everywhere
from tpu_models.engine.requests.attachments import Piece
from tpu_models.layers.decoder import CausalLM

if TYPE_CHECKING:
    from tpu_models.media.processor import Processor

CACHE_BYTES = 256 * 2**20


@functools.lru_cache(maxsize=16)
def encoder_program(structure: Any, mesh: Mesh | None) -> Any:
    """(weights, *inputs) -> rows, with the model as the flat list of its arrays."""

    def encode(weights: list[Any], *inputs: jax.Array) -> jax.Array:
        return everywhere(jax.tree.unflatten(structure, weights).encode(*inputs), mesh)

    return jax.jit(encode)


class Encoder:
    """A piece is encoded when a step first needs its rows, so what the prefix cache holds is never encoded.

    Rows stay on the host, where cutting them to a chunk compiles nothing.
    """

    def __init__(self, model: CausalLM, processor: "Processor", mesh: Mesh | None) -> None:
        self._processor, self._mesh = processor, mesh
        self.follow(model)
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._held_bytes = 0
        self.encoded = 0

    def follow(self, model: CausalLM) -> None:
        self._program = encoder_program(jax.tree.structure(model), self._mesh)
        self._width, self._dtype = model.config.hidden_size, model.embed_tokens.dtype

    def forget(self) -> None:
        self._cache.clear()
        self._held_bytes = 0

    def fill(self, weights: list[Any], batch: Batch, placed: Placed) -> Batch:
        """The batch with its attachments' rows and positions. With no rows it keeps the shapes of text."""
        spans = [(row, start, end, r.attachments) for row, (r, start, end) in placed if r.attachments]
        if spans:
            batch = batch._replace(tokens=batch.tokens.copy(), positions=batch.positions.copy())
        if any(attached.within(start, end) for _, start, end, attached in spans):
            batch = self.blank(batch)
        for row, start, end, attached in spans:
            positions = attached.rotary(start, end)
            batch.positions[row : row + end - start] = (
                positions if batch.positions.ndim > 1 else positions[:, 0]
            )
            for piece in attached.within(start, end):
                first, last = max(start, piece.start), min(end, piece.end)
                rows = slice(row + first - start, row + last - start)
                batch.tokens[rows] = -1
                batch.features[rows] = self.rows(weights, piece)[first - piece.start : last - piece.start]
        return batch

    def blank(self, batch: Batch) -> Batch:
        """The batch in the shapes that it has with attachments."""
        axes = self._processor.axes
        return batch._replace(
            positions=batch.positions[:, None].repeat(axes, axis=1) if axes > 1 else batch.positions,
            features=np.zeros((len(batch.tokens), self._width), self._dtype),
        )

    def warmup(self, weights: list[Any], room: int) -> None:
        """Compiles without running: the largest buckets take minutes on a CPU."""
        for inputs in self._processor.shapes(room):
            self._program.lower(weights, *inputs).compile()

    def rows(self, weights: list[Any], piece: Piece) -> np.ndarray:
        cache = self._cache
        if piece.key not in cache:
            rows = self._program(weights, *self._processor.inputs(piece.kind, piece.pixels))
            rows = np.asarray(rows)[: piece.end - piece.start].copy()
            self.encoded += 1
            self._held_bytes += rows.nbytes
            while cache and self._held_bytes > CACHE_BYTES:
                self._held_bytes -= cache.popitem(last=False)[1].nbytes
            cache[piece.key] = rows
        cache.move_to_end(piece.key)
        return cache[piece.key]
