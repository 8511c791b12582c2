"""What a site decides for itself. No message changes any of it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dpvger.base.settings import Name, Settings, problem_at
from dpvger.measure.settings import GaussianSettings, GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.studies.timetable import Moment


class Keeping(Settings):
    """`retention` is in rounds, counting the one in which a record arrives.

    `aggregation: plain` keeps a site out of the study's secure sum, so that it relies on no other site.
    `evaluation: false` refuses the study's private scores.
    """

    name: Name
    retention: int = Field(default=1, ge=1)
    release_every: int = Field(default=1, ge=1)
    aggregation: Literal["plain"] | None = None
    evaluation: bool = Field(default=True, exclude_if=bool)

    @model_validator(mode="after")
    def _releases_before_expiry(self) -> Self:
        if self.release_every > self.retention:
            raise problem_at(
                "release_every",
                f"{self.name} releases every {self.release_every} rounds but keeps records for "
                f"{self.retention}. Raise retention or release sooner.",
            )
        return self

    def last_round(self, arrival: int) -> int:
        """The round at whose end the records of the round of `arrival` are deleted."""
        return arrival + self.retention - 1

    def expired(self, now: Moment) -> int:
        """The newest round whose records are due for deletion."""
        return now.ended - self.last_round(0)


class Policy(Keeping):
    privacy: Budget
    generator: GeneratorSettings = GaussianSettings()

    @property
    def joins_sums(self) -> bool:
        """Whether the site takes part in the secure sum, if the study has one."""
        return self.generator.summable and self.aggregation is None
