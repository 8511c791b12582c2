"""The comparison as a table, as sentences and as a plot."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dpvger.base.console import show, show_table
from server.compare.comparison import MASKED, verdict
from server.compare.rivals import PRODUCT
from server.core.results import Json
from server.report.figures import counted
from server.trials.output import BLUE, GREY, ORANGE, label_scores, save
from server.trials.seeds import METRICS, caption, written

_VERBS = {"wins": "win", "ties": "tie", "loses": "lose"}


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
    save(out / "comparison", results, rows, _plot(results))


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
        f"DP-FedAvg was tuned for {METRICS[results['metric']]}. To tune it for another score, use --metric.",
    ]
    if MASKED not in results["methods"]:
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
    metric, methods = results["metric"], results["methods"]
    figure = Figure(figsize=(8, 1.6 + 0.36 * len(methods)), layout="constrained")
    axes = figure.subplots()
    for row, (name, each) in enumerate(methods.items()):
        colour = BLUE if name == PRODUCT else ORANGE if each["private"] else GREY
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
    kinds = {"this product": BLUE, "same budget": ORANGE, "no privacy, nothing deleted": GREY}
    marks = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in kinds.values()]
    figure.legend(marks, list(kinds), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['name']}: {caption(results)}", parse_math=False)
    return figure
