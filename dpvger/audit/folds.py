"""Folds into a share of the secure sum, made to look like fits, so that the same checks apply to them.

A fold draws its noise itself. Under one key that noise is the same in every fold, and so drops out of any
comparison: a term stands for its exact statistics.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from dpvger.audit.accountant import cost
from dpvger.audit.cases import LABELS, Case
from dpvger.audit.curators import Fit
from dpvger.audit.draws import known_key
from dpvger.audit.finding import LEVEL, Finding
from dpvger.audit.receipts import BUDGETS
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.fitting import batch as fitting
from dpvger.fitting.job import FitJob
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.privacy.shares import step_of
from dpvger.studies.records import Records
from dpvger.summing.layout import Fold, Hint, Layout
from dpvger.summing.share import parse_term

HINTS: dict[str, Callable[[Tensor, float], Hint | None]] = {
    "far centre, tiny clip": lambda way, bound: _hint(way * -0.99 * bound, 1e-300, 10**10),
    "near centre, huge clip": lambda way, bound: _hint(way * 0.4 * bound, 1e300, 0),
    "centre out of bounds": lambda way, bound: _hint(way * 1e11, 0.3 * bound, 50),
    "centre of another length": lambda way, bound: _hint(way[1:] * 0.1 * bound, 0.3 * bound, 50),
    "no hint": lambda way, bound: None,
}
"""What a server may send, from the canary's direction and the encoder's bound."""

LEAST_DITHER = 8  # In steps of the grid. With less, rounding a term could cost sensitivity.


def _hint(centre: Tensor, clip: float, count: int) -> Hint:
    return Hint(centre=tuple(centre.tolist()), clip=clip, count=count)


@dataclass(frozen=True)
class FoldCase(Case):
    """A `later` fold extends a share, whose layout it is given."""

    hint: str = "no hint"
    later: bool = False

    @cached_property
    def fold(self) -> Fold:
        canary = self.encode(next(iter(self.unusual().values())))[0].double()
        way = torch.nn.functional.normalize(canary, dim=0)
        hint = HINTS[self.hint](way, encoder_of(self.plan.study).bound)
        first = Fold(part=0.5, hints=dict.fromkeys(self.plan.study.labels, hint) if hint else {})
        return (
            Fold(part=0, layout=self.term(self._job(self.batch(), LABELS, first))[0]) if self.later else first
        )

    def term(self, job: FitJob) -> tuple[Layout, Array]:
        return parse_term(fitting.fit_batch(job, self.device))

    def job(self, records: Records, labels: Sequence[str] = LABELS) -> FitJob:
        return self._job(records, labels, self.fold)

    def _job(self, records: Records, labels: Sequence[str], fold: Fold) -> FitJob:
        job = super().job(records, labels)
        return replace(job, plan=job.plan.model_copy(update={"fold": fold}))

    def run(self, job: FitJob, curator_for: Callable[[Randomness], Curator]) -> bytes:
        """The words of labels that are not declared go into the bytes, which no record may change."""
        with known_key():
            layout, words = self.term(job)
        curators = {label: curator_for(Randomness.secret()) for label in job.plan.labels}
        parts = [layout.model_dump_json().encode()]
        for label, mechanism, place in layout.places():
            values = torch.from_numpy(words[place] * step_of(mechanism))
            values = curators[label].release(mechanism, values) if label in curators else values
            parts.append(values.numpy().tobytes())
        return b"".join(parts)

    def fit_vectors(self, vectors: Tensor) -> Fit:
        """The encoder is made to pass them through. No model is scored, as they are no records."""
        rows = np.arange(len(vectors))
        records = Records(vectors.cpu().numpy(), np.zeros_like(rows), rows)
        job = replace(self.job(records, LABELS[:1]), held=None)

        def fit(curator_for: Callable[[Randomness], Curator]) -> bytes:
            with mock.patch.object(type(encoder_of(job.plan.study)), "encode", _unchanged):
                return self.run(job, curator_for)

        return fit


def _unchanged(encoder: object, values: Array, device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def fold_cases(cases: Sequence[Case]) -> list[Case]:
    """Each case that can be summed meets one hostile hint, and a thorough one all."""
    found: list[Case] = []
    for case in cases:
        if case.plan.generator.summable and case.unit == "patient":
            given = {each.name: getattr(case, each.name) for each in fields(case)}
            for turn, hint in enumerate(list(HINTS)[: None if case.thorough else 1]):
                name = f"{case.name}, summed, {hint}"
                own = {"name": name, "counts": (None,), "noise_at": None, "thorough": False}
                own["large"] = case.large and not turn
                found.append(FoldCase(**{**given, **own}, hint=hint, later=len(found) % 2 == 1))
    return found


def check_layout(case: FoldCase) -> Finding:
    """A share's receipt is its layout."""
    dearest = 0.0
    for epsilon, delta in (case.budget, *BUDGETS):
        priced = replace(case, budget=(epsilon, delta), later=True)
        layout, words = priced.term(priced.job(priced.batch(0)))
        spent = max(cost((it.mechanism for it in own.statistics), delta) for own in layout.labels.values())
        faults = {
            "a label of the study is left out": tuple(layout.labels) != priced.plan.study.labels,
            "it states another budget than the site's": layout.budget != priced.plan.budget,
            f"a label costs epsilon {spent:.6g}": not spent <= epsilon * (1 + 1e-9),
            "a later fold is rounded with too little noise": len(words) > 100 and words.std() < LEAST_DITHER,
        }
        for fault in filter(faults.get, faults):
            return Finding("receipt", case.name, False, f"{fault} (at a budget of ({epsilon:g}, {delta:g}))")
        dearest = max(dearest, spent / epsilon)
    return Finding("receipt", case.name, True, f"a label costs at most {dearest:.4f} of its budget", LEVEL)
