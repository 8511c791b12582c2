"""Curators that log a fit and answer a second one from that log, to see what one patient moves.

A fit is private if its bytes are a function of its mechanisms' outputs, a patient moves each mechanism's
input by at most its sensitivity and reaches one label only, and the mechanisms fit the budget.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

import torch
from torch import Tensor

from dpvger.base import files, stopping
from dpvger.measure.batch import CuratorFor
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.release import FORMAT, JOINT
from dpvger.secagg.share import parse_term
from sites.audit.accountant import Breach, Finding, during, judged, require, sigma_of

Fit = Callable[[CuratorFor], bytes]
"""Fits fixed data, with one new Curator for each label, and returns all that would be released."""

Count = int | tuple[int | None, ...] | None
"""What to hold a noisy count at; several values take turns."""

ALL = 1 << 62
ROUNDING = 1e-4  # The part of a sensitivity by which float32 arithmetic may move an input.
ROUNDING_PER_ROW = 2e-6  # And so much more for each row, where a large batch goes through float32.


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

    It can hold the noisy count at a chosen value, and put the first `forced` records into every sample. The
    guarantee must hold for any count and any sample, so neither gives correct code a reason to fail.
    """

    def __init__(self, source: Randomness, part: float | None = None, count: Count = None, forced: int = 0):
        super().__init__(source, part)
        self.steps: list[Step] = []
        self.samples: list[Sample] = []
        self.companion_rows: list[Tensor] = []
        self._held = cycle(count if isinstance(count, tuple) else [count])
        self._forced, self._counting = forced, False

    def sample(self, mechanism: Mechanism, size: int) -> Tensor:
        drawn, forced = super().sample(mechanism, size), min(self._forced, size)
        rows = torch.cat([torch.arange(forced), drawn[drawn >= forced]]) if forced else drawn
        self.samples.append(Sample(mechanism, size, rows.clone()))
        return rows

    def companions(self, rows: int, width: int) -> Tensor:
        self.companion_rows.append(super().companions(rows, width))
        return self.companion_rows[-1].clone()

    def count(self, mechanism: Mechanism, size: int) -> int:
        self._counting = True
        return super().count(mechanism, size)

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        given = exact.detach().to("cpu", torch.float64, copy=True)
        noisy = super().release(mechanism, exact).detach().cpu()
        held = next(self._held) if self._counting else None
        answer = noisy if held is None else torch.full_like(noisy, held)
        self.steps.append(Step(mechanism, given, noisy, answer, self._counting))
        self._counting = False
        return answer.to(exact.device, copy=True)


class Replayer(Curator):
    """Gives a fit the recorded answers, whatever it puts in.

    The two data sets may differ by records from row `at`, where they displace all later ones. Shared records
    keep their samples and companions. An added record joins every `every`-th sample, starting with the first.
    """

    def __init__(self, recorded: Recorder, randomness: Randomness, every: int, at: int) -> None:
        super().__init__(randomness)
        self.recorded, self.inputs = recorded, list[Tensor]()
        self._left_out: list[bool] = []  # For each input: whether its sample lacks the added record.
        self._samples, self._companions = deque(enumerate(recorded.samples)), deque(recorded.companion_rows)
        self._every, self._at = every, at
        self._before = 0  # How many of the latest sample come before `at`.
        self._lacking: dict[Mechanism, bool] = {}

    def sample(self, mechanism: Mechanism, size: int) -> Tensor:
        super().sample(mechanism, size)
        require(self._samples, "only one of the two fits asked for a sample")
        number, recorded = self._samples.popleft()
        added = size - recorded.size
        self._lacking[mechanism] = number % self._every != 0
        before, after = recorded.rows[recorded.rows < self._at], recorded.rows + added
        self._before = len(before)
        joining = 0 if self._lacking[mechanism] else max(added, 0)
        return torch.cat([before, self._at + torch.arange(joining), after[after >= self._at + max(added, 0)]])

    def companions(self, rows: int, width: int) -> Tensor:
        require(self._companions, "only one of the two fits asked for companions")
        recorded = self._companions.popleft()
        require(width == recorded.shape[1], "the companions changed their width")
        gained = rows - len(recorded)
        before, after = recorded[: self._before], recorded[self._before + max(-gained, 0) :]
        return torch.cat([before, super().companions(max(gained, 0), width), after])

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        what = f"the mechanism {mechanism.name!r}"
        require(len(self.inputs) < len(self.recorded.steps), f"only one of the two fits asked for {what}")
        step = self.recorded.steps[len(self.inputs)]
        same = (mechanism, exact.shape) == (step.mechanism, step.exact.shape)
        require(same, f"{what} changed its settings or its shape")
        self._charge(mechanism)
        self.inputs.append(exact.detach().to("cpu", torch.float64, copy=True))
        self._left_out.append(self._lacking.pop(mechanism, False))
        return step.answer.to(exact.device, copy=True)

    def reach(self, patients: int, rounding: float) -> float:
        """The furthest that an input moved, over its sensitivity."""
        furthest = 0.0
        for step, given, unsampled in zip(self.recorded.steps, self.inputs, self._left_out, strict=True):
            name, reach = step.mechanism.name, float((given - step.exact).norm()) / step.mechanism.sensitivity
            if (unsampled or not patients) and not reach <= rounding:
                raise Overreach(f"a record outside its sample or its labels moved the input of {name!r}")
            if not reach <= 1 + rounding:
                raise Overreach(f"the input of {name!r} moved {reach:.5g} times its sensitivity")
            furthest = max(furthest, reach)
        return furthest


class Overreach(Breach):
    """An input moved too far."""


class Blind(Curator):
    """Measures zeros in place of every statistic. Under the same noise, all data must give the same bytes."""

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        return super().release(mechanism, torch.zeros_like(exact))


Recording = tuple[bytes, list[Recorder]]
"""The released bytes, and each label's log."""


def has_joint(released: bytes) -> bool:
    """Whether a release or a term says that its last log is of all labels' records, and paid for by each."""
    if kind := files.kind_of(released):
        return JOINT in files.unpack(released, kind, FORMAT, "the fit").header
    try:
        return parse_term(released).layout.joint is not None
    except ValueError:  # A bare query gives only its noisy values.
        return False


def record(fit: Fit, *, count: Count = None, forced: int = 0, seed: int | None = None) -> Recording:
    """Without a `seed`, the noise is the fit's own."""
    stopping.check()
    logs: list[Recorder] = []

    def curator_for(randomness: Randomness, part: float | None) -> Curator:
        source = randomness if seed is None else Randomness.seeded("audit", seed, len(logs))
        logs.append(Recorder(source, part, count, forced))
        return logs[-1]

    return fit(curator_for), logs


def replay(
    fit: Fit, logs: Sequence[Recorder], *, every: int = 1, at: int = 0, seed: int | None = None
) -> tuple[bytes, list[Replayer]]:
    """Runs `fit` on the answers in `logs`. Raises Breach unless it asks for just what they hold."""
    stopping.check()
    replayers: list[Replayer] = []

    def curator_for(randomness: Randomness, part: float | None) -> Curator:
        require(len(replayers) < len(logs), "only one of the two fits asked for another label")
        source = randomness if seed is None else Randomness.seeded("replay", seed, len(replayers))
        replayers.append(Replayer(logs[len(replayers)], source, every, at))
        return replayers[-1]

    released = fit(curator_for)
    whole = [len(each.inputs) for each in replayers] == [len(log.steps) for log in logs]
    require(whole, "one of the two fits left out a label or a mechanism")
    return released, replayers


@dataclass(frozen=True)
class Neighbour:
    """A fit of other data, which differ from row `at` of their label by one of the `patients`, or by none.

    With `patients` None they may differ by any number, and only the bytes are compared.
    """

    name: str
    fit: Fit
    at: int = 0
    patients: int | None = 1


@dataclass(frozen=True)
class Neighbourhood:
    """`count` holds the noisy count. A `crowd` of so many rows goes through float32, and in every sample."""

    name: str
    fit: Fit
    count: int | None
    neighbours: Sequence[Neighbour]
    crowd: int = 0

    def reaches(self) -> Iterable[float]:
        recording = self._recorded(0)
        held = "" if self.count is None else f", at a noisy count of {self.count}"
        for neighbour in self.neighbours:
            with during(f"{neighbour.name}; {self.name}{held}"):
                try:
                    yield self._reach(recording, neighbour, 0)
                except Overreach:
                    # Where a fit samples, rounding can very rarely flip another record's ReLU. Unlike a bug,
                    # it does not do so again. Sums of clipped rows have no such steps.
                    if not any(log.samples for log in recording[1]):
                        raise
                    for seed in 1, 2, 3:
                        self._reach(self._recorded(seed), neighbour, seed)

    def _recorded(self, seed: int) -> Recording:
        return record(self.fit, count=self.count, forced=ALL if self.crowd else 0, seed=seed)

    def _reach(self, recording: Recording, neighbour: Neighbour, seed: int) -> float:
        try:
            # In every second sample, so that a step must also ignore a record that it did not draw.
            replayed, replayers = replay(neighbour.fit, recording[1], every=2, at=neighbour.at, seed=seed)
        except Exception as error:
            raise Breach(error if isinstance(error, Breach) else f"the fit failed with {error!r}") from None
        patients, rounding = neighbour.patients, ROUNDING + self.crowd * ROUNDING_PER_ROW
        reaches = [each.reach(patients, rounding) for each in replayers if patients is not None]
        labels = reaches[: -1 if has_joint(replayed) else None]
        require(sum(reach > rounding for reach in labels) <= 1, "one patient reached two labels")
        require(replayed == recording[0], "the released bytes changed although no noisy output did")
        return max(reaches, default=0.0)


def compared(check: str, subject: str, neighbourhoods: Iterable[Neighbourhood], note: str = "") -> Finding:
    """Stops at the first breach. `neighbourhoods` may raise one too."""

    def test() -> str:
        reaches = [reach for each in neighbourhoods for reach in each.reaches()]
        moved = f"inputs moved up to {max(reaches):.4f} of their bound"
        return f"same bytes in {len(reaches)} replays; {moved}{note}"

    return judged(check, subject, test)
