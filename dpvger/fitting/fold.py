"""From a batch of records to a term of the site's share of a secure sum."""

import numpy as np
import torch

from dpvger.encoders.choice import encoder_of
from dpvger.fitting.job import Plan
from dpvger.generators.gaussian.summing import exact_statistics, lay_out
from dpvger.privacy.accounting import spent_epsilon
from dpvger.privacy.randomness import Randomness
from dpvger.privacy.shares import noisy_steps
from dpvger.studies.records import Records
from dpvger.summing.layout import Layout
from dpvger.summing.share import pack_term


def fold_batch(plan: Plan, records: Records, randomness: Randomness, device: torch.device) -> bytes:
    """`records` has one row for each id. Labels partition them, so each label may spend the whole budget."""
    study, fold, budget = plan.study, plan.fold, plan.budget
    assert fold is not None
    layout = fold.layout or Layout(
        budget=budget, labels={label: lay_out(study, budget, fold.hints.get(label)) for label in study.labels}
    )
    encoder, parts = encoder_of(study), []
    for label, own in layout.labels.items():
        mechanisms = [each.mechanism for each in own.statistics]
        if not spent_epsilon(mechanisms, budget.delta) <= budget.epsilon:
            raise RuntimeError("The share's mechanisms cost more than the budget. Nothing was folded.")
        rows = (records.labels == study.labels.index(label)) & (label in plan.labels)
        exact = exact_statistics(encoder.encode(records.values[rows], device), own)
        parts += [noisy_steps(each, exact[each.name], fold.part, randomness) for each in mechanisms]
    return pack_term(layout, np.concatenate(parts))
