"""The shipped studies on real data, beside logistic regression without privacy on the same vectors.

python -m benchmarks.real_data [STUDY]... [--runs 5]
"""

import tempfile
from pathlib import Path
from statistics import mean
from typing import Annotated

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.results import record
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError, suggest
from dpvger.models.model import Prediction
from dpvger.models.scores import scores
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate.simulation import simulate

HEADER = ["Study", "Score", "Mean", "Range", "Calibration error", "No privacy", "Target", ""]
STUDIES = {
    "stroke_trial": ("stroke_trial", [], 0.79),
    "stroke_by_lot": ("stroke_trial", ["data.test_share=0.2"], None),
    "diabetes": ("diabetes", [], 0.615),
    "pneumonia": ("pneumonia", [], 0.93),
    "heart_disease": ("heart_disease", [], None),
    "fashion_mnist": ("fashion_mnist", [], None),
}
MOST_CALIBRATION_ERROR = {"stroke_trial": 0.04}


def without_privacy(stream: Stream) -> dict[str, float]:
    train, encoder = stream.arrivals.records.first_per_id(), encoder_of(stream.study)
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=300, tol=1e-3))
    model.fit(encoder.encode(train.values, CPU).numpy(), train.labels)
    chances = model.predict_proba(encoder.encode(stream.test.values, CPU).numpy()).astype(np.float64)
    return scores(Prediction(stream.study.labels, chances), stream.test.labels)


def study_row(title: str, name: str, changes: list[str], target: float | None, runs: int) -> list[str]:
    """Each run has fresh noise and its own seed, which splits the records anew."""
    path, finals, plain = find_scenario(name), [], {}
    for seed in range(runs):
        scenario = load_scenario(path, [*changes, f"seed={seed}"])
        stream = load_stream(scenario, path)
        with tempfile.TemporaryDirectory() as folder:
            finals.append(simulate(scenario, stream, Path(folder))["final"])
        if (split := stream.test.labels.tobytes()) not in plain:
            plain[split] = without_privacy(stream)
    score = "auc" if len(stream.study.labels) == 2 else "accuracy"
    values, error = [final[score] for final in finals], mean(final["ece"] for final in finals)
    exact = mean(each[score] for each in plain.values())
    record("scenarios", title, mean(values), min(values), max(values), error, exact)
    met = mean(values) >= (target or 0) and error < MOST_CALIBRATION_ERROR.get(title, 1)
    return [
        title,
        score,
        f"{mean(values):.3f}",
        f"{min(values):.3f}-{max(values):.3f}",
        f"{error:.3f}",
        f"{exact:.3f}",
        *([f"{target}", "met" if met else "MISSED"] if target else ["", ""]),
    ]


def main(studies: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 5) -> None:
    for title in set(studies or ()) - set(STUDIES):
        raise InputError(f"{title}: is not one of the studies. {suggest(title, STUDIES)}")
    console.show_table(HEADER, [study_row(title, *STUDIES[title], runs) for title in studies or STUDIES])


if __name__ == "__main__":
    console.run(main)
