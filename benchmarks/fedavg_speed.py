"""The three hospitals against DP-FedAvg with Opacus: time until accuracy has levelled off.

Both have a network of the same size, run in this process, encode the same records, and are scored after
every round. Each has its steps doubled for as long as that gains LEVEL on a validation split.

python -m benchmarks.fedavg_speed [--tune]
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.learning.metrics import scores
from dpvger.learning.training import hidden_of, train_model
from server.compare.fedavg import FedAvg, Knobs, lessons_of
from server.compare.tuning import Search, split_of, validation_rows
from server.core.scoring import Scorer
from server.scenarios.batches import batches_of
from server.scenarios.scenario import Scenario, find_scenario, load_scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate.simulation import simulate
from server.trials.product import replay_of

TARGET = 2
LEVEL = 0.003
START = Knobs(mask="zero", scale=24, exchanges=16)  # From an earlier search; --tune searches on from here.


def levelled(name: str, accuracy: Callable[[int], float], steps: int) -> int:
    found: dict[int, float] = {}
    while True:
        found[steps] = accuracy(steps)
        console.say(f"{name}, {steps} steps: {found[steps]:.2%} on the validation split")
        if steps // 2 in found and found[steps] < found[steps // 2] + LEVEL:
            return steps // 2
        steps *= 2


def levelled_product(scenario: Scenario, stream: Stream) -> Scenario:
    held_out = validation_rows(scenario, stream.arrivals.records)
    replay = replay_of(scenario, replace(stream, arrivals=stream.arrivals.take(~held_out)))
    scorer = Scorer(stream.study, stream.arrivals.records.take(held_out))

    def with_steps(steps: int) -> Scenario:
        return scenario.model_copy(
            update={"classifier": scenario.classifier.model_copy(update={"steps": steps})}
        )

    def accuracy(steps: int) -> float:
        model = train_model(replay, with_steps(steps).classifier, scenario.seed, CPU)
        return scorer.score(model, stream.study.labels)["accuracy"]

    return with_steps(levelled("dpvger", accuracy, 100))


def levelled_fedavg(scenario: Scenario, stream: Stream, tune: bool) -> Knobs:
    """Masked, which is its stronger form, and with its learning rate tuned again at each length."""
    search = Search(partial(split_of(scenario, stream).score, metric="accuracy"))
    start = replace(START, hidden=hidden_of(stream.study, scenario.classifier))
    best = search.best([start]) if tune else start

    def with_steps(steps: int) -> Knobs:
        return search.climb(replace(best, steps=steps), "reach")

    return with_steps(levelled("DP-FedAvg", lambda steps: search.score(with_steps(steps)), 4))


def run_product(scenario: Scenario, stream: Stream) -> float:
    """The whole simulation, with its ledgers, messages and report."""
    with tempfile.TemporaryDirectory() as folder:
        return simulate(scenario, stream, Path(folder))["final"]["accuracy"]


def run_fedavg(scenario: Scenario, stream: Stream, knobs: Knobs, ghost: bool) -> float:
    """Training and scoring alone: no ledger, no messages, no secret noise."""
    encoder, records = encoder_of(stream.study), stream.arrivals.records
    vectors, questions = encoder.encode(records.values, CPU), encoder.encode(stream.test.values, CPU)
    batches = batches_of(scenario, stream.arrivals)
    model = FedAvg(stream.study, knobs, scenario.seed, ghost)
    rounds = model.rounds(lessons_of(batches, vectors, torch.tensor(records.labels), stream.study))
    return [scores(model.predict_vectors(questions), stream.test.labels) for _ in rounds][-1]["accuracy"]


def main(tune: bool = False) -> None:
    torch.set_num_threads(1)
    path = find_scenario("three_hospitals")
    scenario = load_scenario(path)
    stream = load_stream(scenario, path)
    ours, knobs = levelled_product(scenario, stream), levelled_fedavg(scenario, stream, tune)
    console.say(f"dpvger takes {ours.classifier.steps} steps; DP-FedAvg takes {knobs}")
    runs = {
        "dpvger": partial(run_product, ours, stream),
        "DP-FedAvg, Opacus's default mode": partial(run_fedavg, scenario, stream, knobs, False),
        "DP-FedAvg, Opacus's ghost clipping": partial(run_fedavg, scenario, stream, knobs, True),
    }
    rows, seconds = [], {}
    for name, run in runs.items():
        start = time.process_time()
        accuracy = run()
        seconds[name] = time.process_time() - start
        ratio = seconds[name] / seconds["dpvger"]
        verdict = "" if name == "dpvger" else "met" if ratio >= TARGET else "MISSED"
        rows.append([name, f"{accuracy:.1%}", f"{seconds[name]:.1f}", f"{ratio:.2f}", verdict])
    console.show_table(["Method", "Accuracy", "CPU seconds", "Over dpvger's", f"At least {TARGET}x"], rows)


if __name__ == "__main__":
    console.run(main)
