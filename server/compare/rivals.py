"""Every method on one seed's stream, scored on the same test records."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.learning.metrics import scores
from dpvger.learning.model import Prediction
from dpvger.learning.training import train_model
from dpvger.paper.rehearsal import Rehearsal, balanced, resampler
from dpvger.studies.records import Records
from server.compare.discriminant import discriminant
from server.compare.fedavg import FedAvg, Knobs, lessons_of
from server.core.results import Json
from server.scenarios.batches import batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.trials.product import replay_of, seen_labels

PRODUCT = "dpvger"
DISCRIMINANT = "Discriminant, same releases"
POOLED = "All data pooled"
TREES = "All data pooled, boosted trees"
LEAST_EPOCHS = 4


def alone(site: str) -> str:
    return f"Site alone: {site}"


def run_seed(
    scenario: Scenario, stream: Stream, tuned: dict[str, Knobs], sites: Sequence[int]
) -> dict[str, Json]:
    """Scores by method. `tuned` names each form of DP-FedAvg, and `sites` are those to train alone."""
    study, records, encoder = stream.study, stream.arrivals.records, encoder_of(stream.study)
    test = stream.test.take(
        np.isin(stream.test.labels, [study.labels.index(x) for x in seen_labels(scenario)])
    )
    questions, vectors = encoder.encode(test.values, CPU), encoder.encode(records.values, CPU)
    replay = replay_of(scenario, stream)
    all_gaussian = all(scenario.policy(site).generator.gives_moments for site in scenario.sites)
    answers = {
        PRODUCT: train_model(replay, scenario.classifier, scenario.seed, CPU).predict_vectors(questions),
        DISCRIMINANT: discriminant(replay, questions, all_gaussian),
    }
    lessons = lessons_of(batches_of(scenario, stream.arrivals), vectors, torch.tensor(records.labels), study)
    for name, knobs in tuned.items():
        answers[name] = FedAvg(study, knobs, scenario.seed).fit(lessons).predict_vectors(questions)
    arrived, homes = stream.arrivals.rounds > 0, stream.arrivals.sites
    kept = {alone(scenario.sites[site].name): homes == site for site in sites} | {POOLED: homes >= 0}
    for name, rows in kept.items():
        stopping.check()
        own = {
            label: vectors[chosen]
            for index, label in enumerate(study.labels)
            if len(chosen := np.flatnonzero(rows & arrived & (records.labels == index)))
        }
        answers[name] = _without_privacy(scenario, stream, own, questions)
    if study.data.columns:
        answers[TREES] = _boosted_trees(study.labels, records.take(arrived & (homes >= 0)), test)
    return {name: scores(prediction, test.labels) for name, prediction in answers.items()}


def _without_privacy(
    scenario: Scenario, stream: Stream, own: dict[str, Tensor], questions: Tensor
) -> Prediction:
    """This product's network on real vectors, all kept for ever. With none, every label is equally likely."""
    labels, settings = stream.study.labels, scenario.classifier
    if not own:
        return Prediction(labels, np.full((len(questions), len(labels)), 1 / len(labels)))
    counts = {label: len(vectors) for label, vectors in own.items()}
    steps = max(settings.steps, math.ceil(LEAST_EPOCHS * sum(counts.values()) / settings.batch_size))
    trainer = Rehearsal(stream.study, settings.model_copy(update={"steps": steps}), seed=scenario.seed)
    return trainer.train(balanced([resampler(each) for each in own.values()]), counts).predict_vectors(
        questions
    )


def _boosted_trees(labels: tuple[str, ...], records: Records, test: Records) -> Prediction:
    """The other methods are linear on a table, and would hide what thresholds and interactions are worth."""
    probabilities, present = np.zeros((len(test), len(labels))), np.unique(records.labels)
    if len(present) < 2:
        probabilities[:, present] = 1
        return Prediction(labels, probabilities)
    trees = HistGradientBoostingClassifier(
        max_depth=3, l2_regularization=10, early_stopping=False, random_state=0
    )
    known = ~np.isnan(records.values).all(0)  # The trees refuse a column that is always missing.
    values, questions = (np.where(known, each.values, 0) for each in (records, test))
    probabilities[:, present] = trees.fit(values, records.labels).predict_proba(questions)
    return Prediction(labels, probabilities)


def sites_to_train_alone(stream: Stream, sites: int, most: int) -> list[int]:
    """All of them, or `most` spread from the largest to the smallest."""
    homes = stream.arrivals.sites
    by_size = np.argsort(-np.bincount(homes[homes >= 0], minlength=sites), kind="stable")
    return sorted(by_size[np.linspace(0, sites - 1, min(most, sites)).round().astype(int)].tolist())
