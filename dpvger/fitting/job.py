"""Everything that one fit needs, wherever it runs."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from dpvger.base.settings import Name, Settings, problem_at
from dpvger.generators.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.release import MAX_ROUND
from dpvger.studies.records import Records
from dpvger.studies.study import Study


class Plan(Settings):
    """The public side of a fit. `labels` are those declared for the batch; each gets a generator.

    `seed` sets initial weights. It reaches the noise only if `reproducible`, which is not private.
    """

    study: Study
    site: Name
    round: int = Field(ge=1, le=MAX_ROUND)
    labels: tuple[str, ...]
    budget: Budget
    generator: GeneratorSettings
    seed: int = 0
    reproducible: bool = False

    @model_validator(mode="after")
    def _generator_suits_study(self) -> Self:
        try:
            self.generator.check_suits(self.study)
        except ValueError as error:
            raise problem_at("generator", str(error)) from None
        return self


@dataclass(frozen=True)
class FitJob:
    plan: Plan
    records: Records
    public: Records | None = None
