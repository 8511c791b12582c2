"""Releases that no honest site would send."""

import numpy as np

from dpvger.base import files
from dpvger.base.devices import CPU
from dpvger.federation.study_file import StudyFile
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.studies.records import Records
from tests.support import toy
from tests.support.rig import STUDY


def release(site, round):
    study = StudyFile(**STUDY).study
    records = Records(np.float32([[30, 0], [70, 1]] * 20), np.array([0, 1] * 20), np.arange(40).astype(str))
    plan = Plan(
        study=study, site=site, round=round, labels=study.labels, budget=toy.BUDGET, generator="gaussian"
    )
    return fit_batch(FitJob(plan, records), CPU)


def altered(data, factor=1, **changes):
    """With a checksum that is right."""
    contents = files.unpack(data, "release", 3, "a release")
    arrays = {name: array * factor for name, array in contents.arrays.items()}
    return files.pack("release", contents.format, contents.digest, {**contents.header, **changes}, arrays)
