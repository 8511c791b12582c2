"""How numbers are written for people, on the terminal and in the report."""

from collections.abc import Sequence
from itertools import groupby


def percent(value: float | None) -> str:
    return "-" if value is None else _short_of_perfect(value, ".1%", ".2%")


def decimal(value: float | None) -> str:
    return "-" if value is None else _short_of_perfect(value, ".3f", ".4f")


def _short_of_perfect(value: float, usual: str, finer: str) -> str:
    """A score under 1 is never rounded up to it."""
    return format(min(value, 0.9999), finer) if 0.9995 <= value < 1 else format(value, usual)


def exact(value: float) -> str:
    """For a budget, which must never be rounded down to look smaller."""
    return f"{value:.12g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(rounds: Sequence[int]) -> str:
    """1, 2, 3, 5 as `1-3, 5`."""
    runs = (
        [round for _, round in run] for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
