"""Runs a model's tower, apart from its step, and keeps the rows that it gives."""

import functools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.programs import Batch, replicated
from tpu_models.engine.requests.attachments import Piece
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import PagedPass
from tpu_models.layers.vision.tower import VisionLM, narrow, widen

if TYPE_CHECKING:
    from tpu_models.media.processor import Processor

CACHE_BYTES = 256 * 2**20


@functools.lru_cache(maxsize=16)
def encoder_program(structure: Any, mesh: Mesh | None) -> Any:
    """(weights, *inputs) -> rows, with the model as the flat list of its arrays."""

    def encode(weights: list[Any], *inputs: jax.Array) -> jax.Array:
        return replicated(jax.tree.unflatten(structure, weights).encode(*inputs), mesh)

    return jax.jit(encode)


class Features(NamedTuple):
    """Rows from the tower, which take the place of some tokens' embeddings."""

    rows_TD: Any
    replaces_T: Any
    ahead_T: Any = None
    """How many later rows of its image each row sees, if the model's images see both ways."""

    def apply(self, model: CausalLM, x_TD: jax.Array, pass_: PagedPass) -> jax.Array:
        pass_.ahead = self.ahead_T
        rows = self.rows_TD.astype(x_TD.dtype)
        features = jnp.where(self.replaces_T[:, None], rows, widen(x_TD, rows.shape[-1]))
        return narrow(features, x_TD.shape[-1], pass_)


class Encoder(StepInput):
    """A piece is encoded when a step first needs its rows, so what the prefix cache holds is never encoded.

    Rows stay on the host, where cutting them to a chunk compiles nothing.
    """

    def __init__(self, processor: "Processor", mesh: Mesh | None) -> None:
        self._processor = processor
        self._mesh = mesh
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._held_bytes = 0
        self.encoded = 0

    def set_model(self, model: CausalLM, weights: list[Any]) -> None:
        self._weights = weights
        self._program = encoder_program(jax.tree.structure(model), self._mesh)
        self._width = cast(VisionLM, model).feature_width
        self._dtype = model.embed_tokens.dtype

    def reset(self) -> None:
        self._cache.clear()
        self._held_bytes = 0

    def fill(self, batch: Batch, placed: Placed) -> Batch:
        """The batch with its attachments' rows and positions. With no rows it keeps the shapes of text."""
        spans = [
            (row, start, end, attached)
            for row, (request, start, end) in placed
            if (attached := request.submission.attachments)
        ]
        if spans:
            batch = batch._replace(positions=batch.positions.copy())
        if any(attached.within(start, end) for _, start, end, attached in spans):
            batch = self.blank(batch)
        for row, start, end, attached in spans:
            positions = attached.rotary(start, end)
            batch.positions[row : row + end - start] = (
                positions if batch.positions.ndim > 1 else positions[:, 0]
            )
            for piece in attached.within(start, end):
                first = max(start, piece.start)
                last = min(end, piece.end)
                rows = slice(row + first - start, row + last - start)
                features: Any = batch.payloads[-1]
                features.replaces_T[rows] = True
                if features.ahead_T is not None:
                    features.ahead_T[rows] = np.arange(last - first)[::-1]
                features.rows_TD[rows] = self.rows(piece)[first - piece.start : last - piece.start]
        return batch

    def blank(self, batch: Batch) -> Batch:
        """The batch in the shapes that it has with attachments."""
        axes = self._processor.axes
        if axes > 1:
            batch = batch._replace(positions=batch.positions[:, None].repeat(axes, axis=1))
        size = len(batch.tokens)
        rows = np.zeros((size, self._width), self._dtype)
        ahead = np.zeros(size, np.int32) if self._processor.two_way else None
        return batch.with_payload(Features(rows, np.zeros(size, bool), ahead))

    def warmup(self, max_length: int) -> None:
        """Compiles without running: the largest buckets take minutes on a CPU."""
        for inputs in self._processor.shapes(max_length):
            self._program.lower(self._weights, *inputs).compile()

    def rows(self, piece: Piece) -> np.ndarray:
        cache = self._cache
        if piece.key not in cache:
            rows = self._program(self._weights, *self._processor.inputs(piece.kind, piece.pixels))
            rows = np.asarray(rows)[: piece.end - piece.start].copy()
            self.encoded += 1
            self._held_bytes += rows.nbytes
            while cache and self._held_bytes > CACHE_BYTES:
                self._held_bytes -= cache.popitem(last=False)[1].nbytes
            cache[piece.key] = rows
        cache.move_to_end(piece.key)
        return cache[piece.key]
