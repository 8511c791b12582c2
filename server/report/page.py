"""Gathers the parts of the report and fills in the templates."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from dpvger.base.console import plain
from dpvger.base.disk import write_atomically
from dpvger.base.files import MODEL_FILE
from dpvger.encoders.choice import encoder_of
from dpvger.measure.gaussian import MAX_NOISE_RATIO, noise_ratio
from dpvger.measure.table import has_cohort
from dpvger.models.model import load_model
from dpvger.privacy.budget import Budget
from dpvger.release import Header
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.report import figures, guarantee, samples, scores, tabular
from server.report.guarantee import in_sums

FILE = "report.html"


def write_report(folder: Path, results: Json, library: Library, scorer: Scorer | None = None) -> Path:
    """Leaves out whatever is not known: a real server has no arrivals, and maybe no scores or releases.

    `scorer` must have scored the final model last.
    """
    final, sites = results["final"], results["sites"]
    tested = scores.tested(scorer, list(final.get("labels", ()))) if scorer else None
    forecasts, kind = scorer and scores.forecasts_tested(scorer, final), library.study.data.outcome
    model = load_model(file) if (file := library.folder.parent / MODEL_FILE).exists() else None
    replay = library.favouring_recent(model.half_life if model else None)
    replayed = samples.replayed(replay)
    drawn = {line.label for line in tested.roc.lines} if tested else set()
    drawn |= set(replayed.labels if replayed and not replayed.pictures else ())
    sent = {
        name: sorted(library.receipts(name)) if _keeps_share(site) else site["releases"]
        for name, site in sites.items()
    }
    # A real server cannot tell whether a site keeps a share until one comes.
    folding = [it for it in sites.values() if it.get("keeps_share", "gaussian" in it["generator"])]
    table = tabular.parts_of(replay, model, scorer)
    coloured = [line.label for chart in table["survival"][1:] for line in chart.lines]
    coloured += [label for label in library.study.labels if label in drawn]
    page = _templates(coloured).get_template("report.html")
    text = page.render(
        results=results,
        final=final if final.get("records") else None,
        simulated="scenario" in results,
        study=library.study,
        written=datetime.now(UTC),
        held=len(library.replay.releases),
        unsent=sum(
            not library.holds(name, round) for name, site in sites.items() for round in site["releases"]
        ),
        closed=sorted({round for _, round in library.replay.releases}),
        sent=sent,
        timeline=timeline(results, sent),
        forgetting=scores.forgetting_map(results["rounds"], library.study.labels),
        by_round=scores.accuracy_by_round(results["rounds"]),
        tested=tested,
        forecasts=forecasts,
        groups=own.groups if (own := tested or forecasts) else [],
        kind=kind and kind.kind,
        private_charts=scores.private_charts(results.get("private_scores")),
        replayed=replayed,
        too_noisy=too_noisy(library),
        statements=guarantee.statements(sites),
        overlaps=guarantee.overlaps(sites),
        summed=guarantee.summed(results),
        share_terms=guarantee.share_terms(folding) if folding and not library.aggregation else [],
        several_sites=guarantee.SEVERAL_SITES,
        settings=_settings(results),
        outcome=final.get("outcome"),
        stopped=final.get("stopped", library.study.labels),
        headline=figures.headline(final),
        **table,
    )
    write_atomically(folder / FILE, text.encode())
    return folder / FILE


def _keeps_share(site: Json) -> bool:
    return bool(site.get("keeps_share")) or in_sums(site)


def _settings(results: Json) -> str:
    settings = results.get("scenario") or {"study": results["study"], **results.get("settings", {})}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)


def _templates(coloured: list[str]) -> jinja2.Environment:
    """`coloured` holds the labels that the charts draw."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=figures.percent,
        counted=figures.counted,
        ranges=figures.ranges,
        at_most=guarantee.at_most,
        against=guarantee.against,
        exact=figures.exact,
        titled=figures.titled,
        private_headline=figures.private_headline,
        written=figures.written,
        score=figures.score,
        interval=figures.interval,
        estimate=figures.estimate,
        plainly=figures.plainly,
        colour=lambda label, place=0: f"n{place}" if label is None else f"c{coloured.index(label)}",
        grouped="{:,}".format,
    )
    return environment


def _source(name: str) -> str:
    """Each template's file ends in .md, as Flower refuses to pack .html and .css files in a bundle."""
    return (Path(__file__).with_name("templates") / f"{name}.md").read_text(encoding="utf-8")


def _as_text(value: Any) -> Any:
    """Escaping stops markup; this also stops characters that reorder or hide the text around a name."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@dataclass
class Events:
    """What happened at one site in the rounds of one column. An `accumulated` batch waits in its share."""

    arrived: int = 0
    accumulated: int = 0
    released: int = 0
    deleted: int = 0
    offline: int = 0


@dataclass(frozen=True)
class Timeline:
    """`width` is the number of rounds to a column, and `starts` holds each column's first."""

    width: int
    starts: range
    sites: dict[str, list[Events]]


def timeline(results: Json, sent: dict[str, list[int]]) -> Timeline | None:
    """`sent` holds the rounds that close each site's releases or shares, which is all that a server knows."""
    logs = {
        name: site.get("timeline") or [{"round": round, "released": True} for round in site["releases"]]
        for name, site in results["sites"].items()
    }
    rounds = [entry["round"] for log in logs.values() for entry in log]
    if not rounds:
        return None
    last = max(results.get("round", 0), *rounds)
    width = math.ceil(last / scores.MOST_COLUMNS)
    starts = range(1, last + 1, width)
    sites = {name: [Events() for _ in starts] for name in logs}
    for name, log in logs.items():
        for entry in log:
            kept = entry["round"] not in sent[name]
            events = sites[name][(entry["round"] - 1) // width]
            events.arrived += entry.get("arrived", 0)
            events.accumulated += entry["released"] and kept
            events.released += entry["released"] and not kept
            events.deleted += entry.get("deleted", 0)
            events.offline += entry.get("offline", False)
    return Timeline(width, starts, sites)


def too_noisy(library: Library) -> dict[str, int]:
    """The records that each such label needs, the label with the most noise first.

    As in the forecast before a simulation, a label's total is spread by the sites' sizes, and evenly over
    each site's releases of it: its count in a single release is mostly noise. A sum counts as a site.
    """
    sites = [[it for it in library.receipts(site).values() if not it.sum] for site in library.sites]
    sites += [[total] for total in library.totals.values()]
    sizes = [max(sum(entry.count for each in own for entry in each.labels.values()), 1) for own in sites]
    encoder = encoder_of(library.study)

    @cache
    def plain_noise(epsilon: float, delta: float) -> float:
        return noise_ratio(library.study, Budget(epsilon=epsilon, delta=delta), 1)

    def noise(header: Header, label: str) -> float:
        if not header.sum or has_cohort(library.study):
            doses = sum(each.part for each in header.sum.members.values()) if header.sum else 1
            return plain_noise(header.epsilon, header.delta) * math.sqrt(doses)
        sigma = max(each.sigma for each in header.labels[label].mechanisms if each.name == "sum")
        return sigma * math.sqrt(encoder.dimension) / encoder.bound

    counts, needs = library.replay.counts, {}
    for label in counts:
        precision, total = 0.0, 0
        for own, size in zip(sites, sizes, strict=True):
            if releases := [each for each in own if label in each.labels]:
                precision += sum((size / len(releases) / noise(each, label)) ** 2 for each in releases)
                total += size
        needs[label] = math.ceil(total / math.sqrt(precision) / MAX_NOISE_RATIO)
    worst_first = sorted(counts, key=lambda label: counts[label] / needs[label])
    return {label: needs[label] for label in worst_first if counts[label] < needs[label]}
