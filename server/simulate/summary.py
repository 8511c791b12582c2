"""What a finished simulation prints."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from dpvger.console import show, show_table
from server.results import Json


def show_results(results: Json, out: Path) -> None:
    show_table(
        ["Round", "Labels so far", "Releases", "Accuracy", "AUC"],
        (
            [
                each["round"],
                len(each["seen"]),
                each["releases"],
                _as(each["accuracy"], ".1%"),
                _as(each["auc"], ".3f"),
            ]
            for each in results["rounds"]
        ),
    )
    show_table(
        ["Site", "Epsilon", "Delta", "Per", "Released in rounds", "Records deleted"],
        (_site_row(name, site) for name, site in results["sites"].items()),
    )
    final = results["final"]
    show(
        f"\nFinal accuracy {_as(final['accuracy'], '.1%')}, calibration error {_as(final['ece'], '.3f')}, "
        f"forgetting {_as(final['forgetting'], '.1%')}."
    )
    if results["private"]:
        show("The releases and the model are private; the scores and counts above are not.")
    else:
        show("NOT PRIVATE: --reproducible seeded the noise, so no epsilon above holds.")
    show(f"The results, model and releases are in {out}")


def _site_row(name: str, site: Json) -> list[str]:
    deleted = f"{site['deleted']:,} of {site['arrived']:,}"
    return [
        name,
        f"{site['epsilon']:g}",
        f"{site['delta']:g}",
        site["unit"],
        _ranges(site["releases"]),
        deleted,
    ]


def _as(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _ranges(rounds: Sequence[int]) -> str:
    runs = (
        [round for _, round in run] for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
