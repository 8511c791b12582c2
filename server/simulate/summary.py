"""What a finished simulation prints."""

from pathlib import Path

from dpvger.base.console import show, show_table
from server import report
from server.core.results import Json
from server.report.figures import counted, decimal, exact, percent, ranges

MOST_SITES = 20
NEAR_CHANCE = 0.56


def show_results(results: Json, out: Path) -> None:
    show_table(
        ["Round", "Labels so far", "Releases", "Accuracy", "AUC"],
        (
            [
                each["round"],
                len(each["seen"]),
                each["releases"],
                percent(each["accuracy"]),
                decimal(each["auc"]),
            ]
            for each in results["rounds"]
        ),
    )
    # Where the list is cut, the sites that spend most stay on it.
    sites = sorted(results["sites"].items(), key=lambda pair: -pair[1]["epsilon"])
    show_table(
        ["Site", "Epsilon", "Delta", "Per", "Released in rounds", "Records deleted"],
        (_site_row(name, site) for name, site in sites[:MOST_SITES]),
    )
    if rest := sites[MOST_SITES:]:
        show(f"The report lists {counted(len(rest), 'more site')}, none with a larger epsilon.")
    final = results["final"]
    show(
        f"\nFinal accuracy {percent(final['accuracy'])}, calibration error {decimal(final['ece'])}, "
        f"forgetting {percent(final['forgetting'])}."
    )
    if final["auc"] is not None and final["auc"] < NEAR_CHANCE:
        table = results["study"]["encoder"]["kind"] == "table"
        hint = " If a number matters at both of its ends, give its column `bins`." if table else ""
        show(
            f"Warning: the model is hardly better than chance. `dpvger compare` shows what is possible.{hint}"
        )
    if results["private"]:
        show("The releases and the model are private; the scores and counts above are not.")
        if any(site["public_data"] for _, site in sites):
            show("The records that data.public_share treats as published have no protection.")
    else:
        show("NOT PRIVATE: --reproducible seeded the noise, so no epsilon above holds.")
    show(f"The results, model and releases are in {out}")
    show(f"Open the report: {out / report.FILE}")


def _site_row(name: str, site: Json) -> list[str]:
    budget = [exact(site["epsilon"]), exact(site["delta"]), site["unit"]]
    return [name, *budget, ranges(site["releases"]), f"{site['deleted']:,} of {site['arrived']:,}"]
