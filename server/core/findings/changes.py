"""Finds the rounds in which a series moved by more than its variance explains."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from dpvger.base.files import Array

WINDOWS = (1, 2, 4)


@dataclass(frozen=True)
class Point:
    """A `value` with a `variance` for each entry. It is compared only with earlier ones of its `source`."""

    round: int
    source: Hashable
    value: Array
    variance: Array


@dataclass(frozen=True)
class Move:
    """The entries `what` changed by `change`, from the round `since` on, which was clear by `round`.

    `sources` holds those at which it is clear by itself.
    """

    round: int
    since: int
    what: str
    change: Array
    sources: tuple[Hashable, ...]
    chance: float


def moves(points: Sequence[Point], spans: dict[str, slice], slack: Array, level: float) -> Iterator[Move]:
    """In each round, tests the latest 1, 2 and 4 rounds against all before them, back to the last move.

    It tests each source, and all together. `slack` is a variance that no number of records averages away.
    With no change, a round gives a move with a chance of at most `level`, by Bonferroni's bound.
    """
    if not points:
        return
    rounds, sources = sorted({each.round for each in points}), list(dict.fromkeys(it.source for it in points))
    row, column = ({key: at for at, key in enumerate(keys)} for keys in (rounds, sources))
    totals = np.zeros((len(rounds) + 1, 2, len(sources), len(slack)))
    for each in points:
        totals[row[each.round] + 1, :, column[each.source]] += [each.value / each.variance, 1 / each.variance]
    totals, starts = totals.cumsum(0), dict.fromkeys(spans, 0)
    for end in range(2, len(rounds) + 1):
        for what, span in spans.items():
            found = []
            for first in (end - window for window in WINDOWS if end - window > starts[what]):
                before, after = np.diff(totals[..., span][[starts[what], first, end]], axis=0)
                if test := _test(before, after, slack[span], level / len(spans) / len(WINDOWS)):
                    chance, change, clear = test
                    at = tuple(sources[index] for index in clear)
                    found.append((first, Move(rounds[end - 1], rounds[first], what, change, at, chance)))
            if found:
                starts[what], move = min(found, key=lambda pair: pair[1].chance)
                yield move


def _test(before: Array, after: Array, slack: Array, level: float) -> tuple[float, Array, list[int]] | None:
    """Each holds, by source, a sum of values weighted by their precisions, and the sum of those."""
    present = np.flatnonzero((before[1] > 0).all(1) & (after[1] > 0).all(1))
    if not len(present):
        return None
    before, after = before[:, present], after[:, present]
    changes, variances = after[0] / after[1] - before[0] / before[1], 1 / after[1] + 1 / before[1]
    precision = (1 / variances).sum(0)
    changes, variances = (
        np.vstack([changes, (changes / variances).sum(0) / precision]),
        np.vstack([variances, 1 / precision]),
    )
    chances = chdtrc(len(slack), (changes**2 / (variances + slack)).sum(1))
    if len(present) > 1:
        chances *= [*[2 * len(present)] * len(present), 2]
    if chances.min() >= level:
        return None
    clear = present[chances[:-1] < level].tolist()
    return float(chances.min()), changes[chances.argmin()], clear
