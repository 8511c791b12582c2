"""The drift alarm: what has moved by more than noise and sampling explain."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from server.core.findings.changes import Move, Point, moves
from server.core.findings.columns import Columns
from server.core.findings.estimates import Json
from server.core.findings.private_scores import ScoredRound
from server.core.findings.summaries import Summary

# Each round's chance of a false alarm, for columns, prevalence, and each of two scores: 3% in 24 rounds.
COLUMN_LEVEL, PREVALENCE_LEVEL, SCORE_LEVEL = 0.0006, 0.0002, 0.0004
COLUMN_SLACK = 0.04  # In deviations of a record. Releases clip differently, which moves a mean a little.
SCORE_SLACK = 0.01  # Each round scores another model.
SURE = 5.0  # A share's error is close to Gaussian if its divisor is so many deviations of its noise.
ALIKE = 0.8  # Sums are compared if they have this share of their sites in common.


@dataclass(frozen=True)
class _Source:
    """Sites differ, so an absent one must not look like drift. Nor must a change in the declared `labels`."""

    sites: frozenset[str]
    labels: tuple[str, ...] = ()


class _Sources:
    def __init__(self) -> None:
        self._groups: list[frozenset[str]] = []

    def of(self, sites: frozenset[str], labels: Sequence[str] = ()) -> _Source:
        if len(sites) > 1:
            alike = [each for each in self._groups if len(each & sites) >= ALIKE * len(each | sites)]
            self._groups += [] if alike else [sites]
            sites = alike[0] if alike else sites
        return _Source(sites, tuple(labels))


def alarms(
    summaries: Sequence[Summary], scored: Sequence[ScoredRound], columns: Columns | None
) -> list[Json]:
    """As results.json has them, by round and then the surest first. `summaries` are in order of round."""
    found = [
        *_of_prevalence(summaries),
        *_of_scores(scored),
        *(_of_columns(summaries, columns) if columns else ()),
    ]
    return [
        {
            "round": move.round,
            "since": move.since,
            "kind": kind,
            "what": move.what,
            "sites": (sites := _named(move)),
            "text": f"{text} from round {move.since}{' at ' if sites else ''}{', '.join(sites)}.",
        }
        for kind, move, text in sorted(found, key=lambda each: (each[1].round, each[1].chance))
    ]


def _of_columns(summaries: Sequence[Summary], columns: Columns) -> Iterator[tuple[str, Move, str]]:
    sources, by_source = _Sources(), defaultdict(list)
    for each in summaries:
        by_source[sources.of(each.sites)].append(each)
    points = [
        Point(each.summary.round, source, each.value, each.variance)
        for source, own in by_source.items()
        for each in columns.offsets(own)
    ]
    for move in moves(points, columns.spans, COLUMN_SLACK**2 * columns.spread, COLUMN_LEVEL):
        if move.what in columns.ranges and move.change[0] ** 2 >= (move.change**2).sum() / 3:
            yield "column", move, f"The mean of {move.what} {_way(move)}"
        else:
            yield "column", move, f"The values of {move.what} changed"


def _of_prevalence(summaries: Sequence[Summary]) -> Iterator[tuple[str, Move, str]]:
    """A share's variance is taken at the source's usual share, as its own may be all noise."""
    sources, by_source = _Sources(), defaultdict(list)
    for each in summaries:
        size, noise = (
            sum(it.value for it in each.counts.values()),
            sum(it.noise for it in each.counts.values()),
        )
        if len(each.counts) > 1 and size > max(SURE * noise**0.5, 10):
            by_source[sources.of(each.sites, sorted(each.counts))].append((each, size, noise))
    series = defaultdict(list)
    for source, own in by_source.items():
        for label in list(own[0][0].counts)[len(source.labels) == 2 :]:
            share = min(max(sum(it.counts[label].value for it, _, _ in own) / sum(it[1] for it in own), 0), 1)
            for each, size, noise in own:
                count = each.counts[label]
                variance = count.noise * (1 - 2 * share) + noise * share**2 + size * share * (1 - share) + 4
                value = np.array([count.value / size])
                series[label].append(Point(each.round, source, value, np.array([variance / size**2])))
    for label, points in series.items():
        for move in moves(points, {label: slice(1)}, np.zeros(1), PREVALENCE_LEVEL / len(series)):
            text = f"The prevalence of {label} {_way(move)} by about {100 * abs(move.change[0]):.2g} points"
            yield "prevalence", move, text


def _of_scores(scored: Sequence[ScoredRound]) -> Iterator[tuple[str, Move, str]]:
    """A score that rises is no alarm: the model learns."""
    sources = _Sources()
    for key, name in (("auc", "AUC"), ("accuracy", "accuracy")):
        points = [
            Point(
                each.round,
                sources.of(each.sites, each.labels),
                draws[:1],
                draws[1:].var(keepdims=True) + 1e-8,
            )
            for each in scored
            if (each.bootstrap.rarer_clarity if key == "auc" else each.bootstrap.clarity) >= SURE
            for draws in [each.bootstrap.draws[key]]
        ]
        for move in moves(points, {key: slice(1)}, np.array([SCORE_SLACK**2]), SCORE_LEVEL):
            if move.change[0] < 0:
                yield "score", move, f"The model's {name} fell by about {-move.change[0]:.2f}"


def _named(move: Move) -> list[str]:
    """The sites at which it is clear. A sum cannot tell."""
    own = (each.sites for each in move.sources if isinstance(each, _Source))
    return sorted({name for sites in own if len(sites) == 1 for name in sites})


def _way(move: Move) -> str:
    return "rose" if move.change[0] > 0 else "fell"
