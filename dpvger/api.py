"""The method as plain functions, for programs. See docs/python.md."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dpvger.base.devices import pick_device
from dpvger.base.files import Array
from dpvger.base.yaml_file import validated
from dpvger.data.notes import warn_of_changes
from dpvger.data.reading import as_records
from dpvger.errors import InputError, suggest
from dpvger.fitting.batch import fit_batch
from dpvger.fitting.job import FitJob, Plan
from dpvger.learning.model import Model
from dpvger.learning.replay import Replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from dpvger.privacy.budget import Budget
from dpvger.release import Release, parse_release
from dpvger.studies.study import Study


def fit_release(
    study: Study,
    records: Any,
    labels: Any,
    budget: Budget,
    *,
    patients: Any = None,
    declared: Sequence[str] | None = None,
    generator: str | Mapping[str, Any] = "gaussian",
    public: tuple[Any, Any] | None = None,
    site: str = "site",
    round: int = 1,
    seed: int = 0,
    device: str = "cpu",
) -> Release:
    """Fits a generator for each `declared` label (by default, all of the study's) with secret noise.

    The release is (epsilon, delta)-DP for adding or removing one record, or one patient if the study names
    a patient column. No ledger stands behind this call: a record that you pass twice pays twice. Choose
    `declared` without looking at the records. `public` holds the records and labels of already published
    data, which `dp-gan` starts from and does not protect. `seed` sets initial weights, never the noise.
    """
    if (patients is None) != (study.data.patient is None):
        raise InputError("patients: give one id per record if, and only if, the study sets `data.patient`.")
    names = study.labels if declared is None else tuple(dict.fromkeys(str(name) for name in declared))
    for name in names:
        if name not in study.labels:
            raise InputError(f"declared: {name!r} is not a label of the study. {suggest(name, study.labels)}")
    given = {"study": study, "site": site, "round": round, "labels": names, "budget": budget}
    plan = validated(Plan, {**given, "generator": generator, "seed": seed}, "fit_release")
    batch = as_records(study.data, records, labels, patients)
    warn_of_changes(batch)
    published = None if public is None else as_records(study.data, *public).records
    return parse_release(
        fit_batch(FitJob(plan, batch.records, published), pick_device(device)), "the new release"
    )


def replay(releases: Iterable[Release], per_label: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Synthetic vectors in the encoder's space, and the name of each one's label."""
    if per_label < 1:
        raise InputError(f"per_label: is {per_label}. Ask for at least 1.")
    pooled = _pooled(releases)
    vectors, targets = pooled.sampler(pick_device("cpu"))(per_label, torch.Generator().manual_seed(seed))
    return vectors.numpy(), np.array(pooled.labels)[targets.numpy()]


def train(
    releases: Iterable[Release],
    *,
    classifier: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Model:
    """A classifier from replay alone. `classifier` takes the keys that a scenario's does."""
    settings = validated(ClassifierSettings, dict(classifier or {}), "classifier")
    return train_model(_pooled(releases), settings, seed, pick_device(device))


def _pooled(releases: Iterable[Release]) -> Replay:
    given = list(releases) if isinstance(releases, Iterable) else None
    if given is None or not all(isinstance(each, Release) for each in given):
        raise InputError("releases: should be a list of releases. Open a file with load_release.")
    distinct = {release.sha256: release for release in given}.values()
    if not any(release.generators for release in distinct):
        raise InputError("releases: holds no generator. Fit or load at least one release.")
    pooled = Replay(max((release.header.study for release in distinct), key=lambda study: len(study.labels)))
    for release in sorted(distinct, key=lambda each: (each.header.round, each.header.site, each.sha256)):
        pooled.check(release, repr(release))
        pooled.add(release)
    return pooled
