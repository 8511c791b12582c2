"""What each part of the default recipe buys, on validation splits, in the settings that it is there for.

python -m benchmarks.ablation [--runs 3]
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.results import record
from benchmarks.trials import SETTINGS, Setting, Trial
from dpvger.base import console
from dpvger.encoders import gradients, images
from dpvger.estimate import gaussian as pooling
from dpvger.learning import subspaces
from dpvger.measure import gaussian
from dpvger.measure.gaussian import Shares

_UNEVEN = [{"name": "north", "share": 0.1}, *({"name": f"empty{index}", "share": 0} for index in range(48))]
EXTRA = {"48-empty-sites": Setting("three_hospitals", 0, {"rounds": 1, "sites": _UNEVEN})}
ALL = {**SETTINGS, **EXTRA, "blood": Setting("blood_cells", 0)}


def _images(**changes: object) -> AbstractContextManager[object]:
    return patch.object(gaussian, "IMAGES", replace(gaussian.IMAGES, **changes))


def _tuning(**changes: object) -> AbstractContextManager[object]:
    return patch.object(subspaces, "TUNING", replace(subspaces.TUNING, **changes))


def _raw_spectrum(covariance: Any) -> tuple[torch.Tensor, torch.Tensor]:
    values, axes = torch.linalg.eigh(covariance.value)
    return values.clamp(min=0), axes


@contextmanager
def _no_replay() -> Iterator[None]:
    nothing = patch.object(subspaces.Components, "inflation", lambda own: torch.zeros(len(own.means)))
    with nothing, _tuning(steps=0):
        yield


WITHOUT = {
    "deskewing": (patch.object(gradients, "deskewed", torch.clone), ["mnist"]),
    "the same in dct": (patch.object(images, "deskewed", torch.clone), ["mnist-dct"]),
    "texture": (patch.object(gradients, "TEXTURE", 0), ["fashion"]),
    "whitening": (patch.object(gradients, "WHITENING", 0), ["30-sites", "pneumonia"]),
    "synthetic scenes": (patch.object(gradients, "SCENES", 1), ["pneumonia"]),
    "the sum-only form": (_images(tiers={0: gaussian.IMAGES.tiers[3.5]}), ["30-sites"]),
    "centre and radius": (_images(tiers={0: Shares(moment=0.66)}), ["fashion-0.2"]),
    "weights by precision": (patch.object(pooling, "weight_of", lambda *_: 1), list(EXTRA)),
    "cleaning the spectrum": (patch.object(subspaces, "cleaned_spectrum", _raw_spectrum), ["fashion-0.2"]),
    "a covariance per label": (_tuning(individuality=1e-6), ["mnist", "fashion"]),
    "replay": (_no_replay(), ["blood"]),
}


@cache
def _trial(name: str) -> Trial:
    return Trial(ALL[name], validation=True)


def _score(name: str, runs: int) -> float:
    gradients._constants.cache_clear()
    runs *= 6 if name in EXTRA else 1  # There a single run varies by 2 points.
    return mean(_trial(name).run(seed)[ALL[name].figure] for seed in range(runs))


def main(runs: int = 3) -> None:
    whole, rows = cache(_score), []
    for part, (removal, names) in WITHOUT.items():
        for name in names:
            with console.working(f"{part}: {name}"):
                before = whole(name, runs)
                with removal:
                    after = _score(name, runs)
            record("ablation", f"{part}: {name}", before, after)
            rows.append([part, name, f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"])
    console.show_table(["Without", "Setting", "With", "Without", "Change"], rows)


if __name__ == "__main__":
    console.run(main)
