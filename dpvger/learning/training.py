"""From replay to a model: which kind of classifier a study gets, and each kind's fit."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from dpvger.encoders.choice import blocks_of, encoder_of
from dpvger.errors import InputError
from dpvger.estimate.pool import Replay
from dpvger.learning.discriminant import classifier_of
from dpvger.learning.settings import ClassifierSettings, Kind
from dpvger.learning.variational import train_network, training_draw
from dpvger.measure.table import has_cohort
from dpvger.models.classifiers import Classifier, Network, Regression, Subspaces
from dpvger.models.families import PERIODS, Numbers, Times, family_of
from dpvger.models.life_table import LifeTable
from dpvger.models.model import Model, evened
from dpvger.models.steps import is_stepped
from dpvger.studies.study import Study

LOG_ODDS_ROWS = 2000
SPREADS = (0.01, 2.5)  # Replayed labels lie further apart than real ones, most of all where they hardly meet.

Fit = Callable[[Replay, ClassifierSettings, int, torch.device], Classifier | None]
"""Takes a seed too. It gives None if the releases lack the moments that its kind is built from."""


def train_model(replay: Replay, settings: ClassifierSettings, seed: int, device: torch.device) -> Model:
    """A fresh model from replay alone, so it is a function of the releases, the settings and the seed.

    Only a network can learn from any generator, so it stands in while the study's kind cannot be fitted.
    """
    kind, given = classifier_kind(replay.study, settings), (replay, settings, seed, device)
    fitted = FITS[kind](*given) or _network(*given)
    if settings.kind not in (None, fitted.kind):
        warnings.warn(
            f"classifier.kind: {kind} needs second moments, from `gaussian` releases only. These releases do "
            "not give them, so a network stands in.",
            stacklevel=1,
        )
    unused = [key for key in settings.network_keys if key != "hidden"]  # Any but [] asks for a network.
    if unused and fitted.kind != Network.kind:
        warnings.warn(
            f"classifier: {', '.join(unused)} has no effect on this study's {kind}. Remove it, or ask for a "
            "network with `kind: network`.",
            stacklevel=1,
        )
    trained_on = replay.counts, replay.private, dict(replay.releases)
    model = Model(replay.study, fitted.to(device), *trained_on, half_life=replay.half_life)
    if not (pool := replay.cohort):
        estimate = replay.estimate if replay.study.encoder.pooled else None
        return replace(model, probe=estimate.probe()) if estimate else model
    if isinstance(family := family_of(replay.study), Times):
        model = replace(model, followed=(followed := LifeTable.all_of(family, pool.tally)[0].followed))
        if followed < PERIODS and pool.probe():
            warnings.warn(
                "data.outcome.horizon: too few patients are followed up to it to stand out from the noise. "
                "Risks after their last times are guesses, with intervals up to 1. Choose a nearer horizon.",
                stacklevel=1,
            )
    return replace(model, probe=pool.probe(), intervals=fitted.kind == "regression" and not pool.clipped.sums)


def classifier_kind(study: Study, settings: ClassifierSettings) -> Kind:
    """No release has a say in it. Raises InputError for a `kind` that cannot serve the study."""
    encoder, small = study.encoder.kind, Subspaces.can_hold(encoder_of(study).dimension, len(study.labels))
    if study.data.outcome and (settings.kind not in (None, "regression") or settings.hidden):
        raise InputError("classifier: `data.outcome` has a regression. Remove `kind` and `hidden`.")
    if settings.kind == "regression" and not blocks_of(study):
        raise InputError(
            f"classifier.kind: regression needs the encoder curves or table, not {encoder}. Leave it out."
        )
    if settings.kind == "subspaces" and not small:
        raise InputError(
            f"classifier.kind: subspaces take up to {Subspaces.MOST_LABELS} labels and "
            f"{Subspaces.MOST_DIMENSIONS:,} dimensions, and this study has more. Leave it out."
        )
    if settings.kind:
        return settings.kind
    if has_cohort(study) and is_stepped(study) and not settings.hidden:
        return "regression"
    return "subspaces" if study.data.image and small and settings.hidden is None else "network"


def hidden_of(study: Study, settings: ClassifierSettings) -> tuple[int, ...]:
    default = () if study.data.image is None else (256,)
    return default if settings.hidden is None else settings.hidden


def _network(replay: Replay, settings: ClassifierSettings, seed: int, device: torch.device) -> Network:
    sizes = (encoder_of(replay.study).dimension, *hidden_of(replay.study, settings), len(replay.labels))
    examples = sum(replay.counts.values())
    return train_network(training_draw(replay, device), sizes, examples, settings, seed, device)


def _regression(replay: Replay, _: ClassifierSettings, seed: int, device: torch.device) -> Regression | None:
    posterior = replay.cohort and replay.cohort.posterior
    return posterior.regression(np.array(list(replay.counts.values()))) if posterior else None


def _subspaces(replay: Replay, _: ClassifierSettings, seed: int, device: torch.device) -> Subspaces | None:
    return classifier_of(replay.estimate, torch.Generator().manual_seed(seed)) if replay.estimate else None


FITS: dict[Kind, Fit] = {"network": _network, "regression": _regression, "subspaces": _subspaces}


def usual_log_odds(model: Model, replay: Replay) -> tuple[float, ...] | None:
    """The mean and deviation, on replayed samples, of what the histograms of private scores hold.

    For a number those are positions, and the deviation of its errors follows them.
    """
    if (size := len(replay.labels)) < 2 and not model.study.data.outcome:
        return None
    device, family = model.network.centre.device, family_of(model.study)
    vectors, targets = replay.sampler(device)(LOG_ODDS_ROWS // size, torch.Generator(device).manual_seed(0))
    if model.study.data.outcome:
        found = model.forecast_vectors(vectors)
        numeric = isinstance(family, Numbers)
        own = (
            family.position(found.value)
            if isinstance(family, Numbers)
            else logit(found.value.clip(1e-6, 1 - 1e-6))
        )
        figures = own.mean(), own.std().clip(1e-4, SPREADS[1]), np.sqrt(np.mean(found.spread**2)).clip(1e-4)
        return tuple(round(float(each), 6) for each in figures[: 2 + numeric])
    probabilities, own = model.predict_vectors(vectors).probabilities, targets.cpu().numpy()
    if len(model.study.labels) == 2:
        scores = probabilities[:, 1]
    else:
        known, rows = model.study.positions(replay.labels), np.arange(len(own))
        rivals = (own + 1 + rows % (size - 1)) % size
        scores = evened(model, probabilities)[rows, known[np.stack([own, rivals])]]
    odds = logit(scores.clip(1e-6, 1 - 1e-6))
    return round(float(odds.mean()), 4), round(float(odds.std().clip(*SPREADS)), 4)
