"""The encoder for rows of a table that gives each number a smooth curve, and marks missing values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.studies.schema import Column
from dpvger.studies.study import Study

SLOPE = 2.0
WAVES = (0.3, 0.4, 0.25)  # Of cos(k pi u). Falling weights make fine detail cost little of the norm.
CATEGORY = 0.7
MISSING = 0.7
POINTS = 49
SKEWED = 0.25  # The usual position of a number whose bounds start at about zero, as a count's or a dose's do.
USUAL_SPREAD = 0.15  # Of a number's position between its bounds.


@dataclass(frozen=True)
class Block:
    """One column's part of a vector: the entries `span`, of which the last marks a missing value."""

    column: Column
    span: slice

    def encode(self, cells: Tensor) -> Tensor:
        """A row for each cell. A cell is a number, or a category's position, or NaN for missing."""
        cells, size = cells[:, None], len(self.column.categories)
        if size == 2:
            terms = (cells - 0.5) * (CATEGORY * math.sqrt(2))
        elif size:
            terms = ((cells == torch.arange(size, device=cells.device)).to(cells) - 1 / size) * CATEGORY
        else:
            terms = self._curve(self.position(cells)) - self.origin().to(cells)
        return torch.cat([torch.where(cells.isnan(), 0, terms), cells.isnan().to(cells) * MISSING], 1)

    def position(self, cells: Tensor) -> Tensor:
        """Where numbers lie between the bounds, from 0 to 1, on the column's scale."""
        low, high = self._bounds()
        values = cells.double().clamp(self.column.min, self.column.max)
        return (((values.log() if self.column.scale else values) - low) / (high - low)).to(cells)

    def cells(self) -> Tensor:
        """In float64: every category, or evenly placed numbers from bound to bound, and then NaN.

        An `integer` column's are rounded, and so may repeat.
        """
        size = len(self.column.categories)
        cells = torch.arange(size).double() if size else self.number(_positions())
        return torch.cat([cells, cells.new_full((1,), math.nan)])

    def number(self, positions: Tensor) -> Tensor:
        """Undoes `position`."""
        low, high = self._bounds()
        values = low + positions * (high - low)
        values = (values.exp() if self.column.scale else values).clamp(self.column.min, self.column.max)
        return values.round() if self.column.integer else values

    def usual(self, spread: float = USUAL_SPREAD) -> Tensor:
        """Shares of a number's `cells`, short of NaN, in a bell about `typical` or a guess at it."""
        typical, (low, high) = self.column.typical, self._bounds()
        guess = SKEWED if not self.column.scale and 0 <= low <= high / 20 else 0.5
        middle = guess if typical is None else self.position(torch.tensor(typical, dtype=torch.float64))
        return (-(((_positions() - middle) / spread) ** 2) / 2).softmax(0)

    def origin(self) -> Tensor:
        """What is taken from a number's terms, so that usual values lie near zero."""
        return self.usual() @ self._curve(_positions()[:, None])

    def _curve(self, positions: Tensor) -> Tensor:
        """The first term keeps a slope at the bounds, where a skewed column has most of its values."""
        orders = range(1, self.span.stop - self.span.start)
        weights = [WAVES[k - 1] if k <= len(WAVES) else WAVES[-1] * len(WAVES) / k for k in orders]
        waves = (positions * positions.new_tensor(orders) * math.pi).cos() * positions.new_tensor(weights)
        return torch.cat([SLOPE * positions - waves[:, :1], waves[:, 1:]], 1)

    def _bounds(self) -> tuple[float, float]:
        low, high = self.column.min, self.column.max
        assert low is not None
        assert high is not None
        return (math.log(low), math.log(high)) if self.column.scale else (low, high)


def _positions() -> Tensor:
    return torch.linspace(0, 1, POINTS, dtype=torch.float64)


class Curves(Encoder):
    """`blocks` says, by name and in the study's order, which entries of a vector each column gives."""

    def __init__(self, study: Study) -> None:
        self.blocks: dict[str, Block] = {}
        self.dimension, squares = 0, 0.0
        for name, column in study.data.columns.items():
            start, self.dimension = self.dimension, self.dimension + column.terms
            self.blocks[name] = Block(column, slice(start, self.dimension))
            size = len(column.categories)
            squares += 0.9 * CATEGORY**2 * (1 - 1 / max(size, 2)) if size else 0.45
        # About the median length of a row. The server undoes what clipping to it does.
        self.bound = math.sqrt(squares)

    def _encode(self, chunk: Tensor) -> Tensor:
        pairs = zip(self.blocks.values(), chunk.T, strict=True)
        return torch.cat([block.encode(cells) for block, cells in pairs], 1)

    def decode(self, vectors: Tensor) -> Array:
        found = []
        for block in self.blocks.values():
            cells = block.cells().to(vectors)
            found.append(cells[torch.cdist(vectors[:, block.span], block.encode(cells)).argmin(1)])
        return torch.stack(found, 1).cpu().numpy()
