"""Accuracy of the default recipe under the federated protocol, with no public data, against its targets.

python -m benchmarks.accuracy [--runs 5] [--only SETTING]... [--validation]
"""

from statistics import mean

from benchmarks.results import record
from benchmarks.trials import SETTINGS, Trial
from dpvger.base import console
from dpvger.errors import InputError, suggest


def main(runs: int = 5, only: list[str] | None = None, validation: bool = False) -> None:
    for name in only or ():
        if name not in SETTINGS:
            raise InputError(f"--only: {name!r} is not a setting. {suggest(name, SETTINGS)}")
    rows = []
    for name in only or SETTINGS:
        setting = SETTINGS[name]
        with console.working(name):
            trial = Trial(setting, validation)
            results = [trial.run(seed) for seed in range(runs)]
        values = [each[setting.figure] for each in results]
        figures = [mean(values), min(values), max(values), mean(each["ece"] for each in results)]
        record("accuracy", name, *figures)
        verdict = "" if validation else "met" if mean(values) >= setting.target else "MISSED"
        rows.append([name, setting.figure, *(f"{each:.4f}" for each in figures), setting.target, verdict])
    console.show_table(["Setting", "Figure", "Mean", "Least", "Most", "ECE", "Target", ""], rows)


if __name__ == "__main__":
    console.run(main)
