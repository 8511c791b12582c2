"""Measures the noise that real fits add: its size and shape, its independence, its grid, and the samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy import fft
from scipy.special import chdtr, chdtrc, ndtr, ndtri
from scipy.stats import binom
from torch import Tensor

from dpvger.audit.accountant import sigma_of
from dpvger.audit.cases import LABELS, STUDY_LABELS, Case
from dpvger.audit.curators import Recorder, Sample, Step, record
from dpvger.audit.finding import LEVEL, Finding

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
