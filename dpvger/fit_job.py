"""Everything that one fit needs, wherever it runs."""

from dataclasses import dataclass

from dpvger.data.records import Records
from dpvger.generators.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.settings import Name, Settings
from dpvger.study import Study


class Plan(Settings):
    """The public side of a fit. `labels` are those declared for the batch; each gets a generator.

    `seed` sets initial weights. It reaches the noise only if `reproducible`, which is not private.
    """

    study: Study
    site: Name
    round: int
    labels: tuple[str, ...]
    budget: Budget
    generator: GeneratorSettings
    seed: int = 0
    reproducible: bool = False


@dataclass(frozen=True)
class FitJob:
    plan: Plan
    records: Records
    public: Records | None = None
