"""Tunes the baselines, runs every method on every seed, and judges the differences."""

from collections.abc import Sequence

from dpvger.learning.training import hidden_of
from server.compare.rivals import DISCRIMINANT, PRODUCT, run_seed, sites_to_train_alone
from server.compare.tuning import split_of, tune
from server.core.results import Json
from server.scenarios.batches import batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.trials.product import seen_labels
from server.trials.seeds import METRICS, interval, intervals
from server.trials.workers import Workers

PLAIN = "DP-FedAvg"
MASKED = "DP-FedAvg, absent labels masked"


def compare(runs: Sequence[tuple[Scenario, Stream]], metric: str, most_alone: int, workers: Workers) -> Json:
    """`runs` holds the scenario under each seed. The first one's training records are used for tuning."""
    scenario, stream = runs[0]
    seen = seen_labels(scenario)
    absences = any(batch.labels != seen for batch in batches_of(scenario, stream.arrivals))
    forms = [PLAIN, MASKED] if absences else [PLAIN]
    split = workers.share(split_of(scenario, stream))
    hidden = hidden_of(stream.study, scenario.classifier)
    found = workers.run("Tuning DP-FedAvg", tune, [(split, form == MASKED, hidden, metric) for form in forms])
    tuned = {form: knobs for form, (knobs, _) in zip(forms, found, strict=True)}
    sites = sites_to_train_alone(stream, len(scenario.sites), most_alone)
    seeds = workers.run("Seeds", run_seed, [(*run, tuned, sites) for run in runs])
    return {
        "name": scenario.name,
        "metric": metric,
        "seeds": [each.seed for each, _ in runs],
        "methods": {
            name: {"private": name in (PRODUCT, DISCRIMINANT, *forms), **_judged(name, seeds, metric)}
            for name in seeds[0]
        },
        "sites_not_run_alone": len(scenario.sites) - len(sites),
        "tuning": {form: record for form, (_, record) in zip(forms, found, strict=True)},
        "scenario": scenario.model_dump(mode="json", exclude_none=True),
    }


def _judged(name: str, seeds: Sequence[Json], metric: str) -> Json:
    """`lead` is this product's score less the method's, paired by seed."""
    own = intervals([seed[name] for seed in seeds])
    if name == PRODUCT:
        return own
    leads = {key: interval([_less(seed[PRODUCT][key], seed[name][key]) for seed in seeds]) for key in METRICS}
    return {**own, "lead": leads, "verdict": verdict(metric, leads[metric])}


def _less(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours - theirs


def verdict(metric: str, lead: Json) -> str:
    """A win or a loss needs an interval that leaves out zero. Calibration error is better when lower."""
    if lead["margin"] is None:
        return "unjudged"
    if abs(lead["mean"]) <= lead["margin"]:
        return "ties"
    return "wins" if (lead["mean"] > 0) != (metric == "ece") else "loses"
