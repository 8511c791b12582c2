"""The comparison as a table, as sentences and as a plot."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dpvger.base.console import show, show_table
from server.compare.comparison import MASKED, PLAIN, verdict
from server.compare.rivals import FEDAVG_SUM, PRODUCT, WITH_SUM, within_retention
from server.core.results import Json
from server.report.figures import counted
from server.report.guarantee import against
from server.trials.output import BLUE, GREY, ORANGE, label_scores, save
from server.trials.seeds import METRICS, caption, written

_VERBS = {"wins": "win", "ties": "tie", "loses": "lose"}
_JOINING = {
    "wins": "Joining PAYS",
    "ties": "Joining makes NO CLEAR DIFFERENCE",
    "loses": "Joining DOES NOT PAY",
}


def publish(results: Json, out: Path) -> None:
    metric, methods = results["metric"], results["methods"]
    show_table(
        ["Method", "Private", *METRICS.values(), f"{PRODUCT} on {METRICS[metric]}"],
        (
            [name, _yes(each), *(written(key, each[key]) for key in METRICS), _outcome(metric, each)]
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
            [_heading(name, site), METRICS[metric], f"{PRODUCT} on {METRICS[metric]}"],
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
        f"{_JOINING[site['joining']]} for {name}: {METRICS[metric]} {lead} against training alone on the "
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
        tuned_for = METRICS[results["metric"]]
        lines.append(f"DP-FedAvg was tuned for {tuned_for}. To tune it for another score, use --metric.")
    aggregation = results.get("scenario", {}).get("aggregation")
    if aggregation or methods & {WITH_SUM, FEDAVG_SUM}:
        whose = f"The scenario's secure sum, which {PRODUCT} uses," if aggregation else "The secure sum"
        lines.append(f"{whose} is private {against(aggregation['colluders'] if aggregation else 1)}.")
    if PLAIN in methods and MASKED not in methods:
        lines.append("Every batch declares every label, so masking absent labels would change nothing.")
    if skipped := results["sites_not_run_alone"]:
        lines.append(f"{counted(skipped, 'site')} did not train alone. Raise --alone to include them.")
    for name, each in results["methods"].items():
        if lost := [
            METRICS[key] for key, lead in each.get("lead", {}).items() if verdict(key, lead) == "loses"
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
