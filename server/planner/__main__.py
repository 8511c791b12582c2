"""`dpvger plan SCENARIO`, also run as `python -m server.planner`."""

from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError
from server.simulate import options


def _values(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="A,B,...", help=about)
    return option


def main(
    scenario: options.ScenarioArgument,
    epsilon: Annotated[str | None, _values("Sweep every site's epsilon.  [default: 0.1,0.3,1,3]")] = None,
    release_every: Annotated[str | None, _values("Sweep the rounds between releases.")] = None,
    sites: Annotated[str | None, _values("Sweep the number of sites that split the same records.")] = None,
    joining: Annotated[str | None, _values("Sweep the number of sites, each adding records.")] = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="[LABEL=]COUNT", help="Run nothing: check a label's expected total for noise."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write.  [default: runs/NAME-plan]")
    ] = None,
    seeds: options.SeedsOption = 3,
    metric: options.MetricOption = None,
    backend: options.BackendOption = options.Where.RAY,
    changes: options.ChangesOption = None,
    every: Annotated[str | None, _values("Sweep the rounds to a secure sum.")] = None,
    colluders: Annotated[str | None, _values("Sweep the colluders that a secure sum withstands.")] = None,
    encoders: Annotated[str | None, _values("Compare these encoders, as in gradients,colour.")] = None,
) -> None:
    """Plots what epsilon, slower releases, more sites or a secure sum buy, and warns of drowning labels.

    A sweep uses the records many times and prints exact scores. Run it on public or simulated data.
    """
    from server.planner.sweeps import check_expected, plan, publish, show_assumptions, sweeps_from
    from server.scenarios.scenario import find_scenario, load_scenario
    from server.trials import headline, trying

    path = find_scenario(scenario)
    settings = load_scenario(path, changes or ())
    given = {"epsilon": epsilon, "release_every": release_every, "sites": sites, "joining": joining}
    given |= {"every": every, "colluders": colluders, "encoders": encoders}
    if expect and (out or any(text is not None for text in given.values())):
        raise InputError("--expect: runs and writes nothing, so it takes no sweep and no --out. Use --set.")
    if expect:
        return check_expected(settings, path, expect)
    sweeps = sweeps_from(given, settings)
    with trying(settings, path, seeds, backend, out, "plan") as (runs, workers, folder):
        results = plan(runs, sweeps, headline(metric, settings), workers)
    publish(results, folder)
    show_assumptions(settings, sweeps)


if __name__ == "__main__":
    console.run(main)
