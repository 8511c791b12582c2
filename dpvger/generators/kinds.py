"""What a kind of generator provides at a site and at the server."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from dpvger.generators.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.privacy.curator import Curator
from dpvger.release import Generator
from dpvger.studies.study import Study

KINDS = {"gaussian": "dpvger.generators.gaussian", "dp-gan": "dpvger.generators.dp_gan"}

Sampler = Callable[[int, torch.Generator], Tensor]
"""Draws so many float32 vectors, on the device of the torch.Generator."""


@dataclass(frozen=True)
class Task:
    """All that a fit knows besides the private vectors. `seed` is for initial weights, never for noise.

    `public` holds the public data's vectors of this label, and `public_others` those of the other labels.
    """

    study: Study
    settings: GeneratorSettings
    budget: Budget
    seed: int
    public: Tensor | None = None
    public_others: Tensor | None = None


class Pool(Protocol):
    """All of one kind's generators in a library."""

    def add(self, label: str, generator: Generator) -> None: ...

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        """One for each label that was added."""


class Kind(Protocol):
    def fit(self, vectors: Tensor, task: Task, curator: Curator) -> Generator:
        """Fits one label, on the device of `vectors`, within the budget. Succeeds on any vectors, or none."""

    def check(self, generator: Generator, study: Study) -> None:
        """Raises ValueError with the cause if a generator from elsewhere is unsafe to add to a pool."""

    def pool(self, study: Study) -> Pool: ...


def kind_of(name: str) -> Kind:
    if name not in KINDS:
        raise ValueError(f"its kind of generator, {name!r}, is unknown to this version of dpvger")
    return cast(Kind, import_module(KINDS[name]))
