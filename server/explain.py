"""`dpvger explain RUN [--json]`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dpvger.base.console import say, show, show_table
from dpvger.errors import InputError


def explain(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A simulation's or a server's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Shows each column's odds ratios and the cohort's characteristics, with intervals."""
    from dpvger.models.model import load_model
    from server.core.stored import replay_of
    from server.report.tabular import explained

    replay, model = replay_of(run), load_model(run)
    if not replay.cohort_pool:
        raise InputError(
            f"{run}: cannot be explained. That needs the encoder curves, or table within the same limits, "
            f"and `generator: gaussian` at every site. Its encoder is {replay.study.encoder.kind}."
        )
    if not (found := explained(run / "releases", replay, model)):
        raise InputError(
            f"{run}: its model is behind its releases. Let the server or the simulation catch up."
        )
    if not model.private:
        say("Warning: this model is NOT PRIVATE: it comes from --reproducible.")
    if as_json:
        show(json.dumps(found, indent=1))
    else:
        _show(found)


def _show(found: dict[str, Any]) -> None:
    from server.report.cohort import cohort_tables
    from server.report.figures import estimate, plainly

    for label, columns in found["odds_ratios"].items():
        show(f"\nOdds of {label} against {found['against']}, with the other columns at their average")
        show_table(
            ["Column", "At", "Odds ratio (95% interval)"],
            (
                [
                    "" if index else name,
                    "missing" if point["at"] is None else plainly(point["at"]),
                    "1, the reference" if point["at"] == effect["reference"] else estimate(point),
                ]
                for name, effect in columns.items()
                for index, point in enumerate(effect["points"])
            ),
        )
    if pairs := found["interactions"]:
        show(f"\nEffects that depend on each other: {'; '.join(map(' with '.join, pairs))}.")
    for title, (header, *rows) in cohort_tables(found):
        show(f"\nThe cohort: {title.lower()}")
        show_table(header, rows)
    show("\nThe intervals include the privacy noise. Odds ratios show associations, not causes.")
