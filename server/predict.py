"""`dpvger predict RUN_DIR INPUT --out FILE.csv`, also run as `python -m server.predict`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.base.predict_options import PrevalenceOption, ReasonsOption, ThresholdOption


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
) -> None:
    """Writes a row per input row, in order: prediction, p_<label> for each label, and uncertainty."""
    from dpvger.learning.predictions import following, with_threshold, write_predictions
    from dpvger.models.model import load_model
    from dpvger.release import load_release
    from server.core.withdrawn import shelved

    model = with_threshold(load_model(run), threshold)
    files = (
        path for name, _, path in shelved(run / "releases") if name == site and path.suffix != ".refused"
    )
    model = following(model, prevalence, site, (load_release(each).header for each in files))
    if not model.private:
        console.say("Warning: this model is NOT PRIVATE: it comes from --reproducible, or from a Learner.")
    with console.working("Predicting"):
        rows, notes = write_predictions(model, source, out, keep or (), reasons)
    for note in notes:
        console.say(note)
    console.show(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {out}")


if __name__ == "__main__":
    console.run(predict)
