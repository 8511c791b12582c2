"""`dpvger data check | draft | reference`, also run as `python -m dpvger.data`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console


def check(
    settings: Annotated[Path, typer.Argument(metavar="YAML", help="A scenario, or a study.yaml.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Files or folders to read.  [default: the scenario's own]"),
    ] = None,
) -> None:
    """Shows what would be dropped or changed. Spends no budget, and writes and sends nothing."""
    from dpvger.data.check import check_files

    data = check_files(settings, files or (), refuse_losses=True)
    if data.site_column or data.round_column:
        console.show("For the rows that reach no site or round, run: dpvger simulate YAML --check")


def draft(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV, TSV, Excel or Parquet file.")],
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Or the time to an event, with...")
    ] = None,
    event: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="1 for the event, 0 if censored.")
    ] = None,
    number: Annotated[str | None, typer.Option(metavar="COLUMN", help="Or a number to predict.")] = None,
    patient: Annotated[str | None, typer.Option(metavar="COLUMN", help="The patient's id.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.yaml", help="A new file.  [default: print]")
    ] = None,
) -> None:
    """Drafts a scenario from a file's header. You fill in bounds and categories from public knowledge."""
    from dpvger.data.check import write_draft

    roles = {"label": label, "time": time, "event": event, "number": number, "patient": patient}
    write_draft(file, {role: name for role, name in roles.items() if name}, out)


def reference(
    settings: Annotated[Path, typer.Argument(metavar="YAML", help="A scenario, or a study.yaml.")],
    records: Annotated[
        int,
        typer.Option(min=1, max=10**9, help="How many records the study expects, in all. A public guess."),
    ],
    releases: Annotated[
        int, typer.Option(min=1, max=10**9, help="How many plain releases or sums they will come in.")
    ] = 1,
    epsilon: Annotated[float, typer.Option(min=0.01, max=100, help="The sites' budget.")] = 1.0,
) -> None:
    """Turns the public images under `encoder.images` into a file of centre and whitening, beside YAML."""
    from dpvger.data.reference import write_reference

    write_reference(settings, records, releases, epsilon)


COMMANDS = (check, draft, reference)

if __name__ == "__main__":
    console.run(*COMMANDS, about="Prepares a study's data.")
