"""`dpvger paper --out DIR`, also run as `python -m dpvger.paper`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError, suggest
from dpvger.paper.curves import CURVES


def main(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets figure1.png, paper.json and runs.json.")
    ] = Path("runs/paper"),
    curves: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help=f"Only these, of: {', '.join(CURVES)}.")
    ] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="Average over seeds 0 to N - 1.")
    ] = 1,
    validation: Annotated[
        bool, typer.Option("--validation", help="Score on held-out training images, for tuning.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="A trial of seconds, whose figures mean nothing.")
    ] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Runs the paper's experiment, single-head Split MNIST. Run the same command again to resume."""
    names = list(dict.fromkeys(",".join(curves or CURVES).replace(",", " ").split()))
    for name in names or [""]:
        if name not in CURVES:
            raise InputError(f"--curves: {name!r} is not a curve. {suggest(name, CURVES)}")

    from dpvger.paper.experiment import run_paper, show_runs

    show_runs(run_paper(out, names, seeds, quick=quick, validation=validation, device=device))
    console.show(f"\nWrote {out / 'figure1.png'} and {out / 'paper.json'}")


if __name__ == "__main__":
    console.run(main)
