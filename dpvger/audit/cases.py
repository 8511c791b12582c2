"""What is audited: each generator with each encoder, on small made-up data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpvger.audit.curators import Fit, record
from dpvger.base import files
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.fitting import batch as fitting
from dpvger.fitting.job import FitJob, Plan
from dpvger.generators.kinds import KINDS, kind_of
from dpvger.privacy.budget import Budget
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.studies.records import Records

BUDGET = Budget(epsilon=10, delta=1e-6)
"""Loose on purpose. Its mu is near 2, where a few hundred trials tell the right noise from half of it."""

LABELS = ("a", "b")
BATCH_ROWS = 12
LARGE_COUNT = 1_000_000

_COLUMNS = {"dose": {"min": 0, "max": 1, "typical": 0.1}, "ward": {"values": ["east", "west", "day"]}}
DATA: dict[str, dict[str, Any]] = {
    "table": {"columns": _COLUMNS},
    "pixels": {"image": {"height": 4, "width": 4}},
    "dct": {"image": {"height": 6, "width": 5, "channels": 3}},
    "gradients": {"image": {"height": 8, "width": 8}},
}
"""A small schema for each encoder."""


@dataclass(frozen=True)
class Case:
    """`counts` are the noisy counts at which the replay holds a fit; by default, one for each of its forms.

    The other checks need hundreds of fits. The noise is measured at the noisy count `noise_at`, if at all.
    """

    name: str
    generator: Mapping[str, Any]
    encoder: str
    counts: tuple[int, ...] = ()
    public: bool = False
    noise_at: int | None = LARGE_COUNT
    canary: bool = False
    data: Mapping[str, Any] = field(default_factory=dict)
    encoder_settings: Mapping[str, Any] = field(default_factory=dict)
    device: torch.device = CPU

    @cached_property
    def plan(self) -> Plan:
        data = {"labels": LABELS, "patient": "patient", **(self.data or DATA[self.encoder])}
        study = {"name": "audit", "data": data, "encoder": {"kind": self.encoder, **self.encoder_settings}}
        given = {"study": study, "labels": LABELS, "budget": BUDGET, "generator": dict(self.generator)}
        return Plan.model_validate({**given, "site": "audit", "round": 1})

    @cached_property
    def held_counts(self) -> tuple[int, ...]:
        """A fit may choose its mechanisms by the noisy count, so a sweep of counts looks for each choice."""
        if self.counts:
            return self.counts
        fit, forms = self.fit(self.batch(0), LABELS[:1]), dict[object, int]()
        for count in (-5, *(round(1.5**power) for power in range(30))):
            ran = [each for log in record(fit, count=count, seed=0)[1] for each in log.mechanisms]
            forms.setdefault(tuple((each.name, each.noise_multiplier) for each in ran), count)
        return (*forms.values(), LARGE_COUNT)

    def ordinary(self, size: int, seed: int = 0) -> Array:
        """Values of records that are near the typical row, or dark."""
        random = np.random.default_rng(seed)
        if image := self.plan.study.data.image:
            return random.integers(0, 90, (size, image.height, image.width, image.channels), dtype=np.uint8)
        return np.stack([random.uniform(0, 0.3, size), random.integers(0, 2, size)], 1).astype(np.float32)

    def unusual(self) -> dict[str, Array]:
        """Values of single records, by name. The first is the canary."""
        if self.plan.study.data.image is None:
            rows = {
                "an extreme row": [1, 2],
                "a row out of bounds": [-3e38, 99],
                "a row of NaN": [np.nan, np.nan],
                "an infinite row": [np.inf, -np.inf],
            }
            return {name: np.array([row], np.float32) for name, row in rows.items()}
        black = np.zeros_like(self.ordinary(1))
        dot, stripes = black.copy(), black.copy()
        dot[:, 0, 0] = stripes[:, 2::4] = stripes[:, 3::4] = 255
        return {"a white image": black + 255, "a black image": black, "a dot": dot, "stripes": stripes}

    def batch(self, size: int = BATCH_ROWS) -> Records:
        """One record for each of `size` patients, all of the first label."""
        return Records(self.ordinary(size), np.zeros(size, np.int64), np.arange(size).astype(str))

    def fit(self, records: Records, labels: Sequence[str] = LABELS) -> Fit:
        """A whole release, as a site makes it."""
        job = replace(self._job(records), plan=self.plan.model_copy(update={"labels": tuple(labels)}))
        return partial(fitting.fit_batch, job, self.device)

    def encode(self, values: Array) -> Tensor:
        return encoder_of(self.plan.study).encode(values, self.device)

    def fit_vectors(self, vectors: Tensor) -> Fit:
        """The first label's generator alone, which must cope with vectors that no encoder would make."""
        job = self._job(self.batch(0))
        task = fitting.task_of(job, 0, None if job.public is None else self.encode(job.public.values))

        def fit(curator_for: Callable[[Randomness], Curator]) -> bytes:
            made = kind_of(self.plan.generator.kind).fit(
                vectors.clone(), task, curator_for(Randomness.secret())
            )
            return files.pack("generator", 1, "", [made.count, made.form], made.arrays)

        return fit

    def _job(self, records: Records) -> FitJob:
        public = Records(self.ordinary(8, seed=1), np.arange(8) % len(LABELS)) if self.public else None
        return FitJob(self.plan, records, public)


def with_patient(batch: Records, values: Array, labels: Sequence[int]) -> Records:
    """Adds a patient whose first row goes before the batch, and any others after it."""

    def around(own: Array, others: Array) -> Array:
        return np.concatenate([own[:1], others, own[1:]])

    assert batch.ids is not None
    ids = np.full(len(labels), "canary")
    return Records(
        around(values, batch.values), around(np.array(labels), batch.labels), around(ids, batch.ids)
    )


def all_cases(device: torch.device = CPU) -> list[Case]:
    """Every kind in KINDS. One with no cases of its own meets every encoder with its default settings."""
    cases = []
    for kind in KINDS:
        plain = [Case(f"{kind}, {each}", {"kind": kind}, each, canary=each == "table") for each in DATA]
        cases += _gan_cases() if kind == "dp-gan" else plain
    return [replace(case, device=device) for case in cases]


def _gan_cases() -> list[Case]:
    """Small networks and few steps. Between them they take each loss, critic and way to clip."""
    narrow = {"kind": "dp-gan", "latent": 2, "hidden": [4], "critic_hidden": [6, 4], "warm_steps": 2}
    short = {**narrow, "steps": 4, "critic_steps": 2, "batch_size": 16}
    standard = {**short, "loss": "standard"}
    convolutional = {**standard, "critic": "convolutional", "critic_hidden": [2]}
    case = partial(Case, counts=(-5, 300), noise_at=BATCH_ROWS)
    return [
        case("dp-gan, table", short, "table", canary=True),
        case("dp-gan, public data, pixels", short, "pixels", public=True),
        case("dp-gan, two groups, gradients", {**short, "clip_groups": 2}, "gradients", public=True),
        case("dp-gan, standard loss, dct", standard, "dct"),
        case("dp-gan, convolutional, public data, pixels", convolutional, "pixels", public=True),
        # Here the steps and the batch size follow the noisy count, which makes for long fits.
        Case("dp-gan, own schedule, table", {**narrow, "critic_steps": 20}, "table", (0,), noise_at=None),
    ]
