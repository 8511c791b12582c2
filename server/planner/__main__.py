"""`dpvger plan SCENARIO`, also run as `python -m server.planner`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError
from server.trials import options

if TYPE_CHECKING:
    from server.scenarios.scenario import Scenario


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
    from server.planner.flags import sweeps_from
    from server.scenarios.scenario import find_scenario, load_scenario

    path = find_scenario(scenario)
    settings = load_scenario(path, changes or ())
    given = {"epsilon": epsilon, "release_every": release_every, "sites": sites, "joining": joining}
    given |= {"every": every, "colluders": colluders, "encoders": encoders}
    if expect and (out or any(text is not None for text in given.values())):
        raise InputError("--expect: runs and writes nothing, so it takes no sweep and no --out. Use --set.")
    if expect:
        return _check(settings, path, expect)
    sweeps = sweeps_from(given, settings)

    from server.planner.sweeps import plan, publish, show_assumptions
    from server.scenarios.noise_forecast import warn_of_noise
    from server.trials.output import filling, folder_for
    from server.trials.seeds import reseeded
    from server.trials.workers import workers_on

    runs = reseeded(settings, path, seeds)
    warn_of_noise(*runs[0])
    out = folder_for(out, f"{settings.name}-plan")
    with filling(out), workers_on(backend) as workers:
        results = plan(runs, sweeps, options.headline(metric, len(settings.data.labels)), workers)
    publish(results, out)
    show_assumptions(settings, sweeps)


def _check(scenario: "Scenario", path: Path, expect: list[str]) -> None:
    """Opens the data only to learn the size of its images, and only if the scenario does not give it."""
    from dpvger.data.source import find_source, study_of
    from dpvger.generators.gaussian import MAX_NOISE_RATIO
    from server.planner.flags import totals_from
    from server.planner.sweeps import show_assumptions
    from server.scenarios.noise_forecast import noise_ratios, warning

    data = scenario.data
    totals = totals_from(expect, list(data.labels))
    needs_size = not data.columns and data.image is None
    first = find_source(data.source or scenario.sites[0].source or "", path).path if needs_size else path
    study = study_of(scenario.name, data, scenario.encoder, path, first)
    if not (ratios := noise_ratios(scenario, study, totals)):
        raise InputError(f"--expect: no round of {path} declares these labels. Add them to one.")
    console.show_table(
        ["Label", "Records expected", "Noise in its mean"],
        ([label, f"{totals[label]:,.0f}", f"{ratio:.3f}"] for label, ratio in ratios.items()),
    )
    fine = f"None of these labels would drown: that takes noise above {MAX_NOISE_RATIO:g}."
    console.show("\n" + (warning(scenario, study, totals) or fine))
    show_assumptions(scenario, {})


if __name__ == "__main__":
    console.run(main)
