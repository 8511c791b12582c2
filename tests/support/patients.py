"""Made-up patients whose risk no straight line describes, and seeded releases of them."""

import numpy as np

from dpvger import Budget, Study
from dpvger.base.devices import CPU
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.release import parse_release
from dpvger.studies.records import Records

COLUMNS = {
    "temperature": {"min": 34, "max": 40},
    "lactate": {"min": 0.5, "max": 15, "scale": "log"},
    "stays": {"min": 0, "max": 8, "typical": 1, "integer": True},
    "ward": {"values": ["medicine", "surgery", "intensive"]},
    "sex": {"values": ["F", "M"]},
}


def study(encoder="curves"):
    columns = {
        name: {key: value for key, value in column.items() if encoder == "curves" or key != "scale"}
        for name, column in COLUMNS.items()
    }
    data = {"labels": ["well", "ill"], "label": "outcome", "columns": columns}
    return Study(name="patients", encoder=encoder, data=data)


def patients(count, seed=0):
    """Both ends of temperature are bad, as is having had a lactate test. Stays matter for men alone."""
    random = np.random.default_rng(seed)
    warmth, stays, sex = random.normal(size=count), random.poisson(1, count), random.integers(0, 2, count)
    ward = random.choice(3, count, p=[0.6, 0.35, 0.05])
    tested = random.random(count) < np.where(ward == 1, 0.1, 0.5)
    lactate = np.where(tested, random.lognormal(0.7, 0.5, count), np.nan)
    risk = 0.6 * warmth**2 + tested + 2.5 * (ward == 2) + 0.7 * stays * sex - 3.3
    values = np.c_[37 + warmth, lactate, stays, ward, sex].astype(np.float32)
    return Records(values, (random.logistic(size=count) < risk).astype(np.int64))


def releases(study, records, number=1, epsilon=1, seed=0):
    given = {"study": study, "site": "north", "labels": study.labels, "seed": seed, "reproducible": True}
    budget = Budget(epsilon=epsilon, delta=1e-6)
    plans = [Plan(**given, generator="gaussian", budget=budget, round=index + 1) for index in range(number)]
    jobs = (FitJob(plan, records.take(slice(plan.round - 1, None, number)), None) for plan in plans)
    return [parse_release(fit_batch(job, CPU), "a release") for job in jobs]
