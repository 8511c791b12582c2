"""The finished runs of a folder, and what they say about the paper's findings."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.settings import Settings
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.paper.curves import CURVES, TASKS

FAR = 0.05
"""The gap in accuracy that we take "far below" to mean."""

FINDINGS = (
    ("With public data, (1, 1e-8) beats the coreset", "dp_public_1", "coreset", 0.0),
    ("With public data, (2, 1e-8) beats the coreset", "dp_public_2", "coreset", 0.0),
    ("A looser budget is better", "dp_public_2", "dp_public_1", 0.0),
    ("Without public data it falls far below VGER", "vger", "dp_no_public_5", FAR),
)

Accuracies = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=len(TASKS), max_length=len(TASKS))
]


class Runs(Settings):
    """runs.json. `curves` holds each curve's accuracies by seed."""

    format: Literal[1] = 1
    quick: bool
    validation: bool
    curves: dict[str, dict[int, Accuracies]] = Field(default_factory=dict)

    def means(self) -> dict[str, list[float]]:
        """What paper.json holds."""
        return {
            name: [fmean(column) for column in zip(*self.curves[name].values(), strict=True)]
            for name in CURVES
            if self.curves.get(name)
        }


@dataclass(frozen=True)
class Ordering:
    """`gaps` are differences in final accuracy, one for each seed that both curves have."""

    claim: str
    gaps: list[float]
    least: float

    @property
    def verdict(self) -> str:
        held = sum(gap > self.least for gap in self.gaps)
        word = "holds" if held == len(self.gaps) else "mixed" if held else "does not hold"
        return f"{word} ({held} of {len(self.gaps)} seeds)"


def findings(runs: Runs) -> list[Ordering]:
    found = []
    for claim, better, worse, least in FINDINGS:
        upper, lower = runs.curves.get(better, {}), runs.curves.get(worse, {})
        if seeds := sorted(upper.keys() & lower.keys()):
            found.append(Ordering(claim, [upper[seed][-1] - lower[seed][-1] for seed in seeds], least))
    return found


def open_runs(folder: Path, *, quick: bool, validation: bool) -> Runs:
    """The folder's runs so far. Runs of different kinds are never averaged together."""
    path = folder / "runs.json"
    if not path.exists():
        return Runs(quick=quick, validation=validation)
    data = read_limited(path, 16 << 20)
    try:
        runs = validated(Runs, json.loads(data), str(path))
    except (ValueError, RecursionError):
        raise InputError(
            f"{path}: is damaged, or not of this version of dpvger. Choose another --out."
        ) from None
    for flag, asked, found in ("--quick", quick, runs.quick), ("--validation", validation, runs.validation):
        if asked != found:
            raise InputError(
                f"{path}: holds runs made {'with' if found else 'without'} {flag}. "
                f"{'Add' if found else 'Remove'} that flag, or choose another --out."
            )
    return runs


def save_runs(folder: Path, runs: Runs) -> None:
    for name, contents in ("runs.json", runs.model_dump(mode="json")), ("paper.json", runs.means()):
        write_atomically(folder / name, json.dumps(contents, indent=1).encode() + b"\n")
