"""`dpvger compare SCENARIO`, also run as `python -m server.compare`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from server.trials import options


def main(
    scenario: options.ScenarioArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write.  [default: runs/NAME-comparison]")
    ] = None,
    seeds: options.SeedsOption = 3,
    metric: options.MetricOption = None,
    alone: Annotated[
        int, typer.Option(min=0, help="At most so many sites train alone, from the largest to the smallest.")
    ] = 5,
    backend: options.BackendOption = options.Where.RAY,
    changes: options.ChangesOption = None,
) -> None:
    """Compares dpvger with tuned DP-FedAvg, a discriminant, each site alone, and all data pooled.

    It uses the records many times and prints exact scores. Run it on public or simulated data.
    """
    from server.scenarios.scenario import find_scenario, load_scenario

    path = find_scenario(scenario)
    settings = load_scenario(path, changes or ())

    from server.compare.comparison import compare
    from server.compare.display import publish
    from server.scenarios.noise_forecast import warn_of_noise
    from server.trials.output import filling, folder_for
    from server.trials.seeds import reseeded
    from server.trials.workers import workers_on

    runs = reseeded(settings, path, seeds)
    warn_of_noise(*runs[0])
    out = folder_for(out, f"{settings.name}-comparison")
    with filling(out), workers_on(backend) as workers:
        results = compare(runs, options.headline(metric, len(settings.data.labels)), alone, workers)
    publish(results, out)


if __name__ == "__main__":
    console.run(main)
