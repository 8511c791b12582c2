"""Plain releases that are far from what their receipt and the other sites allow. They stay in the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dpvger.base.files import Array
from server.core.findings.columns import Columns
from server.core.findings.estimates import Json
from server.core.findings.summaries import Summary

DEVIATIONS = 4.5
CASE_MIX = 1 / 6  # Honest sites' means may differ by this share of a column's range, or a record's deviation.


def implausible(summaries: Sequence[Summary], columns: Columns | None) -> list[Json]:
    """As results.json has them."""
    found: list[tuple[Summary, str | None, str]] = [
        (each, None, f"contradicts its receipt: {each.fault}. Check the site's installation")
        for each in summaries
        if each.plain and each.fault
    ]
    found += _outliers([each for each in summaries if not each.fault], columns) if columns else ()
    return [
        {
            "site": site,
            "round": each.round,
            "column": column,
            "text": f"{site}'s release of round {each.round} {text}.",
        }
        for each, column, text in sorted(found, key=lambda each: each[0].round)
        for site in each.sites
    ]


def _outliers(summaries: Sequence[Summary], columns: Columns) -> Iterator[tuple[Summary, str, str]]:
    """A release must be far from over half of the other sites, so that a faulty site taints no sound one."""
    names, offsets = list(columns.ranges), columns.offsets(summaries)
    entries = [columns.spans[name].start for name in names]
    allowed = np.minimum(CASE_MIX * np.array(list(columns.ranges.values())), columns.spread[entries] ** 0.5)
    sums: defaultdict[frozenset[str] | None, Array] = defaultdict(lambda: np.zeros((2, len(entries))))
    for each in offsets:
        own = each.summary
        sums[own.sites if own.plain else None] += np.array([each.value / each.variance, 1 / each.variance])[
            :, entries
        ]
    if len(sums) < 2:
        return
    totals, precisions = np.array(list(sums.values())).swapaxes(0, 1)
    for each in filter(lambda each: each.summary.plain, offsets):
        others = [sites != each.summary.sites for sites in sums]
        gaps = each.value[entries] - totals[others] / precisions[others]
        margins = allowed + DEVIATIONS * np.sqrt(each.variance[entries] + 1 / precisions[others])
        for way, far in (("above", gaps > margins), ("below", gaps < -margins)):
            for index in np.flatnonzero(far.mean(0) > 0.5):
                text = f"has a mean of {names[index]} far {way} the other sites'. Check that column's unit"
                yield each.summary, names[index], text
