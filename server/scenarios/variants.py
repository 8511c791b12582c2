"""A scenario with one thing changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dpvger.base.yaml_file import validated
from dpvger.studies.calendar import Aggregation
from server.scenarios.arrivals import deal
from server.scenarios.scenario import Scenario, SiteSettings
from server.scenarios.sources import Stream


def with_epsilon(scenario: Scenario, epsilon: float) -> Scenario:
    """At every site. Each keeps its delta."""
    budgets = [
        scenario.policy(site).privacy.model_copy(update={"epsilon": epsilon}) for site in scenario.sites
    ]
    sites = (
        site.model_copy(update={"privacy": own}) for site, own in zip(scenario.sites, budgets, strict=True)
    )
    return scenario.model_copy(update={"sites": tuple(sites)})


def with_release_every(scenario: Scenario, rounds: int) -> Scenario:
    """At every site, with retention raised to match."""
    sites = (
        site.model_copy(update={"release_every": rounds, "retention": max(site.retention, rounds)})
        for site in scenario.sites
    )
    return scenario.model_copy(update={"sites": tuple(sites)})


def with_sum(scenario: Scenario, **changes: int) -> Scenario:
    """With these keys of `aggregation` changed. A scenario without one gets a sum against one colluder."""
    aggregation = scenario.aggregation or Aggregation(kind="secure", colluders=1)
    return scenario.model_copy(update={"aggregation": aggregation.model_copy(update=changes)})


def without_sum(scenario: Scenario) -> Scenario:
    return scenario.model_copy(update={"aggregation": None})


def with_encoder(scenario: Scenario, kind: str) -> Scenario:
    """With that kind's defaults, unless it is the scenario's own."""
    keys = {name: getattr(scenario, name) for name in scenario.model_fields_set} | {"encoder": kind}
    return scenario if kind == scenario.encoder.kind else validated(Scenario, keys, f"--encoders {kind}")


def with_sites(scenario: Scenario, count: int, out_of: int) -> Scenario:
    """`count` new sites with the scenario's budget and generator, each with one part in `out_of`."""
    sites = tuple(SiteSettings(name=f"site{number + 1}", share=1 / out_of) for number in range(count))
    return scenario.model_copy(update={"sites": sites})


def dealt_again(scenario: Scenario, stream: Stream) -> Stream:
    """The records that reached any site, dealt to the scenario's sites by lot. They keep their rounds."""
    taken = stream.arrivals.take(stream.arrivals.sites >= 0)
    return replace(stream, arrivals=deal(scenario, taken.records, rounds=taken.rounds))


@dataclass(frozen=True)
class Sweep:
    """`vary` takes the scenario, a value, and the sweep's largest value. `deals` if the sites are new."""

    title: str
    vary: Callable[[Scenario, Any, Any], Scenario]
    deals: bool = False


SWEEPS = {
    "epsilon": Sweep("Epsilon", lambda scenario, value, _: with_epsilon(scenario, value)),
    "encoders": Sweep("Encoder", lambda scenario, value, _: with_encoder(scenario, value)),
    "release_every": Sweep(
        "Rounds between releases", lambda scenario, value, _: with_release_every(scenario, int(value))
    ),
    "every": Sweep("Rounds to a secure sum", lambda scenario, value, _: with_sum(scenario, every=int(value))),
    "colluders": Sweep(
        "Sites that may collude", lambda scenario, value, _: with_sum(scenario, colluders=int(value))
    ),
    "sites": Sweep(
        "Sites that split the same records",
        lambda scenario, value, _: with_sites(scenario, int(value), int(value)),
        deals=True,
    ),
    "joining": Sweep(
        "Sites that join, each with its own records",
        lambda scenario, value, most: with_sites(scenario, int(value), int(most)),
        deals=True,
    ),
}
