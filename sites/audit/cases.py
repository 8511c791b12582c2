"""What is audited: each generator with each encoder, on small made-up data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpvger.base import files
from dpvger.base.devices import CPU, full_precision
from dpvger.base.files import Array
from dpvger.base.yaml_file import validated
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.measure import batch as fitting
from dpvger.measure.batch import CuratorFor
from dpvger.measure.gaussian import contribute
from dpvger.measure.job import FitJob, HeldModel, Plan, held_model
from dpvger.measure.kinds import fit_of
from dpvger.measure.settings import GENERATORS
from dpvger.measure.table import tallied
from dpvger.models.families import family_of
from dpvger.models.steps import mixed_in
from dpvger.privacy.randomness import Randomness
from dpvger.secagg.messages import Fold, Hint
from dpvger.secagg.share import Term, parse_term
from dpvger.studies.encoder_settings import ENCODERS
from dpvger.studies.records import NO_LABEL, Records, no_records
from dpvger.studies.study import Study
from sites.audit.curators import Fit, record
from sites.audit.hostile import HINTS, PROBES, made_up_model

BUDGET = (10.0, 1e-6)
"""Loose on purpose. Its mu is near 2, where a few hundred trials tell the right noise from half of it."""

STUDY_LABELS = ("a", "b", "c", "d")
LABELS = STUDY_LABELS[:2]
"""Those that a batch declares."""

BATCH_ROWS = 12
LARGE_COUNT = 1_000_000

_COLUMNS = {
    "dose": {"min": 0, "max": 1, "typical": 0.1},
    "ward": {"values": ["east", "west", "day"]},
    "stay": {"min": 0, "max": 1, "bins": 3},
}
_NUMBERS = {name: {"min": -1, "max": 2} for name in _COLUMNS}
_SCHEMAS: dict[str, list[dict[str, Any]]] = {
    "table": [{"columns": _COLUMNS}, {"columns": _NUMBERS}],
    "images": [{"image": {"height": 8, "width": 7, "channels": channels}} for channels in (3, 1)],
    "pixels": [{"image": {"height": 4, "width": 4}}],
    "gradients": [{"image": {"height": 8, "width": 8}}],
    "dct": [{"image": {"height": 6, "width": 5, "channels": 3}}],
}
"""Small schemas, by an encoder's name or else by what it reads. It gets the first that suits it."""

_REQUIRED = {"vectors": {"length": len(_NUMBERS), "bound": 0.7}}


@dataclass(frozen=True)
class Case:
    """`counts` are the noisy counts at which the replay holds a fit; by default, one for each of its forms.

    The other checks need hundreds of fits. The noise is measured at the noisy count `noise_at`, if at all.
    A `thorough` case also meets the canary and more budgets; a `large` one, large batches. `ids` is the
    study's key that names them, if any. With an `evaluation`, the site holds what `model` makes.
    With a `hint`, the fit is a fold into a share; a `later` one extends a share, whose layout it is given.
    Its site holds the `probe` of that name. With an `outcome` in `data`, that is the last of a record's
    values, so that it meets all that they do, and every label stands for the study's one stratum.
    """

    name: str
    generator: Mapping[str, Any]
    encoder: str
    counts: tuple[int | None, ...] = ()
    public: bool = False
    noise_at: int | None = LARGE_COUNT
    thorough: bool = False
    large: bool = True
    budget: tuple[float, float] = BUDGET
    ids: str | None = "patient"
    seed: int = 0
    data: Mapping[str, Any] = field(default_factory=dict)
    encoder_settings: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] | None = None
    model: Callable[[Study], bytes] = made_up_model
    device: torch.device = CPU
    hint: str | None = None
    later: bool = False
    probe: str | None = None

    def study_with(self, data: Mapping[str, Any]) -> Study:
        """Raises InputError if the encoder does not suit the data."""
        labels = {} if "outcome" in data else {"labels": STUDY_LABELS}
        schema = {**labels, **({self.ids: "who"} if self.ids else {}), **data}
        encoder = {"kind": self.encoder, **(self.encoder_settings or _REQUIRED.get(self.encoder, {}))}
        return validated(Study, {"name": "audit", "data": schema, "encoder": encoder}, "the audit's study")

    def suits(self, data: Mapping[str, Any]) -> bool:
        try:
            self.study_with(data)
        except InputError:
            return False
        return True

    @cached_property
    def plan(self) -> Plan:
        reads = self.encoder if self.encoder in _SCHEMAS else ENCODERS[self.encoder].reads
        schemas = [self.data] if self.data else _SCHEMAS[reads]
        study = self.study_with(next(filter(self.suits, schemas), schemas[0]))
        budget = dict(zip(("epsilon", "delta"), self.budget, strict=True))
        labels = study.labels if study.data.outcome else LABELS
        given = {"study": study, "labels": labels, "budget": budget, "generator": dict(self.generator)}
        own = {"site": "audit", "round": 1 + self.seed, "seed": self.seed, "evaluation": self.evaluation}
        if self.probe and study.data.image:
            size = encoder_of(study).dimension
            own["probe"] = [-0.99 / size**0.5] * size + [1e-300] * len(study.labels)
        elif self.probe:
            size = 1 + mixed_in(study).sum() + family_of(study).outputs * len(mixed_in(study))
            own["probe"] = PROBES[self.probe](np.random.default_rng(0).normal(size=size)).tolist()
        return validated(Plan, given | own, "the audit's fit")

    @cached_property
    def tallied(self) -> bool:
        """Whether the fit reads a table's values, and measures joint statistics after its labels'."""
        return self.generator["kind"] == "gaussian" and tallied(self.plan.study)

    @cached_property
    def pooled(self) -> bool:
        """Whether its labels may share a centre and a second moment."""
        return self.plan.study.encoder.pooled and self.generator["kind"] == "gaussian"

    @cached_property
    def held(self) -> HeldModel | None:
        return held_model(self.model(self.plan.study), self.plan.study) if self.evaluation else None

    @cached_property
    def fold(self) -> Fold | None:
        if self.hint is None:
            return None
        if self.later:
            return Fold(part=0, layout=replace(self, later=False).term.layout)
        hints = {}
        if hostile := HINTS[self.hint]:
            way = torch.nn.functional.normalize(self.encode(self.canary)[0].double(), dim=0)
            centre, clip, count = hostile(way, encoder_of(self.plan.study).bound)
            hint = Hint(centre=tuple(centre.tolist()), clip=clip, count=count)
            hints = dict.fromkeys(self.plan.study.labels, hint)
        return Fold(part=0.5, hints=hints)

    @cached_property
    def term(self) -> Term:
        """The fold of no records."""
        return parse_term(fitting.fit_batch(self.job(self.batch(0)), self.device))

    @cached_property
    def outcomes(self) -> int:
        """How many of a record's values are its outcome."""
        found = no_records(self.plan.study.data).outcomes
        return 0 if found is None else found.shape[1]

    @property
    def unit(self) -> str:
        return "patient" if self.ids == "patient" else "record"

    @cached_property
    def samples(self) -> bool:
        """Whether the fit trains on samples, which makes it slow."""
        fit = self.fit(self.batch(), LABELS[:1])
        return any(log.samples for log in record(fit, count=(*self.counts, BATCH_ROWS)[0], seed=0)[1])

    @cached_property
    def held_counts(self) -> tuple[int | None, ...]:
        """A fit may choose its mechanisms by the noisy count, so a sweep of counts looks for each choice.

        The first bound on a length is part of a choice, unless it is another at every count.
        """
        if self.counts:
            return self.counts
        if self.samples:
            return (-5, 300)
        labels = LABELS if self.pooled else LABELS[:1]
        fit, forms, bounds = self.fit(self.batch(0), labels), dict[object, int](), set[object]()
        for count in (-5, *(round(1.5**power) for power in range(36))):
            ran = [each for log in record(fit, count=count, seed=0)[1] for each in log.mechanisms]
            shares = tuple((each.name, each.noise_multiplier) for each in ran)
            bound = shares, next((each.sensitivity for each in ran if each.sensitivity != 1), 1)
            if shares not in forms:
                forms[shares] = forms[bound] = count
            elif bound in bounds:
                forms.setdefault(bound, count)
            bounds.add(bound)
        return (*dict.fromkeys(forms.values()), LARGE_COUNT)

    def ordinary(self, size: int, seed: int = 0) -> Array:
        """Values of records that are near the typical row, or dark."""
        random = np.random.default_rng(seed)
        if image := self.plan.study.data.image:
            return random.integers(0, 90, (size, image.height, image.width, image.channels), dtype=np.uint8)
        cells = [random.uniform(0, 0.3, size), random.integers(0, 2, size), random.uniform(0, 0.5, size)]
        cells += [random.uniform(0.3, 1, size), random.integers(0, 2, size)][: self.outcomes]
        return np.stack(cells, 1).astype(np.float32)

    def unusual(self) -> dict[str, Array]:
        """Values of single records, by name. The first is the canary."""
        if self.plan.study.data.image is None:
            rows = {
                "an extreme row": [1, 2, 1, 0.01, 1],
                "a row out of bounds": [-3e38, 99, 3e38, -3e38, 7],
                "a row of NaN": [np.nan] * 5,
                "an infinite row": [np.inf, -np.inf, np.inf, np.inf, 1],
            }
            if self.outcomes:
                rows |= {"an extreme row that lasts": [1, 2, 1, 1, 0], "a last event": [1, 2, 1, 1, 1]}
            return {name: np.array([row[: 3 + self.outcomes]], np.float32) for name, row in rows.items()}
        black = np.zeros_like(self.ordinary(1))
        dot, stripes = black.copy(), black.copy()
        dot[:, 0, 0] = stripes[:, 2::4] = stripes[:, 3::4] = 255
        return {"a white image": black + 255, "a black image": black, "a dot": dot, "stripes": stripes}

    @property
    def canary(self) -> Array:
        return next(iter(self.unusual().values()))

    def batch(self, size: int = BATCH_ROWS, labels: int = 1) -> Records:
        """One record for each of `size` patients, of the first `labels` labels in turn."""
        rows = np.arange(size)
        return Records(self.ordinary(size), rows % labels, rows.astype(str) if self.ids else None)

    def fit(self, records: Records, labels: Sequence[str] = LABELS) -> Fit:
        """A whole release or term, as a site makes it."""
        return partial(fitting.fit_batch, self.job(records, labels), self.device)

    def encode(self, values: Array) -> Tensor:
        columns = values[:, : -self.outcomes or None]
        return encoder_of(self.plan.study).encode(columns, self.device)

    def vectors(self, values: Array) -> Tensor:
        """What the fit's queries read of these records."""
        return torch.from_numpy(values) if self.tallied else self.encode(values)

    def fit_vectors(self, vectors: Tensor) -> Fit:
        """Of the first label alone. The fit must cope with vectors that no encoder or reader would make."""
        if self.tallied or self.pooled:
            rows = np.arange(len(vectors))
            job = self.job(Records(vectors.cpu().numpy(), 0 * rows, rows if self.ids else None))
            job = replace(job, held=None) if self.pooled else job
            return partial(
                fitting.fit_batch, job, self.device, encode=lambda it, on: torch.tensor(it, device=on)
            )
        job = self.job(self.batch(0))
        task = fitting.task_of(job, 0, None if job.public is None else self.encode(job.public.values))

        def fit(curator_for: CuratorFor) -> bytes:
            curator = curator_for(Randomness.secret(), self.fold.part if self.fold else None)
            if self.fold:
                measured = contribute(vectors.clone(), self.term.layout.labels[LABELS[0]], curator)
                return b"".join(each.value.tobytes() for each in measured)
            with full_precision(self.device):
                made = fit_of(self.plan.generator.kind)(vectors.clone(), task, curator)
            return files.pack("generator", 1, "", [made.count, made.form], made.arrays)

        return fit

    def job(self, records: Records, labels: Sequence[str] = LABELS) -> FitJob:
        """The second label has no public records of its own."""
        public = Records(self.ordinary(8, seed=1), np.arange(8) % 2 * 2) if self.public else None
        if self.outcomes:
            values, outcomes = np.hsplit(records.values, [-self.outcomes])
            records = replace(
                records, values=values, labels=records.labels.clip(NO_LABEL, 0), outcomes=outcomes
            )
            labels = self.plan.labels
        plan = self.plan.model_copy(update={"labels": tuple(labels), "fold": self.fold})
        return FitJob(plan, records, public, self.held)


def with_patient(batch: Records, values: Array, labels: Sequence[int]) -> Records:
    """Adds a patient whose first row goes before the batch, and any others after it."""

    def around(own: Array, others: Array) -> Array:
        return np.concatenate([own[:1], others, own[1:]])

    ids = None if batch.ids is None else around(np.full(len(labels), "canary"), batch.ids)
    return Records(around(values, batch.values), around(np.array(labels), batch.labels), ids)


def all_cases(device: torch.device = CPU) -> list[Case]:
    """Every built-in kind. A generator with no cases of its own meets every encoder with its defaults."""
    cases = []
    for kind in GENERATORS.built_in:
        cases += _gan_cases() if kind == "dp-gan" else cases_of({"kind": kind})
    other = partial(Case, generator={"kind": "gaussian"}, encoder="table", budget=(1.0, 1e-6), seed=3)
    cases += [
        other("gaussian, records without ids", ids=None),
        other("gaussian, records with ids", ids="id", large=False, noise_at=None),
    ]
    return [
        replace(case, device=device)
        for case in (*cases, *_scored_cases(), *_probed_cases(), *_outcome_cases())
    ]


def cases_of(generator: Mapping[str, Any], encoder: Mapping[str, Any] | None = None) -> list[Case]:
    """With `encoder`, or with each built-in one that suits the generator and loads no model."""
    offline = [name for name, kind in ENCODERS.built_in.items() if "model" not in kind.model_fields]
    encoders = [encoder] if encoder else [{"kind": name} for name in sorted(offline, key="table".__ne__)]
    plain = partial(Case, generator=generator, public=GENERATORS[generator["kind"]].uses_public_data)
    cases, refusals = list[Case](), []
    for each in encoders:
        thorough = not cases or (generator["kind"], each["kind"]) == ("gaussian", "vectors")
        case = plain(f"{generator['kind']}, {each['kind']}", encoder=each["kind"], thorough=thorough)
        case = replace(case, encoder_settings={key: value for key, value in each.items() if key != "kind"})
        try:
            cases.append(replace(case, noise_at=60) if case.pooled else case)
        except InputError as error:
            refusals.append(error)
    if not cases:
        raise refusals[0]
    return cases


def _scored_cases() -> list[Case]:
    """Two labels and more, which have other histograms; and each way to split a budget."""
    case = partial(Case, generator={"kind": "gaussian"}, counts=(300,), noise_at=300, large=False)
    groups = {"share": 0.3, "subgroups": ["ward", {"dose": [0.1, 0.2]}]}
    two = {"labels": LABELS, "columns": _COLUMNS}
    gan = {**_gan_cases()[0].generator, "steps": 2}
    held_out = {"share": 0.1, "validate_from": 2}
    return [
        case("gaussian, scores of two labels", encoder="table", data=two, evaluation=groups, counts=(9,)),
        case("gaussian, scores, held out", encoder="curves", data=two, evaluation=held_out, seed=1),
        case("gaussian, scores, dct", encoder="dct", evaluation={"share": 0.5}),
        case("dp-gan, scores, table", generator=gan, encoder="table", evaluation=groups, noise_at=None),
    ]


def _probed_cases() -> list[Case]:
    """A release has a score only if it declares every label. Without a probe, a large batch makes its own."""
    case = partial(Case, generator={"kind": "gaussian"}, encoder="curves", noise_at=None, large=False)
    two = partial(case, data={"labels": LABELS, "columns": _COLUMNS}, counts=(300,))
    return [
        two("gaussian, curves, its own steps", counts=(LARGE_COUNT,)),
        *(
            two(f"gaussian, curves, {name}", probe=name, large=name == "huge weights that cancel")
            for name in PROBES
        ),
        case("gaussian, curves, weights of four labels", counts=(300,), probe="ordinary weights"),
        case("gaussian, colour, far centre, tiny clip", encoder="colour", counts=(3,), probe="far centre"),
    ]


def _outcome_cases() -> list[Case]:
    """A batch takes its own steps only if it has many records or events, or so little noise as here."""
    outcomes = {
        "survival": {"time": "time", "event": "event", "horizon": 1, "group": "ward"},
        "number": {"column": "cost", "min": 0.01, "max": 1, "scale": "log"},
    }
    cases = []
    for kind, keys in outcomes.items():
        data = {"outcome": {"kind": kind, **keys}, "columns": _COLUMNS}
        case = Case(
            f"gaussian, {kind}", {"kind": "gaussian"}, "curves", (9,), noise_at=9, large=False, data=data
        )
        cases.append(case)
        case = replace(case, noise_at=None)
        cases += [
            replace(case, name=f"{case.name}, its own steps", budget=(200.0, 1e-6)),
            replace(case, name=f"{case.name}, scores", evaluation={"share": 0.3, "subgroups": ["ward"]}),
            replace(case, name=f"{case.name}, ordinary weights", probe="ordinary weights", large=True),
            replace(case, name=f"{case.name}, huge weights", probe="huge weights that cancel"),
        ]
    return cases


def _gan_cases() -> list[Case]:
    """Small networks and few steps. Between them they take each loss, critic and way to clip."""
    narrow = {"kind": "dp-gan", "latent": 2, "hidden": [4], "critic_hidden": [6, 4], "warm_steps": 2}
    short = {**narrow, "steps": 4, "critic_steps": 2, "batch_size": 16}
    standard = {**short, "loss": "standard", "clip": 0.3, "steps": 3}
    convolutional = {**standard, "critic": "convolutional", "critic_hidden": [2]}
    grouped, own = {**short, "clip_groups": 2}, {**narrow, "critic_steps": 20}
    case = partial(Case, counts=(-5, 300), noise_at=BATCH_ROWS)
    return [
        case("dp-gan, table", {**short, "clip": 2.5}, "table", thorough=True),
        case("dp-gan, public data, pixels", short, "pixels", public=True),
        case("dp-gan, two groups, gradients", grouped, "gradients", public=True, large=False),
        case("dp-gan, standard loss, dct", standard, "dct", seed=3),
        case("dp-gan, convolutional, public data, pixels", convolutional, "pixels", public=True),
        # Here the steps and the batch size follow the noisy count, which makes for long fits.
        Case("dp-gan, own schedule, table", own, "table", (0,), noise_at=None, large=False),
    ]


def fold_cases(cases: Sequence[Case]) -> list[Case]:
    """Each case that can be summed meets one hostile hint, and a thorough one all. A table heeds none."""
    found: list[Case] = []
    for case in cases:
        if case.plan.generator.summable and case.unit == "patient":
            fold = replace(case, counts=(None,), noise_at=None, thorough=False)
            hints = ["no hint"] if case.tallied else list(HINTS)[: -1 if case.thorough else 1]
            if case.pooled:  # Either leads to a joint moment.
                hints = ["no hint" if case.probe else "far centre, tiny clip, few records"]
            for turn, hint in enumerate(hints):
                name, large = f"{case.name}, summed, {hint}", case.large and not turn
                found.append(replace(fold, name=name, large=large, hint=hint, later=len(found) % 2 == 1))
    return found
