"""What every encoder offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dpvger.base.devices import full_precision
from dpvger.base.files import Array

CHUNK_VALUES = 1 << 18


class Encoder(ABC):
    """A fixed map from a record to a vector, made from the study alone. A subclass writes `_encode`.

    A vector must depend on its own record only: no statistic of a batch, and nothing learned from private
    records. The privacy guarantee rests on that.

    Attributes:
        dimension: The number of values in a vector.
        bound: A public length that few vectors exceed. A fit clips to it, so it need not hold.
    """

    dimension: int
    bound: float = 1.0

    def encode(self, values: Array, device: torch.device) -> Tensor:
        """Float32 vectors for `Records.values`, made in chunks. A vector depends on its own row alone."""
        with full_precision(device):
            vectors = torch.empty(len(values), self.dimension, device=device)
            for rows, chunk in chunks_of(values, device):
                vectors[rows] = self._encode(chunk)
        return vectors

    @abstractmethod
    def _encode(self, chunk: Tensor) -> Tensor:
        """Images come as (rows, channels, height, width) in [0, 1]; tables as (rows, columns)."""

    def decode(self, vectors: Tensor) -> Array | None:
        """The nearest `Records.values`, or None if this encoder cannot be undone."""
        return None


def chunks_of(values: Array, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, as `_encode` takes them."""
    step = max(1, CHUNK_VALUES // int(np.prod(values.shape[1:])))
    for start in range(0, len(values), step):
        rows = values[start : start + step].astype(np.float32)
        if values.ndim == 4:
            # Not on a GPU, which multiplies by the reciprocal: one 16-bit image would then move the others.
            rows = (rows / np.float32(np.iinfo(values.dtype).max)).transpose(0, 3, 1, 2)
        yield slice(start, start + step), torch.from_numpy(rows).to(device)
