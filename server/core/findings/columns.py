"""How far a release's column means lie from those of other releases, label by label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.learning.replay import Replay
from server.core.findings.summaries import Summary

CLIPPING = 0.1  # About so much of the way from a release's centre to its mean is lost to clipping.


@dataclass(frozen=True)
class Offset:
    """For each entry of a vector, a mean less the usual one, and its variance from noise and sampling."""

    summary: Summary
    value: Array
    variance: Array


class Columns:
    """`spans` holds each column's entries of a vector. `spread` is, for each entry, a record's variance in
    the direction in which its column varies most. For a number, the first entry rises with it, and `ranges`
    says by how much from bound to bound.
    """

    def __init__(self, replay: Replay) -> None:
        study, encoder = replay.study, encoder_of(replay.study)
        columns, curves, self._bound = study.data.columns, study.encoder.kind == "curves", encoder.bound
        self._widths = [it.terms if curves else len(it.categories) or it.bins or 1 for it in columns.values()]
        self._starts = np.cumsum([0, *self._widths[:-1]])
        self.spans = {
            name: slice(start, start + width)
            for name, start, width in zip(columns, self._starts.tolist(), self._widths, strict=True)
        }
        ends = np.array([[each.min or 0, each.max or 0] for each in columns.values()], np.float32).T
        low, high = encoder.encode(ends, CPU).numpy()[:, self._starts].astype(float)
        self.ranges = {
            name: float(length)
            for (name, column), length in zip(columns.items(), high - low, strict=True)
            if not column.categories and (curves or not column.bins)
        }
        counts, gaussians = replay.counts, replay.gaussians()
        total = sum(counts[label] for label in gaussians)
        within = torch.stack([each.covariance * counts[label] / total for label, each in gaussians.items()])
        blocks = (within.sum(0).numpy()[span, span] for span in self.spans.values())
        self.spread = np.repeat([np.linalg.eigvalsh(each)[-1] for each in blocks], self._widths)

    def offsets(self, summaries: Sequence[Summary]) -> list[Offset]:
        """From each label's mean over all of `summaries`, so that a change in prevalence moves none."""
        usual = {
            label: self._mean([each for each in summaries if label in each.sums], label)
            for label in {label for each in summaries for label in each.sums}
        }
        found = []
        for summary in filter(lambda each: each.sums, summaries):
            parts = np.array([self._offset(summary, label, usual[label]) for label in summary.sums])
            precision = (1 / parts[:, 1]).sum(0)
            found.append(Offset(summary, (parts[:, 0] / parts[:, 1]).sum(0) / precision, 1 / precision))
        return found

    def _mean(self, summaries: list[Summary], label: str) -> Array:
        total, records = np.zeros(len(self.spread)), 0.0
        for each in summaries:
            own, count, size = each.sums[label], each.counts[label].value, _size(each, label)
            weight = size / (own.noise + size * self.spread.mean())
            total, records = total + weight * (own.total + count * own.centre), records + weight * count
        return total / max(records, float(np.linalg.norm(total)) / (2 * self._bound), 1e-30)

    def _offset(self, summary: Summary, label: str, usual: Array) -> tuple[Array, Array]:
        own, count, size = summary.sums[label], summary.counts[label], _size(summary, label)
        lever = usual - own.centre
        squares = np.repeat(np.add.reduceat(lever**2, self._starts), self._widths)
        variance = (own.noise + count.noise * squares) / size**2 + self.spread / size + CLIPPING**2 * squares
        return (own.total - count.value * lever) / size, variance


def _size(summary: Summary, label: str) -> float:
    count = summary.counts[label]
    return float(max(count.value, count.noise**0.5, 1))
