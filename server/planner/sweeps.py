"""Reads the planner's sweeps, runs the scenario at each of their values, and shows what each step buys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from dpvger.base.console import show, show_table
from dpvger.base.yaml_file import validated
from dpvger.data.source import find_source, study_of
from dpvger.errors import InputError, suggest
from dpvger.measure.gaussian import MAX_NOISE_RATIO
from dpvger.privacy.budget import Budget
from dpvger.studies.study import Study
from server.core.results import Json
from server.report.guarantee import SEVERAL_SITES, assumptions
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
    METRICS,
    ORANGE,
    Runs,
    caption,
    intervals,
    label_scores,
    over_seeds,
    save,
    written,
)

INTERVAL = "For a flag that half of the patients have, expect the odds ratio to within a factor of"
DEFAULT_EPSILONS = "0.1,0.3,1,3"


@dataclass(frozen=True)
class Sweep:
    """`vary` takes the scenario, a value, and the sweep's largest value. New sites need a new split."""

    title: str
    vary: Callable[[Scenario, Any, Any], Scenario]
    splits_again: bool = False


SWEEPS = {
    "epsilon": Sweep("Epsilon", lambda scenario, value, _: with_epsilon(scenario, value)),
    "encoders": Sweep("Encoder", lambda scenario, value, _: with_encoder(scenario, value)),
    "release_every": Sweep(
        "Rounds between releases", lambda scenario, value, _: with_release_every(scenario, int(value))
    ),
    "every": Sweep("Rounds to a secure sum", lambda scenario, value, _: with_sum(scenario, every=int(value))),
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


def run_point(scenario: Scenario, stream: Stream, splits_again: bool) -> Json:
    stream = split_again(scenario, stream) if splits_again else stream
    if scenario.encoder.kind != stream.study.encoder.kind:
        keys = dict(stream.study) | {"encoder": scenario.encoder}
        stream = replace(stream, study=validated(Study, keys, f"--encoders {scenario.encoder.kind}"))
    given = scenario, stream.study, totals_of(scenario, stream)
    widths = interval_widths(*given)
    return {
        **final_scores(scenario, stream),
        "drowning": list(too_noisy(*given)),
        "interval": widths and widths[0],
    }


def plan(runs: Runs, sweeps: dict[str, list[Any]], metric: str, workers: Workers) -> Json:
    """Each sweep changes one thing in the scenario. `runs` holds the scenario under each seed."""
    shared = [(scenario, workers.share(stream)) for scenario, stream in runs]
    trials = [
        (SWEEPS[key].vary(scenario, value, max(values)), stream, SWEEPS[key].splits_again)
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
    return {"value": value, **intervals(seeds), **{key: seeds[0][key] for key in ("drowning", "interval")}}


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
        if forecast := [f"{it['interval']:.3g} at {_text(it['value'])}" for it in points if it["interval"]]:
            show(f"{INTERVAL} {', '.join(forecast)}.")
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
    return written(metric, over_seeds([new - old for old, new in pairs if None not in (old, new)]), "+")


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
