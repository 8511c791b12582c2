"""Runs the scenario at each value of each sweep, and shows what each step buys."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpvger.base.console import show, show_table
from dpvger.base.yaml_file import validated
from dpvger.studies.study import Study
from server.core.results import Json
from server.report.guarantee import SEVERAL_SITES, assumptions
from server.scenarios.gatherings import summing_sites
from server.scenarios.noise_forecast import too_noisy, totals_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.scenarios.variants import SWEEPS, dealt_again
from server.trials.output import BLUE, ORANGE, label_scores, save
from server.trials.product import final_scores
from server.trials.seeds import METRICS, caption, interval, intervals, written
from server.trials.workers import Workers


def run_point(scenario: Scenario, stream: Stream, deals: bool) -> Json:
    stream = dealt_again(scenario, stream) if deals else stream
    if scenario.encoder.kind != stream.study.encoder.kind:
        keys = dict(stream.study) | {"encoder": scenario.encoder}
        stream = replace(stream, study=validated(Study, keys, f"--encoders {scenario.encoder.kind}"))
    drowning = list(too_noisy(scenario, stream.study, totals_of(scenario, stream)))
    return {**final_scores(scenario, stream), "drowning": drowning}


def plan(
    runs: Sequence[tuple[Scenario, Stream]], sweeps: dict[str, list[Any]], metric: str, workers: Workers
) -> Json:
    """Each sweep changes one thing in the scenario. `runs` holds the scenario under each seed."""
    shared = [(scenario, workers.share(stream)) for scenario, stream in runs]
    trials = [
        (SWEEPS[key].vary(scenario, value, max(values)), stream, SWEEPS[key].deals)
        for key, values in sweeps.items()
        for value in values
        for scenario, stream in shared
    ]
    scores = iter(workers.run("Runs", run_point, trials))
    return {
        "name": runs[0][0].name,
        "metric": metric,
        "seeds": [scenario.seed for scenario, _ in runs],
        "sweeps": {
            key: [_point(value, [next(scores) for _ in runs]) for value in values]
            for key, values in sweeps.items()
        },
        "scenario": runs[0][0].model_dump(mode="json", exclude_none=True),
    }


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _point(value: float | str, seeds: Sequence[Json]) -> Json:
    return {"value": value, **intervals(seeds), "drowning": seeds[0]["drowning"]}


def publish(results: Json, out: Path) -> None:
    metric, rows = results["metric"], []
    for key, points in results["sweeps"].items():
        show_table(
            [SWEEPS[key].title, *METRICS.values(), f"Gain in {METRICS[metric]}", "Labels that drown"],
            (
                [
                    _text(point["value"]),
                    *(written(each, point[each]) for each in METRICS),
                    _gain(metric, before, point),
                    len(point["drowning"]),
                ]
                for before, point in zip([None, *points], points, strict=False)
            ),
        )
        rows += [({"sweep": key, "value": _text(point["value"])}, point) for point in points]
    show(f"\n{caption(results)}. Gains are row on row.")
    save(out / "plan", results, rows, _plot(results))


def show_assumptions(scenario: Scenario, sweeps: dict[str, list[Any]]) -> None:
    """For the most sites and the fewest colluders that a secure sum was tried with."""
    tried = [
        SWEEPS[key].vary(scenario, value, max(values)) for key, values in sweeps.items() for value in values
    ]
    if summed := [(each, each.aggregation.colluders) for each in tried or [scenario] if each.aggregation]:
        widest, colluders = max(summed, key=lambda pair: (len(summing_sites(pair[0])), -pair[1]))
        if budgets := [widest.policy(site).privacy.model_dump() for site in summing_sites(widest)]:
            show(f"\nWith a secure sum and colluders: {colluders}, a site's budget holds on these terms.")
            for text in (*assumptions(colluders, budgets), SEVERAL_SITES):
                show(f"  - {text}")


def _gain(metric: str, before: Json | None, point: Json) -> str:
    if before is None:
        return ""
    pairs = zip(before[metric]["runs"], point[metric]["runs"], strict=True)
    return written(metric, interval([new - old for old, new in pairs if None not in (old, new)]), "+")


def _plot(results: Json) -> Figure:
    metric, sweeps = results["metric"], results["sweeps"]
    figure = Figure(figsize=(2.5 + 3 * len(sweeps), 3.6), layout="constrained")
    panels = figure.subplots(1, len(sweeps), sharey=True, squeeze=False)[0]
    for axes, (key, points) in zip(panels, sweeps.items(), strict=True):
        scored = [point for point in points if point[metric]["mean"] is not None]
        values, means = [point["value"] for point in scored], [point[metric]["mean"] for point in scored]
        margins = [point[metric]["margin"] or 0 for point in scored]
        axes.errorbar(
            values, means, margins, marker="o", ls="" if key == "encoders" else "-", color=BLUE, capsize=3
        )
        if marked := [(point["value"], point[metric]["mean"]) for point in scored if point["drowning"]]:
            axes.plot(*zip(*marked, strict=True), "X", color=ORANGE, ms=10, zorder=3, label="a label drowns")
            axes.legend(loc="lower center")
        if key == "encoders":
            axes.margins(x=0.3)
        else:
            axes.set_xscale("log")
            axes.set_xticks(values, list(map(_text, values)))
        axes.minorticks_off()
        axes.set_xlabel(SWEEPS[key].title)
        label_scores(axes.yaxis, metric)
        axes.label_outer()
    figure.suptitle(f"{results['name']}: {caption(results)}", parse_math=False)
    return figure
