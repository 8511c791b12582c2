"""Asks the Curator itself for far more draws, and at more scales, than small fits do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from unittest import mock

import torch
from scipy.stats import binom
from torch import Tensor

from dpvger.audit.cases import Case
from dpvger.audit.curators import Recorder, record
from dpvger.audit.finding import LEVEL, Finding
from dpvger.audit.noise import Measured, is_binomial, repeats
from dpvger.base import stopping
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness

SUBJECT = "the curator"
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
    yield from measured.findings(SUBJECT)
    yield repeats(SUBJECT, streams)
    companions = [Curator(Randomness.secret()).companions(500, 2).flatten() for _ in range(2)]
    yield repeats("the curator's companions", [torch.cat(companions)])


def check_samples(trials: int) -> Finding:
    """Poisson sampling: each place is drawn at the rate, and by itself, so that samples vary in size."""
    tallies: list[tuple[str, int, int, float]] = []
    for size, rate, times in (1, 0.5, trials), (6, 0.1, 4 * trials), (40, 0.5, trials), (ENTRIES, 0.0013, 8):
        mechanism = Mechanism(name="sampled", sensitivity=1, noise_multiplier=1, sample_rate=rate)
        samples = [Curator(Randomness.secret()).sample(mechanism, size) for _ in range(times)]
        if any(len(each.unique()) < len(each) for each in samples):
            return Finding("sampling", SUBJECT, False, "a sample holds a record twice", LEVEL)
        drawn = torch.cat(samples).bincount(minlength=size)
        for part in (drawn, *drawn.tensor_split(min(size, 40))):
            tallies.append((f"places among {size} are drawn", int(part.sum()), times * len(part), rate))
        for length in {0, round(size * rate)}:
            found, chance = sum(len(each) == length for each in samples), float(binom.pmf(length, size, rate))
            tallies.append((f"samples of {size} hold {length}", found, times, chance))
    for what, found, offered, chance in tallies:
        if not is_binomial(found, offered, chance, LEVEL / len(tallies)):
            return Finding(
                "sampling", SUBJECT, False, f"{what} at {found / offered:.4f} for {chance:.4f}", LEVEL
            )
    return Finding("sampling", SUBJECT, True, f"{len(tallies)} counts are those of Poisson samples", LEVEL)


def check_key(case: Case) -> Finding:
    """Stands in for the operating system. The noise must follow enough of its bytes, and nothing else."""
    for seeded in case, replace(case, seed=0), replace(case, seed=5):
        usual = _noise(seeded, None)
        if not torch.equal(usual, _noise(seeded, None)):
            return Finding("key", SUBJECT, False, "the noise does not come from the operating system's bytes")
        heeded = sum(not torch.equal(usual, _noise(seeded, place)) for place in range(2 * KEY_BYTES))
        if heeded < KEY_BYTES:
            return Finding("key", SUBJECT, False, f"only {heeded} secret bytes reach the noise")
    return Finding("key", SUBJECT, True, f"at least {heeded} secret bytes reach the noise")


@contextmanager
def known_key(changed: int | None = None) -> Iterator[None]:
    """The operating system's random bytes are all alike, but for the `changed` one."""

    def urandom(size: int) -> bytes:
        return bytes(85 + 85 * (place == changed) for place in range(size))

    # The module `secrets` holds its own reference to the same source.
    with mock.patch.object(os, "urandom", urandom), mock.patch("random._urandom", urandom):
        yield


def _noise(case: Case, changed: int | None) -> Tensor:
    with known_key(changed):
        logs = record(case.fit(case.batch()), count=case.noise_at)[1]
    return torch.cat([step.noise for step in logs[-1].steps])
