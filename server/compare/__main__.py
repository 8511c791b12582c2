"""`dpvger compare SCENARIO`, also run as `python -m server.compare`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from server.compare.methods import Method, methods_from, sites_from
from server.simulate import options


def main(
    scenario: options.ScenarioArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write.  [default: runs/NAME-comparison]")
    ] = None,
    seeds: options.SeedsOption = 3,
    metric: options.MetricOption = None,
    alone: Annotated[
        int | None,
        typer.Option(
            min=0, help="So many sites train alone, large to small.  [default: 5, or 0 with --site]"
        ),
    ] = None,
    backend: options.BackendOption = options.Where.RAY,
    changes: options.ChangesOption = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Say whether joining pays for this site, on its own test records."),
    ] = None,
    methods: Annotated[
        str | None, typer.Option(metavar="A,B,...", help=f"Run only these: {', '.join(Method)}, or all.")
    ] = None,
) -> None:
    """Compares dpvger with and without a secure sum, tuned DP-FedAvg, sites alone, and all data pooled.

    It uses the records many times and prints exact scores. Run it on public or simulated data.
    """
    from server.scenarios.scenario import find_scenario, load_scenario

    path = find_scenario(scenario)
    settings = load_scenario(path, changes or ())
    asked, chosen = sites_from(site or (), settings), methods_from(methods, bool(site))
    alone = (0 if site else 5) if alone is None else alone

    from server.compare.comparison import compare, publish
    from server.trials import headline, trying

    with trying(settings, path, seeds, backend, out, "comparison") as (runs, workers, folder):
        results = compare(runs, headline(metric, settings), alone, workers, chosen, asked)
    publish(results, folder)


if __name__ == "__main__":
    console.run(main)
