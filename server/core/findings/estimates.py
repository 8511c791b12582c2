"""Private scores with intervals, by a parametric bootstrap of both the noise and the sampling of records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpvger.base.files import Array
from dpvger.studies.evaluation import OTHER, OWN, RIGHT, WRONG, Binning
from server.core.findings.measures import FALSE_RATES, Measures, of_many_labels, of_two_labels, ranking
from server.core.findings.smoothing import POINTS, Smoother

Json = dict[str, Any]
DRAWS = 400
CHUNK_VALUES = 1 << 20
SHAPE_DOUBT = 0.3  # How far, relatively, the slope within a bin may be from the fitted curve's.
CLEAR = 3.0  # A count of fewer deviations of its noise is too weak to divide by.
WIDEST = 0.3  # An interval any wider says nothing of use.
SCALARS = ("accuracy", "auc", "brier", "ece", "prevalence")
NOTHING: Json = {"value": None, "low": None, "high": None, "conclusive": False}


@dataclass(frozen=True)
class Tally:
    """One model's noisy `cells` by label, row and bin, and the `variance` of the noise in a label's cells."""

    binning: Binning
    cells: Array
    variance: Array


class Bootstrap:
    """`draws` holds each measure: first from the counts as they came, and then from DRAWS others."""

    def __init__(self, tallies: Iterable[Tally]) -> None:
        merged: dict[Binning, Tally] = {}
        for each in tallies:
            known = merged.get(each.binning, Tally(each.binning, np.zeros(1), np.zeros(1)))
            merged[each.binning] = Tally(
                each.binning, known.cells + each.cells, known.variance + each.variance
            )
        self._binnings = list(merged)
        cells = np.stack([each.cells for each in merged.values()], 2)  # By label, row, model and bin.
        noise = np.stack([each.variance for each in merged.values()], 1)[:, None, :, None] + 0 * cells
        self._bins, self._two = cells.shape[3] - 1, cells.shape[1] == 1
        self._smoother = Smoother(self._binnings, self._bins)
        variance = (
            noise + cells.clip(min=0) + 0.5 * (noise > 0) / len(merged)
        )  # No cell is known to be empty.
        if self._two:
            counts, noise, variance = cells[:, 0], noise[:, 0], variance[:, 0]
        else:
            weights = _evening(cells, noise)
            rows = [OTHER, OWN, WRONG, RIGHT]
            counts, noise, variance = (
                (each * weights**power).sum(0)[rows]
                for each, power in ((cells, 1), (noise, 2), (variance, 2))
            )
        self.records = float(counts[-2:].sum())
        self.clarity = self.records / np.sqrt(noise[-2:].sum() + 1)
        self.rarer_clarity = float((counts[:2].sum((1, 2)) / np.sqrt(noise[:2].sum((1, 2)) + 1)).min())
        self.thresholds = _thresholds(counts[1].sum() / max(self.records, 1))
        # A cell far beyond the usual scores is left out of the ranking unless it holds more than noise.
        beyond = ~self._smoother.within_reach
        filled = (counts[:2] * beyond).sum((1, 2)) > CLEAR * np.sqrt((noise[:2] * beyond).sum((1, 2)))
        self._ranked = (~beyond | filled.any())[..., None]
        self.draws = self._drawn(counts, variance)

    def _drawn(self, counts: Array, variance: Array) -> Measures:
        random, parts = np.random.default_rng(0), []
        step = max(CHUNK_VALUES // (counts.size * POINTS), 1)
        for start in range(0, DRAWS + 1, step):
            moved = np.arange(start, min(start + step, DRAWS + 1)).clip(max=1)
            errors = random.normal(size=(len(moved), *counts.shape)) * np.sqrt(variance)
            steepness = 1 + SHAPE_DOUBT * random.normal(size=len(moved)) * moved
            parts.append(self._measured(counts + errors * moved[:, None, None, None], steepness))
        return {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}

    def _measured(self, counts: Array, steepness: Array) -> Measures:
        masses = self._smoother.masses(counts[:, :2], steepness)
        if self._two:
            cuts = np.array([each.cut for each in self._binnings])
            own = of_two_labels(self._smoother, masses, cuts, self.thresholds)
        else:
            edges = np.array([each.confidence_edges(self._bins) for each in self._binnings])
            own = of_many_labels(counts[:, 2], counts[:, 3], (edges[:, 1:] + edges[:, :-1]) / 2)
        return ranking(self._smoother, masses * self._ranked) | own

    def scores(self) -> Json:
        """As results.json has them."""
        draws, clear, both = self.draws, self.clarity >= CLEAR, self.rarer_clarity >= CLEAR
        found: Json = no_scores() | {
            "records": max(round(self.records), 0),
            "auc": _estimate(draws["auc"], both),
        }
        found |= {
            key: _estimate(draws[key], clear) for key in ("accuracy", "brier", "prevalence") if key in draws
        }
        found["ece"] = _calibration_error(draws["gaps"], clear)
        if found["auc"]["conclusive"]:
            rates = zip(FALSE_RATES.tolist(), draws["roc"].T, strict=True)
            found["roc"] = [{"false": rate, "true": _estimate(true, both)} for rate, true in rates]
        bins = zip(
            draws["sizes"].T, draws["forecast"][0].clip(0, 1).tolist(), draws["observed"].T, strict=True
        )
        found["calibration"] = [
            {"forecast": round(forecast, 4), "observed": _estimate(observed, True)}
            for size, forecast, observed in bins
            if size[0] > CLEAR * size.std()
        ]
        if self._two and clear:
            share = found["prevalence"]["value"]
            found["net_benefit"] = [
                {
                    "threshold": round(at, 4),
                    "model": _estimate(benefit, both, -at / (1 - at)),
                    "all": round(share - (1 - share) * at / (1 - at), 4),
                }
                for at, benefit in zip(self.thresholds.tolist(), draws["net_benefit"].T, strict=True)
            ]
        return found


def no_scores() -> Json:
    return {"records": 0, **dict.fromkeys(SCALARS, NOTHING), "roc": [], "calibration": [], "net_benefit": []}


def _evening(cells: Array, noise: Array) -> Array:
    """Weights by label and row that give each label the same say in the AUC, as far as its count is clear."""
    sizes = np.maximum(cells[:, OWN].sum((1, 2)), CLEAR * np.sqrt(noise[:, OWN].sum((1, 2))) + 1)
    weights = np.ones(cells.shape[:2])
    weights[:, [OWN, OTHER]] = (sizes.max() / sizes)[:, None]
    return weights[..., None, None]


def _thresholds(prevalence: float) -> Array:
    """In round steps, to about three times the prevalence."""
    step = next((each for each in (0.001, 0.002, 0.005, 0.01, 0.02) if 19 * each >= 3 * prevalence), 0.05)
    return step * np.arange(1, 20)


def _estimate(draws: Array, clear: bool, least: float = 0.0) -> Json:
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return _interval(draws[0], low, high, clear, least)


def _calibration_error(gaps: Array, clear: bool) -> Json:
    """Noise can only add to a sum of absolute gaps, so its interval comes from the triangle inequality."""
    value, error = np.abs(gaps[0]).sum(), np.quantile(np.abs(gaps[1:] - gaps[0]).sum(1), 0.95)
    return _interval(value, value - error, value + error, clear, 0.0)


def _interval(value: float, low: float, high: float, clear: bool, least: float) -> Json:
    ends = (min(low, value), max(high, value)) if clear else (least, 1)
    value, low, high = (round(float(np.clip(each, least, 1)), 4) for each in (value, *ends))
    return {
        "value": value,
        "low": low,
        "high": high,
        "conclusive": bool(clear and ends[1] - ends[0] <= WIDEST),
    }
