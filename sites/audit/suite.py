"""The whole audit, check by check. A new check is one more entry of a table here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.measure.settings import GENERATORS
from sites.audit import lies, noise, records, sums, traffic
from sites.audit.accountant import Finding, judged
from sites.audit.cases import Case, all_cases, cases_of, fold_cases
from sites.audit.curators import compared
from sites.audit.receipts import check_canary, check_receipt
from sites.audit.sizes import check_sizes

Check = Callable[[Case, int], Iterable[Finding]]
"""Takes a case and the number of trials. Finds nothing where it does not apply."""
Kind = dict[str, Any] | None

OF_EACH_CASE: dict[str, Check] = {
    "replay": lambda case, trials: [compared("replay", case.name, records.odd_records(case))],
    "patients": lambda case, trials: (
        [] if case.samples or case.data else [compared("patients", case.name, records.tangled_batches(case))]
    ),
    "sizes": lambda case, trials: check_sizes(case) if case.large else [],
    "receipt": lambda case, trials: [check_receipt(case)],
    "scores": lambda case, trials: records.check_scores(case) if case.evaluation and not case.samples else [],
    "noise": lambda case, trials: (
        [] if case.noise_at is None else noise.check_noise(case, trials // (3 if case.thorough else 12))
    ),
    "canary": lambda case, trials: (
        check_canary(case, trials // (4 if case.samples else 1)) if case.thorough else []
    ),
}

OF_ALL: dict[str, Check] = {
    "large draws": lambda case, trials: noise.check_large_draws(trials // 16),
    "samples": lambda case, trials: [noise.check_samples(trials)],
    "key": lambda case, trials: [judged("key", noise.CURATOR, noise.secret_bytes, case)],
    "processes": lambda case, trials: [noise.check_processes()],
    "mask keys": lambda case, trials: [judged("mask keys", sums.SUBJECT, sums.mask_keys)],
    "sums": sums.check_sums,
    "lies": lies.check_lies,
    "histories": sums.check_histories,
    "all bytes": lambda case, trials: traffic.of_both_sites("all bytes", traffic.all_bytes),
    "secrets": lambda case, trials: traffic.of_both_sites("secrets", traffic.secrets),
    "damage": lambda case, trials: traffic.of_both_sites("damage", traffic.damage),
}
"""Checks of what all generators share. They run once, on a plain case."""


def run(fitter: Kind, reader: Kind, pretrained: str | None, trials: int, device: str) -> list[Finding]:
    """`fitter` and `reader` are the settings of the one generator and encoder to audit, if any."""
    where = pick_device(device)
    if reader or (fitter and (len(fitter) > 1 or fitter["kind"] not in GENERATORS.built_in)):
        cases = [replace(case, device=where) for case in cases_of(fitter or {"kind": "gaussian"}, reader)]
    else:
        cases = [case for case in all_cases(where) if not fitter or fitter["kind"] == case.generator["kind"]]
    cases += fold_cases(cases)
    findings: list[Finding] = []
    if pretrained is not None:  # First, so that a wrong name costs no wait.
        with console.working(f"Auditing the encoder {pretrained}"):
            findings.append(records.check_pretrained(pretrained, where))
    for number, case in enumerate(cases, 1):
        with console.working(f"Auditing {case.name} ({number} of {len(cases)})"):
            findings += audit_case(case, trials)
    with console.working("Auditing the encoders, the source of noise, and whole sites"):
        findings += [*audit_encoders(cases), *audit_shared(trials)]
    return findings


def audit_case(case: Case, trials: int, only: Iterable[str] | None = None) -> Iterator[Finding]:
    return _run(OF_EACH_CASE, case, trials, only)


def audit_shared(trials: int, only: Iterable[str] | None = None) -> Iterator[Finding]:
    return _run(OF_ALL, Case("all generators", {"kind": "gaussian"}, "pixels"), trials, only)


def audit_encoders(cases: Sequence[Case]) -> Iterator[Finding]:
    for case in {case.encoder: case for case in cases if not case.plan.study.data.outcome}.values():
        yield from _run({"own row alone": lambda case, trials: [records.check_encoder(case)]}, case, 0, None)


def _run(checks: dict[str, Check], case: Case, trials: int, only: Iterable[str] | None) -> Iterator[Finding]:
    """A fit must succeed on every batch, so one that raises has failed the check."""
    for name in checks if only is None else only:
        check = checks[name]
        try:
            yield from check(case, trials)
        except Exception as error:
            yield Finding(name, case.name, False, f"could not be finished: {error!r}")
