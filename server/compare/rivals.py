"""Every method on one seed's stream, scored on the same test records."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.pool import Replay
from dpvger.learning.training import train_model
from dpvger.models.model import Prediction
from dpvger.models.outcome_scores import c_index, outcome_scores
from dpvger.models.scores import score
from dpvger.paper.learner import Rehearsal, balanced, resampler
from dpvger.studies.records import Records
from dpvger.studies.schema import Number, Survival
from dpvger.studies.study import Study
from server.compare.fedavg import (
    FedAvg,
    Hyperparameters,
    batches_of,
    encoded,
    scores_of,
    targets_of,
    truth_of,
)
from server.compare.methods import USUAL, Method
from server.compare.regressions import regressed
from server.core.results import Json
from server.scenarios.arrivals import Arrivals
from server.scenarios.scenario import Scenario, summing_sites, with_sum, without_sum
from server.scenarios.sources import Stream
from server.simulate.trial import replay_of, seen_labels

PRODUCT = "dpvger"
WITH_SUM = "dpvger, secure sum"
WITHOUT_SUM = "dpvger, plain releases"
DISCRIMINANT = "Discriminant, same releases"
FEDAVG_SUM = "DP-FedAvg, secure sum"
POOLED = "All data pooled"
TREES = "All data pooled, boosted trees"
LEAST_EPOCHS = 4
SAMPLES, RIDGE = 3000, 0.1  # For the discriminant of generators that release no moments.
RESAMPLES = 300
FEWEST = 5  # Test records of each of two labels. With fewer, resampling understates the error.
Predicted = Prediction | Array
"""For each test record: its labels' probabilities, or else its risk by the horizon, or its number."""
alone, own_releases = "Site alone: {}".format, "Site alone, own releases: {}".format
within_retention = "Site alone, within retention: {}".format


def sum_would_help(scenario: Scenario) -> bool:
    """Two sites each add all of the noise, since either may side with the server."""
    return bool(scenario.aggregation) or len(summing_sites(with_sum(scenario))) > 2


def run_seed(
    scenario: Scenario,
    stream: Stream,
    tuned: dict[str, Hyperparameters],
    sites: Sequence[int],
    methods: Collection[Method] = USUAL,
    asked: Sequence[int] = (),
    metric: str = "accuracy",
) -> dict[str, Json]:
    """Scores by method. `tuned` names each form of DP-FedAvg, and `sites` are those to train alone.

    Under `sites`, a method has its `metric` on the test records of each site that is `asked` about.
    """
    seen = scored_rows(scenario, stream)
    test, homes = stream.test.take(seen), stream.test_sites[seen]
    inputs = encoder_of(stream.study).encode(test.values, CPU)
    predictions = {
        **_from_releases(scenario, stream, methods, inputs),
        **_from_records(scenario, stream, tuned, sites, methods, inputs),
    }
    if Method.TREES in methods and stream.study.data.columns:
        arrivals = stream.arrivals
        records = arrivals.records.take((arrivals.rounds > 0) & (arrivals.sites >= 0))
        predictions[TREES] = _boosted_trees(stream.study, records, test)
    truth, outcome = truth_of(test), stream.study.data.outcome
    return {
        name: {
            **scores_of(stream.study, each, truth),
            "sites": {
                n: resampled(metric, _rows(each)[homes == n], truth[homes == n], outcome) for n in asked
            },
        }
        for name, each in predictions.items()
    }


def _rows(predicted: Predicted) -> Array:
    return predicted.probabilities if isinstance(predicted, Prediction) else predicted


def scored_rows(scenario: Scenario, stream: Stream) -> Array:
    """A mask over the test records."""
    return np.isin(stream.test.labels, [stream.study.labels.index(each) for each in seen_labels(scenario)])


def _from_releases(
    scenario: Scenario, stream: Stream, methods: Collection[Method], inputs: Tensor
) -> dict[str, Predicted]:
    replay = replay_of(scenario, stream)
    predictions = {PRODUCT: _replayed(scenario, replay, inputs)}
    if Method.SUM in methods and sum_would_help(scenario):
        name, other = (
            (WITHOUT_SUM, without_sum(scenario)) if scenario.aggregation else (WITH_SUM, with_sum(scenario))
        )
        predictions[name] = _replayed(other, replay_of(other, stream), inputs)
    if Method.DISCRIMINANT in methods and not scenario.data.outcome:
        all_gaussian = all(scenario.policy(site).generator.gives_moments for site in scenario.sites)
        predictions[DISCRIMINANT] = discriminant(replay, inputs, all_gaussian)
    return predictions


def _replayed(scenario: Scenario, replay: Replay, inputs: Tensor) -> Predicted:
    model = train_model(replay, scenario.classifier, scenario.seed, CPU)
    return model.forecast_vectors(inputs).value if scenario.data.outcome else model.predict_vectors(inputs)


def _from_records(
    scenario: Scenario,
    stream: Stream,
    tuned: dict[str, Hyperparameters],
    sites: Sequence[int],
    methods: Collection[Method],
    inputs: Tensor,
) -> dict[str, Predicted]:
    study, arrivals, predictions = stream.study, stream.arrivals, {}
    vectors, targets = encoder_of(study).encode(arrivals.records.values, CPU), arrivals.records.labels
    for name, settings in tuned.items():
        wanted, task = targets_of(study, arrivals.records)
        batches = encoded(batches_of(scenario, arrivals, name == FEDAVG_SUM), vectors, wanted, study)
        predictions[name] = FedAvg(study, settings, scenario.seed, task=task).fit(batches).predicted(inputs)

    def trained_on(rows: Array) -> Predicted:
        stopping.check()
        rows = rows & (arrivals.rounds > 0)
        if (outcomes := arrivals.records.outcomes) is not None:
            return regressed(study, vectors.numpy()[rows], outcomes[rows], inputs.numpy())
        own = {
            label: vectors[chosen]
            for index, label in enumerate(study.labels)
            if len(chosen := np.flatnonzero(rows & (targets == index)))
        }
        return _without_privacy(scenario, stream, own, inputs)

    for index in sites:
        site = scenario.sites[index]
        if Method.ALONE in methods:
            predictions[alone(site.name)] = trained_on(arrivals.sites == index)
        if Method.RETENTION in methods:
            predictions[within_retention(site.name)] = trained_on(last_held(arrivals, index, site.retention))
        if Method.OWN_RELEASES in methods:
            predictions[own_releases(site.name)] = _replayed(
                scenario, _own_replay(scenario, stream, index), inputs
            )
    if Method.POOLED in methods:
        predictions[POOLED] = trained_on(arrivals.sites >= 0)
    return predictions


def last_held(arrivals: Arrivals, site: int, retention: int) -> Array:
    """A mask of what the site held when it last had new records, and two labels or outcomes to train on.

    A site with nothing worth training on would keep the model that it has.
    """
    own = held = (arrivals.sites == site) & (arrivals.rounds > 0)
    for round in np.unique(arrivals.rounds[own])[::-1]:
        held = own & (round - retention < arrivals.rounds) & (arrivals.rounds <= round)
        if len(np.unique(truth_of(arrivals.records).reshape(len(held), -1)[held, -1])) > 1:
            break
    return np.asarray(held)


def _own_replay(scenario: Scenario, stream: Stream, index: int) -> Replay:
    """The site runs dpvger by itself, so it is never offline."""
    site = scenario.sites[index].model_copy(update={"offline": ()})
    own = stream.arrivals.take(stream.arrivals.sites == index)
    stream = replace(stream, arrivals=replace(own, sites=np.zeros_like(own.sites)))
    return replay_of(without_sum(scenario).model_copy(update={"sites": (site,)}), stream)


def _without_privacy(
    scenario: Scenario, stream: Stream, own: dict[str, Tensor], inputs: Tensor
) -> Prediction:
    """This product's network on real vectors. With none, every label is equally likely."""
    labels, settings = stream.study.labels, scenario.classifier
    if not own:
        return Prediction(labels, np.full((len(inputs), len(labels)), 1 / len(labels)))
    counts = {label: len(vectors) for label, vectors in own.items()}
    steps = max(settings.steps, math.ceil(LEAST_EPOCHS * sum(counts.values()) / settings.batch_size))
    trainer = Rehearsal(stream.study, settings.model_copy(update={"steps": steps}), seed=scenario.seed)
    return trainer.train(balanced([resampler(each) for each in own.values()]), counts).predict_vectors(inputs)


def _boosted_trees(study: Study, records: Records, test: Records) -> Predicted:
    """The other methods are linear on a table, and would hide what thresholds and interactions are worth."""
    labels, known = study.labels, ~np.isnan(records.values).all(0)  # Trees refuse a column that is all blank.
    values, inputs = (np.where(known, each.values, 0) for each in (records, test))
    if records.outcomes is not None:
        return regressed(study, values, records.outcomes, inputs, trees=True)
    probabilities, present = np.zeros((len(test), len(labels))), np.unique(records.labels)
    if len(present) < 2:
        probabilities[:, present] = 1
        return Prediction(labels, probabilities)
    trees = HistGradientBoostingClassifier(
        max_depth=3, l2_regularization=10, early_stopping=False, random_state=0
    )
    probabilities[:, present] = trees.fit(values, records.labels).predict_proba(inputs)
    return Prediction(labels, probabilities)


def sites_to_train_alone(stream: Stream, sites: int, most: int) -> list[int]:
    """All of them, or `most` spread from the largest to the smallest."""
    homes = stream.arrivals.sites
    by_size = np.argsort(-np.bincount(homes[homes >= 0], minlength=sites), kind="stable")
    return sorted(by_size[np.linspace(0, sites - 1, min(most, sites)).round().astype(int)].tolist())


def discriminant(replay: Replay, vectors: Tensor, all_gaussian: bool) -> Prediction:
    """Bayes' rule on each label's Gaussian, with no training. Priors come from the noisy counts."""
    labels = replay.study.labels
    logits = torch.full((len(vectors), len(labels)), -math.inf, dtype=torch.float64)
    released = {label: (each.mean, each.covariance) for label, each in replay.gaussians().items()}
    for label, (mean, covariance) in (released if all_gaussian else _from_samples(replay)).items():
        density = torch.distributions.MultivariateNormal(mean, covariance, validate_args=False)
        logits[:, labels.index(label)] = density.log_prob(vectors.double()) + math.log(replay.counts[label])
    return Prediction(labels, logits.softmax(1).numpy())


def _from_samples(replay: Replay) -> dict[str, tuple[Tensor, Tensor]]:
    """Other kinds of generator release no moments."""
    samples, targets = replay.sampler(CPU)(SAMPLES, torch.Generator().manual_seed(0))
    ridge = (RIDGE * samples.var(0).mean() + 1e-9) * torch.eye(samples.shape[1])
    groups = {label: samples[targets == index].double() for index, label in enumerate(replay.labels)}
    return {label: (own.mean(0), own.T.cov() + ridge) for label, own in groups.items()}


def resampled(metric: str, given: Array, truth: Array, outcome: Survival | Number | None = None) -> Array:
    """The score, then that of each bootstrap resample; NaN where there is none. All methods share them."""
    enough = len(truth) >= 2 * FEWEST
    if metric == "c_index":
        enough &= truth[:, 1].sum() >= FEWEST
    elif metric not in ("accuracy", "r2"):
        enough = (np.bincount(truth) >= FEWEST).sum() >= 2
    rows: list[Array] = [np.arange(len(truth))]
    if enough:
        rows += list(np.random.default_rng(0).integers(len(truth), size=(RESAMPLES, len(truth))))
    if metric == "c_index":
        return np.array([(found := c_index(given[it], truth[it])) and found.value for it in rows], float)
    if outcome:
        return np.array([outcome_scores(outcome, given[it], truth[it], False)[metric] for it in rows], float)
    whole = Prediction(tuple(map(str, range(given.shape[1]))), given)
    return np.array([score(metric, whole.take(each), truth[each]) for each in rows], float)
