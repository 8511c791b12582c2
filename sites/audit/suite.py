"""The whole audit, check by check. A new check is one more entry of a table here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.measure.settings import GENERATORS
from sites.audit.accountant import Finding
from sites.audit.cases import Case, FoldCase, all_cases, cases_of, fold_cases
from sites.audit.noise import check_key, check_large_draws, check_noise, check_processes, check_samples
from sites.audit.receipts import check_canary, check_layout, check_receipt
from sites.audit.records import check_encoder, check_patients, check_pretrained, check_replay, check_scores
from sites.audit.sizes import check_sizes
from sites.audit.sums import check_histories, check_lies, check_mask_keys, check_sums
from sites.audit.traffic import check_bytes, check_damage, check_secrets

Check = Callable[[Case, int], Iterable[Finding]]
"""Takes a case and the number of trials. Finds nothing where it does not apply."""

OF_EACH_CASE: dict[str, Check] = {
    "replay": lambda case, trials: [check_replay(case)],
    "patients": lambda case, trials: [] if case.samples or case.data else [check_patients(case)],
    "sizes": lambda case, trials: check_sizes(case) if case.large else [],
    "receipt": lambda case, trials: [
        check_layout(case) if isinstance(case, FoldCase) else check_receipt(case)
    ],
    "scores": lambda case, trials: check_scores(case) if case.evaluation and not case.samples else [],
    "noise": lambda case, trials: (
        [] if case.noise_at is None else check_noise(case, trials // (3 if case.thorough else 12))
    ),
    "canary": lambda case, trials: (
        check_canary(case, trials // (4 if case.samples else 1)) if case.thorough else []
    ),
}

OF_ALL: dict[str, Check] = {
    "large draws": lambda case, trials: check_large_draws(trials // 16),
    "samples": lambda case, trials: [check_samples(trials)],
    "key": lambda case, trials: [check_key(case)],
    "processes": lambda case, trials: [check_processes()],
    "mask keys": lambda case, trials: [check_mask_keys()],
    "sums": check_sums,
    "lies": lambda case, trials: check_lies(case),
    "histories": check_histories,
    "all bytes": lambda case, trials: check_bytes(),
    "secrets": lambda case, trials: check_secrets(),
    "damage": lambda case, trials: check_damage(),
}
"""Checks of what all generators share. They run once, on a plain case."""


def run(
    fitter: dict[str, Any] | None,
    reader: dict[str, Any] | None,
    pretrained: str | None,
    trials: int,
    device: str,
) -> list[Finding]:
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
            findings.append(check_pretrained(pretrained, where))
    for number, case in enumerate(cases, 1):
        with console.working(f"Auditing {case.name} ({number} of {len(cases)})"):
            findings += audit_case(case, trials)
    with console.working("Auditing the encoders, the source of noise, and whole sites"):
        findings += [*audit_encoders(cases), *audit_shared(trials)]
    return findings


def audit_case(case: Case, trials: int, only: Collection[str] | None = None) -> Iterator[Finding]:
    return _run(OF_EACH_CASE, case, trials, only)


def audit_shared(trials: int, only: Collection[str] | None = None) -> Iterator[Finding]:
    return _run(OF_ALL, Case("all generators", {"kind": "gaussian"}, "pixels"), trials, only)


def audit_encoders(cases: Sequence[Case]) -> Iterator[Finding]:
    for case in {case.encoder: case for case in cases}.values():
        yield from _guarded("own row alone", case, lambda case=case: [check_encoder(case)])


def _run(
    checks: Mapping[str, Check], case: Case, trials: int, only: Collection[str] | None
) -> Iterator[Finding]:
    for name in checks if only is None else only:
        yield from _guarded(name, case, partial(checks[name], case, trials))


def _guarded(name: str, case: Case, check: Callable[..., Iterable[Finding]]) -> Iterator[Finding]:
    """A fit must succeed on every batch, so one that raises has failed the check."""
    try:
        yield from check()
    except Exception as error:
        yield Finding(name, case.name, False, f"could not be finished: {error!r}")
