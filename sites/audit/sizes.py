"""Sensitivity in large batches: around the edges of chunks, and at sizes where a fit changes its ways.

No size is taken from the code under test. The edges are found by watching the shapes of its tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpvger.studies.records import Records
from sites.audit.accountant import Finding, require
from sites.audit.cases import Case
from sites.audit.curators import ALL, Fit, Neighbour, Neighbourhood, compared, record, replay

MOST_SAMPLED = 1100
_MOST_EDGES = 3


class _Lengths(TorchFunctionMode):
    """Notes the number of rows of every tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
    # Long vectors that scatter about one direction, so that any row which is lost or repeated shows.
    along = case.vectors(case.canary) * (0.5 if case.tallied else 3)
    width = along.shape[1]
    size = MOST_SAMPLED if case.samples else max(_most_values(case) // width, MOST_SAMPLED)
    scatter = torch.randn(size, width, generator=torch.Generator().manual_seed(0)).to(along)
    crowd = along + scatter * along.norm() / math.sqrt(width)
    run = partial(record, count=case.held_counts[-1], forced=ALL, seed=0)
    edges = chunk_edges(lambda rows: run(case.fit_vectors(crowd[:rows])), size)
    yield compared("chunk edges", case.name, _around(case, crowd, along, edges), f"; edges at {edges}")
    counts = case.held_counts[-1:] if case.samples else case.held_counts
    jumps = (each for count in counts for each in _jumps(case, along * 100, size, count))
    yield compared("batch sizes", case.name, jumps)
    if not case.samples:  # What comes before the generator is the same for every kind.
        yield compared("large release", case.name, _releases(case, edges))


def _most_values(case: Case) -> int:
    return 1_000_000 if case.thorough and not case.tallied else 280_000


def _places(size: int) -> dict[str, int]:
    return {"first": 0, "in the middle": size // 2, "last": size}


def _around(case: Case, crowd: Tensor, along: Tensor, edges: Sequence[int]) -> Iterator[Neighbourhood]:
    most, fit = len(crowd) - 1, case.fit_vectors
    sizes = {most, *(size for edge in edges for size in (edge - 1, edge, edge + 1, 2 * edge - 1, 2 * edge))}
    factors = {"a huge, opposite vector": -1e6, "a vector of NaN": math.nan, "a vector like the rest": 1}
    for turn, size in enumerate(sorted(each for each in sizes if each <= most)):
        neighbours = [
            Neighbour(f"{name}, {place}", fit(torch.cat([crowd[:at], along * factor, crowd[at:size]])), at)
            for number, (name, factor) in enumerate(factors.items())
            for place, at in _places(size).items()
            if case.thorough or not number or (number, at) == (1 + turn % 2, size)
        ]
        # With the count left to the noise, the centre and the clip are those of a real batch.
        for count in case.held_counts[-1:] if case.samples else dict.fromkeys([*case.held_counts, None]):
            name = f"added to {size} vectors"
            yield Neighbourhood(name, fit(crowd[:size]), count, neighbours, size * case.samples)


def _jumps(case: Case, vector: Tensor, most: int, count: int | None) -> Iterator[Neighbourhood]:
    """Equal vectors move a sum in equal steps. Bisects to where they do not, and judges there."""

    def alike(size: int) -> Fit:
        return case.fit_vectors(vector.expand(size, -1))

    released, logs = record(alike(most), count=count, forced=ALL, seed=0)
    faulty: list[int] = []  # Sizes that gave other bytes.

    @cache
    def inputs(size: int) -> Tensor:
        """All of a fit's, in sensitivities, given the same noisy outputs."""
        replayed, replayers = replay(alike(size), logs, seed=0)
        faulty.extend([size] * (replayed != released))
        pairs = (
            it
            for one, log in zip(replayers, logs, strict=True)
            for it in zip(one.inputs, log.steps, strict=True)
        )
        return torch.cat([given.flatten() / step.mechanism.sensitivity for given, step in pairs])

    def bend(ends: tuple[int, int]) -> float:
        (low, high), slope = ends, inputs(most) - inputs(most - 1)
        return float((inputs(high) - inputs(low) - (high - low) * slope).norm())

    ladder = [0, *(2**power for power in range(most.bit_length())), most]
    for low, high in sorted(pairwise(ladder), key=bend, reverse=True)[:2]:
        while high - low > 1 and bend((low, high)) > 0.01:
            low, high = max((low, middle := (low + high) // 2), (middle, high), key=bend)
        more = [Neighbour("one more", alike(low + 1))]
        yield Neighbourhood(f"added to {low} equal vectors", alike(low), count, more, low * case.samples)
    require(not faulty, f"the released bytes changed although no noisy output did ({faulty[:1]} vectors)")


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
        fit, rounded = case.fit(crowd.take(rows)), size if case.plan.study.data.image else 0
        yield Neighbourhood(f"added to {size} records", fit, count, neighbours, rounded)
