"""Holds a fit's noisy outputs fixed, changes its data by one patient, and looks at what moves.

A fit is private if its bytes are a function of its mechanisms' outputs, a patient moves each mechanism's
input by at most its sensitivity and reaches one label only, and the mechanisms fit the budget.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from dpvger.audit.curators import Diverged, Fit, Recorder, record, replay
from dpvger.audit.finding import Finding

ROUNDING = 1e-4
"""The part of a sensitivity by which float32 arithmetic may move an input."""

ROUNDING_PER_ROW = 2e-6
"""And so much more for each row, where a large batch goes through float32."""


class Breach(Exception):
    """What correct code cannot have done."""


class Overreach(Breach):
    """An input moved too far."""


@dataclass(frozen=True)
class Neighbour:
    """A fit of other data, which may move each input by `patients` times its sensitivity.

    The data differ from row `at` of their label. With `patients` None, only the bytes are compared.
    """

    name: str
    fit: Fit
    at: int = 0
    patients: int | None = 1


@dataclass(frozen=True)
class Neighbourhood:
    """`count` holds the noisy count. `crowd` says how many rows go through float32, if they are many.

    All of a crowd are in every sample.
    """

    name: str
    fit: Fit
    count: int | None
    neighbours: Sequence[Neighbour]
    crowd: int = 0

    def recorded(self, seed: int) -> tuple[bytes, list[Recorder]]:
        return record(self.fit, count=self.count, with_all=self.crowd > 0, seed=seed)

    @property
    def rounding(self) -> float:
        return ROUNDING + self.crowd * ROUNDING_PER_ROW


def judged(check: str, subject: str, neighbourhoods: Iterable[Neighbourhood]) -> Finding:
    """Stops at the first breach. `neighbourhoods` may raise one too."""
    reaches: list[float] = []
    try:
        for each in neighbourhoods:
            reaches += _reaches(each)
    except Breach as breach:
        return Finding(check, subject, False, str(breach))
    evidence = f"same bytes in {len(reaches)} replays; inputs moved up to {max(reaches):.4f} of their bound"
    return Finding(check, subject, True, evidence)


def _reaches(around: Neighbourhood) -> Iterable[float]:
    recorded = around.recorded(0)
    for neighbour in around.neighbours:
        try:
            yield _reach(around, recorded, neighbour, 0)
        except Breach as breach:
            if not isinstance(breach, Overreach) or _recurs(around, neighbour):
                held = "" if around.count is None else f", at a noisy count of {around.count}"
                raise Breach(f"{breach} ({neighbour.name}; {around.name}{held})") from None


def _recurs(around: Neighbourhood, neighbour: Neighbour) -> bool:
    """Rounding can, very rarely, flip another record's ReLU. Unlike a bug, it does not do so again."""
    if not any(log.samples for log in around.recorded(0)[1]):
        return True  # Sums of clipped rows have no such steps.
    try:
        for seed in (1, 2, 3):
            _reach(around, around.recorded(seed), neighbour, seed)
    except Breach:
        return True
    return False


def _reach(
    around: Neighbourhood, recorded: tuple[bytes, list[Recorder]], neighbour: Neighbour, seed: int
) -> float:
    """The furthest that an input moved, over its sensitivity."""
    released, logs = recorded
    try:
        # In every second sample, so that a step must also ignore a record that it did not draw.
        replayed, replayers = replay(neighbour.fit, logs, every=2, at=neighbour.at, seed=seed)
    except Diverged as error:
        raise Breach(str(error)) from None
    except Exception as error:
        raise Breach(f"the fit failed with {error!r}") from None
    reaches = [
        _movement(log, replayer.inputs, replayer.left_out, neighbour.patients, around.rounding)
        for log, replayer in zip(logs, replayers, strict=True)
        if neighbour.patients is not None
    ]
    if sum(reach > around.rounding for reach in reaches) > 1:
        raise Breach("one patient reached two labels")
    if replayed != released:
        raise Breach("the released bytes changed although no noisy output did")
    return max(reaches, default=0.0) / (neighbour.patients or 1)


def _movement(
    log: Recorder, inputs: Sequence[Tensor], left_out: Sequence[bool], patients: int, rounding: float
) -> float:
    furthest = 0.0
    for step, given, unsampled in zip(log.steps, inputs, left_out, strict=True):
        name = step.mechanism.name
        reach = float((given - step.exact).norm()) / step.mechanism.sensitivity
        if (unsampled or not patients) and not reach <= rounding:
            raise Overreach(f"a record outside its sample or its labels moved the input of {name!r}")
        if not reach <= max(patients, 1) * (1 + rounding):
            raise Overreach(f"the input of {name!r} moved {reach:.5g} times its sensitivity")
        furthest = max(furthest, reach)
    return furthest
