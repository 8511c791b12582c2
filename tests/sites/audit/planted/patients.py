"""Bugs in the choice of patients' rows and labels."""

from dataclasses import replace

import numpy as np

from dpvger.measure import batch as fitting
from dpvger.studies.records import Records
from tests.sites.audit.planted.tools import wrap


def row_chosen_by(patch, rank):
    """Each patient gives their row of the lowest rank."""

    def first_per_id(first, self):
        return first(self.take(np.argsort(rank(self), kind="stable")))

    wrap(patch, Records, "first_per_id", first_per_id)


def row_of_the_rarest_label(patch):
    row_chosen_by(patch, lambda rows: np.bincount(rows.labels + 1)[rows.labels + 1])


def row_chosen_by_a_seeded_shuffle(patch):
    row_chosen_by(patch, lambda rows: np.random.default_rng(0).permutation(len(rows)))


def ties_drawn_by_lot_among_all_rows(patch):
    def ranked(honest, self):
        lots = np.random.default_rng(0).random(len(self))
        return honest(self) if self.order is None else np.lexsort((lots, self.order))

    wrap(patch, Records, "ranked", ranked)


def only_adjacent_rows_merged(patch):
    def first_per_id(self):
        return self.take(np.r_[True, self.ids[1:] != self.ids[:-1]][: len(self)])

    patch.setattr(Records, "first_per_id", first_per_id)


def equal_rows_merged(patch):
    def first_per_id(first, self):
        rows = first(self)
        return rows.take(np.sort(np.unique(np.nan_to_num(rows.values), axis=0, return_index=True)[1]))

    wrap(patch, Records, "first_per_id", first_per_id)


def ids_cut_short(patch):
    def first_per_id(first, self):
        return first(replace(self, ids=self.ids.astype("U8") if self.ids.dtype.kind == "U" else self.ids))

    wrap(patch, Records, "first_per_id", first_per_id)


def undeclared_label_joins_the_last(patch):
    def fit_batch(honest, job, *rest):
        labels = np.where(job.records.labels == 2, 3, job.records.labels)
        return honest(replace(job, records=replace(job.records, labels=labels)), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def rows_pass_for_patients(patch):
    def fit_batch(honest, job, *rest):
        ids = np.arange(len(job.records)) if job.records.ids is None else job.records.ids
        return honest(replace(job, records=replace(job.records, ids=ids)), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def labels_ordered_by_size(patch):
    def fit_batch(honest, job, *rest):
        def size(label):
            return -np.sum(job.records.labels == job.plan.study.labels.index(label))

        plan = job.plan.model_copy(update={"labels": tuple(sorted(job.plan.labels, key=size))})
        return honest(replace(job, plan=plan), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)
