"""The commands that use a run's model: `predict`, `explain`, `export` and `synthesize`."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dpvger.base import console
from dpvger.base.console import (
    AtOption,
    PrevalenceOption,
    ReasonsOption,
    ThresholdOption,
    say,
    show,
    show_table,
)
from dpvger.base.disk import write_atomically
from dpvger.errors import InputError

if TYPE_CHECKING:
    from dpvger.models.model import Model


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or a model file.")],
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, an .npz or IDX file, an image, or a folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Where to write.")],
    keep: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="COLUMN", help="Copy this column too, besides the study's id columns."),
    ] = None,
    threshold: ThresholdOption = None,
    reasons: ReasonsOption = 0,
    prevalence: PrevalenceOption = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="Follow the prevalence in this site's plain releases.")
    ] = None,
    at: AtOption = None,
) -> None:
    """Writes a row per input row, in order: a label and each one's probability, a risk, or a number."""
    from dpvger.learning.predictions import following, with_threshold, write_predictions
    from dpvger.models.model import load_model
    from server.core.index import Index

    model = with_threshold(load_model(run), threshold)
    releases = Index(run / "releases").load(site) if site else ()
    model = following(model, prevalence, site, (each.header for each in releases))
    _warn_unless_private(model)
    with console.working("Predicting"):
        rows, notes = write_predictions(model, source, out, keep or (), reasons, at)
    for note in notes:
        say(note)
    show(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {out}")


def _warn_unless_private(model: "Model") -> None:
    if not model.private:
        say("Warning: this model is NOT PRIVATE: it comes from --reproducible, or from a Learner.")


def explain(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A simulation's or a server's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    per: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=STEP", help="Give this number's effect for that step, as in age=10."),
    ] = None,
) -> None:
    """Shows each column's effects, the model's equation or the survival curve, and the cohort."""
    from dpvger.learning.explanation import explanation
    from dpvger.models.model import load_model
    from server.core.library import replay_of

    replay, model = replay_of(run), load_model(run)
    if not replay.cohort:
        raise InputError(
            f"{run}: cannot be explained. That needs the encoder curves, or table within the same limits, "
            f"and `generator: gaussian` at every site. Its encoder is {replay.study.encoder.kind}."
        )
    if not (found := explanation(model, replay, _steps(per or []))):
        raise InputError(
            f"{run}: its model is behind its releases. Let the server or the simulation catch up."
        )
    _warn_unless_private(model)
    if as_json:
        show(json.dumps(found, indent=1))
    else:
        _show(found)


def _steps(given: list[str]) -> dict[str, float]:
    steps = {}
    for text in given:
        name, _, step = text.rpartition("=")
        with suppress(ValueError):
            steps[name] = float(step)
        if not 0 < steps.get(name, 0) < math.inf:
            raise InputError(
                f"--per {text}: is not understood. Give a column and a step, as in --per age=10."
            )
    return steps


def _show(found: dict[str, Any]) -> None:
    from server.report.figures import estimate, plainly
    from server.report.tabular import cohort_tables, effects_in, equation_rows, step_rows, survival_rows

    if "survival" in found:
        show("\nThe share without the event (95% interval)")
        header, *rows = survival_rows(found)
        show_table(header, rows)
    for noun, null, label, columns in effects_in(found):
        title = f"Odds of {label} against {found['against']}" if label else f"{noun}s"
        show(f"\n{title}, adjusted for the other columns")
        show_table(
            ["Column", "At", f"{noun} (95% interval)"],
            (
                [
                    "" if index else name,
                    "missing" if point["at"] is None else plainly(point["at"]),
                    f"{null}, the reference" if point["at"] == effect["reference"] else estimate(point),
                ]
                for name, effect in columns.items()
                for index, point in enumerate(effect["points"])
            ),
        )
        if rows := step_rows(columns):
            show("")
            show_table(["Number", "Step", f"Mean {noun.lower()} (95% interval)"], rows)
    for label, equation in (found["equation"] or {}).items():
        show(f"\nThe model's log odds of {label} against {found['against']} are the sum of these parts")
        show_table(["Column", "Part"], equation_rows(equation, found["incomplete"]))
    if pairs := found["interactions"]:
        show(f"\nEffects that depend on each other: {'; '.join(map(' with '.join, pairs))}.")
    for title, (header, *rows) in cohort_tables(found):
        show(f"\nThe cohort: {title.lower()}")
        show_table(header, rows)
    if half_life := found["half_life"]:
        show(f"\nAs in the model, a record's weight halves every {half_life:g} round(s), in the counts too.")
    if found["rough"]:
        show("\nA figure without an interval can be far out, so do not quote it.")
    show("\nThe intervals include the privacy noise. Effects show associations, not causes.")


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's or a server's folder, or a model file.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="Where to write.")],
) -> None:
    """Writes the model as one ONNX file, from raw columns or pixels to probabilities, risks or a number."""
    if out.suffix.lower() != ".onnx" or (out.exists() and not out.is_file()):
        raise InputError(f"{out}: is not an .onnx file. Name one with --out.")
    from dpvger.export.whole import as_onnx, described
    from dpvger.models.model import load_model

    model = load_model(run)
    data = as_onnx(model, str(run))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out.resolve(), data)
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None
    _warn_unless_private(model)
    show(f"Wrote {out}. {described(model.study)}")


def synthesize(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A simulation's or a server's folder.")],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE.csv", help="Where to write; for images, an .npz file or a new folder."),
    ],
    rows: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows or images.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Sets the draw.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that exists.")] = False,
) -> None:
    """Writes synthetic records, from the releases alone and at no further cost in privacy."""
    from dpvger.base.files import MODEL_FILE
    from dpvger.learning.synthesis import check_target, synthetic_records, write_records
    from dpvger.models.model import load_model
    from server.core.library import replay_of

    replay = replay_of(run)
    check_target(replay.study, out, force)
    if not replay.private:
        say("Warning: these records are NOT PRIVATE: their releases come from --reproducible.")
    model = load_model(run) if replay.cohort and (run / MODEL_FILE).exists() else None
    with console.working("Synthesizing"):
        write_records(replay.study, synthetic_records(replay, rows, seed, model), out)
    show(f"Wrote {rows:,} synthetic {'record' if rows == 1 else 'records'} to {out}")


if __name__ == "__main__":
    console.run(predict)
