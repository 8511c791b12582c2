"""Rounds, and the labels declared for them. All of it is public."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Moment:
    """A time, in rounds. Intake has closed for rounds up to `closed`, and rounds up to `ended` are over.

    Between the two lies a round's fitting window, where `closed` is `ended + 1`.
    """

    closed: int
    ended: int


@dataclass(frozen=True)
class Timetable:
    """`last` is None for a study with no end. Rounds that `labels` omits, or gives None, declare all."""

    last: int | None
    labels: Sequence[Sequence[str] | None] = ()

    def declared(self, first: int, last: int, every: Sequence[str]) -> tuple[str, ...]:
        """Those of `every` label that any round from `first` to `last` declares."""
        rounds = self.labels[first - 1 : last]
        if last > len(self.labels) or None in rounds:
            return tuple(every)
        return tuple(label for label in every if any(label in each for each in rounds if each))

    def next_release(self, after: int, release_every: int) -> int | None:
        """A site releases at the end of every `release_every`-th round, and of the last."""
        if self.last is not None and after >= self.last:
            return None
        regular = (after // release_every + 1) * release_every
        return regular if self.last is None else min(regular, self.last)
