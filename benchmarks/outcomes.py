"""Times to an event and numbers at (1, 1e-6), beside lifelines, least squares and diffprivlib.

Each run has fresh noise, and draws its own quarter of the records to test on. The tables are files in the
folder that DPVGER_DATA_DIR names. The peers are not dependencies.

python -m benchmarks.outcomes [TABLE]... [--runs 5] [--centres]
needs: pip install lifelines diffprivlib "scikit-learn<1.7"
"""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from benchmarks.results import record
from dpvger import Study
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.data.reading import as_records
from dpvger.errors import InputError, suggest
from dpvger.learning.explanation import explanation
from dpvger.learning.training import train_model
from dpvger.models.families import family_of
from dpvger.models.outcome_scores import kaplan_meier, outcome_scores
from server.scenarios.arrivals import Arrivals
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.trial import replay_of


def _columns(flags: str = "", **given: tuple | list) -> dict:
    """A number has its bounds and then any scale, and a category a list of values."""
    keys = ("min", "max", "scale")
    found = {
        name.replace("_", "."): {"values": it} if isinstance(it, list) else dict(zip(keys, it, strict=False))
        for name, it in given.items()
    }
    return found | {name: {"values": [0, 1]} for name in flags.split()}


def _survival(time: str, event: str, horizon: int) -> dict:
    return {"kind": "survival", "time": time, "event": event, "horizon": horizon}


def _number(column: str, low: int, high: int, scale: str | None = None) -> dict:
    return {"kind": "number", "column": column, "min": low, "max": high, "scale": scale}


# fmt: off
FLCHAIN = _columns(
    "mgus", age=(50, 100), kappa=(0.1, 15, "log"), creatinine=(0.4, 8, "log"), sex=["F", "M"],
    **{"lambda": (0.1, 15, "log")},
)
ROTTERDAM = _columns(
    "meno hormon chemo", age=(20, 90), nodes=(0, 20), pgr=(1, 2000, "log"), er=(1, 2000, "log"),
    size=["<=20", "20-50", ">50"], grade=[2, 3],
)
DIALYSIS = _columns(age=(0, 100), disease=["hypert", "other", "renal", "diabetes", "congen"])
SUPPORT = _columns(
    age=(18, 100), scoma=(0, 100), num_co=(0, 9), hday=(1, 60, "log"), meanbp=(20, 180), wblc=(1, 60, "log"),
    hrt=(20, 200), resp=(0, 60), temp=(33, 41), pafi=(30, 600), alb=(1, 5), bili=(0.2, 30, "log"),
    crea=(0.3, 12, "log"), sod=(115, 160), adlsc=(0, 7), sex=["male", "female"],
    ca=["no", "yes", "metastatic"], dzclass=["ARF/MOSF", "COPD/CHF/Cirrhosis", "Cancer", "Coma"],
)
NHANES = _columns(
    Age=(18, 80), Poverty=(0, 5), BMI=(15, 60), Pulse=(40, 130), TotChol=(2, 10), Gender=["female", "male"],
    Race1=["White", "Black", "Mexican", "Hispanic", "Other"], Diabetes=["No", "Yes"],
)
# fmt: on
TABLES = {
    "flchain": ("flchain", _survival("futime", "death", 4500), FLCHAIN),
    "Rotterdam": ("rotterdam", _survival("dtime", "death", 4500), ROTTERDAM),
    "SUPPORT2": ("support2", _survival("d.time", "death", 1800), SUPPORT),
    "dialysis": ("dialysis", _survival("time", "event", 40), DIALYSIS),
    "NHANES": ("nhanes", _number("BPSysAve", 70, 230), NHANES),
    "azpro": ("azpro", _number("los", 1, 60), _columns("procedure sex age75 admit")),
    "SUPPORT2, log stay": ("support2", _number("slos", 3, 365, "log"), SUPPORT),
}
SPLITS = {"1 release": (1, 1, False), "12 releases": (12, 1, False)}


class Table:
    def __init__(self, name: str, seed: int) -> None:
        file, outcome, columns = TABLES[name]
        self.frame = pd.read_csv(Path(os.environ["DPVGER_DATA_DIR"], f"{file}.csv.gz"))
        self.data, self.random = {"outcome": outcome, "columns": columns}, np.random.default_rng(seed)
        self.study = Study(name="table", data=self.data, encoder="curves")
        self.outcome, self.family = self.study.data.outcome, family_of(self.study)
        records = as_records(self.study.data, self.frame, self.frame[list(self.outcome.columns)]).records
        self.held = self.random.random(len(records)) < 0.25
        self.train, self.test = records.take(~self.held), records.take(self.held)

    def score(self, values: Array) -> float:
        found = outcome_scores(self.outcome, np.asarray(values), self.test.outcomes, detail=False)
        return found["c_index" if "c_index" in found else "r2"]

    def ours(self, sites: int, rounds: int, summed: bool) -> tuple[float, float]:
        """The score; and the curve's largest gap from Kaplan-Meier's, or the share that intervals cover.

        The sites of a sum are the table's own centres.
        """
        places = self.random.integers([[sites], [rounds]], size=(2, len(self.train)))
        if summed:
            places[0] = np.unique(self.frame["center"], return_inverse=True)[1][~self.held]
        scenario = Scenario(
            name="table",
            data={"source": "none.csv", **self.data},
            encoder="curves",
            privacy={"epsilon": 1, "delta": 1e-6},
            aggregation={"kind": "secure", "colluders": 1} if summed else None,
            rounds=rounds,
            sites=sites,
        )
        arrivals = Arrivals(self.train, places[0], places[1] + 1)
        replay = replay_of(
            scenario, Stream(self.study, arrivals, self.test, np.full(len(self.test), -1), None)
        )
        model = train_model(replay, scenario.classifier, 0, CPU)
        forecast, truth = model.forecast(self.test.values), self.test.outcomes[:, 0]
        if self.outcome.kind == "number":
            return self.score(forecast.value), np.mean((forecast.low <= truth) & (truth <= forecast.high))
        curves = explanation(model, replay)["survival"], kaplan_meier(self.train.outcomes, self.family.ends)
        return self.score(forecast.value), max(
            abs(a["value"] - b.value) for a, b in zip(*curves, strict=True)
        )

    def lines(self) -> list[Array]:
        """For training and test: positions between the bounds, with the median for a blank; and dummies."""
        values, parts = np.r_[self.train.values, self.test.values], []
        for column, cells in zip(self.study.data.columns.values(), values.T[..., None], strict=True):
            if column.categories:
                parts.append(cells == np.arange(1, len(column.categories)))
            else:
                scaled = np.log if column.scale else np.array
                (low, high), numbers = scaled(column.bounds), scaled(cells.clip(*column.bounds))
                parts.append((np.nan_to_num(numbers, nan=np.nanmedian(numbers)) - low) / (high - low))
        return np.split(np.hstack(parts).astype(float), [len(self.train)])

    def peers(self) -> list[float]:
        """Cox's regression; or least squares, and diffprivlib's at epsilon 1."""
        train, test = self.lines()
        if self.outcome.kind == "survival":
            from lifelines import CoxPHFitter

            frame = pd.DataFrame(train).assign(
                time=self.train.outcomes[:, 0], event=self.train.outcomes[:, 1]
            )
            hazards = CoxPHFitter().fit(frame, "time", "event").predict_partial_hazard(pd.DataFrame(test))
            return [self.score(hazards / (1 + hazards))]
        from diffprivlib.models import LinearRegression

        positions = self.family.position(self.train.outcomes[:, 0])
        weights = np.linalg.lstsq(np.c_[train, np.ones(len(train))], positions)[0]
        private = LinearRegression(epsilon=1, bounds_X=(0, 1), bounds_y=(0, 1)).fit(train, positions)
        return [
            self.score(self.family.number(it))
            for it in (test @ weights[:-1] + weights[-1], private.predict(test))
        ]


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 5, centres: bool = False
) -> None:
    """With `centres`, it runs dialysis alone, as its 67 centres in a secure sum over 24 rounds."""
    for name in set(names or ()) - set(TABLES):
        raise InputError(f"{name}: is not one of the tables. {suggest(name, TABLES)}")
    console.say("C-index (largest gap from Kaplan-Meier), or R² (share within the prediction intervals).")
    splits = {"67 centres, summed": (67, 24, True)} if centres else SPLITS
    for name in ["dialysis"] if centres else names or TABLES:
        tables = [Table(name, seed) for seed in range(runs)]
        peers = np.mean([each.peers() for each in tables], 0)
        found = np.array([np.mean([each.ours(*split) for each in tables], 0) for split in splits.values()])
        if centres:
            record("centres", name, *peers, *found.flat)
        elif tables[0].outcome.kind == "number":
            record("number", name, *peers, *found.flat)
        else:
            record("survival", name, *peers, *found.flat)
        cells = [", ".join(f"{it:.3f}" for it in peers), *("{:.3f} ({:.3f})".format(*it) for it in found)]
        console.show_table([name, "Peers", *splits], [["", *cells]])


if __name__ == "__main__":
    console.run(main)
