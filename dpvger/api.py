"""The method as plain functions, for programs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dpvger.base.devices import pick_device
from dpvger.base.files import Array
from dpvger.base.yaml_file import validated
from dpvger.data.notes import warn_of_changes
from dpvger.data.reading import as_records
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError, suggest
from dpvger.estimate.pool import Replay, recent_replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.synthesis import as_frame, synthetic_records
from dpvger.learning.training import train_model
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.models.model import Model
from dpvger.privacy.budget import Budget
from dpvger.release import Release, parse_release, study_for
from dpvger.studies.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame


def encode(study: Study, records: Any, *, device: str = "cpu") -> Array:
    """The vectors that generators and the classifier see. They are as private as the records.

    Args:
        study: Its schema says how records are read, and its encoder how they become vectors.
        records: An array or a list of images; or a table's rows, as a DataFrame, a list of dicts, or an
            array with the study's columns in order.
        device: cpu, cuda, cuda:N or auto.

    Returns:
        A float32 array with one row per record, in the space of the vectors that `replay` gives.
    """
    reading = as_records(study.data, records)
    warn_of_changes(reading)
    return encoder_of(study).encode(reading.records.values, pick_device(device)).cpu().numpy()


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
    """Fits a generator for each declared label, with secret noise.

    The release is (epsilon, delta)-DP for adding or removing one record, or one patient if the study names
    a patient column. No ledger stands behind this call: a record that you pass twice pays twice.

    Args:
        study: The public facts: schema, labels and encoder.
        records: Images or a table's rows, as `encode` takes them.
        labels: One label per record. With `data.outcome`, one number per record, or `(times, events)`, or a
            DataFrame that has the outcome's columns. A record with a bad one is left out, with a warning.
        budget: What each record, or patient, pays.
        patients: One id per record, if and only if the study sets `data.patient`.
        declared: The labels that get a generator; by default, all. Choose them without looking at records.
        generator: A kind's name, or its keys with `kind`.
        public: The records and labels of already published data, for a kind that starts from such data, as
            `dp-gan` does. They are not protected.
        site: The site's name on the receipt.
        round: The round on the receipt, from 1.
        seed: Sets initial weights, never the noise.
        device: cpu, cuda, cuda:N or auto.

    Returns:
        The release, which is safe to share. Of the study, its bytes hold only the agreed terms.

    Raises:
        InputError: An argument does not suit the study.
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
    data = fit_batch(FitJob(plan, batch.records, published), pick_device(device))
    return replace(parse_release(data, "the new release"), own_study=study)


def replay(releases: Iterable[Release], per_label: int, *, seed: int = 0) -> tuple[Array, Array]:
    """Draws synthetic vectors from the pooled generators. That is post-processing, and costs no budget.

    Args:
        releases: Releases of one study. One that is given twice counts once.
        per_label: How many vectors to draw for each label that has a generator.
        seed: Sets the draw.

    Returns:
        The vectors, in the encoder's space, and the name of each one's label.
    """
    if per_label < 1:
        raise InputError(f"per_label: is {per_label}. Ask for at least 1.")
    pooled = _pooled(releases)
    vectors, targets = pooled.sampler(pick_device("cpu"))(per_label, torch.Generator().manual_seed(seed))
    return vectors.numpy(), np.array(pooled.labels)[targets.numpy()]


def synthesize(
    releases: Iterable[Release],
    rows: int,
    *,
    seed: int = 0,
    study: Study | None = None,
    half_life: float | None = None,
) -> "DataFrame":
    """Draws synthetic records from the pooled generators. That is post-processing, and costs no budget.

    Args:
        releases: Releases of one study. One that is given twice counts once.
        rows: How many records to draw. Each label is as common as its noisy count says.
        seed: Sets the draw.
        study: As for `train`. It names the label's column, and says which columns are `integer`.
        half_life: As for `train`.

    Returns:
        The study's columns, and those of its outcome, or its label column or else `label`. For `dct` and
        `pixels`, the columns `image`, of arrays, and `label`.

    Raises:
        InputError: The encoder cannot be undone.
    """
    pooled = _pooled(releases, study, half_life)
    return as_frame(pooled.study, synthetic_records(pooled, rows, seed))


def train(
    releases: Iterable[Release],
    *,
    study: Study | None = None,
    classifier: Mapping[str, Any] | None = None,
    half_life: float | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Model:
    """Trains a classifier by replay alone. That is post-processing, and costs no budget.

    Args:
        releases: Releases of one study. One that is given twice counts once.
        study: Your own copy of it, for what a release's file leaves out: the `threshold`, and how your
            records spell things, as in `missing` and `codes`. By default, the one given to `fit_release`.
        classifier: The keys that a scenario takes under `classifier`.
        half_life: The rounds over which a release's weight halves. By default, all rounds count alike.
        seed: Sets the initial weights and the replayed samples.
        device: cpu, cuda, cuda:N or auto.

    Returns:
        The model, which is as private as the releases.
    """
    settings = validated(ClassifierSettings, dict(classifier or {}), "classifier")
    return train_model(_pooled(releases, study, half_life), settings, seed, pick_device(device))


def _pooled(
    releases: Iterable[Release], study: Study | None = None, half_life: float | None = None
) -> Replay:
    if half_life is not None and not half_life > 0:
        raise InputError(f"half_life: is {half_life}. Give a number of rounds above 0, or leave it out.")
    given = list(releases) if isinstance(releases, Iterable) else None
    if given is None or not all(isinstance(each, Release) for each in given):
        raise InputError("releases: should be a list of releases. Open a file with load_release.")
    distinct = {release.sha256: release for release in given}.values()
    if not any(release.generators for release in distinct):
        raise InputError("releases: holds no generator. Fit or load at least one release.")
    known = (release.own_study for release in given if release.own_study)
    own = study or max(known, key=lambda each: len(each.labels), default=None)
    agreed = study_for((release.header for release in distinct), own)
    ordered = sorted(distinct, key=lambda each: (each.header.round, each.header.site, each.sha256))
    for release in ordered:
        Replay(agreed).check(release, repr(release))
    return recent_replay(agreed, [each.header for each in ordered], ordered, half_life)
