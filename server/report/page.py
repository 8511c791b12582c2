"""Gathers the parts of the report and fills in the templates."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from dpvger.base.console import plain
from dpvger.base.disk import write_atomically
from dpvger.encoders.choice import BY_COLUMN
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.report import curves, figures, grids, guarantee, noise, private, samples

FILE = "report.html"


def write_report(folder: Path, results: Json, library: Library, scorer: Scorer | None = None) -> Path:
    """Leaves out whatever is not known: a real server has no arrivals, and maybe no scores or releases.

    `scorer` must have scored the final model last.
    """
    final, sites = results["final"], results["sites"]
    tested = curves.tested(scorer, list(final.get("labels", ()))) if scorer else None
    replayed = samples.replayed(library.replay)
    drawn = {line.label for line in tested.roc.lines} if tested else set()
    drawn |= set(replayed.labels if replayed and not replayed.pictures else ())
    page = _templates([label for label in library.study.labels if label in drawn]).get_template("report.html")
    text = page.render(
        results=results,
        final=final if final.get("accuracy") is not None else None,
        simulated="scenario" in results,
        study=library.study,
        written=datetime.now(UTC),
        held=len(library.replay.releases),
        unsent=sum(
            not library.holds(name, round) for name, site in sites.items() for round in site["releases"]
        ),
        timeline=grids.timeline(results),
        forgetting=grids.forgetting_map(results["rounds"], library.study.labels),
        by_round=curves.accuracy_by_round(results["rounds"]),
        tested=tested,
        private_charts=private.charts(results.get("private_scores")),
        replayed=replayed,
        too_noisy=noise.too_noisy(library),
        statements=guarantee.statements(sites),
        overlaps=guarantee.overlaps(sites),
        summed=guarantee.summed(results),
        several_sites=guarantee.SEVERAL_SITES,
        settings=_settings(results),
        outcome=final.get("outcome"),
        stopped=final.get("stopped", library.study.labels),
        headline=figures.headline(final),
        **{"explained": None, "likeness": None, **_of_a_table(library, scorer)},
    )
    write_atomically(folder / FILE, text.encode())
    return folder / FILE


def _of_a_table(library: Library, scorer: Scorer | None) -> Json:
    if library.study.encoder.kind not in BY_COLUMN or not library.replay.labels:
        return {}
    from server.report.tabular import parts_of

    return parts_of(library, scorer)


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
        decimal=figures.decimal,
        counted=figures.counted,
        ranges=figures.ranges,
        at_most=guarantee.at_most,
        against=guarantee.against,
        exact=figures.exact,
        titled=figures.titled,
        score=figures.score,
        interval=figures.interval,
        estimate=figures.estimate,
        plainly=figures.plainly,
        colour=lambda label, place=0: f"n{place}" if label is None else f"c{coloured.index(label)}",
        grouped="{:,}".format,
    )
    return environment


def _source(name: str) -> str:
    """Each template's file ends in .md, as a Flower bundle can hold no .html or .css file."""
    return (Path(__file__).with_name("templates") / f"{name}.md").read_text(encoding="utf-8")


def _as_text(value: Any) -> Any:
    """Escaping stops markup; this also stops characters that reorder or hide the text around a name."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value
