"""Small tables, and their tallies through the site's own queries."""

from unittest.mock import patch

import numpy as np

from dpvger import Budget, Study
from dpvger.base.devices import CPU
from dpvger.measure import table
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.models.marginals import Tally
from dpvger.release import parse_release
from dpvger.studies.records import Records


def study_of(columns, labels=("no", "yes"), encoder="curves"):
    return Study(name="table", data={"labels": list(labels), "columns": columns}, encoder=encoder)


def release_of(study, values, labels, epsilon=1, seed=0, site="site", round=1, probe=(), declared=None):
    plan = Plan(
        study=study,
        site=site,
        round=round,
        labels=declared or study.labels,
        probe=probe,
        budget=Budget(epsilon=epsilon, delta=1e-6),
        generator="gaussian",
        seed=seed,
        reproducible=True,
    )
    records = Records(np.array(values, np.float32).T, np.asarray(labels, np.int64))
    if study.data.outcome:
        records = Records(records.values, np.zeros(len(labels), np.int64), outcomes=np.float32(labels))
    return parse_release(fit_batch(FitJob(plan, records), CPU), "the test's release")


def tally_of(*given, **options):
    """Takes the arguments of `release_of`: `values` has an array for each column."""
    release = release_of(*given, **options)
    return Tally.of(release.generators, release.joint)


def moments_of(*given, **options):
    """The same records as a release of clipped moments, as earlier versions made of every table."""
    with patch.object(table, "tallied", return_value=False):
        return release_of(*given, **options)
