"""How numbers are written for people, on the terminal and in the report."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

TITLES = {
    "auc": "AUC",
    "auprc": "Precision-recall area",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "ece": "Calibration error",
    "brier": "Brier score",
    "c_index": "C-index",
    "r2": "R²",
    "rmse": "Root mean square error",
    "observed": "Risk observed",
    "expected": "Risk predicted",
}


def percent(value: float | None) -> str:
    return "-" if value is None else _short_of_perfect(value, ".1%", ".2%")


def decimal(value: float | None) -> str:
    return "-" if value is None else _short_of_perfect(value, ".3f", ".4f")


def _short_of_perfect(value: float, usual: str, finer: str) -> str:
    """A score under 1 is never rounded up to it."""
    return format(min(value, 0.9999), finer) if 0.9995 <= value < 1 else format(value, _seen(value, usual))


def _seen(share: float, form: str) -> str:
    """`form`, or two significant digits where three places would show 0. Under 1e-6 is rounding error."""
    if form not in (".1%", ".3f") or not 1e-6 <= abs(share) < 0.0005:
        return form
    return f".{1 - _magnitude(share) - 2 * (form == '.1%')}{form[-1]}"


def _magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def headline(final: Mapping[str, Any]) -> list[str]:
    """The scores to lead with. Accuracy says little of a rare outcome, and forgetting of steady labels."""
    if "c_index" in final:
        return ["c_index", "calibration_slope", "observed", "expected"]
    if "r2" in final:
        return ["r2", "rmse", "calibration_slope"]
    names = ["accuracy", "balanced_accuracy", "auc", "ece"]
    if final.get("outcome"):
        names = ["auc", "auprc", "calibration_slope", "sensitivity", "specificity", "ppv"]
    return names + ["forgetting"] * bool(final.get("stopped", True))


def private_headline(scores: Mapping[str, Any]) -> list[str]:
    return [name for name in ("auc", "accuracy", "c_index", "r2") if name in scores]


def titled(name: str) -> str:
    """What a score of `results.json` is called."""
    return TITLES.get(name, name.replace("_", " ").capitalize())


def written(value: float | None, name: str) -> str:
    if name.startswith("calibration") and value is not None:
        return f"{value:z.2f}"
    if name == "rmse" and value is not None:
        return plainly(float(f"{value:.3g}"))
    return decimal(value) if name in ("auc", "auprc", "ece", "brier", "c_index", "r2") else percent(value)


def score(scores: Mapping[str, Any], name: str) -> str:
    return written(scores.get(name), name)


def interval(scores: Mapping[str, Any], name: str) -> str:
    """Empty for a score that has none."""
    ends = scores.get("intervals", {}).get(name)
    return f"({written(ends[0], name)} to {written(ends[1], name)})" if ends else ""


def estimate(given: Mapping[str, float] | Sequence[float], form: str | None = None) -> str:
    """A value with its ends, if it has any. Without a `form`, to as many digits as show the interval."""
    value, low, high = (
        (given[key] for key in ("value", "low", "high")) if isinstance(given, Mapping) else given
    )
    if low is None:
        return format(value, _seen(value, form)) if form else plainly(float(f"{value:.3g}"))
    if form:
        middle, *ends = (format(each, _seen(value, form)) for each in (value, low, high))
    else:
        size = min(high - low, abs(value)) or abs(value) or high - low or 1
        places = 1 - _magnitude(max(size, abs(value) / 1e8))
        digits = _magnitude(value or size) + places + 1
        middle, *ends = (_significant(each, places, digits) for each in (value, low, high))
    return f"{middle} ({' to '.join(end.rstrip('%') for end in ends)})"


def _significant(value: float, places: int, digits: int) -> str:
    """To `places`, but never as 0, and with at most two more than `digits`. Extremes get an exponent."""
    if not value:
        return format(0, f".{places if 0 < places < 6 else 0}f")
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    first = -_magnitude(value)
    return f"{value:,.{max(min(places, first + digits + 1), first, 0)}f}"


def plainly(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,.10g}"


def exact(value: float) -> str:
    """For a budget, which must never be rounded down to look smaller."""
    return f"{value:.12g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(rounds: Sequence[int]) -> str:
    """1, 2, 3, 5 as `1-3, 5`."""
    runs = (
        [round for _, round in run] for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
