"""Measures the noise of fits and of the Curator itself: its size, shape, independence, grid and key.

Run as a program, it writes the noise of a fit to standard output as float64.
"""

import math
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy import fft
from scipy.special import chdtr, chdtrc, ndtr, ndtri
from scipy.stats import binom
from torch import Tensor

from dpvger.base import stopping
from dpvger.errors import Failure
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from sites.audit.accountant import LEVEL, Finding, sigma_of
from sites.audit.cases import LABELS, STUDY_LABELS, Case
from sites.audit.curators import Recorder, Sample, Step, record

_STEPS_COMPARED, _END = 6, 8
_ROUNDED = 1 / 2000  # The most that rounding to the grid moves a draw, in standard deviations.


class _Spread:
    """The running sum of one statistic's squared noise, entry by entry."""

    def __init__(self) -> None:
        self.squares, self.draws = torch.zeros(1, dtype=torch.float64), 0

    def add(self, noise: Tensor) -> None:
        self.squares, self.draws = self.squares + noise**2, self.draws + 1

    @property
    def scale(self) -> float:
        return math.sqrt(float(self.squares.mean()) / self.draws)

    @property
    def chance(self) -> float:
        """A p-value for the scale of all entries together, and for that of the quietest one."""
        entries, total = len(self.squares), float(self.squares.sum())
        freedom = entries * self.draws
        quietest = (math.sqrt(float(self.squares.min())) + math.sqrt(self.draws) * _ROUNDED) ** 2
        most, least = (
            max(math.sqrt(total) + side * math.sqrt(freedom) * _ROUNDED, 0) ** 2 for side in (1, -1)
        )
        tails = chdtr(freedom, most), chdtrc(freedom, least), entries * chdtr(self.draws, quietest)
        return 3 * float(torch.tensor(tails).min())


class _Tails:
    """How many draws lie beyond so many standard deviations, but for the rounding to the grid."""

    EDGES = (0.5, 1, 2, 3, 4, 5)

    def __init__(self) -> None:
        self.draws, self.surely, self.maybe = 0, [0] * len(self.EDGES), [0] * len(self.EDGES)

    def add(self, noise: Tensor) -> None:
        sizes = noise.abs().cpu().numpy()
        self.draws += len(sizes)
        for index, edge in enumerate(self.EDGES):
            self.surely[index] += int(np.count_nonzero(sizes > edge + _ROUNDED))
            sizes = sizes[sizes > edge - _ROUNDED]
            self.maybe[index] += len(sizes)

    def finding(self, subject: str) -> Finding:
        shares = [2 * ndtr(-edge) for edge in self.EDGES]
        chances = [
            min(binom.cdf(maybe, self.draws, share), binom.sf(surely - 1, self.draws, share))
            for surely, maybe, share in zip(self.surely, self.maybe, shares, strict=True)
        ]
        evidence = f"{self.maybe[3] / self.draws:.2%} of draws beyond 3 sigma; a Gaussian has {shares[3]:.2%}"
        return Finding(
            "noise shape", subject, bool(min(chances) >= LEVEL / 2 / len(chances)), evidence, LEVEL
        )


class Measured:
    """The size, shape and grid of the noise of many steps."""

    def __init__(self) -> None:
        self._spreads: dict[tuple[str, int], _Spread] = defaultdict(_Spread)
        self._tails, self._off_grid = _Tails(), set[str]()

    def add(self, step: Step) -> None:
        self._spreads[step.mechanism.name, step.exact.numel()].add(step.noise)
        self._tails.add(step.noise)
        if not _on_grid(step):
            self._off_grid.add(step.mechanism.name)

    def findings(self, subject: str) -> Iterator[Finding]:
        scales = ", ".join(f"{name} {spread.scale:.3f}" for (name, _), spread in self._spreads.items())
        passed = all(spread.chance >= LEVEL / len(self._spreads) for spread in self._spreads.values())
        yield Finding("noise scale", subject, passed, f"measured over stated: {scales}", LEVEL)
        yield self._tails.finding(subject)
        off = ", ".join(sorted(self._off_grid))
        yield Finding(
            "grid", subject, not off, f"low bits survive in {off}" if off else "every output is rounded"
        )


def check_noise(case: Case, releases: int) -> Iterator[Finding]:
    """The count is held, so that all releases have one form; its noise is drawn and measured all the same."""
    fit = case.fit(case.batch(), STUDY_LABELS[:3] if case.thorough else LABELS)
    excerpts, samples, streams, measured = [], [], [], Measured()
    for _ in range(releases):
        logs = record(fit, count=case.noise_at)[1]
        excerpts.append([excerpt(log) for log in logs])
        samples += [log.samples for log in logs if log.samples]
        steps = [step for log in logs for step in log.steps]
        for step in steps:
            measured.add(step)
        streams.append(torch.cat([step.noise for step in steps]).sign().to(torch.int8))
    yield from measured.findings(case.name)
    yield _independence(case, excerpts)
    yield repeats(case.name, streams)
    if samples:
        yield _sampling(case, samples)


def repeats(subject: str, streams: Sequence[Tensor]) -> Finding:
    """Looks for noise that comes again at any distance within a stream, by the agreement of its signs.

    The limit is from the Azuma-Hoeffding inequality. Rounding biases a sign by less than _ROUNDED.
    """
    length = min(len(each) for each in streams)
    padded = fft.next_fast_len(2 * length, real=True)
    power = sum(np.abs(fft.rfft(each[:length].sign().double().numpy(), padded)) ** 2 for each in streams)
    pairs = np.arange(length - 1, 0, -1) * len(streams)
    scores = (np.abs(fft.irfft(power, padded)[1:length]) - pairs * _ROUNDED) / np.sqrt(pairs)
    most = math.sqrt(2 * math.log(2 * length / LEVEL))
    evidence = f"z at most {scores.max():.1f}, {scores.argmax() + 1} draws apart; limit {most:.1f}"
    return Finding("repeats", subject, bool(scores.max() <= most), evidence, LEVEL)


def is_binomial(found: int, offered: int, chance: float, level: float) -> bool:
    return bool(2 * min(binom.cdf(found, offered, chance), binom.sf(found - 1, offered, chance)) >= level)


def excerpt(log: Recorder) -> Tensor:
    """Both ends of the noise of a label's first steps."""
    noises = [step.noise for step in log.steps[:_STEPS_COMPARED]]
    return torch.cat([end for each in noises for end in (each[:_END], each[_END:][-_END:])])


def _on_grid(step: Step) -> bool:
    """Outputs must be multiples of a power of two above sigma / 2000, and no zero may carry a sign."""
    cells = step.noisy / 2.0 ** math.ceil(math.log2(sigma_of(step.mechanism) / 2000))
    return bool((cells == cells.round()).all()) and not bool(cells[cells == 0].signbit().any())


def agreement(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The size of a standard normal draw if each pair's second noise is independent of all first ones."""
    cut = [(first[: len(second)], second[: len(first)]) for first, second in pairs]
    first, second = (torch.cat(side) for side in zip(*cut, strict=True))
    return abs(float(first @ second / first.norm()))


def limit(comparisons: int) -> float:
    """What the largest of so many agreements exceeds with a chance under LEVEL."""
    return -float(ndtri(LEVEL / 2 / comparisons))


def _independence(case: Case, excerpts: Sequence[Sequence[Tensor]]) -> Finding:
    whole = [torch.cat(list(labels)) for labels in excerpts]
    width = min(len(each) for each in whole)
    table = torch.stack([each[:width] for each in whole])
    scores = {
        "labels": agreement((labels[0], labels[-1]) for labels in excerpts),
        "releases": agreement(zip(whole[::2], whole[1::2], strict=False)),
        "entries": float((table.T @ table / table.norm(dim=0)).triu(1).abs().max()),
    }
    most = limit(2 + width * (width - 1) // 2)
    evidence = ", ".join(f"{name} {score:.1f}" for name, score in scores.items())
    passed = all(score <= most for score in scores.values())
    return Finding("independence", case.name, passed, f"z across {evidence}; limit {most:.1f}", LEVEL)


def _sampling(case: Case, fits: Sequence[Sequence[Sample]]) -> Finding:
    """Each record must be drawn at the stated rate, also when it was drawn for the step before."""
    tallies: dict[tuple[str, float], Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.int64))
    for samples in fits:
        for sample in samples:
            tallies["overall", sample.mechanism.sample_rate] += torch.tensor([len(sample.rows), sample.size])
        for before, sample in list(pairwise(samples))[::2]:
            again = int(torch.isin(sample.rows, before.rows).sum())
            tallies["again", sample.mechanism.sample_rate] += torch.tensor([again, len(before.rows)])
    passed, rates = True, []
    for (name, rate), tally in tallies.items():
        drawn, offered = tally.tolist()
        passed &= is_binomial(drawn, offered, rate, LEVEL / len(tallies))
        rates.append(f"{name} {drawn / max(offered, 1):.3f} for {rate:.3f}")
    return Finding("sampling", case.name, passed, f"drawn {', '.join(rates)}", LEVEL)


CURATOR = "the curator"
ENTRIES = (1 << 20) + 1
KEY_BYTES = 16
_SCALES = ((1e-4, 0.05), (0.03, 900.0), (1.0, 1.0), (700.0, 0.3), (5e3, 4e4))
"""Sensitivities, each with a noise multiplier."""


def check_large_draws(blocks: int, entries: int = ENTRIES) -> Iterator[Finding]:
    """Each block is as large as a second moment of 1,400 dimensions. It is in part zero, in part huge."""
    measured, streams = Measured(), list[Tensor]()
    exact = torch.arange(entries, dtype=torch.float64).mul_(0.618).remainder_(3).sub_(1).relu_().pow_(20)
    for sensitivity, multiplier in islice(cycle(_SCALES), blocks):
        stopping.check()
        log = Recorder(Randomness.secret())
        mechanism = Mechanism(name="large", sensitivity=sensitivity, noise_multiplier=multiplier)
        log.release(mechanism, exact * sensitivity)
        measured.add(log.steps[0])
        streams = streams or [log.steps[0].noise]
    yield from measured.findings(CURATOR)
    yield repeats(CURATOR, streams)
    companions = [Curator(Randomness.secret()).companions(500, 2).flatten() for _ in range(2)]
    yield repeats("the curator's companions", [torch.cat(companions)])


def check_samples(trials: int) -> Finding:
    """Poisson sampling: each place is drawn at the rate, and by itself, so that samples vary in size."""
    tallies: list[tuple[str, int, int, float]] = []
    for size, rate, times in (1, 0.5, trials), (6, 0.1, 4 * trials), (40, 0.5, trials), (ENTRIES, 0.0013, 8):
        mechanism = Mechanism(name="sampled", sensitivity=1, noise_multiplier=1, sample_rate=rate)
        samples = [Curator(Randomness.secret()).sample(mechanism, size) for _ in range(times)]
        if any(len(each.unique()) < len(each) for each in samples):
            return Finding("sampling", CURATOR, False, "a sample holds a record twice", LEVEL)
        drawn = torch.cat(samples).bincount(minlength=size)
        for part in (drawn, *drawn.tensor_split(min(size, 40))):
            tallies.append((f"places among {size} are drawn", int(part.sum()), times * len(part), rate))
        for length in {0, round(size * rate)}:
            found, chance = sum(len(each) == length for each in samples), float(binom.pmf(length, size, rate))
            tallies.append((f"samples of {size} hold {length}", found, times, chance))
    for what, found, offered, chance in tallies:
        if not is_binomial(found, offered, chance, LEVEL / len(tallies)):
            return Finding(
                "sampling", CURATOR, False, f"{what} at {found / offered:.4f} for {chance:.4f}", LEVEL
            )
    return Finding("sampling", CURATOR, True, f"{len(tallies)} counts are those of Poisson samples", LEVEL)


def check_key(case: Case) -> Finding:
    """Stands in for the operating system. The noise must follow enough of its bytes, and nothing else."""
    for seeded in case, replace(case, seed=0), replace(case, seed=5):
        usual = _noise(seeded, None)
        if not torch.equal(usual, _noise(seeded, None)):
            return Finding("key", CURATOR, False, "the noise does not come from the operating system's bytes")
        heeded = sum(not torch.equal(usual, _noise(seeded, place)) for place in range(2 * KEY_BYTES))
        if heeded < KEY_BYTES:
            return Finding("key", CURATOR, False, f"only {heeded} secret bytes reach the noise")
    return Finding("key", CURATOR, True, f"at least {heeded} secret bytes reach the noise")


@contextmanager
def in_place_of_the_system(urandom: Callable[[int], bytes]) -> Iterator[None]:
    # The module `secrets` holds its own reference to the same source.
    with mock.patch.object(os, "urandom", urandom), mock.patch("random._urandom", urandom):
        yield


def _noise(case: Case, changed: int | None) -> Tensor:
    """The operating system's random bytes are all alike, but for the `changed` one."""
    with in_place_of_the_system(lambda size: bytes(85 + 85 * (place == changed) for place in range(size))):
        logs = record(case.fit(case.batch()), count=case.noise_at)[1]
    return torch.cat([step.noise for step in logs[-1].steps])


COMMAND = [sys.executable, "-P", "-m", "sites.audit.noise"]


def check_processes() -> Finding:
    """Two new processes fit one batch, as a site does after a crash. One generator stands for all."""
    score, most = agreement([(_noise_of_new_process(), _noise_of_new_process())]), limit(1)
    evidence = f"z across processes {score:.1f}; limit {most:.1f}"
    return Finding("independence", "two processes", score <= most, evidence, LEVEL)


def _noise_of_new_process() -> Tensor:
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]  # This very copy of the code.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run(COMMAND, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if done.returncode:
        raise Failure(f"A fit in a new process failed: {done.stderr.decode(errors='replace')[-500:]}")
    return torch.from_numpy(np.frombuffer(done.stdout, np.float64).copy())


def write_noise() -> None:
    """As in a program that seeds every ordinary generator, which must not reach the noise."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    case = Case("new process", {"kind": "gaussian"}, "pixels")
    fit = case.fit(case.batch())
    for _ in range(20):
        for log in record(fit, count=case.noise_at)[1]:
            sys.stdout.buffer.write(torch.cat([step.noise for step in log.steps]).numpy().tobytes())


if __name__ == "__main__":
    write_noise()
