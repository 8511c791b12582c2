"""What a kind of generator provides at a site and at the server."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol, cast

import torch
from torch import Tensor

from dpvger.measure.settings import GENERATORS, GeneratorKind
from dpvger.privacy.budget import Budget
from dpvger.privacy.curator import Curator
from dpvger.release import Generator
from dpvger.studies.study import Study

Sampler = Callable[[int, torch.Generator], Tensor]
"""Draws so many float32 vectors, on the device of the torch.Generator."""


@dataclass(frozen=True)
class Task:
    """All that a fit knows besides the private vectors. `seed` is for initial weights, never for noise.

    `public` holds the public data's vectors of this label, and `public_others` those of the other labels.
    """

    study: Study
    settings: GeneratorKind
    budget: Budget
    seed: int
    public: Tensor | None = None
    public_others: Tensor | None = None


class Pool(Protocol):
    """All of one kind's generators in a library."""

    def add(self, label: str, generator: Generator) -> None:
        """Takes one label's generator from one release. It has passed `check`."""

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        """One for each label that was added."""


class GeneratorCode(Protocol):
    """The functions of the module that a `GeneratorKind` names as its `code`."""

    def fit(self, vectors: Tensor, task: Task, curator: Curator) -> Generator:
        """Fits one label, on the device of `vectors`, within the budget. Succeeds on any vectors, or none.

        The result may depend on `vectors` only through what `curator` releases.
        """

    def check(self, generator: Generator, study: Study) -> None:
        """Raises ValueError with the cause if a generator from elsewhere is unsafe to add to a pool."""

    def pool(self, study: Study) -> Pool:
        """An empty pool, at the server."""


def kind_of(name: str) -> GeneratorCode:
    """Raises ValueError, with a remedy, for a kind that is unknown or not allowed."""
    return cast(GeneratorCode, resolve_name(GENERATORS.named(name).code))


def fit_of(name: str) -> Callable[[Tensor, Task, Curator], Generator]:
    """All that a site needs of a kind."""
    kind = GENERATORS.named(name)
    return cast(GeneratorCode, resolve_name(kind.fit_code or kind.code)).fit
