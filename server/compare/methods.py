"""What `--methods` and `--site` may name. Importing this stays quick, for `--help`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING

from dpvger.errors import InputError, suggest

if TYPE_CHECKING:
    from server.scenarios.scenario import Scenario


class Method(StrEnum):
    DPVGER = "dpvger"
    SUM = "sum"
    DISCRIMINANT = "discriminant"
    FEDAVG = "fedavg"
    FEDAVG_SUM = "fedavg-sum"
    ALONE = "alone"
    RETENTION = "retention"
    OWN_RELEASES = "own-releases"
    POOLED = "pooled"
    TREES = "trees"


USUAL = frozenset(Method) - {Method.OWN_RELEASES}
FOR_A_SITE = frozenset(Method) - {Method.DISCRIMINANT, Method.FEDAVG, Method.FEDAVG_SUM, Method.TREES}


def methods_from(text: str | None, for_a_site: bool) -> frozenset[Method]:
    """A site's answer needs the baseline that it is judged against."""
    if text is None:
        return FOR_A_SITE if for_a_site else USUAL
    names, known = text.casefold().replace(",", " ").split(), [each.value for each in Method]
    for name in names or [""]:
        if name not in (*known, "all"):
            raise InputError(f"--methods: {name!r} is not a method. {suggest(name, [*known, 'all'])}")
    chosen = frozenset(Method if "all" in names else map(Method, names))
    return chosen | {Method.RETENTION} if for_a_site else chosen


def sites_from(given: Sequence[str], scenario: "Scenario") -> list[int]:
    """Positions in the scenario, by a site's name or else one of its `values`, in any case."""
    places = {text.casefold(): n for n, site in enumerate(scenario.sites) for text in site.takes}
    places |= {site.name.casefold(): n for n, site in enumerate(scenario.sites)}
    for name in given:
        if name.casefold() not in places:
            remedy = suggest(name, [site.name for site in scenario.sites])
            raise InputError(f"--site: {name!r} is not a site of {scenario.name}. {remedy}")
    return sorted({places[name.casefold()] for name in given})
