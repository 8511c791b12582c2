"""What a site may say under `generator`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dpvger.base.settings import Settings, kind_alone, problem_at
from dpvger.studies.study import Study

MAX_WIDTH = 1024
MAX_LAYERS = 6

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class GaussianSettings(Settings):
    kind: Literal["gaussian"] = "gaussian"

    def check_suits(self, study: Study) -> None:
        """Every study can use this kind."""


class DpGanSettings(Settings):
    """docs/method.md explains each key. Those left at None follow the critic or the noisy count."""

    kind: Literal["dp-gan"] = "dp-gan"
    loss: Literal["wasserstein", "standard"] = "wasserstein"
    critic: Literal["dense", "convolutional"] = "dense"
    critic_hidden: tuple[Width, ...] | None = Field(default=None, min_length=1, max_length=MAX_LAYERS)
    hidden: tuple[Width, ...] = Field(default=(64,), max_length=MAX_LAYERS)
    latent: Width = 16
    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    batch_size: int | None = Field(default=None, ge=1, le=65536)
    critic_steps: int = Field(default=3, ge=1, le=1000)
    learning_rate: float = Field(default=0.008, gt=0, le=1)
    critic_learning_rate: float | None = Field(default=None, gt=0, le=1)
    penalty: float = Field(default=10.0, ge=0, le=1000)
    clip: float = Field(default=1.0, ge=1e-6, le=1e6)
    clip_groups: int = Field(default=5, ge=1)
    warm_steps: int = Field(default=900, ge=0, le=1_000_000)

    @model_validator(mode="after")
    def _critic_suits_loss(self) -> Self:
        if self.critic == "convolutional" and self.loss != "standard":
            raise problem_at(
                "critic", "convolutional cannot clip the gradient penalty. Add `loss: standard` beside it."
            )
        return self

    def check_suits(self, study: Study) -> None:
        """Raises ValueError, with a remedy, if these settings cannot fit the study's vectors."""
        if self.critic == "convolutional" and study.encoder.kind != "pixels":
            raise ValueError(
                f"a convolutional critic needs `encoder: pixels`, and the study has {study.encoder.kind}. "
                "Use `critic: dense`."
            )


GeneratorSettings = Annotated[
    GaussianSettings | DpGanSettings, Field(discriminator="kind"), BeforeValidator(kind_alone)
]
