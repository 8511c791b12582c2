"""The cohort's characteristics as tables of text, for the report and the terminal."""

from collections.abc import Iterator
from itertools import islice

from server.core.results import Json
from server.report.figures import estimate

ACROSS = 4  # As many groups as fit across a printed page.
MOST_SITES = 12


def cohort_tables(found: Json, most_sites: int | None = None) -> Iterator[tuple[str, list[list[str]]]]:
    """Titles, and rows of which the first is the header. The largest sites come first."""
    labels, sites = found["cohort"]["labels"], found["cohort"]["sites"]
    largest = sorted(sites.items(), key=lambda pair: -pair[1]["records"]["value"])[:most_sites]
    for title, groups in (
        ("By label", list(labels.items())),
        ("By site", largest if len(sites) > 1 or found["summed"] else []),
    ):
        for start in range(0, len(groups), ACROSS):
            own = dict(islice(groups, start, start + ACROSS))
            cells = [dict(_cells(group, found["incomplete"])) for group in own.values()]
            rows = dict.fromkeys(row for each in cells for row in each)
            body = [
                [": ".join(filter(None, row[1:])), *(each.get(row, "-") for each in cells)] for row in rows
            ]
            yield title + ", continued" * bool(start), [["", *own], *body]


def _cells(group: Json, incomplete: list[str]) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Under (kind, name, detail), as a category may itself be called missing."""
    yield ("count", "Records", ""), estimate(group["records"], ",.0f")
    for label, count in group.get("labels", {}).items():
        yield ("count", "Records", label), estimate(count, ",.0f")
    for name, column in group["columns"].items():
        for kind in ("mean", "geometric_mean"):
            if kind in column:
                yield (kind, name, kind.replace("_", " ")), estimate(column[kind])
        for category, share in column.get("shares", {}).items():
            yield ("share", name, category), estimate(share, ".1%")
        if name in incomplete:
            yield ("missing", name, "missing"), estimate(column["missing"], ".1%")
