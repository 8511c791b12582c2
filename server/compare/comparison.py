"""Tunes the baselines, runs every method on every seed, and judges the differences."""

from collections.abc import Collection, Sequence

from dpvger.learning.training import hidden_of
from server.compare import rivals
from server.compare.fedavg import Knobs
from server.compare.joining import with_sampling_error
from server.compare.methods import USUAL, Method
from server.compare.rivals import FEDAVG_SUM, PRODUCT, run_seed, sites_to_train_alone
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
_ALONE = {Method.ALONE, Method.RETENTION, Method.OWN_RELEASES}

Runs = Sequence[tuple[Scenario, Stream]]


def compare(
    runs: Runs,
    metric: str,
    most_alone: int,
    workers: Workers,
    methods: Collection[Method] = USUAL,
    asked: Sequence[int] = (),
) -> Json:
    """`runs` holds the scenario under each seed. `asked` are the sites to score on their own test records."""
    scenario, stream = runs[0]
    tuning = _tuned(scenario, stream, methods, metric, workers)
    tuned = {form: knobs for form, (knobs, _) in tuning.items()}
    sites = sorted({*asked, *sites_to_train_alone(stream, len(scenario.sites), most_alone)})
    seeds = workers.run("Seeds", run_seed, [(*run, tuned, sites, methods, asked, metric) for run in runs])
    private = {PRODUCT, rivals.WITH_SUM, rivals.WITHOUT_SUM, rivals.DISCRIMINANT, *tuned}
    private |= {rivals.own_releases(site.name) for site in scenario.sites}
    return {
        "name": scenario.name,
        "metric": metric,
        "seeds": [each.seed for each, _ in runs],
        "methods": {name: {"private": name in private, **_judged(name, seeds, metric)} for name in seeds[0]},
        "sites": {scenario.sites[index].name: _for_site(index, runs, seeds, metric) for index in asked},
        "sites_not_run_alone": len(scenario.sites) - len(sites) if _ALONE & set(methods) else 0,
        "tuning": {form: record for form, (_, record) in tuning.items()},
        "scenario": scenario.model_dump(mode="json", exclude_none=True),
    }


def _tuned(
    scenario: Scenario, stream: Stream, methods: Collection[Method], metric: str, workers: Workers
) -> dict[str, tuple[Knobs, Json]]:
    """Each form of DP-FedAvg, tuned on this stream's training records."""
    seen = seen_labels(scenario)
    absences = any(batch.labels != seen for batch in batches_of(scenario, stream.arrivals))
    forms = {}
    if Method.FEDAVG in methods:
        split = workers.share(split_of(scenario, stream))
        forms = {PLAIN: (split, False), **({MASKED: (split, True)} if absences else {})}
    if Method.FEDAVG_SUM in methods and rivals.sum_would_help(scenario):
        forms[FEDAVG_SUM] = (split_of(scenario, stream, in_sums=True), absences)
    trials = [(*each, hidden_of(stream.study, scenario.classifier), metric) for each in forms.values()]
    return dict(zip(forms, workers.run("Tuning DP-FedAvg", tune, trials), strict=True)) if forms else {}


def _for_site(index: int, runs: Runs, seeds: Sequence[Json], metric: str) -> Json:
    """`joining` is the verdict against the site alone within its retention. Leads are paired by record."""
    names = [site.name for site in runs[0][0].sites]
    forms = (rivals.alone, rivals.within_retention, rivals.own_releases)
    others = {form(name) for form in forms for name in names if name != names[index]}
    methods: Json = {}
    for name in (name for name in seeds[0] if name not in others):
        methods[name] = {metric: with_sampling_error([seed[name]["sites"][index] for seed in seeds])}
        if name != PRODUCT:
            pairs = [seed[PRODUCT]["sites"][index] - seed[name]["sites"][index] for seed in seeds]
            lead = with_sampling_error(pairs)
            methods[name] |= {"lead": {metric: lead}, "verdict": verdict(metric, lead)}
    return {
        "test_records": [
            int((rivals.scored_rows(*run) & (run[1].test_sites == index)).sum()) for run in runs
        ],
        "joining": methods[rivals.within_retention(names[index])]["verdict"],
        "methods": methods,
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
