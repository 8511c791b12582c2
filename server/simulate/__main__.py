"""`dpvger simulate SCENARIO`, also run as `python -m server.simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError
from server.simulate import options


def main(
    scenario: options.ScenarioArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder.  [default: runs/NAME]")
    ] = None,
    backend: options.BackendOption = options.Where.RAY,
    changes: options.ChangesOption = None,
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

    if ray_address and backend == options.Where.LOCAL:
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
    from server.simulate.backend import backend_for
    from server.simulate.simulation import default_folder, identity_of, show_results, simulate

    warn_of_noise(settings, stream)
    if check:
        return
    out = out or default_folder(identity_of(settings, stream, reproducible))
    show_results(
        simulate(settings, stream, out, backend_for(settings, backend, ray_address), reproducible), out
    )


if __name__ == "__main__":
    console.run(main)
