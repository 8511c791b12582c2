"""Bugs in a table's queries."""

from dataclasses import replace

import numpy as np

from dpvger.encoders.grid import Grid
from dpvger.measure import batch, histograms
from dpvger.models.families import Numbers, Seen, Times
from tests.sites.audit.planted.tools import wrap


def tree_not_scaled(patch):
    wrap(patch, Grid, "histogram", lambda honest, grid, numbers: honest(grid, numbers) * grid.length)


def pairs_of_undeclared_labels(patch):
    def measure_joint(honest, output, rows, curator):
        return honest(output, batch._rows(output._job.records.first_per_id()), curator)

    wrap(patch, batch._Release, "measure_joint", measure_joint)


def no_mallows_weights(patch):
    wrap(patch, Seen, "kept", lambda honest, *given: np.ones_like(honest(*given)))


def life_tables_of_groups_not_scaled(patch):
    def table(honest, family, values, outcomes):
        return honest(family, values, outcomes) / family.scales[:, None]

    wrap(patch, Times, "table", table)


def followed_to_the_end_whatever_the_hazard(patch):
    wrap(patch, Times, "see", lambda honest, *given: honest(*given)._replace(followed=1.0))


def residuals_not_cut(patch):
    def residuals(honest, family, outcomes, fitted):
        found = honest(family, outcomes, fitted)
        if fitted is not None:
            found[:, 0] = (np.nan_to_num(family.position(outcomes[:, 0])) - fitted[:, 0]) / fitted[:, 1]
        return found

    wrap(patch, Numbers, "residuals", residuals)


def a_numbers_scores_not_weighted(patch):
    patch.setattr(histograms, "MOMENT_WEIGHTS", np.ones_like(histograms.MOMENT_WEIGHTS))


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
