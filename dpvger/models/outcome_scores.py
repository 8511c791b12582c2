"""Scores of a time to an event and of a number on real records, with 95% intervals. They are not private."""

import math

import numpy as np

from dpvger.base.files import Array
from dpvger.models.scores import LEAST_PROBABILITY, NEWTON_STEPS, Interval, Json, as_json, bounded
from dpvger.studies.schema import Number, Survival

BANDS = 10


def outcome_scores(outcome: Survival | Number, values: Array, outcomes: Array, detail: bool = True) -> Json:
    """`values` are risks by the horizon, or predictions. A figure is None where the records define none.

    A number is scored on its own scale. With `detail`, `calibration` sets each tenth of the records, by their
    values, against what happened to them.
    """
    values, outcomes = values.astype(float), outcomes.astype(float)
    order = np.argsort(values, kind="stable")
    tenths = np.split(
        order, np.unique(values[order].searchsorted(values[order][:: len(order) // BANDS + 1]))[1:]
    )
    tenths, counts = [each for each in tenths if detail and len(each)], {"records": len(values)}
    if isinstance(outcome, Survival):
        figures, counts["events"] = _of_times(outcome, values, outcomes), int(outcomes[:, 1].sum())
        bands = [(values[it].mean(), risk_by(outcomes[it], outcome.horizon)) for it in tenths]
        expected = {"expected": float(values.mean()) if len(values) else None}
    else:
        scaled, back = (np.log, np.exp) if outcome.scale else (np.array, np.array)
        values, truth, expected = scaled(values.clip(outcome.min, outcome.max)), scaled(outcomes[:, 0]), {}
        figures = _of_numbers(values, truth)
        bands = [(back(values[it].mean()), Interval(*back(_mean(truth[it])).tolist())) for it in tenths]
    plotted = [
        {"predicted": float(predicted), **seen.json(), "records": len(rows)}
        for (predicted, seen), rows in zip(bands, tenths, strict=True)
    ]
    return counts | expected | as_json(figures) | ({"calibration": plotted} if detail else {})


def _mean(values: Array) -> Interval:
    return Interval.normal(values.mean(), values.var() / max(len(values) - 1, 1))


def _of_numbers(values: Array, truth: Array) -> dict[str, Interval | None]:
    """The intercept is the mean error, at a slope of 1."""
    found: dict[str, Interval | None] = dict.fromkeys(
        ("r2", "rmse", "calibration_slope", "calibration_intercept")
    )
    if len(truth) < 2:
        return found
    errors, apart, centred = (truth - values) ** 2, truth - truth.mean(), values - values.mean()
    found["rmse"] = Interval(*map(math.sqrt, _mean(errors).within(0, math.inf)))
    found["calibration_intercept"] = _mean(truth - values)
    if np.ptp(truth):
        left = errors.sum() / (apart @ apart)
        variance = ((errors - left * apart**2) ** 2).sum() / (apart @ apart) ** 2
        found["r2"] = Interval.normal(1 - left, variance).within(-math.inf, 1)
    if np.ptp(values):
        slope = centred @ apart / (centred @ centred)
        variance = (((apart - slope * centred) * centred) ** 2).sum() / (centred @ centred) ** 2
        found["calibration_slope"] = Interval.normal(slope, variance)
    return found


def _of_times(outcome: Survival, risks: Array, outcomes: Array) -> dict[str, Interval | None]:
    """The Brier score weights each known outcome by the inverse of its chance of being known."""
    found: dict[str, Interval | None] = dict.fromkeys(("c_index", "observed", "calibration_slope", "brier"))
    if len(risks) < 2:
        return found
    (times, events), horizon = outcomes.T, float(np.float32(outcome.horizon))
    known, (places, at_risk, ended) = (events == 1) | (times >= horizon), _lives(outcomes)
    censored = np.bincount(places, ~known)
    followed = np.r_[1, (1 - censored / (at_risk - ended).clip(1)).cumprod()][places]
    hazards = np.log(-np.log1p(-risks.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)))
    found["brier"] = _mean(known * (events - risks) ** 2 / followed) if times.max() >= horizon else None
    found["observed"], found["calibration_slope"] = risk_by(outcomes, horizon), _cox(hazards, outcomes)
    return found | {"c_index": c_index(risks, outcomes)}


def _lives(outcomes: Array) -> tuple[Array, Array, Array]:
    """Each record's place among the distinct times; and for each of those, its risk set and its events."""
    places = np.unique(outcomes[:, 0], return_inverse=True)[1]
    return places, np.bincount(places)[::-1].cumsum()[::-1], np.bincount(places, outcomes[:, 1])


def kaplan_meier(outcomes: Array, ats: Array | list[float]) -> list[Interval]:
    """The share without an event at each time. Its interval is Wilson's, at Greenwood's variance.

    After the last record's time, a share above 0 is an upper bound, so its interval starts at 0.
    """
    times, (_, at_risk, events) = np.unique(outcomes[:, 0]), _lives(outcomes)
    shares, found = np.r_[1, (1 - events / at_risk).cumprod()], []
    greenwood = shares**2 * np.r_[0, (events / at_risk / (at_risk - events).clip(1)).cumsum()]
    for at in np.asarray(ats, np.float32):
        place, left = times.searchsorted(at, "right"), int((outcomes[:, 0] >= at).sum())
        own = bounded(float(shares[place]), greenwood[place], left + int(events[:place].sum())) or Interval(
            1, 0, 1
        )
        found.append(own if left else own._replace(low=0.0))
    return found


def risk_by(outcomes: Array, at: float) -> Interval:
    [(value, low, high)] = kaplan_meier(outcomes, [at])
    return Interval(1 - value, 1 - high, 1 - low)


def c_index(risks: Array, outcomes: Array) -> Interval | None:
    """Harrell's: of the pairs in which one's event is known to come first, the share with its risk higher.

    Equal risks count half, and one who is censored at an event's time outlasts it.
    """
    events, ranks = outcomes[:, 1] == 1, np.unique(risks, return_inverse=True)[1]
    turns = np.unique(2 * _lives(outcomes)[0] + ~events, return_inverse=True)[1]
    firsts = events * _outlasted(turns, ranks, np.ones(len(ranks), bool))
    pairs, won = firsts + _outlasted(turns.max(initial=0) - turns, ranks.max(initial=0) - ranks, events)
    if not pairs.sum():
        return None
    value = float(won.sum() / pairs.sum())
    return bounded(
        value, float(((won - value * pairs) ** 2).sum() / (pairs.sum() / 2) ** 2), int(events.sum())
    )


def _outlasted(turns: Array, ranks: Array, counted: Array) -> Array:
    """For each record: how many `counted` ones have a later turn; and of those a lower rank, or half a tie.

    Each pair is met once, at the highest bit in which its turns differ.
    """
    found, size = np.zeros((2, len(turns))), int(ranks.max(initial=0)) + 1
    for bit in range(int(turns.max(initial=0)).bit_length()):
        starts, later = (turns >> bit + 1) * size, (turns >> bit) % 2 == 1
        keys, own, starts = (
            np.sort((starts + ranks)[later & counted]),
            (starts + ranks)[~later],
            starts[~later],
        )
        ends = (
            keys.searchsorted(starts + size),
            (keys.searchsorted(own) + keys.searchsorted(own, "right")) / 2,
        )
        found[:, ~later] += np.array(ends) - keys.searchsorted(starts)
    return found


def _cox(values: Array, outcomes: Array) -> Interval | None:
    """The weight of one term, by Newton's method with Breslow's ties. None if it has no finite solution."""
    (places, _, events), values, weight = _lives(outcomes), values - values.mean(), 0.0
    for _ in range(NEWTON_STEPS):
        odds = np.exp((weight * values).clip(-200, 200))
        total, first, second = (
            np.bincount(places, odds * values**it)[::-1].cumsum()[::-1] for it in range(3)
        )
        if (information := events @ (second / total - (first / total) ** 2)) < 1e-6:
            break
        step = (outcomes[:, 1] @ values - events @ (first / total)) / information
        weight += step / max(abs(step) * values.std(), 1)
        if abs(step) < 1e-5:
            return Interval.normal(weight, 1 / information)
    return None
