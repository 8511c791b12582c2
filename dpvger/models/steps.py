"""What a table's releases say of p(outcome | record): the score and information at public weights.

A record's terms are its vector with a 1 in front, and any terms of time after it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from dpvger.base.files import Array, check_arrays
from dpvger.encoders.choice import blocks_of, encoder_of
from dpvger.models.families import Family, Seen, Terms, family_of
from dpvger.models.marginals import Tally
from dpvger.release import Generator
from dpvger.studies.study import Study

MOST_LABELS, MOST_WEIGHTS = 10, 1024  # The server's work grows with the cube of either number.
GROUP = 4  # Whitening mixes at most so many terms, all of one column.
GRID, LARGEST = 2.0**-16, 128.0  # Of each number in a probe, which float32 so holds exactly.
LARGEST_TERM = 16.0
CACHED = 1 << 16  # Numbers that a processor keeps at hand.
CONSTANT, TIME = 0.25, 0.15  # The 1 and the terms of time in the first probe, by a vector's usual length.
INFORMATION_SHARE = 0.25  # Of the squared length of a usual record's statistics.
UNCENTRED = 1.2  # About how much a clip at a vector's usual length inflates a discriminant's weights.
ROUGH = "rough score"  # At a probe that a site chose by its own outcomes alone.
# Each statistic, and its probe's array.
NAMES = {"moments": "", ROUGH: "rough centre", "score": "centre", "score 2": "centre 2"}


def is_stepped(study: Study, labels: int = 0) -> bool:
    """Whether the study's regression is small enough to be measured, with so many labels or all."""
    labels = labels or len(study.labels)
    weights = family_of(study, labels).outputs * (encoder_of(study).dimension + 1)
    return labels <= MOST_LABELS and weights <= MOST_WEIGHTS


def terms_of(study: Study, values: Array) -> Array:
    """In float64, for rows of `Records.values`."""
    columns = zip(blocks_of(study).values(), torch.from_numpy(values.T.astype(float, order="C")), strict=True)
    parts = [torch.ones(len(values), 1).double(), *(block.encode(cells) for block, cells in columns)]
    return torch.cat(parts, 1).nan_to_num_().clamp_(-LARGEST_TERM, LARGEST_TERM).numpy()


def design_of(family: Family, terms: Array) -> Terms:
    """From the records' `terms_of`."""
    whole = block_diag(terms[:0], family.periods)
    return Terms(np.pad(terms, [(0, 0), (0, family.periods.shape[1])]), whole)


def mixed_in(study: Study) -> Array:
    """Which entries of a whitening may differ from 0: those that centre a term, and a triangle a group."""
    spans = [range(block.span.start, block.span.stop) for block in blocks_of(study).values()]
    groups = np.array([-1, *(at - (at - span.start) % GROUP for span in spans for at in span)])
    own = np.triu((groups[:, None] == groups) | (groups[:, None] < 0))
    mask: Array = block_diag(own, np.eye(family_of(study).periods.shape[1], dtype=bool))
    return mask


@dataclass(frozen=True)
class Probe:
    """Where sites measure: a triangular `whitening` of the terms, and `weights`.

    The information is scaled by `balance`. With no weights, a probe gives the family's moments and one second
    moment.
    """

    family: Family
    whitening: Array
    weights: Array | None
    balance: float

    @classmethod
    def first(cls, study: Study, labels: int = 0) -> Self:
        encoder, family = encoder_of(study), family_of(study, labels)
        scales = np.r_[CONSTANT, [1 / encoder.bound] * encoder.dimension, [TIME] * family.periods.shape[1]]
        return cls(
            family, np.diag(scales * 0.93), None, math.sqrt(INFORMATION_SHARE) / (1 - INFORMATION_SHARE)
        )

    @classmethod
    def of(cls, study: Study, labels: int, vector: Sequence[float] | Array) -> Self:
        """Any vector is safe. It is bounded and rounded; one of the wrong length gives the first probe."""
        mask, family = mixed_in(study), family_of(study, labels)
        if len(vector) != 1 + mask.sum() + len(mask) * family.outputs:
            return cls.first(study, labels)
        numbers = np.round(np.nan_to_num(np.array(vector, float)).clip(-LARGEST, LARGEST) / GRID) * GRID + 0.0
        whitening = np.zeros(mask.shape)
        (balance,), whitening[mask], weights = np.split(numbers, [1, 1 + mask.sum()])
        np.fill_diagonal(whitening, whitening.diagonal().clip(GRID))
        return cls(family, whitening, weights.reshape(family.outputs, len(mask)), max(float(balance), GRID))

    def vector(self, study: Study) -> Array:
        if self.weights is None:
            return np.zeros(0, "<f4")
        vector: Array = np.r_[self.balance, self.whitening[mixed_in(study)], self.weights.ravel()]
        return vector.astype("<f4")

    def see(self, terms: Terms) -> Seen:
        """A sparse product adds in one order, so no row's rounding depends on the rows beside it."""
        factors = terms.factors and terms.factors._replace(mix=terms.factors.mix @ csr_array(self.whitening))
        white = Terms(_times(terms.own, self.whitening), _times(terms.periods, self.whitening), factors)
        if self.weights is None:
            return self.family.see_moments(white)
        logits = _times(terms.own, self.weights.T)[:, None] + _times(terms.periods, self.weights.T)
        return self.family.see(white, logits.reshape(-1, len(self.weights)))

    @property
    def shape(self) -> tuple[int, int]:
        """The length of the score, and the side of the information."""
        size, own = len(self.whitening), self.family
        return (own.moments * size, size) if self.weights is None else (own.outputs * size, own.blocks * size)

    @property
    def size(self) -> int:
        score, side = self.shape
        return score + side * (side + 1) // 2


def _times(rows: Array, matrix: Array) -> Array:
    sparse, product = csr_array(matrix.T), np.empty((len(rows), matrix.shape[1]))
    for at in range(0, len(rows), step := 1 + CACHED // len(matrix)):
        product[at : at + step] = (sparse @ rows[at : at + step].T).T
    return product


def packed(matrix: Array) -> Array:
    """A symmetric matrix's upper triangle, scaled so that its L2 norm is the matrix's Frobenius norm."""
    triangle: Array = (matrix * np.sqrt(2 - np.eye(len(matrix))))[np.triu_indices(len(matrix))]
    return triangle


def unpacked(triangle: Array) -> Array:
    matrix = np.zeros((math.isqrt(2 * len(triangle)),) * 2)
    matrix[np.triu_indices(len(matrix))] = triangle
    whole: Array = (matrix + np.triu(matrix, 1).T) / np.sqrt(2 - np.eye(len(matrix)))
    return whole


@dataclass(frozen=True)
class Step:
    """Noisy sums under one probe. Each `noise` is a variance: in an entry of each row of `score`, in a
    diagonal entry of `information`, and in each label's count.

    Steps of one `batch` are of the same records, whose `tally` they keep if they are several. One that
    is not `sound` was clipped label by label. A `rough` one's probe came from no model.
    """

    probe: Probe
    score: Array
    information: Array
    counts: Array
    score_noise: Array
    information_noise: float
    count_noise: Array
    batch: int = 0
    sound: bool = True
    tally: Tally | None = None
    rough: bool = False

    def __add__(self, other: "Step") -> "Step":
        names = ("score", "information", "counts", "score_noise", "information_noise", "count_noise")
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})

    def weighed(self, says: Array, say: float) -> "Step":
        """As if it held `says` times each label's records and noise; `say` is their mean."""
        own = says if self.probe.weights is None else np.full(len(self.score), say)
        sums = self.score * own[:, None], self.information * say, self.counts * says
        noises = self.score_noise * own, self.information_noise * say, self.count_noise * says
        return Step(self.probe, *sums, *noises, sound=self.sound, rough=self.rough)


class Steps:
    """Releases under one probe are added up, with the same weight for each record.

    `uneven` says that some release lacked a label. `noise` is the variance of all releases together, if
    each had spent its budget on one statistic of sensitivity 1.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.uneven, self.noise = study, False, 0.0
        self._steps: dict[object, Step] = {}

    def add(
        self,
        generators: Mapping[str, Generator],
        joint: Generator | None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """A release that passed `check`. Each record counts as its label's weight."""
        labels = self.study.labels
        if not generators or not is_stepped(self.study):
            return
        self.uneven |= len(generators) < len(labels)
        says = np.array([(weights[it] if weights else 1.0) if it in generators else 0 for it in labels])
        counts = np.zeros((2, len(labels)))
        for label, own in generators.items():
            counts[:, labels.index(label)] = own.count, own.measurements["count"].sigma ** 2
        say = float(np.average(says, weights=(says > 0) * counts[0].clip(1)))
        steps = (
            self._measured(joint, len(generators), *counts) if joint else self._clipped(generators, *counts)
        )
        batch, mechanisms = len(self._steps) + 1, next(iter(generators.values())).mechanisms
        self.noise += say / sum(each.noise_multiplier**-2 for each in mechanisms)
        tally = Tally.of(generators, joint) if len(steps) > 1 else None
        for index, step in enumerate(steps):
            key: tuple[object, ...] = (batch, index)
            if not tally:  # Budgets that differ much stay apart, lest the smallest drown the rest.
                level = round(math.log(max(step.score_noise), 8))
                key = step.probe.vector(self.study).tobytes(), step.sound, level * step.sound
            weighed = replace(step.weighed(says, say), batch=batch, tally=tally)
            self._steps[key] = self._steps[key] + weighed if key in self._steps else weighed

    def _measured(self, joint: Generator, arrived: int, counts: Array, count_noise: Array) -> list[Step]:
        steps = []
        for name, own in ((name, it) for name, it in joint.measurements.items() if name in NAMES):
            probe = Probe.of(self.study, arrived, joint.arrays.get(NAMES[name], ()))
            size, side = len(probe.whitening), probe.shape[1]
            score, triangle = np.split(own.value.astype(float), [-side * (side + 1) // 2])
            rows, information = score.reshape(-1, size), unpacked(triangle) / probe.balance
            if probe.weights is None:  # Its site may have known fewer labels, or more.
                rows = np.r_[rows, np.zeros((len(counts), size))][: family_of(self.study).moments]
            noises = np.full(len(rows), own.sigma**2), (own.sigma / probe.balance) ** 2
            steps.append(Step(probe, rows, information, counts, *noises, count_noise, rough=name == ROUGH))
        return steps

    def _clipped(self, generators: Mapping[str, Generator], counts: Array, count_noise: Array) -> list[Step]:
        """The moments of an earlier version's release, widened for what clipping took."""
        if not all({"sum", "moment"} <= own.measurements.keys() for own in generators.values()):
            return []
        first = Probe.first(self.study)
        scales = first.whitening.diagonal() / 64  # So that every Mallows weight is 1.
        sums, noises = np.zeros((len(counts), len(scales))), np.zeros(len(counts))
        second, second_noise = np.zeros(first.whitening.shape), 0.0
        for label, own in generators.items():
            at = self.study.labels.index(label)
            total, moment = own.measurements["sum"], own.measurements["moment"]
            centre = np.r_[1.0, own.arrays.get("centre", 0 * total.value)]
            sums[at], noises[at] = own.count * centre + np.r_[0, total.value], total.sigma**2
            second += np.outer(sums[at], centre) + np.outer(centre, np.r_[0, total.value])
            second[1:, 1:] += unpacked(moment.value) * self._widening(own)
            second_noise += moment.sigma**2 + 4 * total.sigma**2 * np.mean(centre[1:] ** 2)
        probe, second = replace(first, whitening=np.diag(scales)), second * np.outer(scales, scales)
        noise = noises * scales[1] ** 2, second_noise * scales[1] ** 4
        return [Step(probe, sums * scales, second, counts, *noise, count_noise, sound=False)]

    def _widening(self, own: Generator) -> float:
        """A clip at the mean radius took about as much from long residuals as short ones lack of it."""
        limits = {each.name: each.sensitivity for each in own.mechanisms}
        if "centre" not in own.arrays:
            return UNCENTRED
        if limits.get("radius", 0) > 1.01 * encoder_of(self.study).bound:  # A loose clip, which took little.
            return 1.0
        filled = unpacked(own.arrays["moment"]).trace() / max(own.count * limits["moment"], 1e-30)
        return float(2 / np.clip(filled, 0.5, 1) - 1)

    def listed(self) -> list[Step]:
        """Where labels come and go, only the moments of all rounds together can tell them apart."""
        found: dict[object, Step] = {}
        for key, step in self._steps.items():
            own = step.sound if self.uneven and step.probe.weights is None else key
            found[own] = found[own] + step if own in found else step
        return list(found.values())

    def young(self) -> Probe | None:
        """The latest probe that sites shared, until it has met a fifth of the records. So steps stay few."""
        shared = [it for it in self._steps.values() if not (it.tally or it.rough)]
        whole = (it for it in reversed(shared) if len(it.score) == family_of(self.study).outputs)
        latest = next((it for it in whole if it.probe.weights is not None), None)
        total = sum({it.batch: it.counts.sum() for it in self._steps.values()}.values())
        return latest.probe if latest and latest.counts.sum() < total / 5 else None


def check(joint: Generator, study: Study, labels: Sequence[str]) -> None:
    """Raises ValueError unless the steps suit the study. A score is of its first `labels`, all declared."""
    size = len(mixed_in(study))
    for name in NAMES.keys() & joint.arrays.keys():
        own, vector = joint.measurements.get(name), joint.arrays.get(NAMES[name], np.zeros(0, "<f4"))
        probe = Probe.of(study, len(labels), vector.ravel())
        if probe.weights is None:  # Moments have a row for each label that their site knew.
            rows = (joint.arrays[name].size - size * (size + 1) // 2) // size
            probe = Probe.first(study, max(rows, len(labels)))
        shapes = {name: (probe.size,), "probe": probe.vector(study).shape}
        check_arrays({name: joint.arrays[name], "probe": vector}, shapes, 1e15)
        first = probe.family.outputs > 0 and set(labels) == set(study.labels[: len(labels)])
        whole = probe.weights is None or first
        if not (own and 1e-9 < own.sigma < 1e12 and whole):
            raise ValueError("its receipt does not agree with its steps")
