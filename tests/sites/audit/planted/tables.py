"""Bugs in a table's queries."""

from dataclasses import replace

import numpy as np

from dpvger.encoders.grid import Grid
from dpvger.measure import batch
from dpvger.models.steps import Seen
from tests.sites.audit.planted.tools import wrap


def tree_not_scaled(patch):
    wrap(patch, Grid, "histogram", lambda honest, grid, numbers: honest(grid, numbers) * grid.length)


def pairs_of_undeclared_labels(patch):
    def measure_joint(honest, output, rows, curator):
        return honest(output, batch._rows(output._job.records.first_per_id()), curator)

    wrap(patch, batch._Release, "measure_joint", measure_joint)


def no_mallows_weights(patch):
    wrap(patch, Seen, "kept", lambda honest, *given: np.ones_like(honest(*given)))


def held_out_round_fitted_like_any_other(patch):
    def budget(honest, job):
        return honest(replace(job, plan=job.plan.model_copy(update={"round": 1})))

    wrap(patch, batch, "_generator_budget", budget)
    patch.setattr(batch, "_check_cost", lambda mechanisms, budget: None)


def joint_left_off_the_receipt(patch):
    def pack(honest, study, budget, generators, *rest, **receipt):
        own = {label: replace(each, mechanisms=each.mechanisms[-2:]) for label, each in generators.items()}
        return honest(study, budget, own, *rest, **receipt)

    wrap(patch, batch, "pack_release", pack)
