"""Reads the planner's sweeps, runs the scenario at each of their values, and shows what each step buys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dpvger.base.console import show, show_table
from dpvger.base.yaml_file import validated
from dpvger.data.source import find_source, study_of
from dpvger.errors import InputError, suggest
from dpvger.measure.gaussian import MAX_NOISE_RATIO
from dpvger.privacy.budget import Budget
from dpvger.studies.study import Study
from server.core.results import Json
from server.report.figures import ranges, titled
from server.report.guarantee import SEVERAL_SITES, assumptions, share_terms
from server.scenarios.arrivals import assign
from server.scenarios.noise_forecast import interval_widths, noise_ratios, too_noisy, totals_of, warning
from server.scenarios.scenario import (
    MAX_SITES,
    Scenario,
    summing_sites,
    with_encoder,
    with_epsilon,
    with_release_every,
    with_sites,
    with_sum,
)
from server.scenarios.sources import Stream
from server.simulate.backend import Workers
from server.simulate.trial import final_scores
from server.trials import (
    BLUE,
    ORANGE,
    Runs,
    caption,
    intervals,
    label_scores,
    metrics_in,
    over_rounds,
    over_seeds,
    save,
    scores_by_round,
    written,
)

INTERVAL = "For a flag that half of the patients have, expect the odds ratio to within a factor of"
DEFAULT_EPSILONS = "0.1,0.3,1,3"


@dataclass(frozen=True)
class Sweep:
    """`vary` takes the scenario, a value, and the sweep's largest value. New sites need a new split.

    A sweep of `schedules` scores every round, and also runs the default schedule, as the value None.
    """

    title: str
    vary: Callable[[Scenario, Any, Any], Scenario]
    splits_again: bool = False
    schedules: bool = False


SWEEPS = {
    "epsilon": Sweep("Epsilon", lambda scenario, value, _: with_epsilon(scenario, value)),
    "encoders": Sweep("Encoder", lambda scenario, value, _: with_encoder(scenario, value)),
    "release_every": Sweep(
        "Rounds between releases",
        lambda scenario, value, _: with_release_every(scenario, value),
        schedules=True,
    ),
    "every": Sweep(
        "Rounds to a secure sum", lambda scenario, value, _: with_sum(scenario, every=value), schedules=True
    ),
    "colluders": Sweep(
        "Sites that may collude", lambda scenario, value, _: with_sum(scenario, colluders=int(value))
    ),
    "sites": Sweep(
        "Sites that split the same records",
        lambda scenario, value, _: with_sites(scenario, int(value), int(value)),
        splits_again=True,
    ),
    "joining": Sweep(
        "Sites that join, each with its own records",
        lambda scenario, value, most: with_sites(scenario, int(value), int(most)),
        splits_again=True,
    ),
}


def split_again(scenario: Scenario, stream: Stream) -> Stream:
    """The records that reached any site, split among the scenario's sites by hash. They keep their rounds."""
    taken = stream.arrivals.take(stream.arrivals.sites >= 0)
    return replace(stream, arrivals=assign(scenario, taken.records, rounds=taken.rounds))


def run_point(scenario: Scenario, stream: Stream, key: str) -> Json:
    stream = split_again(scenario, stream) if SWEEPS[key].splits_again else stream
    if scenario.encoder.kind != stream.study.encoder.kind:
        keys = dict(stream.study) | {"encoder": scenario.encoder}
        stream = replace(stream, study=validated(Study, keys, f"--encoders {scenario.encoder.kind}"))
    given = scenario, stream.study, totals_of(scenario, stream)
    widths = interval_widths(*given)
    rounds = scores_by_round(scenario, stream) if SWEEPS[key].schedules else []
    return {
        **(rounds[-1] if rounds else final_scores(scenario, stream)),
        "rounds": rounds,
        "models": models_due(scenario),
        "drowning": list(too_noisy(*given)),
        "interval": widths and widths[0],
    }


def models_due(scenario: Scenario) -> list[int]:
    """The rounds at whose end something is due to reach the server."""
    return sorted({window.due for site in scenario.sites for window in scenario.windows(site, shares=True)})


def plan(runs: Runs, sweeps: dict[str, list[Any]], metric: str, workers: Workers) -> Json:
    """Each sweep changes one thing in the scenario. `runs` holds the scenario under each seed."""
    shared = [(scenario, workers.share(stream)) for scenario, stream in runs]
    tried = [(key, it) for key, values in sweeps.items() for it in [None] * SWEEPS[key].schedules + values]
    trials = [
        (SWEEPS[key].vary(scenario, value, max(sweeps[key])), stream, key)
        for key, value in tried
        for scenario, stream in shared
    ]
    scores = iter(workers.run("Runs", run_point, trials))
    points = {each: _point(each[1], [next(scores) for _ in runs], metric) for each in tried}
    return {
        "name": runs[0][0].name,
        "metric": metric,
        "seeds": [scenario.seed for scenario, _ in runs],
        "models": models_due(runs[0][0]),
        "sweeps": {key: [points[key, value] for value in values] for key, values in sweeps.items()},
        "default_schedule": {key: point for (key, value), point in points.items() if value is None},
        "scenario": runs[0][0].model_dump(mode="json", exclude_none=True),
    }


def _text(value: float | str | None) -> str:
    return f"{value:g}" if isinstance(value, float | int) else value or "default"


def _point(value: float | str | None, seeds: Sequence[Json], metric: str) -> Json:
    point = {"value": value, **intervals(seeds)}
    if all(runs := [each["rounds"] for each in seeds]):
        point["by_round"] = [over_seeds([it[metric] for it in own]) for own in zip(*runs, strict=True)]
        point["over_rounds"] = over_seeds([over_rounds(own, metric) for own in runs])
    return point | {key: seeds[0][key] for key in ("models", "drowning", "interval")}


def _with_default(results: Json, key: str) -> list[Json]:
    return [*filter(None, [results["default_schedule"].get(key)]), *results["sweeps"][key]]


def publish(results: Json, out: Path) -> None:
    metric, rows = results["metric"], []
    show(f"As the scenario stands, a new model is due after each of the rounds {ranges(results['models'])}.")
    for key, swept in results["sweeps"].items():
        points, metrics = _with_default(results, key), metrics_in(swept[0])
        show_table(
            [SWEEPS[key].title, *map(titled, metrics), f"Gain in {titled(metric)}", "Labels that drown"],
            (
                [
                    _text(point["value"]),
                    *(written(each, point[each]) for each in metrics),
                    _gain(metric, before, point),
                    len(point["drowning"]),
                ]
                for before, point in zip([None, *points], points, strict=False)
            ),
        )
        if SWEEPS[key].schedules:
            show_table(
                [SWEEPS[key].title, f"Mean {titled(metric)} over the rounds", "New model after rounds"],
                (
                    [_text(it["value"]), written(metric, it["over_rounds"]), ranges(it["models"])]
                    for it in points
                ),
            )
        if forecast := [f"{it['interval']:.3g} at {_text(it['value'])}" for it in points if it["interval"]]:
            show(f"{INTERVAL} {', '.join(forecast)}.")
        rows += [({"sweep": key, "value": _text(point["value"])}, point) for point in swept]
    show(f"\n{caption(results)}. Gains are row on row.")
    save(out / "plan", results, rows, _plot(results))


def show_assumptions(scenario: Scenario, sweeps: dict[str, list[Any]]) -> None:
    """For the most sites and the fewest colluders that a secure sum was tried with, or else for shares."""
    tried = [
        SWEEPS[key].vary(scenario, value, max(values)) for key, values in sweeps.items() for value in values
    ]
    if summed := [(each, each.aggregation.colluders) for each in tried or [scenario] if each.aggregation]:
        widest, colluders = max(summed, key=lambda pair: (len(summing_sites(pair[0])), -pair[1]))
        if budgets := [widest.policy(site).privacy.model_dump() for site in summing_sites(widest)]:
            show(f"\nWith a secure sum and colluders: {colluders}, a site's budget holds on these terms.")
            losses = widest.aggregation.tolerated(len(budgets)) if widest.aggregation else 0
            for text in (*assumptions(colluders, losses, budgets), SEVERAL_SITES):
                show(f"  - {text}")
    elif budgets := [
        policy.privacy.model_dump()
        for each in [scenario, *tried]
        for policy in map(each.policy, each.sites)
        if policy.folds and each.timetable.grows
    ]:
        show("\nOn the default schedule a site keeps a share, and its budget holds on these terms.")
        for text in share_terms(budgets):
            show(f"  - {text}")


def _gain(metric: str, before: Json | None, point: Json) -> str:
    if before is None:
        return ""
    pairs = zip(before[metric]["runs"], point[metric]["runs"], strict=True)
    return written(metric, over_seeds([new - old for old, new in pairs if None not in (old, new)]), "+")


def _plot(results: Json) -> Figure:
    metric, sweeps = results["metric"], results["sweeps"]
    widths = [3] * len(sweeps) + [4.5] * len(results["default_schedule"])
    figure = Figure(figsize=(2.5 + sum(widths), 3.6), layout="constrained")
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, key in zip(panels[len(sweeps) :], results["default_schedule"], strict=True):
        _draw_rounds(axes, SWEEPS[key].title, _with_default(results, key))
    for axes, (key, points) in zip(panels, sweeps.items(), strict=False):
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
    for axes in panels:
        label_scores(axes.yaxis, metric)
        axes.label_outer()
    figure.suptitle(f"{results['name']}: {caption(results)}", parse_math=False)
    return figure


def _draw_rounds(axes: Axes, title: str, points: list[Json]) -> None:
    """A model serves until the next, which a dot marks."""
    for point in points:
        means = [math.nan if each["mean"] is None else each["mean"] for each in point["by_round"]]
        marks, name = [round - 1 for round in point["models"]], _text(point["value"])
        axes.step(range(1, len(means) + 1), means, "o-", where="post", markevery=marks, ms=4, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("Round")
    axes.legend(title=title, loc="lower right")


def sweeps_from(given: dict[str, str | None], scenario: Scenario) -> dict[str, list[Any]]:
    """With no sweep given, epsilon is swept."""
    texts = {key: text for key, text in given.items() if text is not None} or {"epsilon": DEFAULT_EPSILONS}
    return {key: _values(key, text, scenario) for key, text in texts.items()}


def _values(key: str, text: str, scenario: Scenario) -> list[Any]:
    flag = f"--{key.replace('_', '-')} {text}"
    if key == "encoders":
        kinds = dict.fromkeys(text.replace(",", " ").split() or [text])
        return [with_encoder(scenario, kind).encoder.kind for kind in kinds]
    try:
        values = sorted({float(part) for part in text.replace(",", " ").split()})
    except ValueError:
        values = []
    if not values:
        raise InputError(f"{flag}: is not a list of numbers. Write it as in 1,2,4.")
    if key == "epsilon":
        return [validated(Budget, {"epsilon": each, "delta": 1e-6}, flag).epsilon for each in values]
    in_rounds = key in ("release_every", "every")
    most = len(scenario.rounds) if in_rounds else MAX_SITES
    if not all(each.is_integer() and 1 <= each <= most for each in values):
        limit = ", the number of rounds" if in_rounds else ""
        raise InputError(f"{flag}: is out of range. Use whole numbers from 1 to {most:,}{limit}.")
    return [int(each) for each in values]


def _totals_from(given: Sequence[str], labels: Sequence[str]) -> dict[str, float]:
    """`LABEL=COUNT` is for one label, and a bare `COUNT` for each label that is not named."""
    named: dict[str, float] = {}
    rest: dict[str, float] = {}
    for text in given:
        label, equals, number = text.rpartition("=")
        try:
            count = float(number.replace(",", ""))
        except ValueError:
            count = math.nan
        if not 0 <= count < 1e12:
            raise InputError(f"--expect {text}: gives no number of records. Write LABEL=COUNT, or COUNT.")
        if not equals:
            rest = dict.fromkeys(labels, count)
        elif (label := label if label in labels else label.strip()) in labels:
            named[label] = count
        else:
            raise InputError(f"--expect {text}: {label!r} is not one of the labels. {suggest(label, labels)}")
    return {**rest, **named}


def check_expected(scenario: Scenario, path: Path, expect: list[str]) -> None:
    """Opens the data only to learn the size of its images, and only if the scenario does not give it."""
    data = scenario.data
    totals = _totals_from(expect, list(data.labels))
    needs_size = not data.columns and data.image is None
    first = find_source(data.source or scenario.sites[0].source or "", path).path if needs_size else path
    study = study_of(scenario.name, data, scenario.encoder, path, first)
    if not (ratios := noise_ratios(scenario, study, totals)):
        raise InputError(f"--expect: no round of {path} declares these labels. Add them to one.")
    show_table(
        ["Label", "Records expected", "Noise in its mean"],
        ([label, f"{totals[label]:,.0f}", f"{ratio:.3f}"] for label, ratio in ratios.items()),
    )
    if widths := interval_widths(scenario, study, totals):
        show(f"\n{INTERVAL} {widths[0]:.3g} (95%), against {widths[1]:.3g} without privacy.")
    fine = f"None of these labels would drown: that takes noise above {MAX_NOISE_RATIO:g}."
    show("\n" + (warning(scenario, study, totals) or fine))
    show_assumptions(scenario, {})
