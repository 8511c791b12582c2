"""The whole audit, check by check. A new check is one more entry of a table here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name

from dpvger.audit.canary import check_canary
from dpvger.audit.cases import Case
from dpvger.audit.draws import check_key, check_large_draws, check_samples
from dpvger.audit.encoding import check_encoder
from dpvger.audit.finding import Finding
from dpvger.audit.folds import FoldCase, check_layout
from dpvger.audit.masks import check_mask_keys
from dpvger.audit.noise import check_noise
from dpvger.audit.patients import check_patients
from dpvger.audit.processes import check_processes
from dpvger.audit.receipts import check_receipt
from dpvger.audit.replaying import check_replay
from dpvger.audit.scoring import check_scores
from dpvger.audit.sizes import check_sizes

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
    "sums": lambda case, trials: resolve_name("sites.audit.sums:check_sums")(case, trials),
    "lies": lambda case, trials: resolve_name("sites.audit.sums:check_lies")(case),
    "histories": lambda case, trials: resolve_name("sites.audit.patients:check_histories")(case, trials),
}
"""Checks of what all generators share. They run once, on a plain case.

Those that need whole sites lie in a higher layer, and are loaded by name, as the sub-commands are.
"""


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
