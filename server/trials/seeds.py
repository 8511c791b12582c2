"""A scenario under several seeds, and what their scores say together."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from scipy.special import stdtrit

from dpvger.base.console import say, working
from server.core.results import Json
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream, load_stream

METRICS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "ece": "Calibration error",
}


def reseeded(scenario: Scenario, path: Path, seeds: int) -> list[tuple[Scenario, Stream]]:
    """Seeds count up from the scenario's own."""
    scenarios = [scenario.model_copy(update={"seed": scenario.seed + step}) for step in range(seeds)]
    with working("Reading the data"):
        runs = [(each, load_stream(each, path)) for each in scenarios]
    for note in runs[0][1].notes:
        say(note)
    return runs


def interval(values: Sequence[float | None]) -> Json:
    """The mean, and the half-width of its 95% interval by Student's t. One value gives no interval."""
    known = [value for value in values if value is not None]
    margin = None
    if len(known) > 1:
        margin = float(stdtrit(len(known) - 1, 0.975)) * statistics.stdev(known) / math.sqrt(len(known))
    return {"mean": statistics.fmean(known) if known else None, "margin": margin, "runs": list(values)}


def intervals(runs: Sequence[Json]) -> Json:
    return {metric: interval([scores[metric] for scores in runs]) for metric in METRICS}


def written(metric: str, figure: Json, sign: str = "") -> str:
    """An interval as text: accuracies in per cent, the others as fractions."""
    if figure["mean"] is None:
        return "-"
    scale, digits, unit = (100, 1, "%") if "accuracy" in metric else (1, 3, "")
    margin = "" if figure["margin"] is None else f" ± {figure['margin'] * scale:.{digits}f}"
    return f"{figure['mean'] * scale:{sign}.{digits}f}{margin}{unit}"


def caption(results: Json) -> str:
    seeds = len(results["seeds"])
    return f"{seeds} seeds, 95% intervals" if seeds > 1 else "1 seed, so no intervals"
