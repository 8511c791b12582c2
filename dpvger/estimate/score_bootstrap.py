"""From noisy histograms of a model's predictions to its scores, for each kind of outcome.

Intervals come from a parametric bootstrap of both the noise and the sampling of records.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri, softmax

from dpvger.base.files import Array
from dpvger.models.families import Numbers
from dpvger.models.scores import Interval, Json
from dpvger.studies.evaluation import CUT, MOMENT_WEIGHTS, OTHER, OWN, RIGHT, WRONG, Binning
from dpvger.studies.schema import Number, Survival
from dpvger.studies.study import Study

Measures = dict[str, Array]
"""Scores for many draws of the counts at once. The first axis runs over draws."""
POINTS = 10  # To a cell.
REACH = 3.0  # In spreads from the centre. A cell beyond it is expected to hold only noise.
TAIL = 4.0  # How far the points of a cell with no end go.
STEPS = 8
DRAWS = 400
CHUNK_VALUES = 1 << 20
SLOPE_ERROR = 0.3  # How far, relatively, the slope within a bin may be from the fitted curve's.
CUT_OFF = np.array([0, 0.02, 0.015, 0.04])  # What a number's cells may lose, a record, in limits over CUT.
CLEAR = 3.0  # A count of fewer deviations of its noise is too weak to divide by.
WIDEST = 0.3  # An interval any wider says nothing of use.
MOST_SLOPE = 4.0
SCALARS = ("accuracy", "auc", "brier", "ece", "prevalence", "calibration_slope")
NOTHING: Json = {"value": None, "low": None, "high": None, "conclusive": False}
FALSE_RATES = np.array([0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])


class Smoother:
    """From noisy histograms of scores, such as of negatives and of positives, to smooth distributions.

    Each cell keeps its noisy count, below zero too, so that the noise cancels. A binormal curve, fitted to
    all cells, only says how a count is spread within its cell. Without it, few bins make the AUC too low.

    `probabilities` holds the probability at each point, by model, cell and point.
    `binned` marks, by model and cell, which of the `bins` of about equal use a cell is a part of.
    """

    def __init__(self, binnings: Sequence[Binning], bins: int) -> None:
        centre, spread = np.array([(each.centre, each.spread) for each in binnings]).T[..., None]
        edges = (logit([each.edges(bins).clip(1e-15, 1 - 1e-15) for each in binnings]) - centre) / spread
        edges = np.pad(edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        low, high = edges[:, :-1], edges[:, 1:]
        self.within_reach = (low < REACH) & (high > -REACH)
        low, high = np.maximum(low, high.clip(max=0) - TAIL), np.minimum(high, low.clip(min=0) + TAIL)
        self._points = low[..., None] + (high - low)[..., None] * (np.arange(POINTS) + 0.5) / POINTS
        self.probabilities = expit(centre[..., None] + spread[..., None] * self._points)
        bin_of = np.searchsorted(ndtri(np.arange(1, bins) / bins), (low + high) / 2)
        self.binned = bin_of[..., None] == np.arange(bin_of.max() + 1)

    def masses(self, counts: Array, steepness: Array) -> Array:
        """`counts` runs over draws, histograms, models and cells; the result over points too.

        The curve is fitted by expectation and maximisation. Each draw's `steepness` then scales the distance
        between its means.
        """
        weights = counts * self.within_reach
        sizes = weights.sum((2, 3)).clip(min=1)
        means, variance = np.zeros(sizes.shape), np.ones(len(sizes))
        for _ in range(STEPS):
            spread = weights[..., None] * self._within(means, variance)
            first, second = (np.tensordot(spread, self._points**power, 3) for power in (1, 2))
            means = (first / sizes).clip(-REACH, REACH)
            variance = ((second - sizes * means**2).sum(1) / sizes.sum(1)).clip(0.1, 4)
        middle = means.mean(1, keepdims=True)
        return counts[..., None] * self._within(middle + steepness[:, None] * (means - middle), variance)

    def _within(self, means: Array, variance: Array) -> Array:
        offsets = self._points - means[..., None, None, None]
        shares: Array = softmax(offsets**2 / (-2 * variance[:, None, None, None, None]), -1)
        return shares


def _ratio(part: Array, whole: Array) -> Array:
    """Noise can take a count below 1, where it would turn a share's sign."""
    share: Array = part / whole.clip(min=1)
    return share


def _ranking(smoother: Smoother, masses: Array) -> Measures:
    """The AUC of all models' predictions together, and the rate of true positives at each of FALSE_RATES."""
    order = np.argsort(-smoother.probabilities, axis=None)
    flat = masses.reshape(len(masses), 2, -1)[..., order]
    shares = _ratio(flat, flat.sum(2, keepdims=True))
    false, true = shares.cumsum(2).swapaxes(0, 1)
    roc = [np.interp(FALSE_RATES, np.maximum.accumulate(x), y) for x, y in zip(false, true, strict=True)]
    return {"auc": (shares[:, 0] * (true - shares[:, 1] / 2)).sum(1), "roc": np.array(roc)}


def _of_two_labels(smoother: Smoother, masses: Array, cuts: Array, thresholds: Array) -> Measures:
    """`cuts` holds, for each model, the probability over which it predicts the outcome."""
    risks, negatives, positives = smoother.probabilities, masses[:, 0], masses[:, 1]
    both, called = negatives + positives, risks > cuts[:, None, None]
    records, cases = both.sum((1, 2, 3)), positives.sum((1, 2, 3))
    right = np.tensordot(positives, called, 3) + np.tensordot(negatives, ~called, 3)
    squares = np.tensordot(positives, (1 - risks) ** 2, 3) + np.tensordot(negatives, risks**2, 3)
    treated = risks[..., None] >= thresholds
    harm = np.tensordot(negatives, treated, 3) * thresholds / (1 - thresholds)
    sizes, expected, observed = (
        np.tensordot(it.sum(3), smoother.binned, 2) for it in (both, both * risks, positives)
    )
    return {
        "accuracy": _ratio(right, records),
        "brier": _ratio(squares, records),
        "prevalence": _ratio(cases, records),
        "net_benefit": _ratio(np.tensordot(positives, treated, 3) - harm, records[:, None]),
        "calibration_slope": _slope(logit(risks.ravel()), *masses.reshape(len(masses), 2, -1).swapaxes(0, 1)),
        **_calibration(sizes, expected, observed),
    }


def _slope(odds: Array, negatives: Array, positives: Array) -> Array:
    """Of each draw's logistic regression on the log `odds`, by damped Newton steps from the model's own."""
    terms, weights = np.c_[odds, np.ones(len(odds))], np.tile([1.0, 0.0], (len(negatives), 1))
    for _ in range(2 * STEPS):
        risks, both = expit(weights @ terms.T), negatives + positives
        curvature = terms.T * (both.clip(0) * risks * (1 - risks))[:, None] @ terms + 1e-6 * np.eye(2)
        step = np.linalg.solve(curvature, ((positives - both * risks) @ terms)[..., None])[..., 0]
        weights += step / np.maximum(np.abs(step[:, :1]) * 2, 1).clip(np.abs(step[:, 1:]) / 2)
    return weights[:, 0]


def _of_many_labels(wrong: Array, right: Array, middles: Array) -> Measures:
    """The counts run over draws, models and bins of confidence; `middles` over the last two."""
    both = wrong + right
    return {
        "accuracy": _ratio(right.sum((1, 2)), both.sum((1, 2))),
        **_calibration(both.sum(1), (both * middles).sum(1), right.sum(1)),
    }


def _calibration(sizes: Array, expected: Array, observed: Array) -> Measures:
    return {
        "sizes": sizes,
        "forecast": _ratio(expected, sizes),
        "observed": _ratio(observed, sizes),
        "gaps": _ratio(observed - expected, sizes.sum(1, keepdims=True)),
    }


class Tally(NamedTuple):
    """One model's noisy `cells` by label, row and bin, and the `variance` of the noise in a label's cells."""

    binning: Binning
    cells: Array
    variance: Array


class Bootstrap(ABC):
    """`draws` holds each measure: first from the counts as they came, and then from DRAWS others.

    `clarity` has, for each score that ranks models, the leading one first, how many deviations of its noise
    the count is that it divides by. `NONE` is what results.json has where nothing was scored.
    """

    NONE: ClassVar[Json]
    records: float
    clarity: dict[str, float]

    def __init__(self, study: Study, tallies: Iterable[Tally]) -> None:
        self._study, by_model = study, defaultdict(list)
        for each in tallies:
            by_model[each.binning].append(each)
        self._binnings, groups = list(by_model), by_model.values()
        cells = np.stack([sum(it.cells for it in own) for own in groups], 2)  # By label, row, model and bin.
        noise = np.stack([sum(it.variance for it in own) for own in groups], 1)[:, None, :, None] + 0 * cells
        self._bins = cells.shape[3] - 1
        variance = noise + cells.clip(min=0) + 0.5 * (noise > 0) / len(groups)  # None is known to be empty.
        self.draws = self._drawn(*self._counts(cells, noise, variance))

    @abstractmethod
    def _counts(self, cells: Array, noise: Array, variance: Array) -> tuple[Array, Array]:
        """What to draw around, by row, model and bin, and with what variance."""

    @abstractmethod
    def _measured(self, counts: Array, steepness: Array) -> Measures: ...

    @abstractmethod
    def scores(self) -> Json:
        """As results.json has them."""

    def _drawn(self, counts: Array, variance: Array) -> Measures:
        random, parts = np.random.default_rng(0), []
        step = max(CHUNK_VALUES // (counts.size * POINTS), 1)
        for start in range(0, DRAWS + 1, step):
            moved = np.arange(start, min(start + step, DRAWS + 1)).clip(max=1)
            errors = random.normal(size=(len(moved), *counts.shape)) * np.sqrt(variance)
            steepness = 1 + SLOPE_ERROR * random.normal(size=len(moved)) * moved
            parts.append(self._measured(counts + errors * moved[:, None, None, None], steepness))
        return {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}

    def _smoothing(self, counts: Array, noise: Array) -> None:
        """A cell far beyond the usual scores is left out of the ranking unless it holds more than noise."""
        self._smoother = Smoother(self._binnings, self._bins)
        beyond = ~self._smoother.within_reach
        filled = (counts * beyond).sum((1, 2)) > CLEAR * np.sqrt((noise * beyond).sum((1, 2)))
        self._ranked = (~beyond | filled.any())[..., None]

    def _curve(self) -> list[Json]:
        """The calibration of those bins that clearly hold records."""
        sizes, forecasts, observed = (self.draws[key].T for key in ("sizes", "forecast", "observed"))
        return [
            {"forecast": round(float(forecast[0].clip(0, 1)), 4), "observed": _estimate(own, True)}
            for size, forecast, own in zip(sizes, forecasts, observed, strict=True)
            if size[0] > CLEAR * size.std()
        ]


def _clarity(counts: Array, noise: Array) -> float:
    return float(counts.sum() / np.sqrt(noise.sum() + 1))


class OfClasses(Bootstrap):
    NONE: ClassVar[Json] = {
        **dict.fromkeys(SCALARS, NOTHING),
        "roc": [],
        "calibration": [],
        "net_benefit": [],
    }

    def _counts(self, cells: Array, noise: Array, variance: Array) -> tuple[Array, Array]:
        self._two = cells.shape[1] == 1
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
        rarer = min(map(_clarity, counts[:2], noise[:2]))
        self.clarity = {"auc": rarer, "accuracy": _clarity(counts[-2:], noise[-2:])}
        self.thresholds = _thresholds(counts[1].sum() / max(self.records, 1))
        self._smoothing(counts[:2], noise[:2])
        return counts, variance

    def _measured(self, counts: Array, steepness: Array) -> Measures:
        masses = self._smoother.masses(counts[:, :2], steepness)
        if self._two:
            cuts = np.array([each.cut for each in self._binnings])
            own = _of_two_labels(self._smoother, masses, cuts, self.thresholds)
        else:
            edges = np.array([each.confidence_edges(self._bins) for each in self._binnings])
            own = _of_many_labels(counts[:, 2], counts[:, 3], (edges[:, 1:] + edges[:, :-1]) / 2)
        return _ranking(self._smoother, masses * self._ranked) | own

    def scores(self) -> Json:
        draws, (both, clear) = self.draws, (each >= CLEAR for each in self.clarity.values())
        found: Json = self.NONE | {"auc": _estimate(draws["auc"], both), "calibration": self._curve()}
        for key in draws.keys() & {"accuracy", "brier", "prevalence"}:
            found[key] = _estimate(draws[key], clear)
        found["ece"] = _calibration_error(draws["gaps"], clear)
        if self._two and both:
            found["calibration_slope"] = _estimate(draws["calibration_slope"], both, -MOST_SLOPE, MOST_SLOPE)
        if found["auc"]["conclusive"]:
            rates = zip(FALSE_RATES.tolist(), draws["roc"].T, strict=True)
            found["roc"] = [{"false": rate, "true": _estimate(true, both)} for rate, true in rates]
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


class OfTimes(Bootstrap):
    """Harrell's C-index sets each period's events against all later rows.

    The order within a period is unknown. Its pairs lie a third of its records apart on average, and are taken
    to be concordant in proportion to that distance, as those with the later rows are.
    """

    NONE: ClassVar[Json] = {**dict.fromkeys(("c_index", "observed", "expected"), NOTHING), "calibration": []}

    def _counts(self, cells: Array, noise: Array, variance: Array) -> tuple[Array, Array]:
        rarer = min(_clarity(cells[0, rows], noise[0, rows]) for rows in (slice(1, None, 2), slice(None)))
        self.records, self.clarity = float(cells.sum()), {"c_index": rarer}
        self._smoothing(cells[0], noise[0])
        return cells[0], variance[0]

    def _measured(self, counts: Array, steepness: Array) -> Measures:
        masses, risks = self._smoother.masses(counts, steepness), self._smoother.probabilities
        rising = (masses * self._ranked).reshape(*counts.shape[:2], -1)[..., np.argsort(risks, axis=None)]
        events, later = rising[:, 1::2], _onwards(rising)[:, 2::2]
        own, rest = events.sum(2), later.sum(2)
        lead = (events * (later.cumsum(2) - later / 2 - rest[..., None] / 2)).sum(2)
        within = _ratio(own**2, 3 * rest.clip(0) * (own + rest)).clip(max=1) * steepness[:, None]
        binned = self._smoother.binned
        tables, expected = (np.tensordot(it.sum(4), binned, 2) for it in (masses, masses * risks))
        sizes, records = tables.sum(1), counts.sum((1, 2, 3))
        return {
            "c_index": 0.5 + _ratio((lead * (1 + within)).sum(1), (own * (rest + own / 2)).sum(1)),
            "risk": _risk(tables.sum(2)),
            "expected": _ratio(expected.sum((1, 2)), records),
            "sizes": sizes,
            "forecast": _ratio(expected.sum(1), sizes),
            "observed": _risk(tables),
        }

    def scores(self) -> Json:
        clear, names = self.clarity["c_index"] >= CLEAR, {"observed": "risk"}
        found = {key: _estimate(self.draws[names.get(key, key)], clear) for key in list(self.NONE)[:3]}
        return found | {"calibration": self._curve()}


def _onwards(tables: Array) -> Array:
    """Each row with all later ones."""
    return tables[:, ::-1].cumsum(1)[:, ::-1]


def _risk(tables: Array) -> Array:
    """By the horizon, from life tables whose rows are on the second axis."""
    risk: Array = 1 - (1 - _ratio(tables[:, 1::2], _onwards(tables)[:, 1::2]).clip(-1, 1)).prod(1)
    return risk


class OfNumbers(Bootstrap):
    """What was cut off counts as far as it stands out from its noise. The rest widens the interval."""

    NONE: ClassVar[Json] = dict.fromkeys(("r2", "rmse"), NOTHING)

    def _counts(self, cells: Array, noise: Array, variance: Array) -> tuple[Array, Array]:
        limits = np.stack([each.limits() for each in self._binnings], 1)
        scales = limits / np.where(MOMENT_WEIGHTS, MOMENT_WEIGHTS, np.inf)[:, None]
        (near, far), (near_noise, far_noise) = cells[0] * scales, noise[0] * scales**2
        self.records, self.clarity = near[:, 0].sum(), {"r2": _clarity(near[:, 0], near_noise[:, 0])}
        sizes, usual = near[:, :1].clip(min=1), limits[0] / CUT
        expected = (CUT_OFF * sizes * usual).sum(0) ** 2
        kept = expected / (expected + far_noise.sum(0) + 1e-30)
        unknown = (1 - kept) ** 2 * expected
        self._unseen = np.sqrt(unknown[-1]) / SLOPE_ERROR  # Squares that were cut off can only add.
        doubt = kept**2 * far_noise + unknown * [1, 1, 1, 0] * sizes / sizes.sum()
        sampling = sizes * usual**2 + (kept * np.abs(far)).clip(max=sizes) * limits[0]
        return (near + kept * far)[None], (near_noise + doubt + sampling)[None]

    def _measured(self, counts: Array, steepness: Array) -> Measures:
        sizes, gaps, gains, squares = np.moveaxis(counts[:, 0], 2, 0)
        centres, records = np.clip([each.centre for each in self._binnings], 0, 1), sizes.sum(1)
        shifts = centres - _ratio((gaps + sizes * centres).sum(1), records)[:, None]
        explained = (gains + shifts * (2 * gaps + sizes * shifts)).sum(1)
        errors = (squares.sum(1) + self._unseen * np.abs(steepness - 1)).clip(0)
        return {"r2": explained / (explained + errors).clip(1e-12), "rmse": np.sqrt(_ratio(errors, records))}

    def scores(self) -> Json:
        outcome = self._study.data.outcome
        assert isinstance(outcome, Number)
        clear, span = self.clarity["r2"] >= CLEAR, Numbers(outcome).range
        r2, rmse = _estimate(self.draws["r2"], clear, -1), _estimate(self.draws["rmse"], clear)
        scaled = {key: float(f"{rmse[key] * span:.4g}") for key in Interval._fields}
        return {"r2": r2, "rmse": scaled | {"conclusive": r2["conclusive"]}}


def kind_of(study: Study) -> type[Bootstrap]:
    outcome = study.data.outcome
    return OfTimes if isinstance(outcome, Survival) else OfNumbers if outcome else OfClasses


def _evening(cells: Array, noise: Array) -> Array:
    """Weights by label and row, so that labels count alike in the AUC as far as its count is clear."""
    sizes = np.maximum(cells[:, OWN].sum((1, 2)), CLEAR * np.sqrt(noise[:, OWN].sum((1, 2))) + 1)
    weights = np.ones(cells.shape[:2])
    weights[:, [OWN, OTHER]] = (sizes.max() / sizes)[:, None]
    return weights[..., None, None]


def _thresholds(prevalence: float) -> Array:
    """In round steps, to about three times the prevalence."""
    step = next((each for each in (0.001, 0.002, 0.005, 0.01, 0.02) if 19 * each >= 3 * prevalence), 0.05)
    return step * np.arange(1, 20)


def _estimate(draws: Array, clear: bool, least: float = 0.0, most: float = 1.0) -> Json:
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return _json(Interval(draws[0], min(low, draws[0]), max(high, draws[0])), clear, least, most)


def _calibration_error(gaps: Array, clear: bool) -> Json:
    """Noise can only add to a sum of absolute gaps, so its interval comes from the triangle inequality."""
    value, error = np.abs(gaps[0]).sum(), np.quantile(np.abs(gaps[1:] - gaps[0]).sum(1), 0.95)
    return _json(Interval(value, value - error, value + error), clear)


def _json(found: Interval, clear: bool, least: float = 0.0, most: float = 1.0) -> Json:
    shown = (found if clear else Interval(found.value, least, most)).within(least, most).json()
    conclusive = bool(clear and found.high - found.low <= WIDEST * most)
    return {key: round(each, 4) for key, each in shown.items()} | {"conclusive": conclusive}
