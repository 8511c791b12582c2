"""The settings that accuracy is measured in, and one run of a setting in memory."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpvger.base.devices import pick_device
from dpvger.base.yaml_file import validated
from dpvger.estimate.pool import Replay
from dpvger.learning.training import train_model
from dpvger.models.scores import scores
from server.scenarios.scenario import Scenario, find_scenario, load_scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate.trial import replay_of


@dataclass(frozen=True)
class Setting:
    """A shipped scenario with some of its keys replaced."""

    scenario: str
    target: float
    changes: dict[str, Any] = field(default_factory=dict)
    figure: str = "accuracy"


def _one_round(target: float, source: str, epsilon: float, delta: float, **changes: Any) -> Setting:
    keys = {"data": {"source": source}, "privacy": {"epsilon": epsilon, "delta": delta}}
    return Setting("three_hospitals", target, {**keys, "rounds": 1, "sites": 1, **changes})


SETTINGS = {
    "mnist": _one_round(0.983, "mnist", 1, 1e-8),
    "mnist-0.2": _one_round(0.965, "mnist", 0.2, 1.7e-6),
    "fashion": _one_round(0.875, "fashion_mnist", 1, 1e-8),
    "fashion-0.2": _one_round(0.825, "fashion_mnist", 0.2, 1.7e-6),
    "30-sites": _one_round(0.95, "mnist", 1, 1e-6, sites=30),
    "100-sites": _one_round(0.90, "mnist", 1, 1e-6, sites=100),
    "5-rounds": Setting("three_hospitals", 0.96, {"rounds": 5}),
    "mnist-dct": _one_round(0.955, "mnist", 1, 1e-8, encoder="dct"),
    "fashion-dct": _one_round(0.83, "fashion_mnist", 1, 1e-8, encoder="dct"),
    "stroke": Setting("stroke_trial", 0.797, figure="auc"),
    "diabetes": Setting("diabetes", 0.615, figure="auc"),
    "pneumonia": Setting("pneumonia", 0.93, figure="auc"),
}


class Trial:
    """With `validation`, every fifth training record is held out and scored, and the test set is unused."""

    def __init__(self, setting: Setting, validation: bool = False) -> None:
        path = find_scenario(setting.scenario)
        given = load_scenario(path)
        keys = {name: getattr(given, name) for name in given.model_fields_set}
        self.scenario = validated(Scenario, {**keys, **setting.changes}, setting.scenario)
        stream = load_stream(self.scenario, path)
        self.stream = _held_out(stream) if validation else stream

    def replay(self, until: int | None = None) -> Replay:
        """All that the sites release up to a round, with fresh secret noise."""
        return replay_of(self.scenario, self.stream, until)

    def run(self, seed: int) -> dict[str, Any]:
        model = train_model(self.replay(), self.scenario.classifier, seed, pick_device())
        return scores(model.predict_values(self.stream.test.values), self.stream.test.labels)


def _held_out(stream: Stream) -> Stream:
    held = np.arange(len(stream.arrivals.records)) % 5 == 0
    test = stream.arrivals.take(held)
    return replace(stream, arrivals=stream.arrivals.take(~held), test=test.records, test_sites=test.sites)
