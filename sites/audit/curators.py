"""Curators that log a fit and answer a second one from that log, to see what one patient moves.

A fit is private if its bytes are a function of its mechanisms' outputs, a patient moves each mechanism's
input by at most its sensitivity and reaches one label only, and the mechanisms fit the budget.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import TypeVar

import torch
from torch import Tensor

from dpvger.base import stopping
from dpvger.measure.batch import CuratorFor
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from sites.audit.accountant import Finding, sigma_of

Fit = Callable[[CuratorFor], bytes]
"""Fits fixed data, with one new Curator for each label, and returns all that would be released."""

Count = int | tuple[int | None, ...] | None
"""What to hold a noisy count at; several values take turns."""

T = TypeVar("T")


class Diverged(Exception):
    """A replayed fit asked for something that the recorded one did not."""


@dataclass(frozen=True)
class Step:
    """One run of a mechanism. The fit received `answer`, which is `noisy` unless a count was held."""

    mechanism: Mechanism
    exact: Tensor
    noisy: Tensor
    answer: Tensor
    is_count: bool

    @cached_property
    def noise(self) -> Tensor:
        """Flat, and in units of the standard deviation that the receipt states."""
        return ((self.noisy - self.exact) / sigma_of(self.mechanism)).flatten()


@dataclass(frozen=True)
class Sample:
    mechanism: Mechanism
    size: int
    rows: Tensor


class Recorder(Curator):
    """The real Curator, with a log.

    It can hold the noisy count at a chosen value, and put the first record, or all, into every sample. The
    guarantee must hold for any count and any sample, so neither gives correct code a reason to fail.
    """

    def __init__(
        self,
        randomness: Randomness,
        part: float | None = None,
        count: Count = None,
        with_first: bool = False,
        with_all: bool = False,
    ) -> None:
        super().__init__(randomness, part)
        self.steps: list[Step] = []
        self.samples: list[Sample] = []
        self.companion_rows: list[Tensor] = []
        self._held = cycle(count if isinstance(count, tuple) else [count])
        self._with_first, self._with_all = with_first, with_all
        self._counting = False

    def sample(self, mechanism: Mechanism, size: int) -> Tensor:
        rows = super().sample(mechanism, 0 if self._with_all else size)
        if self._with_all:
            rows = torch.arange(size)
        elif self._with_first and size:
            rows = torch.cat([rows.new_zeros(1), rows[rows > 0]])
        self.samples.append(Sample(mechanism, size, rows.clone()))
        return rows

    def companions(self, rows: int, width: int) -> Tensor:
        drawn = super().companions(rows, width)
        self.companion_rows.append(drawn.clone())
        return drawn

    def count(self, mechanism: Mechanism, size: int) -> int:
        self._counting = True
        try:
            return super().count(mechanism, size)
        finally:
            self._counting = False

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        given = exact.detach().to("cpu", torch.float64, copy=True)
        noisy = super().release(mechanism, exact).detach().cpu()
        held = next(self._held) if self._counting else None
        answer = noisy if held is None else torch.full_like(noisy, held)
        self.steps.append(Step(mechanism, given, noisy, answer, self._counting))
        return answer.to(exact.device, copy=True)


class Replayer(Curator):
    """Gives a fit the recorded answers, whatever it puts in.

    The two data sets may differ by records from row `at`, where they displace all later ones. Shared records
    keep their samples and companions. An added record joins every `every`-th sample, starting with the first.
    """

    def __init__(self, recorded: Recorder, randomness: Randomness, every: int, at: int) -> None:
        super().__init__(randomness)
        self.inputs: list[Tensor] = []
        self.left_out: list[bool] = []  # For each input: whether its sample lacks the added record.
        self._steps, self._samples = deque(recorded.steps), deque(enumerate(recorded.samples))
        self._companions = deque(recorded.companion_rows)
        self._every, self._at = every, at
        self._before = 0  # How many of the latest sample come before `at`.
        self._lacking: dict[Mechanism, bool] = {}

    @property
    def finished(self) -> bool:
        return not self._steps

    def sample(self, mechanism: Mechanism, size: int) -> Tensor:
        super().sample(mechanism, size)
        number, recorded = _next(self._samples, "a sample")
        added = size - recorded.size
        self._lacking[mechanism] = number % self._every != 0
        before, after = recorded.rows[recorded.rows < self._at], recorded.rows + added
        self._before = len(before)
        joining = 0 if self._lacking[mechanism] else max(added, 0)
        return torch.cat([before, self._at + torch.arange(joining), after[after >= self._at + max(added, 0)]])

    def companions(self, rows: int, width: int) -> Tensor:
        recorded = _next(self._companions, "companions")
        if width != recorded.shape[1]:
            raise Diverged("the companions changed their width")
        gained = rows - len(recorded)
        before, after = recorded[: self._before], recorded[self._before + max(-gained, 0) :]
        return torch.cat([before, super().companions(max(gained, 0), width), after])

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        step = _next(self._steps, f"the mechanism {mechanism.name!r}")
        if (mechanism, exact.shape) != (step.mechanism, step.exact.shape):
            raise Diverged(f"the mechanism {mechanism.name!r} changed its settings or its shape")
        self._charge(mechanism)
        self.inputs.append(exact.detach().to("cpu", torch.float64, copy=True))
        self.left_out.append(self._lacking.pop(mechanism, False))
        return step.answer.to(exact.device, copy=True)


class Blind(Curator):
    """Measures zeros in place of every statistic. Under the same noise, all data must give the same bytes."""

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        return super().release(mechanism, torch.zeros_like(exact))


def _next(queue: deque[T], what: str) -> T:
    if not queue:
        raise Diverged(f"only one of the two fits asked for {what}")
    return queue.popleft()


def record(
    fit: Fit,
    *,
    count: Count = None,
    with_first: bool = False,
    with_all: bool = False,
    seed: int | None = None,
) -> tuple[bytes, list[Recorder]]:
    """The released bytes and each label's log. Without a `seed`, the noise is the fit's own."""
    stopping.check()
    logs: list[Recorder] = []

    def curator_for(randomness: Randomness, part: float | None) -> Curator:
        source = randomness if seed is None else Randomness.seeded("audit", seed, len(logs))
        logs.append(Recorder(source, part, count, with_first, with_all))
        return logs[-1]

    return fit(curator_for), logs


def replay(
    fit: Fit, logs: Sequence[Recorder], *, every: int = 1, at: int = 0, seed: int | None = None
) -> tuple[bytes, list[Replayer]]:
    """Runs `fit` on the answers in `logs`. Raises Diverged unless it asks for just what they hold."""
    stopping.check()
    waiting = deque(logs)
    replayers: list[Replayer] = []

    def curator_for(randomness: Randomness, part: float | None) -> Curator:
        source = randomness if seed is None else Randomness.seeded("replay", seed, len(replayers))
        replayers.append(Replayer(_next(waiting, "another label"), source, every, at))
        return replayers[-1]

    released = fit(curator_for)
    if waiting or not all(each.finished for each in replayers):
        raise Diverged("one of the two fits left out a label or a mechanism")
    return released, replayers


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
