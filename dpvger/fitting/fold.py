"""From a batch of records to a term of the site's share of a secure sum."""

import math

import numpy as np
import torch

from dpvger.encoders.choice import encoder_of
from dpvger.fitting.held_model import HeldModel
from dpvger.fitting.histograms import histograms
from dpvger.fitting.job import Plan
from dpvger.generators.gaussian.summing import exact_statistics, lay_out, portable
from dpvger.generators.settings import split_for
from dpvger.privacy.accounting import spent_epsilon
from dpvger.privacy.randomness import Randomness
from dpvger.privacy.shares import noisy_steps
from dpvger.privacy.splitting import SCORES
from dpvger.studies.records import Records
from dpvger.summing.layout import Hints, Layout, Statistic
from dpvger.summing.share import pack_term


def fold_batch(
    plan: Plan, records: Records, randomness: Randomness, device: torch.device, held: HeldModel | None = None
) -> bytes:
    """`records` has one row for each id. Labels partition them, so each label may spend the whole budget."""
    study, fold, budget = plan.study, plan.fold, plan.budget
    assert fold is not None
    layout = fold.layout or _layout(plan, fold.hints)
    if evaluation := layout.evaluation:
        cells = np.zeros((len(study.labels), *evaluation.shape(study.data, len(layout.labels))))
        if held and held.binning.labels == len(layout.labels):
            cells = histograms(study, evaluation, held, records, device)
    encoder, parts = encoder_of(study), []
    for label, own in layout.labels.items():
        mechanisms = [each.mechanism for each in own.statistics]
        if not spent_epsilon(mechanisms, budget.delta) <= budget.epsilon:
            raise RuntimeError("The share's mechanisms cost more than the budget. Nothing was folded.")
        rows = (records.labels == study.labels.index(label)) & (label in plan.labels)
        exact = exact_statistics(encoder.encode(records.values[rows], device), own)
        if evaluation:
            exact[SCORES] = torch.from_numpy(cells[study.labels.index(label)] * (label in plan.labels))
        parts += [noisy_steps(each, exact[each.name], fold.part, randomness) for each in mechanisms]
    return pack_term(layout, np.concatenate(parts))


def _layout(plan: Plan, hints: Hints) -> Layout:
    study, budget, scores = plan.study, plan.budget, list[Statistic]()
    if evaluation := plan.evaluation:
        split = split_for(plan.generator, budget, evaluation, len(study.labels))
        size = math.prod(evaluation.shape(study.data, len(study.labels)))
        budget, scores = split.generator, [Statistic(mechanism=portable(split.scores), size=size)]
    labels = {label: lay_out(study, budget, hints.get(label)) for label in study.labels}
    labels = {
        it: own.model_copy(update={"statistics": (*own.statistics, *scores)}) for it, own in labels.items()
    }
    return Layout(budget=plan.budget, labels=labels, evaluation=evaluation)
