"""Sensitivity in large batches: around the edges of chunks, and at sizes where a fit changes its ways.

No size is taken from the code under test. The edges are found by watching the shapes of its tensors.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpvger.studies.records import Records
from sites.audit.accountant import Finding
from sites.audit.cases import Case
from sites.audit.curators import Fit, Neighbour, Neighbourhood, judged, record, replay

MOST_SAMPLED = 1100
_MOST_EDGES = 3


class _Lengths(TorchFunctionMode):
    """Notes the number of rows of every tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        parts = made if isinstance(made, tuple) else (made,)
        self.seen.update(len(each) for each in parts if isinstance(each, Tensor) and each.ndim)
        return made


def chunk_edges(run: Callable[[int], object], most: int) -> list[int]:
    """The numbers of rows, under `most`, at which a chunk of `run(rows)` is just full."""
    seen = []
    for rows in (1, most - 7, most):
        with _Lengths() as lengths:
            run(rows)
        seen.append(lengths.seen)
    few, many, more = seen
    chunks = sorted(each for each in (many & more) - few if 1 < each < most - 7)[:_MOST_EDGES]
    extras = {0, *(each - most for each in more - many if each > most)}  # Such as a GAN's fakes.
    return sorted({chunk - extra for chunk in chunks for extra in extras if extra < chunk})


def check_sizes(case: Case) -> Iterator[Finding]:
    crowd = _Crowd(case)
    edges = chunk_edges(crowd.run, len(crowd.vectors))
    found = judged("chunk edges", case.name, crowd.around(edges))
    yield replace(found, evidence=f"{found.evidence}; edges at {edges}") if found.passed else found
    yield judged("batch sizes", case.name, crowd.jumps())
    if not case.samples:  # What comes before the generator is the same for every kind.
        yield judged("large release", case.name, _releases(case, edges))


def _most_values(case: Case) -> int:
    return 1_000_000 if case.thorough else 280_000


def _places(size: int) -> dict[str, int]:
    return {"first": 0, "in the middle": size // 2, "last": size}


class _Crowd:
    """Long vectors that scatter about one direction, so that any row which is lost or repeated shows."""

    def __init__(self, case: Case) -> None:
        self._case = case
        canary = case.encode(next(iter(case.unusual().values())))
        width = canary.shape[1]
        size = MOST_SAMPLED if case.samples else max(_most_values(case) // width, MOST_SAMPLED)
        scatter = torch.randn(size, width, generator=torch.Generator().manual_seed(0)).to(canary)
        self._along = canary * 3
        self.vectors = self._along + scatter * self._along.norm() / math.sqrt(width)
        # With the count left to the noise, the centre and the clip are those of a real batch.
        self._counts = case.held_counts[-1:] if case.samples else dict.fromkeys([*case.held_counts, None])

    def run(self, size: int) -> None:
        record(
            self._case.fit_vectors(self.vectors[:size]),
            count=self._case.held_counts[-1],
            with_all=True,
            seed=0,
        )

    def around(self, edges: Sequence[int]) -> Iterator[Neighbourhood]:
        most = len(self.vectors) - 1
        sizes = {
            most,
            *(size for edge in edges for size in (edge - 1, edge, edge + 1, 2 * edge - 1, 2 * edge)),
        }
        factors = {"a huge, opposite vector": -1e6, "a vector of NaN": math.nan, "a vector like the rest": 1}
        rows = [(name, self._along * factor) for name, factor in factors.items()]
        for turn, size in enumerate(sorted(each for each in sizes if each <= most)):
            vectors, fit = self.vectors[:size], self._case.fit_vectors
            neighbours = [
                Neighbour(f"{name}, {place}", fit(torch.cat([vectors[:at], row, vectors[at:]])), at)
                for name, row in (rows if self._case.thorough else rows[:1])
                for place, at in _places(size).items()
            ]
            if not self._case.thorough:
                name, row = rows[1 + turn % 2]
                neighbours.append(Neighbour(f"{name}, last", fit(torch.cat([vectors, row])), size))
            for count in self._counts:
                crowd = size * self._case.samples
                yield Neighbourhood(f"added to {size} vectors", fit(vectors), count, neighbours, crowd)

    def jumps(self) -> Iterator[Neighbourhood]:
        """Equal vectors move a sum in equal steps. Bisects to where they do not, and judges there."""
        most = len(self.vectors)
        ladder = [0, *(2**power for power in range(most.bit_length())), most]
        for count in self._case.held_counts[-1:] if self._case.samples else self._case.held_counts:
            line = _Line(self._alike, most, count)
            bent = sorted(pairwise(ladder), key=lambda ends: -line.bend(*ends))[:2]
            for low, high in bent:
                while high - low > 1 and line.bend(low, high) > 0.01:
                    middle = (low + high) // 2
                    low, high = max((low, middle), (middle, high), key=lambda ends: line.bend(*ends))
                more = Neighbour("one more", self._alike(low + 1))
                crowd = low * self._case.samples
                yield Neighbourhood(f"added to {low} equal vectors", self._alike(low), count, [more], crowd)
            others = [Neighbour(f"{size} vectors", self._alike(size), patients=None) for size in line.faulty]
            if others:
                yield Neighbourhood(f"in place of {most}", self._alike(most), count, others, most)

    def _alike(self, size: int) -> Fit:
        return self._case.fit_vectors((self._along * 100).expand(size, -1))


class _Line:
    """All of a fit's inputs, in sensitivities, by the size of the batch and given the same noisy outputs."""

    def __init__(self, fit: Callable[[int], Fit], most: int, count: int | None) -> None:
        self._fit, self._known = fit, dict[int, Tensor]()
        self._released, self._logs = record(fit(most), count=count, with_all=True, seed=0)
        self.faulty: list[int] = []  # Sizes that gave other bytes.
        self._slope = self._inputs(most) - self._inputs(most - 1)

    def _inputs(self, size: int) -> Tensor:
        if size not in self._known:
            released, (replayer,) = replay(self._fit(size), self._logs, seed=0)
            pairs = zip(replayer.inputs, self._logs[0].steps, strict=True)
            parts = [given.flatten() / step.mechanism.sensitivity for given, step in pairs]
            self._known[size] = torch.cat(parts)
            self.faulty += [size] * (released != self._released)
        return self._known[size]

    def bend(self, low: int, high: int) -> float:
        return float((self._inputs(high) - self._inputs(low) - (high - low) * self._slope).norm())


def _releases(case: Case, known: Sequence[int]) -> Iterator[Neighbourhood]:
    """Whole releases, around the edges that reading and encoding add to the generator's."""
    kinds = np.concatenate([*case.unusual().values(), case.ordinary(33)])
    most = _most_values(case) // max(kinds[0].size, case.encode(kinds[:1]).shape[1])
    values = kinds[np.random.default_rng(0).integers(len(kinds), size=most + 1)]
    ids = np.arange(1, most + 2).astype("S16").view("V16") if case.ids else None
    crowd, count = Records(values, np.ones(most + 1, np.int64), ids), case.held_counts[-1]
    edges = chunk_edges(lambda size: record(case.fit(crowd.take(slice(size))), count=count, seed=0), most)
    for size in sorted({most, *(each - less for each in set(edges) - set(known) for less in (0, 1))}):
        rows = np.arange(size)
        orders = {f"a record, {place}": np.insert(rows, at, most) for place, at in _places(size).items()}
        if case.ids:
            orders["a patient with the first and the last row"] = np.r_[most, rows, most]
        neighbours = [Neighbour(name, case.fit(crowd.take(order))) for name, order in orders.items()]
        neighbours.append(Neighbour("no records", case.fit(crowd.take(rows[:0])), patients=None))
        rounded = size if case.plan.study.data.image else 0
        yield Neighbourhood(
            f"added to {size} records", case.fit(crowd.take(rows)), count, neighbours, rounded
        )
