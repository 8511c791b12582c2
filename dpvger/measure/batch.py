"""From a batch of records to a release, or to a term of a share. Records feed nothing else."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpvger.base.devices import full_precision
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.measure import pooled, table
from dpvger.measure.gaussian import contribute, lay_out, portable
from dpvger.measure.job import FitJob, Plan
from dpvger.measure.kinds import Task, fit_of
from dpvger.measure.settings import GaussianSettings, split_for
from dpvger.privacy.accounting import SCORES, spent_epsilon
from dpvger.privacy.budget import Budget, Measurement, Mechanism, in_steps
from dpvger.privacy.curator import Curator, Query
from dpvger.privacy.randomness import Randomness
from dpvger.release import Generator, ScoreReceipt, pack_release
from dpvger.secagg.messages import Fold, LabelLayout, Layout, Statistic
from dpvger.secagg.share import Term
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import Records

CuratorFor = Callable[[Randomness, float | None], Curator]
Encode = Callable[[Array, torch.device], Tensor]
FEW_RECORDS = 500  # So many are encoded in one call, which is quicker. More go by label, to save memory.


def fit_batch(
    job: FitJob, device: torch.device, curator_for: CuratorFor = Curator, encode: Encode | None = None
) -> bytes:
    """The bytes of a release, or with a `fold` those of a `Term`, for a worker to hand to its site.

    A release is (epsilon, delta)-DP for adding or removing one record, or all rows of one id. So is a term,
    once it has all of its noise.

    Each id gives its first row, whatever its label, and labels partition the rows. So one id reaches one
    generator, and each generator may spend the whole budget. Rows of undeclared labels are left out.
    Where a model is scored, a label's generator and its histograms share that budget. Joint statistics read
    every label's rows, so each label pays for them too. An audit may bring its own `encode`.
    """
    plan, study = job.plan, job.plan.study
    if study.data.unit == "patient" and job.records.ids is None and len(job.records):
        raise ValueError("A study that protects patients needs a patient id on every record.")
    records = job.records.first_per_id()
    randomness = _randomness(plan)
    output = _Term(job, plan.fold) if plan.fold else _Release(job, device)
    scores = output.scoring and _scores(job, records, *output.scoring, device)

    def vectors_of(own: Records) -> Tensor:
        return _rows(own) if output.tallied else (encode or encoder_of(study).encode)(own.values, device)

    records = replace(records, ids=None)
    together = vectors_of(records) if len(records) <= FEW_RECORDS else None
    with full_precision(device):
        for label in output.labels:
            index, curator = study.labels.index(label), curator_for(randomness, output.part)
            rows = (records.labels == index) & (label in plan.labels)
            vectors = vectors_of(records.take(rows)) if together is None else together[torch.from_numpy(rows)]
            output.measure(label, vectors, curator, scores[index] if scores else None)
        output.measure_pooled(partial(curator_for, randomness, output.part))
    if output.tallied and output.labels:
        declared = np.isin(records.labels, [study.labels.index(label) for label in plan.labels])
        output.measure_joint(_rows(records)[torch.from_numpy(declared)], curator_for(randomness, output.part))
    return output.to_bytes(randomness.private)


def _rows(records: Records) -> Tensor:
    outcomes = records.labels if records.outcomes is None else records.outcomes
    return torch.from_numpy(np.c_[records.values, outcomes.astype(np.float32)])


class _Scores(Query):
    """One label's histograms. All labels' records were scored at once, as that takes fewer products."""

    name = SCORES

    def __init__(self, cells: Array, sensitivity: float) -> None:
        self._cells, self.size, self.sensitivity = cells, cells.size, sensitivity

    def exact(self, vectors: Tensor) -> Tensor:
        return torch.from_numpy(self._cells)


def _scores(
    job: FitJob, records: Records, evaluation: Evaluation, labels: int, device: torch.device
) -> list[Query]:
    """For each of the study's labels. They are empty unless the job has a model for so many `labels`."""
    study = job.plan.study
    cells = np.zeros((len(study.labels), *evaluation.shape(study.data, labels)))
    if job.held and job.held.binning.labels == labels:
        from dpvger.measure.histograms import histograms  # Nothing else needs a model's code.

        cells = histograms(study, evaluation, job.held, records, device)
    return [
        _Scores(own * (label in job.plan.labels), evaluation.sensitivity(labels))
        for label, own in zip(study.labels, cells, strict=True)
    ]


def _check_cost(mechanisms: tuple[Mechanism, ...], budget: Budget) -> None:
    if not mechanisms:
        raise RuntimeError("The fit drew no noise through its curator. Nothing was released.")
    if not spent_epsilon(mechanisms, budget.delta) <= budget.epsilon:
        raise RuntimeError("The fit ran mechanisms that cost more than the budget. Nothing was released.")


class _Release:
    """A generator for each declared label, with the whole noise."""

    part = None

    def __init__(self, job: FitJob, device: torch.device) -> None:
        plan, published = job.plan, job.public if job.plan.generator.uses_public_data else None
        self.labels, self._job = plan.labels, job
        self.scoring = plan.evaluation and job.held and (plan.evaluation, job.held.binning.labels)
        self._public = None if published is None else encoder_of(plan.study).encode(published.values, device)
        self._generators, self._cells = dict[str, Generator](), dict[str, Array]()
        self._receipt: ScoreReceipt | None = None
        self._joint: Generator | None = None
        self.tallied = type(plan.generator) is GaussianSettings and table.tallied(plan.study)
        self._pooled = type(plan.generator) is GaussianSettings and plan.study.encoder.pooled
        self._waiting: dict[str, tuple[Tensor, Curator, Query | None]] = {}
        if plan.evaluation and job.held:
            binning = job.held.binning
            mechanism = split_for(
                plan.generator, plan.budget, plan.evaluation, binning.labels, plan.round
            ).scores
            self._receipt = ScoreReceipt(
                evaluation=plan.evaluation, binning=binning, mechanism=mechanism, sites=(plan.site,)
            )

    def measure(self, label: str, vectors: Tensor, curator: Curator, scores: Query | None) -> None:
        if self._pooled:
            self._waiting[label] = vectors, curator, scores
            return
        plan = self._job.plan
        task = task_of(self._job, plan.study.labels.index(label), self._public)
        generator = (table.fit if self.tallied else fit_of(plan.generator.kind))(vectors, task, curator)
        self._keep(label, generator, curator, scores, vectors)

    def measure_pooled(self, joint_curator: Callable[[], Curator]) -> None:
        if self._waiting:
            batches = {label: (vectors, curator) for label, (vectors, curator, _) in self._waiting.items()}
            generators, self._joint = pooled.fit(
                batches, self._job.plan.probe, task_of(self._job, 0, None), joint_curator
            )
            for label, (vectors, curator, scores) in self._waiting.items():
                self._keep(label, generators[label], curator, scores, vectors)

    def _keep(
        self, label: str, made: Generator, curator: Curator, scores: Query | None, vectors: Tensor
    ) -> None:
        joint = self._joint.mechanisms if self._joint else ()
        _check_cost(joint + curator.mechanisms, _generator_budget(self._job))  # The scores have the rest.
        if scores and self._receipt:
            self._cells[label] = curator.measure(scores, vectors, self._receipt.mechanism).value
        self._generators[label] = replace(made, mechanisms=joint + curator.mechanisms)

    def measure_joint(self, rows: Tensor, curator: Curator) -> None:
        task = task_of(self._job, 0, None)
        joint = table.fit_joint(rows, self._generators, self._job.plan.probe, task, curator)
        self._joint = replace(joint, mechanisms=curator.mechanisms) if curator.mechanisms else None
        for label, own in self._generators.items():
            self._generators[label] = replace(own, mechanisms=curator.mechanisms + own.mechanisms)
            _check_cost(self._generators[label].mechanisms, self._job.plan.budget)

    def to_bytes(self, private: bool) -> bytes:
        plan = self._job.plan
        return pack_release(
            plan.study,
            plan.budget,
            self._generators,
            self._cells,
            "the new release",
            self._joint,
            site=plan.site,
            round=plan.round,
            generator=plan.generator.kind,
            private=private,
            public_data=self._public is not None,
            outside_code=tuple(filter(None, (plan.study.encoder.outside_code, plan.generator.outside_code))),
            scores=self._receipt,
            held_out=bool(plan.evaluation and plan.evaluation.holds_out(plan.round)),
        )


class _Term:
    """Words for every label of the share's layout, declared or not, with `part` of the noise."""

    def __init__(self, job: FitJob, fold: Fold) -> None:
        self._layout = layout = fold.layout or _layout(job.plan, fold)
        self.labels, self.part = tuple(layout.labels), fold.part
        self.scoring = layout.evaluation and (layout.evaluation, len(layout.labels))
        self._plan, self._words, self.tallied = job.plan, list[Array](), layout.tallied
        self._spent: set[tuple[Mechanism, ...]] = set()
        self._waiting: dict[str, Tensor] = {}

    def measure(self, label: str, vectors: Tensor, curator: Curator, scores: Query | None) -> None:
        own = self._layout.labels[label]
        if self.tallied:
            measured = table.contribute(vectors, table.label_queries(self._plan.study), own, curator)
        else:
            measured = contribute(vectors, own, curator)
            self._waiting |= {label: vectors} if self._layout.joint else {}
        if scores:
            measured.append(curator.measure(scores, vectors, own.statistics[-1].mechanism))
        _check_cost(curator.mechanisms, self._plan.budget)
        self._spent.add(curator.mechanisms)
        self._keep(own, measured)

    def measure_joint(self, rows: Tensor, curator: Curator) -> None:
        if joint := self._layout.joint:
            queries = table.joint_queries(self._plan.study, len(self.labels), joint.centre)
            self._keep(joint, table.contribute(rows, queries, joint, curator))
        self._check_with(curator)

    def measure_pooled(self, joint_curator: Callable[[], Curator]) -> None:
        if self._waiting and (joint := self._layout.joint):
            curator = joint_curator()
            self._keep(joint, pooled.contribute(self._waiting, self._layout.labels, joint, curator))
            self._check_with(curator)

    def _check_with(self, curator: Curator) -> None:
        for own in self._spent:
            _check_cost(curator.mechanisms + own, self._plan.budget)

    def _keep(self, layout: LabelLayout, measured: list[Measurement]) -> None:
        pairs = zip(layout.statistics, measured, strict=True)
        self._words += [in_steps(statistic.mechanism, each.value) for statistic, each in pairs]

    def to_bytes(self, private: bool) -> bytes:
        return Term(self._layout, np.concatenate(self._words)).to_bytes()


def _layout(plan: Plan, fold: Fold) -> Layout:
    study, budget, scores = plan.study, plan.budget, list[Statistic]()
    if evaluation := plan.evaluation:
        split = split_for(plan.generator, budget, evaluation, len(study.labels), plan.round)
        size = math.prod(evaluation.shape(study.data, len(study.labels)))
        budget, scores = split.generator, [Statistic(mechanism=portable(split.scores), size=size)]
    if table.tallied(study):
        labels = dict.fromkeys(study.labels, table.lay_out(table.label_queries(study), budget))
        probe = table.held_probe(study, plan.probe)
        queries = table.joint_queries(study, len(study.labels), probe)
        joint = table.lay_out(queries, budget, probe) if queries else None
    elif study.encoder.pooled:
        labels, joint = pooled.lay_out(study, budget, fold.hints)
    else:
        labels, joint = {label: lay_out(study, budget, fold.hints.get(label)) for label in study.labels}, None
    labels = {
        it: own.model_copy(update={"statistics": (*own.statistics, *scores)}) for it, own in labels.items()
    }
    return Layout(budget=plan.budget, labels=labels, evaluation=evaluation, joint=joint)


def _generator_budget(job: FitJob) -> Budget:
    plan = job.plan
    if plan.evaluation and job.held:
        return split_for(
            plan.generator, plan.budget, plan.evaluation, job.held.binning.labels, plan.round
        ).generator
    return plan.budget


def _randomness(plan: Plan) -> Randomness:
    return Randomness.seeded(plan.seed, plan.site, plan.round) if plan.reproducible else Randomness.secret()


def task_of(job: FitJob, label: int, public: torch.Tensor | None) -> Task:
    """The public side of one label's fit. `public` holds the vectors of `job.public`."""
    plan, budget = job.plan, _generator_budget(job)
    seed = int(np.random.SeedSequence([plan.seed, plan.round, label]).generate_state(1)[0])
    if job.public is None or public is None:
        return Task(plan.study, plan.generator, budget, seed)
    own = torch.from_numpy(job.public.labels == label).to(public.device)
    return Task(plan.study, plan.generator, budget, seed, public[own], public[~own])
