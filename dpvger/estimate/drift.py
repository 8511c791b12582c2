"""What the releases say of change and of faults: the drift alarm, and implausible releases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from dpvger.base.files import Array
from dpvger.estimate.pool import Replay
from dpvger.estimate.private_scores import Scores, private_scores
from dpvger.estimate.summaries import Summary
from dpvger.models.population import Population
from dpvger.models.scores import Json
from dpvger.studies.calendar import LONGEST_SUM
from dpvger.studies.evaluation import Evaluation

WINDOWS = (1, 2, 4)
# Each round's chance of a false alarm, for columns, prevalence, and each of two scores: 3% in 24 rounds.
COLUMN_LEVEL, PREVALENCE_LEVEL, SCORE_LEVEL = 0.0006, 0.0002, 0.0004
COLUMN_SLACK = 0.04  # In deviations of a record. A change so small is of no interest.
SCORE_SLACK = 0.01  # Each round scores another model.
RIVAL = 40  # A change may also date from a window whose p-value is within this factor of the best one's.
SURE = 5.0  # A share's error is close to Gaussian if its divisor is so many deviations of its noise.
ALIKE = 0.8  # Sums are compared if they have this share of their sites in common.
DEVIATIONS = 4.5  # Beyond the case mix, of an implausible mean.
CASE_MIX = 1 / 6  # Honest sites' means may differ by this share of a column's range, or a record's deviation.


def findings_of(replay: Replay, evaluation: Evaluation | None) -> Json:
    """Private scores, drift and implausible releases, as results.json has them, in any order of arrival."""
    study, summaries = replay.study, sorted(replay.summaries, key=lambda it: (it.round, sorted(it.sites)))
    watched = any(each.watched for each in summaries)
    columns = Columns(replay, replay.tables.population) if watched and replay.tables else None
    scores, rounds = private_scores(study, evaluation, summaries) if evaluation else (None, {})
    found = [*_of_prevalence(summaries, study.outcome), *_of_scores(rounds)]
    found += _of_columns(summaries, columns) if columns else ()
    return {
        **({"private_scores": scores} if scores else {}),
        "drift": [_alarm(*each) for each in sorted(found, key=lambda each: (each[1].round, each[1].p_value))],
        "implausible": _implausible(summaries, columns),
    }


class Source(NamedTuple):
    """Sites differ, so an absent one must not look like drift. Nor must a change in the declared `labels`."""

    sites: frozenset[str]
    labels: tuple[str, ...] = ()


class _Sources:
    def __init__(self) -> None:
        self._groups: list[frozenset[str]] = []

    def of(self, sites: frozenset[str], labels: Sequence[str] = ()) -> Source:
        if len(sites) > 1:
            alike = [each for each in self._groups if len(each & sites) >= ALIKE * len(each | sites)]
            self._groups += [] if alike else [sites]
            sites = alike[0] if alike else sites
        return Source(sites, tuple(labels))


class Point(NamedTuple):
    """A `value` with a `variance` for each entry. It is compared only with earlier ones of its `source`."""

    round: int
    source: Source
    value: Array
    variance: Array


class Move(NamedTuple):
    """The entries `what` changed by `change`, in one of the rounds `since`, which was clear by `round`.

    `sources` holds those at which it is clear by itself.
    """

    round: int
    since: range
    what: str
    change: Array
    sources: tuple[Source, ...]
    p_value: float


def moves(points: Sequence[Point], spans: dict[str, slice], slack: Array, level: float) -> Iterator[Move]:
    """Tests the latest 1, 2 and 4 rounds that have points against all before them, back to the last move.

    It tests each source, and all together. `slack` is a variance that no number of records averages away.
    With no change, the chance of a move is at most `level` a round, by Bonferroni's bound. So a test after a
    long share may use the level of all its rounds.
    """
    if not points:
        return
    rounds, sources = sorted({each.round for each in points}), list(dict.fromkeys(it.source for it in points))
    row, column = ({key: at for at, key in enumerate(keys)} for keys in (rounds, sources))
    totals = np.zeros((len(rounds) + 1, 2, len(sources), len(slack)))
    for each in points:
        totals[row[each.round] + 1, :, column[each.source]] += [each.value / each.variance, 1 / each.variance]
    totals, starts = totals.cumsum(0), dict.fromkeys(spans, 0)
    for end in range(2, len(rounds) + 1):
        chance = level * min(rounds[end - 1] - rounds[end - 2], LONGEST_SUM) / len(spans) / len(WINDOWS)
        for what, span in spans.items():
            found = []
            for first in (end - window for window in WINDOWS if end - window > starts[what]):
                before, after = np.diff(totals[..., span][[starts[what], first, end]], axis=0)
                if test := _test(before, after, slack[span], chance):
                    p_value, change, clear = test
                    at = tuple(sources[index] for index in clear)
                    own = {it.round for it in points if it.source in (at or sources)}
                    since = range(max(own.intersection(rounds[:first])) + 1, rounds[first] + 1)
                    found.append((first, Move(rounds[end - 1], since, what, change, at, p_value)))
            if found:
                starts[what], move = min(found, key=lambda pair: pair[1].p_value)
                likely = [it.since for _, it in found if it.p_value <= RIVAL * move.p_value]
                yield move._replace(since=range(likely[-1].start, likely[0].stop))


def _test(before: Array, after: Array, slack: Array, level: float) -> tuple[float, Array, list[int]] | None:
    """Each holds, by source, a sum of values weighted by their precisions, and the sum of those."""
    present = np.flatnonzero((before[1] > 0).all(1) & (after[1] > 0).all(1))
    if not len(present):
        return None
    before, after = before[:, present], after[:, present]
    changes, variances = after[0] / after[1] - before[0] / before[1], 1 / after[1] + 1 / before[1]
    precision = (1 / variances).sum(0)
    changes = np.vstack([changes, (changes / variances).sum(0) / precision])
    variances = np.vstack([variances, 1 / precision])
    p_values = chdtrc(len(slack), (changes**2 / (variances + slack)).sum(1))
    if len(present) > 1:
        p_values *= [*[2 * len(present)] * len(present), 2]
    if p_values.min() >= level:
        return None
    clear = present[p_values[:-1] < level].tolist()
    return float(p_values.min()), changes[p_values.argmin()], clear


class Columns:
    """`spans` holds each column's part of what is watched, and `spread` a record's variance in each entry.

    The first entry of each of `numbers` is its position between the bounds, and the second its blanks.
    """

    def __init__(self, replay: Replay, population: Population) -> None:
        columns, widths = replay.study.data.columns, [each.shape[1] for each in replay.directions]
        self.spans = dict(zip(columns, starmap(slice, pairwise(np.cumsum([0, *widths]))), strict=True))
        self.numbers = {name: span.start for name, span in self.spans.items() if not columns[name].values}
        self._lengths = np.concatenate([(each**2).sum(0) for each in replay.directions])
        spreads = []
        for column, axes in zip(population.columns, replay.directions, strict=True):
            terms = column.grid.entries_of(np.eye(column.grid.size + 1)) @ axes
            spreads.append(population.prevalence @ (column.shares @ terms**2 - (column.shares @ terms) ** 2))
        self.spread = np.concatenate(spreads).clip(min=0)

    def offsets(self, summaries: Sequence[Summary], source: Source | None = None) -> Iterator[Point]:
        """Each release's means less the usual ones, with their variance from noise and sampling.

        The usual ones are each label's over all of `summaries`, so that a change in prevalence moves none.
        Without a `source`, each site is one, and all sums together are one with no site.
        """
        usual = {
            label: self._mean([each for each in summaries if label in each.watched], label)
            for label in {label for each in summaries for label in each.watched}
        }
        for summary in filter(lambda each: each.watched, summaries):
            parts = np.array([self._offset(summary, label, usual[label]) for label in summary.watched])
            precision = (1 / parts[:, 1]).sum(0)
            value = (parts[:, 0] / parts[:, 1]).sum(0) / precision
            own = source or Source(summary.sites if summary.plain else frozenset())
            yield Point(summary.round, own, value, 1 / precision)

    def _mean(self, summaries: list[Summary], label: str) -> Array:
        total, records = np.zeros(len(self.spread)), 0.0
        for each in summaries:
            own, size = each.watched[label], _size(each, label)
            weight = size / (own.noise + size * self.spread.mean())
            total, records = total + weight * own.totals, records + weight * each.counts[label].value
        return total / max(records, float(np.abs(total).max()), 1e-30)

    def _offset(self, summary: Summary, label: str, usual: Array) -> tuple[Array, Array]:
        own, count, size = summary.watched[label], summary.counts[label], _size(summary, label)
        squares = np.concatenate(
            [np.full_like(usual[it], usual[it] @ usual[it]) for it in self.spans.values()]
        )
        offset, noise = own.totals - count.value * usual, own.noise * self._lengths + count.noise * squares
        at = np.array(list(self.numbers.values()), int)
        # A blank counts as the usual position, so that a test that is seldom done moves no mean.
        position = (usual[at] / (1 - usual[at + 1]).clip(min=1e-9)).clip(-1, 1)
        offset[at] += position * offset[at + 1]
        noise[at] += position**2 * noise[at + 1]
        return offset / size, noise / size**2 + self.spread / size


def _size(summary: Summary, label: str) -> float:
    count = summary.counts[label]
    return float(max(count.value, count.noise**0.5, 1))


def _alarm(kind: str, move: Move, text: str) -> Json:
    """It names the sites at which the move is clear. A sum cannot tell."""
    sites = sorted({name for each in move.sources if len(each.sites) == 1 for name in each.sites})
    first, last = move.since[0], move.since[-1]
    text += f" from round {first}" if first == last else f" from some time in rounds {first} to {last}"
    text += f"{' at ' if sites else ''}{', '.join(sites)}."
    return {
        "round": move.round,
        "since": first,
        "kind": kind,
        "what": move.what,
        "sites": sites,
        "text": text,
    }


def _of_columns(summaries: Sequence[Summary], columns: Columns) -> Iterator[tuple[str, Move, str]]:
    sources, by_source = _Sources(), defaultdict(list)
    for each in summaries:
        by_source[sources.of(each.sites)].append(each)
    points = [each for source, own in by_source.items() for each in columns.offsets(own, source)]
    for move in moves(points, columns.spans, COLUMN_SLACK**2 * columns.spread, COLUMN_LEVEL):
        if move.what in columns.numbers and move.change[0] ** 2 >= (move.change**2).sum() / 12:
            yield "column", move, f"The mean of {move.what} {_way(move)}"
        else:
            yield "column", move, f"The values of {move.what} changed"


def _of_prevalence(summaries: Sequence[Summary], outcome: str | None) -> Iterator[tuple[str, Move, str]]:
    """A share's variance is taken at the source's usual share, as its own may be all noise.

    Of two labels, one stands for both: the outcome, or else the second.
    """
    sources, by_source = _Sources(), defaultdict(list)
    for each in summaries:
        size, noise = np.reshape(list(each.counts.values()), (-1, 2)).sum(0).tolist()
        if len(each.counts) > 1 and size > max(SURE * noise**0.5, 10):
            by_source[sources.of(each.sites, sorted(each.counts))].append((each, size, noise))
    series = defaultdict(list)
    for source, own in by_source.items():
        labels = list(own[0][0].counts)
        for label in labels if len(labels) > 2 else [outcome if outcome in labels else labels[1]]:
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


def _of_scores(rounds: Mapping[int, Scores]) -> Iterator[tuple[str, Move, str]]:
    """A score that rises is no alarm: the model learns."""
    sources = _Sources()
    for key, name in (("auc", "AUC"), ("accuracy", "accuracy"), ("c_index", "C-index"), ("r2", "R²")):
        points = []
        for round, each in rounds.items():
            if (own := each.bootstrap) and own.clarity.get(key, 0) >= SURE:
                draws, source = own.draws[key], sources.of(each.sites, each.labels)
                points.append(Point(round, source, draws[:1], draws[1:].var(keepdims=True) + 1e-8))
        for move in moves(points, {key: slice(1)}, np.array([SCORE_SLACK**2]), SCORE_LEVEL):
            if move.change[0] < 0:
                yield "score", move, f"The model's {name} fell by about {-move.change[0]:.2f}"


def _way(move: Move) -> str:
    return "rose" if move.change[0] > 0 else "fell"


_Flag = tuple[int, frozenset[str], str | None, str]
"""A release's round and site, the column if there is one, and what is wrong."""


def _implausible(summaries: Sequence[Summary], columns: Columns | None) -> list[Json]:
    """Plain releases far from what their receipt and the other sites allow. They stay in the model."""
    found: list[_Flag] = [
        (it.round, it.sites, None, f"contradicts its receipt: {it.fault}. Check the site's installation")
        for it in summaries
        if it.plain and it.fault
    ]
    found += _outliers([each for each in summaries if not each.fault], columns) if columns else ()
    return [
        {"site": site, "round": round, "column": column, "text": f"{site}'s release of round {round} {text}."}
        for round, sites, column, text in sorted(found, key=lambda each: each[0])
        for site in sites
    ]


def _outliers(summaries: Sequence[Summary], columns: Columns) -> Iterator[_Flag]:
    """A release must be far from over half of the other sites, so that a faulty site taints no sound one."""
    names, entries = list(columns.numbers), list(columns.numbers.values())
    offsets, allowed = list(columns.offsets(summaries)), np.minimum(CASE_MIX, columns.spread[entries] ** 0.5)
    sums: defaultdict[Source, Array] = defaultdict(lambda: np.zeros((2, len(entries))))
    for each in offsets:
        sums[each.source] += np.array([each.value / each.variance, 1 / each.variance])[:, entries]
    if len(sums) < 2:
        return
    totals, precisions = np.array(list(sums.values())).swapaxes(0, 1)
    for each in filter(lambda each: each.source.sites, offsets):
        others = [source != each.source for source in sums]
        gaps = each.value[entries] - totals[others] / precisions[others]
        margins = allowed + DEVIATIONS * np.sqrt(each.variance[entries] + 1 / precisions[others])
        for way, far in (("above", gaps > margins), ("below", gaps < -margins)):
            for index in np.flatnonzero(far.mean(0) > 0.5):
                text = f"has a mean of {names[index]} far {way} the other sites'. Check that column's unit"
                yield each.round, each.source.sites, names[index], text
