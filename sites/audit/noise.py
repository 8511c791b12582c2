"""Measures the noise of fits and of the Curator itself: its size, shape, independence, grid and key.

Run as a program, it writes the noise of a fit to standard output as float64.
"""

import math
import os
import random
import subprocess
import sys
from collections import Counter, defaultdict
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
from dpvger.base.files import Array
from dpvger.errors import Failure
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from sites.audit.accountant import LEVEL, Finding, judged, require, sigma_of
from sites.audit.cases import LABELS, STUDY_LABELS, Case
from sites.audit.curators import Recorder, Sample, Step, record

_STEPS_COMPARED, _END = 6, 8
_ROUNDED = 1 / 2000  # The most that rounding to the grid moves a draw, in standard deviations.
_EDGES = np.array([0.5, 1, 2, 3, 4, 5])  # In standard deviations.


class Measured:
    """The size, shape and grid of the noise of many steps."""

    def __init__(self) -> None:
        self._squares: dict[tuple[str, int], Array] = {}  # Summed entry by entry, for each statistic.
        self._runs, self._off_grid = Counter[tuple[str, int]](), set[str]()
        # Draws beyond each edge, but for the rounding to the grid.
        self._surely, self._maybe = np.zeros((2, len(_EDGES)), int)

    def add(self, step: Step) -> None:
        sizes, key = step.noise.abs().numpy(), (step.mechanism.name, len(step.noise))
        self._squares[key] = self._squares.get(key, 0) + sizes**2
        self._runs[key] += 1
        for index, edge in enumerate(_EDGES):
            sizes = sizes[sizes > edge - _ROUNDED]
            self._maybe[index] += len(sizes)
            self._surely[index] += np.count_nonzero(sizes > edge + _ROUNDED)
        # Outputs must be multiples of a power of two above sigma / 2000, and no zero may carry a sign.
        cells = step.noisy / 2.0 ** math.ceil(math.log2(sigma_of(step.mechanism) / 2000))
        if (cells != cells.round()).any() or cells[cells == 0].signbit().any():
            self._off_grid.add(step.mechanism.name)

    def findings(self, subject: str) -> Iterator[Finding]:
        spreads = [(key[0], squares, self._runs[key]) for key, squares in self._squares.items()]
        scales = ", ".join(f"{name} {(squares.mean() / runs) ** 0.5:.3f}" for name, squares, runs in spreads)
        passed = all(_chance_of_scale(squares, runs) >= LEVEL / len(spreads) for _, squares, runs in spreads)
        yield Finding("noise scale", subject, passed, f"measured over stated: {scales}", LEVEL)

        draws, shares = sum(len(squares) * runs for _, squares, runs in spreads), 2 * ndtr(-_EDGES)
        chance = np.min([binom.cdf(self._maybe, draws, shares), binom.sf(self._surely - 1, draws, shares)])
        evidence = f"{self._maybe[3] / draws:.2%} of draws beyond 3 sigma; a Gaussian has {shares[3]:.2%}"
        yield Finding("noise shape", subject, bool(chance >= LEVEL / 2 / len(_EDGES)), evidence, LEVEL)

        off = ", ".join(sorted(self._off_grid))
        evidence = f"low bits survive in {off}" if off else "every output is rounded"
        yield Finding("grid", subject, not off, evidence)


def _chance_of_scale(squares: Array, runs: int) -> float:
    """A p-value for the scale of all entries together, and for that of the quietest one."""
    freedom, length = len(squares) * runs, math.sqrt(squares.sum())
    quietest = (math.sqrt(squares.min()) + math.sqrt(runs) * _ROUNDED) ** 2
    most, least = (max(length + side * math.sqrt(freedom) * _ROUNDED, 0) ** 2 for side in (1, -1))
    tails = chdtr(freedom, most), chdtrc(freedom, least), len(squares) * chdtr(runs, quietest)
    return 3 * float(np.min(tails))


def check_noise(case: Case, releases: int) -> Iterator[Finding]:
    """The count is held, so that all releases have one form; its noise is drawn and measured all the same."""
    fit = case.fit(case.batch(), STUDY_LABELS[:3] if case.thorough else LABELS)
    excerpts, samples, streams, measured = [], [], [], Measured()
    for _ in range(releases):
        logs = record(fit, count=case.noise_at)[1]
        excerpts.append([_excerpt(log) for log in logs])
        samples += [log.samples for log in logs if log.samples]
        steps = [step for log in logs for step in log.steps]
        for step in steps:
            measured.add(step)
        streams.append(torch.cat([step.noise for step in steps]).sign().to(torch.int8))
    yield from measured.findings(case.name)
    yield _independence(case, excerpts)
    yield repeats(case.name, streams)
    if samples:
        yield judged("sampling", case.name, _poisson, _drawn_in(samples), risk=LEVEL)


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


def _excerpt(log: Recorder) -> Tensor:
    """Both ends of the noise of a label's first steps."""
    noises = [step.noise for step in log.steps[:_STEPS_COMPARED]]
    return torch.cat([end for each in noises for end in (each[:_END], each[_END:][-_END:])])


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


Tally = tuple[str, float, int, int]
"""What is counted, its chance, how often it was found, and how often it could have been."""


def _poisson(tallies: Iterable[Tally]) -> str:
    totals = defaultdict[tuple[str, float], Array](lambda: np.zeros(2, int))
    for what, chance, *counts in tallies:
        totals[what, chance] += counts
    for (what, chance), (found, offered) in totals.items():
        fair = is_binomial(found, offered, chance, LEVEL / len(totals))
        require(fair, f"{what} at {found / max(offered, 1):.4f} for {chance:.4f}")
    return f"{len(totals)} counts are those of Poisson samples"


def _drawn_in(fits: Sequence[Sequence[Sample]]) -> Iterator[Tally]:
    """Each record must be drawn at the stated rate, also when it was drawn for the step before."""
    for samples in fits:
        for sample in samples:
            yield "drawn overall", sample.mechanism.sample_rate, len(sample.rows), sample.size
        for before, sample in list(pairwise(samples))[::2]:
            again = int(torch.isin(sample.rows, before.rows).sum())
            yield "drawn again", sample.mechanism.sample_rate, again, len(before.rows)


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
    return judged("sampling", CURATOR, _poisson, _drawn_alone(trials), risk=LEVEL)


def _drawn_alone(trials: int) -> Iterator[Tally]:
    """Each place is drawn at the rate, and by itself, so that samples vary in size."""
    for size, rate, times in (1, 0.5, trials), (6, 0.1, 4 * trials), (40, 0.5, trials), (ENTRIES, 0.0013, 8):
        mechanism = Mechanism(name="sampled", sensitivity=1, noise_multiplier=1, sample_rate=rate)
        samples = [Curator(Randomness.secret()).sample(mechanism, size) for _ in range(times)]
        require(all(len(each.unique()) == len(each) for each in samples), "a sample holds a record twice")
        drawn = torch.cat(samples).bincount(minlength=size)
        for number, part in enumerate((drawn, *drawn.tensor_split(min(size, 40)))):
            yield f"places among {size} are drawn (group {number})", rate, int(part.sum()), times * len(part)
        for length in {0, round(size * rate)}:
            found = sum(len(each) == length for each in samples)
            yield f"samples of {size} hold {length}", float(binom.pmf(length, size, rate)), found, times


def secret_bytes(case: Case) -> str:
    """Stands in for the operating system. The noise must follow enough of its bytes, and nothing else."""
    for seeded in case, replace(case, seed=5):
        usual, again, *changed = (_noise(seeded, place) for place in (None, None, *range(2 * KEY_BYTES)))
        require(torch.equal(usual, again), "the noise does not come from the operating system's bytes")
        heeded = sum(not torch.equal(usual, each) for each in changed)
        require(heeded >= KEY_BYTES, f"only {heeded} secret bytes reach the noise")
    return f"at least {heeded} secret bytes reach the noise"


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
