"""What a study may say under `aggregation`."""

from typing import Literal

from pydantic import Field

from dpvger.base.settings import Settings


class Aggregation(Settings):
    """A secure sum every so many rounds, private against the server and `colluders` sites together.

    Every site gets the model and knows its own noise, so there is always one colluder.
    """

    kind: Literal["secure"]
    colluders: int = Field(ge=1, le=10**6)
    every: int = Field(default=1, ge=1, le=10**6)

    def latest_sum(self, ended: int, last: int | None) -> int:
        """The latest round, of those that have ended, at whose end a sum is due; or 0."""
        return last if last is not None and ended >= last else max(ended, 0) // self.every * self.every
