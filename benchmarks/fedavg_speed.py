"""The three hospitals against DP-FedAvg with Opacus: CPU time to learn, on one thread.

Both run in this process, encode the same records, and are scored after every round. dpvger has its defaults.
DP-FedAvg has its steps doubled for as long as that gains LEVEL on a validation split.

python -m benchmarks.fedavg_speed [--tune] [--default-mode]
"""

import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import mean

import torch

from benchmarks.results import record
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.pool import Replay
from dpvger.learning.training import train_model
from dpvger.models.scores import scores
from server.compare.fedavg import FedAvg, Hyperparameters, Search, batches_of, encoded, split_of
from server.core.scoring import Scorer
from server.scenarios.scenario import Scenario, find_scenario, load_scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate.simulation import simulate
from server.simulate.trial import releases_of

LEVEL = 0.003
# From an earlier search; --tune searches on from here.
START = Hyperparameters(mask="zero", scale=24, exchanges=16, steps=4, hidden=(256,))


def levelled_fedavg(scenario: Scenario, stream: Stream, tune: bool) -> Hyperparameters:
    """Masked, which is its stronger form, and with its learning rate tuned again at each length."""
    search = Search(partial(split_of(scenario, stream).score, metric="accuracy"))
    best = search.climb(replace(search.best([START]), steps=START.steps) if tune else START, "learning_rate")
    while True:
        longer = search.climb(replace(best, steps=2 * best.steps), "learning_rate")
        console.say(f"DP-FedAvg, {longer.steps} steps: {search.score(longer):.2%} on the validation split")
        if search.score(longer) < search.score(best) + LEVEL:
            return best
        best = longer


def run_product(scenario: Scenario, stream: Stream) -> float:
    """Fitting with secret noise, pooling, training and scoring."""
    replay, scorer = Replay(stream.study), Scorer(stream.study, stream.test)
    for _, releases in groupby(releases_of(scenario, stream), lambda release: release.header.round):
        for release in releases:
            replay.add(release)
        found = scorer.score(train_model(replay, scenario.classifier, scenario.seed, CPU), replay.labels)
    return found["accuracy"]


def run_simulation(scenario: Scenario, stream: Stream) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return simulate(scenario, stream, Path(folder))["final"]["accuracy"]


def run_fedavg(scenario: Scenario, stream: Stream, settings: Hyperparameters) -> float:
    """Training and scoring alone: no ledger, no messages, no secret noise."""
    encoder, records = encoder_of(stream.study), stream.arrivals.records
    vectors, inputs = encoder.encode(records.values, CPU), encoder.encode(stream.test.values, CPU)
    batches = batches_of(scenario, stream.arrivals)
    model = FedAvg(stream.study, settings, scenario.seed)
    rounds = model.rounds(encoded(batches, vectors, torch.tensor(records.labels), stream.study))
    return [scores(model.predict_vectors(inputs), stream.test.labels) for _ in rounds][-1]["accuracy"]


def main(tune: bool = False, turns: int = 3) -> None:
    """Takes turns, and keeps each method's least time."""
    torch.set_num_threads(1)
    path = find_scenario("three_hospitals")
    scenario = load_scenario(path)
    stream = load_stream(scenario, path)
    settings = levelled_fedavg(scenario, stream, tune)
    console.say(f"DP-FedAvg takes {settings}")
    peer = "DP-FedAvg, ghost clipping"
    runs = {
        "dpvger": run_product,
        "dpvger, with ledgers, messages and report": run_simulation,
        peer: partial(run_fedavg, settings=settings),
    }
    accuracies, seconds = defaultdict(list), defaultdict(list)
    for name in [*runs] * turns:
        start = time.process_time()
        accuracies[name].append(runs[name](scenario, stream))
        seconds[name].append(time.process_time() - start)
    for name, own in seconds.items():
        record("fedavg-speed", name, min(own))
    rows = [
        [name, f"{mean(accuracies[name]):.1%}", f"{min(own):.2f}", f"{min(own) / min(seconds[peer]):.2f}"]
        for name, own in seconds.items()
    ]
    console.show_table(["Method", "Accuracy", "CPU seconds", "Over DP-FedAvg's"], rows)


if __name__ == "__main__":
    console.run(main)
