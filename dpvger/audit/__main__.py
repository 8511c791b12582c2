"""python -m dpvger.audit"""

from collections.abc import Sequence
from typing import Annotated

import typer

from dpvger.audit.finding import Finding
from dpvger.base import console
from dpvger.errors import InputError, suggest

FEWEST_TRIALS = 500


def audit(
    generator: Annotated[str | None, typer.Option(help="Audit only this kind of generator.")] = None,
    trials: Annotated[
        int, typer.Option(min=FEWEST_TRIALS, help="Fits with the canary, and as many without.")
    ] = 1000,
    pretrained: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also check this model as a `pretrained` encoder.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where to fit: cpu, cuda, cuda:N or auto.")] = "cpu",
) -> None:
    """Tests the installed fitting code for privacy leaks, on made-up data. Exits with 1 if a check fails.

    An audit can expose a leak. It cannot prove that there is none.
    """
    from dpvger.audit.cases import all_cases
    from dpvger.audit.encoding import check_pretrained
    from dpvger.audit.suite import audit_case, audit_encoders, audit_shared
    from dpvger.base.devices import pick_device
    from dpvger.generators.kinds import KINDS

    if generator is not None and generator not in KINDS:
        raise InputError(f"--generator: {generator!r} is no kind of generator. {suggest(generator, KINDS)}")
    cases = [case for case in all_cases(pick_device(device)) if generator in (None, case.generator["kind"])]
    findings: list[Finding] = []
    if pretrained is not None:  # First, so that a wrong name costs no wait.
        with console.working(f"Auditing the encoder {pretrained}"):
            findings.append(check_pretrained(pretrained, pick_device(device)))
    for number, case in enumerate(cases, 1):
        with console.working(f"Auditing {case.name} ({number} of {len(cases)})"):
            findings += audit_case(case, trials)
    with console.working("Auditing the encoders, and the source of noise"):
        findings += [*audit_encoders(cases), *audit_shared(trials)]
    _report(findings)


def _report(findings: Sequence[Finding]) -> None:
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
