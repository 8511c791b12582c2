"""`dpvger export RUN --out FILE.onnx`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.base.disk import write_atomically
from dpvger.errors import InputError


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's or a server's folder, or a model file.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="Where to write.")],
) -> None:
    """Writes the model as one ONNX file, from raw columns or pixels to `probabilities`."""
    if out.suffix.lower() != ".onnx" or (out.exists() and not out.is_file()):
        raise InputError(f"{out}: is not an .onnx file. Name one with --out.")
    from dpvger.export.whole import as_onnx
    from dpvger.models.model import load_model

    model = load_model(run)
    data = as_onnx(model, str(run))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out.resolve(), data)
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None
    if not model.private:
        console.say("Warning: this model is NOT PRIVATE: it comes from --reproducible, or from a Learner.")
    console.show(f"Wrote {out}. Its output `probabilities` is of: {', '.join(model.study.labels)}")
