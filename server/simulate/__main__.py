"""`dpvger simulate SCENARIO`, also run as `python -m server.simulate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError


class BackendKind(StrEnum):
    RAY = "ray"
    LOCAL = "local"


def main(
    scenario: Annotated[
        str, typer.Argument(help="A YAML file, or a shipped scenario such as three_hospitals.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder.  [default: runs/NAME]")
    ] = None,
    backend: Annotated[
        BackendKind, typer.Option(help="Fit side by side on Ray, or in this process.")
    ] = BackendKind.RAY,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in privacy.epsilon=2."),
    ] = None,
    reproducible: Annotated[
        bool,
        typer.Option("--reproducible", help="Seed the noise, for public data. The run is then NOT PRIVATE."),
    ] = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster, and send it the records.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only show what the data would lose or change. Spends nothing.")
    ] = False,
) -> None:
    """Simulates a consortium of sites and its server. Run the same command again to resume."""
    from server.scenarios.scenario import find_scenario, load_scenario
    from server.scenarios.sources import load_stream

    if ray_address and backend == BackendKind.LOCAL:
        raise InputError("--ray-address: makes no sense with --backend local. Remove one of the two.")
    path = find_scenario(scenario)
    settings = load_scenario(path, changes or ())
    if check:
        from dpvger.data.check import check_files

        check_files(path, (), changes or ())
    with console.working("Reading the data"):
        stream = load_stream(settings, path)
    for note in stream.notes:
        console.say(note)

    from server.scenarios.noise_forecast import warn_of_noise
    from server.simulate.simulation import backend_for, default_folder, identity_of, simulate
    from server.simulate.summary import show_results

    warn_of_noise(settings, stream)
    if check:
        return
    out = out or default_folder(identity_of(settings, stream, reproducible))
    show_results(
        simulate(settings, stream, out, backend_for(settings, backend, ray_address), reproducible), out
    )


if __name__ == "__main__":
    console.run(main)
