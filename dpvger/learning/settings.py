"""What a server may say under `classifier`."""

from typing import Annotated

from pydantic import Field

from dpvger.base.settings import Settings

HalfLife = Annotated[float | None, Field(ge=0.1, le=10**6)]
"""The rounds over which a release's weight in training halves. With None, all rounds count alike."""


class ClassifierSettings(Settings):
    """Without `hidden`, images get one layer of 256 and tables a linear model."""

    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] | None = Field(default=None, max_length=8)
    steps: int = Field(default=400, ge=1)
    batch_size: int = Field(default=256, ge=2, le=65536)
    learning_rate: float = Field(default=0.01, gt=0, le=1)
