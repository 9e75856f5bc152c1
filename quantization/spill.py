"""Quantized weights that wait on disk, so that making a whole model's takes no memory."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Iterable

import numpy as np
import qwix

from quantization import views
from quantization.tensor import Stored
from weight_mapping.arrays import as_bytes, contiguous
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import Index, Tensor


class Spill:
    """Temporary files without names, which vanish with their last tensor or with the process."""

    def __init__(self) -> None:
        self._files = [tempfile.TemporaryFile(buffering=0) for _ in range(3)]  # noqa: SIM115
        for file in self._files:
            weakref.finalize(self, file.close)

    def keep(self, matrices: Iterable[qwix.QArray], outer: tuple[int, ...] = ()) -> Stored:
        """Write equal matrices one after another, as one tensor with the leading axes `outer`."""
        starts = [file.tell() for file in self._files]
        for matrix in matrices:
            parts = [part for part in (matrix.qvalue, matrix.scale, matrix.zero_point) if part is not None]
            for number, part in enumerate(parts):
                self._write(number, as_bytes(contiguous(part)).data)
        tensors = (self._tensor(n, starts[n], outer + part.shape, part.dtype) for n, part in enumerate(parts))
        return Stored(*tensors)

    def _write(self, number: int, data: memoryview) -> None:
        try:
            while data:
                data = data[self._files[number].write(data) :]
        except OSError as error:
            raise CheckpointError(
                f"Cannot keep the calibrated weights in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for one byte per parameter."
            ) from None

    def _tensor(self, number: int, start: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        def read(index: Index) -> np.ndarray:
            # The mapping ends with this call, so its pages do not stay resident.
            mapping = mmap.mmap(self._files[number].fileno(), 0, access=mmap.ACCESS_READ)
            bits = np.frombuffer(mapping, f"u{dtype.itemsize}", math.prod(shape), start)
            return bits.reshape(shape)[index].copy().view(dtype)

        return views.View(shape, dtype, read)
