"""From a batch of records to the bytes of a release. All that leaves a site is made here."""

from collections.abc import Callable

import numpy as np
import torch

from dpvger.base.devices import full_precision
from dpvger.encoders.choice import encoder_of
from dpvger.fitting.fold import fold_batch
from dpvger.fitting.histograms import histograms
from dpvger.fitting.job import FitJob, Plan
from dpvger.generators.kinds import Task, kind_of
from dpvger.generators.settings import split_for
from dpvger.privacy.accounting import spent_epsilon
from dpvger.privacy.budget import Budget
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.release import Entry, Header, ScoreReceipt, pack_release


def fit_batch(
    job: FitJob, device: torch.device, curator_for: Callable[[Randomness], Curator] = Curator
) -> bytes:
    """A release that is (epsilon, delta)-DP for adding or removing one record, or all rows of one id.

    Each id gives its first row, whatever its label, and labels partition the rows. So one id reaches one
    generator, and each generator may spend the whole budget. Rows of undeclared labels are left out.
    Where a model is scored, a label's generator and its histograms share that budget.
    """
    plan, study = job.plan, job.plan.study
    if study.data.unit == "patient" and job.records.ids is None and len(job.records):
        raise ValueError("A study that protects patients needs a patient id on every record.")
    records = job.records.first_per_id()
    randomness = _randomness(plan)
    if plan.fold:
        return fold_batch(plan, records, randomness, device, job.held)
    encoder, kind = encoder_of(study), kind_of(plan.generator.kind)
    published = job.public if plan.generator.uses_public_data else None
    public = None if published is None else encoder.encode(published.values, device)
    entries, arrays, scores, receipt = {}, {}, {}, None
    if plan.evaluation and job.held:
        binning = job.held.binning
        mechanism = split_for(plan.generator, plan.budget, plan.evaluation, binning.labels).scores
        receipt = ScoreReceipt(
            evaluation=plan.evaluation, binning=binning, mechanism=mechanism, sites=(plan.site,)
        )
        cells = torch.from_numpy(histograms(study, plan.evaluation, job.held, records, device))
    budget = _generator_budget(job)
    for label in plan.labels:
        index = study.labels.index(label)
        curator = curator_for(randomness)
        vectors = encoder.encode(records.values[records.labels == index], device)
        with full_precision(device):
            generator = kind.fit(vectors, task_of(job, index, public), curator)
        if not curator.mechanisms:
            raise RuntimeError("The fit drew no noise through its curator. Nothing was released.")
        if not spent_epsilon(curator.mechanisms, budget.delta) <= budget.epsilon:
            raise RuntimeError("The fit ran mechanisms that cost more than the budget. Nothing was released.")
        if receipt:
            scores[label] = curator.release(receipt.mechanism, cells[index]).numpy()
        entries[label] = Entry(count=generator.count, form=generator.form, mechanisms=curator.mechanisms)
        arrays[label] = generator.arrays
    header = Header(
        study=study,
        site=plan.site,
        round=plan.round,
        generator=plan.generator.kind,
        private=randomness.private,
        epsilon=plan.budget.epsilon,
        delta=plan.budget.delta,
        unit=study.data.unit,
        public_data=public is not None,
        outside_code=tuple(filter(None, (study.encoder.outside_code, plan.generator.outside_code))),
        scores=receipt,
        labels=entries,
    )
    return pack_release(header, arrays, scores)


def _generator_budget(job: FitJob) -> Budget:
    plan = job.plan
    if plan.evaluation and job.held:
        return split_for(plan.generator, plan.budget, plan.evaluation, job.held.binning.labels).generator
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
