"""A small study with private scores, its records, and models to score."""

import numpy as np

import dpvger
from dpvger.base import files
from dpvger.base.devices import CPU
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan, held_model
from dpvger.release import parse_release
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import Records

COLUMNS = {"age": {"min": 0, "max": 100}, "lab": {"min": 0, "max": 10}, "sex": {"values": ["f", "m"]}}
STUDY = dpvger.Study(name="scored", data={"labels": ["well", "ill"], "columns": COLUMNS}, encoder="table")
THREE = dpvger.Study(
    name="scored", data={"labels": ["well", "ill", "worse"], "columns": COLUMNS}, encoder="table"
)
BUDGET = dpvger.Budget(epsilon=1, delta=1e-6)
EVALUATION = Evaluation(share=0.1)
GROUPED = Evaluation(share=0.1, subgroups=["sex", {"age": [40, 60]}])


def records(count, seed=0, shares=(0.7, 0.3), lab=1.0):
    """Each label after the first has a lab value one deviation higher. `lab` changes its unit."""
    random = np.random.default_rng(seed)
    labels = random.choice(len(shares), count, p=shares)
    columns = [random.normal(50, 15, count), lab * random.normal(4 + labels, 1), random.integers(0, 2, count)]
    return Records(np.stack(columns, 1).astype(np.float32), labels)


def model_bytes(study=STUDY, hidden=(), weights=None, **header):
    """By default the best linear model of `records`. `weights` gives each layer's array from its shape."""
    sizes, arrays = [4, *hidden, len(study.labels)], {"centre": np.zeros(4), "scale": np.ones(1)}
    for depth, shape in enumerate(zip(np.add(sizes[:-1], 1), sizes[1:], strict=True)):
        mean = weights(shape) if weights else np.zeros(shape)
        if not weights:
            steps = np.arange(shape[1]) - 1
            mean[1], mean[-1] = steps / 0.6, -(steps**2) / 2
        arrays |= {f"stack.{depth}.mean": mean, f"stack.{depth}.log_variance": np.full(shape, -60)}
    counts = dict(zip(study.labels, (700, 300, 300), strict=False))
    fields = {"study": study.model_dump(mode="json"), "sizes": sizes, "counts": counts, "private": True}
    arrays = {name: each.astype(np.float32) for name, each in arrays.items()}
    return files.pack("model", 1, study.digest, {**fields, "releases": [], **header}, arrays)


def release(batch, model=None, evaluation=EVALUATION, study=STUDY, **plan):
    given = {"site": "north", "round": 1, "labels": study.labels, "budget": BUDGET, "generator": "gaussian"}
    plan = Plan(study=study, evaluation=evaluation, **{"reproducible": True, **given, **plan})
    held = None if model is None else held_model(model, study)
    return parse_release(fit_batch(FitJob(plan, batch, None, held), CPU), "the release")
