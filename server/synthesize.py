"""`dpvger synthesize RUN_DIR --rows N --out FILE.csv`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console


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
    from dpvger.learning.synthesis import check_target, synthetic_records, write_records
    from server.core.stored import replay_of

    replay = replay_of(run)
    check_target(replay.study, out, force)
    if not replay.private:
        console.say("Warning: these records are NOT PRIVATE: their releases come from --reproducible.")
    with console.working("Synthesizing"):
        write_records(replay.study, synthetic_records(replay, rows, seed), out)
    console.show(f"Wrote {rows:,} synthetic {'record' if rows == 1 else 'records'} to {out}")
