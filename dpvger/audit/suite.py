"""The whole audit, check by check."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from dpvger.audit.canary import check_canary
from dpvger.audit.cases import Case
from dpvger.audit.encoding import check_encoder
from dpvger.audit.finding import Finding
from dpvger.audit.noise import check_noise
from dpvger.audit.replaying import check_receipt, check_replay


def audit_case(case: Case, trials: int) -> Iterator[Finding]:
    yield from _guarded("replay", case, lambda: [check_replay(case)])
    yield from _guarded("receipt", case, lambda: [check_receipt(case)])
    if case.noise_at is not None:
        yield from _guarded("noise", case, partial(check_noise, case, trials if case.canary else trials // 5))
    if case.canary:
        yield from _guarded("canary", case, partial(check_canary, case, trials))


def audit_encoders(cases: Sequence[Case]) -> Iterator[Finding]:
    for case in {case.encoder: case for case in cases}.values():
        yield from _guarded("own row alone", case, lambda case=case: [check_encoder(case)])


def _guarded(name: str, case: Case, check: Callable[..., Iterable[Finding]]) -> Iterator[Finding]:
    """A fit must succeed on every batch, so one that raises has failed the check."""
    try:
        yield from check()
    except Exception as error:
        yield Finding(name, case.name, False, f"could not be finished: {error!r}")
