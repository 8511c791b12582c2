"""Runs every method on every seed, judges the differences, and shows them as a table and a plot."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dpvger.base.console import show, show_table
from dpvger.base.files import Array
from dpvger.learning.training import hidden_of
from server.compare.fedavg import Hyperparameters, batches_of, split_of, tune
from server.compare.methods import USUAL, Method
from server.compare.rivals import (
    DISCRIMINANT,
    FEDAVG_SUM,
    PRODUCT,
    WITH_SUM,
    WITHOUT_SUM,
    alone,
    own_releases,
    run_seed,
    scored_rows,
    sites_to_train_alone,
    sum_would_help,
    within_retention,
)
from server.core.results import Json
from server.report.figures import counted, titled
from server.report.guarantee import against
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import Workers
from server.simulate.trial import seen_labels
from server.trials import (
    BLUE,
    ERRORS,
    GREY,
    METRICS,
    ORANGE,
    Runs,
    caption,
    intervals,
    label_scores,
    metrics_in,
    over_seeds,
    save,
    written,
)

PLAIN = "DP-FedAvg"
MASKED = "DP-FedAvg, absent labels masked"
_ALONE = {Method.ALONE, Method.RETENTION, Method.OWN_RELEASES}
_VERBS = {"wins": "win", "ties": "tie", "loses": "lose"}
_JOINING = {
    "wins": "Joining PAYS",
    "ties": "Joining makes NO CLEAR DIFFERENCE",
    "loses": "Joining DOES NOT PAY",
}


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
    tuned = {form: settings for form, (settings, _) in tuning.items()}
    sites = sorted({*asked, *sites_to_train_alone(stream, len(scenario.sites), most_alone)})
    seeds = workers.run("Seeds", run_seed, [(*run, tuned, sites, methods, asked, metric) for run in runs])
    private = {PRODUCT, WITH_SUM, WITHOUT_SUM, DISCRIMINANT, *tuned}
    private |= {own_releases(site.name) for site in scenario.sites}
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
) -> dict[str, tuple[Hyperparameters, Json]]:
    """Each form of DP-FedAvg, tuned on this stream's training records."""
    seen = seen_labels(scenario)
    absences = any(batch.labels != seen for batch in batches_of(scenario, stream.arrivals))
    forms = {}
    if Method.FEDAVG in methods:
        split = workers.share(split_of(scenario, stream))
        forms = {PLAIN: (split, False), **({MASKED: (split, True)} if absences else {})}
    if Method.FEDAVG_SUM in methods and sum_would_help(scenario):
        forms[FEDAVG_SUM] = (split_of(scenario, stream, in_sums=True), absences)
    trials = [(*each, hidden_of(stream.study, scenario.classifier), metric) for each in forms.values()]
    return dict(zip(forms, workers.run("Tuning DP-FedAvg", tune, trials), strict=True)) if forms else {}


def _for_site(index: int, runs: Runs, seeds: Sequence[Json], metric: str) -> Json:
    """`joining` is the verdict against the site alone within its retention. Leads are paired by record."""
    names = [site.name for site in runs[0][0].sites]
    forms = (alone, within_retention, own_releases)
    others = {form(name) for form in forms for name in names if name != names[index]}
    methods: Json = {}
    for name in (name for name in seeds[0] if name not in others):
        methods[name] = {metric: with_sampling_error([seed[name]["sites"][index] for seed in seeds])}
        if name != PRODUCT:
            pairs = [seed[PRODUCT]["sites"][index] - seed[name]["sites"][index] for seed in seeds]
            lead = with_sampling_error(pairs)
            methods[name] |= {"lead": {metric: lead}, "verdict": verdict(metric, lead)}
    return {
        "test_records": [int((scored_rows(*run) & (run[1].test_sites == index)).sum()) for run in runs],
        "joining": methods[within_retention(names[index])]["verdict"],
        "methods": methods,
    }


def _judged(name: str, seeds: Sequence[Json], metric: str) -> Json:
    """`lead` is this product's score less the method's, paired by seed."""
    own = intervals([seed[name] for seed in seeds])
    if name == PRODUCT:
        return own
    leads = {key: over_seeds([_less(seed[PRODUCT][key], seed[name][key]) for seed in seeds]) for key in own}
    return {**own, "lead": leads, "verdict": verdict(metric, leads[metric])}


def _less(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours - theirs


def verdict(metric: str, lead: Json) -> str:
    """A win or a loss needs an interval that leaves out zero. An error is better when lower."""
    if lead["margin"] is None:
        return "unjudged"
    if abs(lead["mean"]) <= lead["margin"]:
        return "ties"
    return "wins" if (lead["mean"] > 0) != (metric in ERRORS) else "loses"


def with_sampling_error(seeds: Sequence[Array]) -> Json:
    """One site's test records are few, so their error widens the interval. Each seed is from `resampled`.

    Seeds may share their test records, so more of them do not narrow that part.
    """
    variance = fmean(np.nanvar(each[1:]) if len(each) > 1 else math.nan for each in seeds)
    return over_seeds([None if math.isnan(each[0]) else float(each[0]) for each in seeds], variance)


def publish(results: Json, out: Path) -> None:
    metric, methods = results["metric"], results["methods"]
    metrics = metrics_in(methods[PRODUCT])
    show_table(
        ["Method", "Private", *map(titled, metrics), f"{PRODUCT} on {titled(metric)}"],
        (
            [name, _yes(each), *(written(key, each[key]) for key in metrics), _outcome(metric, each)]
            for name, each in methods.items()
        ),
    )
    show("\n" + "\n".join(remarks(results)))
    rows = [
        ({"method": name, "private": _yes(each), f"{PRODUCT}_on_{metric}": each.get("verdict", "")}, each)
        for name, each in methods.items()
    ]
    for name, site in results.get("sites", {}).items():
        show_table(
            [_heading(name, site), titled(metric), f"{PRODUCT} on {titled(metric)}"],
            (
                [key, written(metric, own[metric]), _outcome(metric, own)]
                for key, own in site["methods"].items()
            ),
        )
        show(f"\n{_answer(name, site, results)}\n")
    save(out / "comparison", results, rows, _plot(results))


def _heading(name: str, site: Json) -> str:
    least, most = min(site["test_records"]), max(site["test_records"])
    return f"On the {'' if least == most else f'{least:,} to '}{counted(most, 'test record')} of {name}"


def _answer(name: str, site: Json, results: Json) -> str:
    metric = results["metric"]
    if site["joining"] == "unjudged":
        cause = (
            "one seed gives no interval. Raise --seeds"
            if len(results["seeds"]) == 1
            else "it has too few test records. Raise data.test_share, or go by the first table"
        )
        return f"Whether joining pays for {name} cannot be told: {cause}."
    lead = written(metric, site["methods"][within_retention(name)]["lead"][metric], "+")
    return (
        f"{_JOINING[site['joining']]} for {name}: {titled(metric)} {lead} against training alone on the "
        "records that its retention lets it hold. These intervals include the error of so few test records."
    )


def _yes(method: Json) -> str:
    return "yes" if method["private"] else "no"


def _outcome(metric: str, method: Json) -> str:
    return f"{method['verdict']}: {written(metric, method['lead'][metric], '+')}" if "lead" in method else ""


def remarks(results: Json) -> list[str]:
    """Losses are listed for every score, not only the one that is judged."""
    seeds = len(results["seeds"])
    lines = [
        f"Means of {seeds} seeds with 95% intervals. A tie is a difference too small for them to tell."
        if seeds > 1
        else "One seed gives no interval and no verdict. Raise --seeds.",
    ]
    methods = results["methods"].keys()
    if methods & {PLAIN, FEDAVG_SUM}:
        tuned_for = titled(results["metric"])
        other = " To tune it for another score, use --metric." * (results["metric"] in METRICS[0])
        lines.append(f"DP-FedAvg was tuned for {tuned_for}.{other}")
    aggregation = results.get("scenario", {}).get("aggregation")
    if aggregation or methods & {WITH_SUM, FEDAVG_SUM}:
        whose = f"The scenario's secure sum, which {PRODUCT} uses," if aggregation else "The secure sum"
        lines.append(f"{whose} is private {against(aggregation['colluders'] if aggregation else 1)}.")
    if PLAIN in methods and MASKED not in methods and results["metric"] in METRICS[0]:
        lines.append("Every batch declares every label, so masking absent labels would change nothing.")
    if skipped := results["sites_not_run_alone"]:
        lines.append(f"{counted(skipped, 'site')} did not train alone. Raise --alone to include them.")
    for name, each in results["methods"].items():
        if lost := [
            titled(key) for key, lead in each.get("lead", {}).items() if verdict(key, lead) == "loses"
        ]:
            lines.append(f"{PRODUCT} LOSES to '{name}' on: {', '.join(lost)}.")
    return lines


def _plot(results: Json) -> Figure:
    """A panel for all test records, and one for those of each site that was asked about."""
    panels = {"": results["methods"]}
    panels |= {_heading(name, site): site["methods"] for name, site in results.get("sites", {}).items()}
    heights = [0.7 + 0.36 * len(methods) for methods in panels.values()]
    figure = Figure(figsize=(9, 0.9 + sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, methods) in zip(column, panels.items(), strict=True):
        _draw(axes, methods, results)
        axes.set_title(title, parse_math=False)
    kinds = {"this product": BLUE, "same budget": ORANGE, "no privacy": GREY}
    marks = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in kinds.values()]
    figure.legend(marks, list(kinds), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['name']}: {caption(results)}", parse_math=False)
    return figure


def _draw(axes: Axes, methods: Json, results: Json) -> None:
    metric = results["metric"]
    for row, (name, each) in enumerate(methods.items()):
        colour = BLUE if name == PRODUCT else ORANGE if results["methods"][name]["private"] else GREY
        if (mean := each[metric]["mean"]) is not None:
            axes.errorbar(mean, row, xerr=each[metric]["margin"], fmt="o", color=colour, capsize=3)
            if name == PRODUCT:
                axes.axvline(mean, color=BLUE, linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(methods)), [name[:45] for name in methods], parse_math=False)
    axes.set_ylim(len(methods) - 0.5, -0.5)
    label_scores(axes.xaxis, metric)
    figures = [
        written(metric, each[metric])
        + (f"  (we {_VERBS[each['verdict']]})" if each.get("verdict") in _VERBS else "")
        for each in methods.values()
    ]
    axes.secondary_yaxis("right").set_yticks(range(len(methods)), figures)
