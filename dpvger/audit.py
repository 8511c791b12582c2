"""python -m dpvger.audit"""

from collections.abc import Sequence
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
import yaml

from dpvger.base import console
from dpvger.base.plugins import GROUPS, Registry, allow_plugins
from dpvger.errors import InputError

FEWEST_TRIALS = 500


def audit(
    generator: Annotated[
        str | None, typer.Option(metavar="KIND", help="Audit only this generator, built in or of a plug-in.")
    ] = None,
    trials: Annotated[
        int, typer.Option(min=FEWEST_TRIALS, help="Fits with the canary, and as many without.")
    ] = 1000,
    pretrained: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also check this model as a `pretrained` encoder.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where to fit: cpu, cuda, cuda:N or auto.")] = "cpu",
    encoder: Annotated[
        str | None, typer.Option(metavar="KIND", help="Audit only this encoder, built in or of a plug-in.")
    ] = None,
) -> None:
    """Tests the installed fitting code for privacy leaks, on made-up data. Exits with 1 if a check fails.

    An audit can expose a leak. It cannot prove that there is none.
    """
    from dpvger.measure.settings import GENERATORS
    from dpvger.studies.encoder_settings import ENCODERS

    fitter, reader = _kind("generator", generator, GENERATORS), _kind("encoder", encoder, ENCODERS)
    # The checks run whole sites, so they lie in a higher layer and are loaded by name, as sub-commands are.
    _report(resolve_name("sites.audit.suite:run")(fitter, reader, pretrained, trials, device))


def _kind(role: str, given: str | None, kinds: Registry[Any]) -> dict[str, Any] | None:
    """A name, or settings as in a scenario. Naming a plug-in here allows it."""
    if given is None:
        return None
    try:
        keys = yaml.safe_load(given) if given.lstrip().startswith("{") else {"kind": given}
        name = keys["kind"] = str(keys["kind"])
    except (yaml.YAMLError, KeyError, TypeError):
        raise InputError(f"--{role}: give a name, or settings such as '{{kind: NAME, key: 1}}'.") from None
    if name not in kinds and name in entry_points(group=GROUPS[role]).names:
        allow_plugins(name)
    try:
        kinds.named(name)
    except ValueError as error:
        raise InputError(f"--{role}: {error}") from None
    return dict(keys)


def _report(findings: Sequence[Any]) -> None:
    rows = [(each.subject, each.check, "ok" if each.passed else "FAILED", each.evidence) for each in findings]
    console.show_table(("subject", "check", "result", "evidence"), rows)
    failed = sum(not each.passed for each in findings)
    chance = sum(each.false_alarm for each in findings)
    if failed:
        console.show(f"\n{failed} of {len(findings)} checks FAILED. Release nothing with this code.")
    else:
        console.show(f"\nAll {len(findings)} checks passed. That is no proof that there is no leak.")
    console.show(f"Correct code fails a statistical check with a chance of at most {chance:.1e} a run.")
    if failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    console.run(audit)
