"""The kinds of generator, and what a site may say of each."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from dpvger.base.plugins import KindSettings, Registry
from dpvger.base.settings import problem_at
from dpvger.privacy.accounting import Split, split_epsilon, split_mu
from dpvger.privacy.budget import Budget
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study

MAX_WIDTH = 1024
MAX_LAYERS = 6

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class GeneratorKind(KindSettings):
    """A kind of generator. Its fields are the keys that a site may set beside `kind`.

    Attributes:
        code: The module that offers what `GeneratorCode` lists.
        uses_public_data: Whether its fits are given published records, which they do not protect.
        gives_moments: Whether its pool is a `GaussianPool`, which states each label's mean and covariance.
        summable: Whether its sites take part in a secure sum. Only `gaussian` can.
    """

    role = "generator"
    fit_code: ClassVar[str | None] = None  # A module with `fit` alone, so that a site loads no pool.
    uses_public_data: ClassVar[bool] = False
    gives_moments: ClassVar[bool] = False
    summable: ClassVar[bool] = False

    def check_suits(self, study: Study) -> None:
        """Raises ValueError, with a remedy, if these settings cannot fit the study's vectors."""
        if study.data.outcome and type(self) is not GaussianSettings:
            raise ValueError("is for labels. For `data.outcome`, use `generator: gaussian`.")


class GaussianSettings(GeneratorKind):
    code = "dpvger.estimate.gaussian"
    fit_code = "dpvger.measure.gaussian"
    gives_moments = True
    summable = True

    kind: Literal["gaussian"] = "gaussian"


class DpGanSettings(GeneratorKind):
    """docs/reference/dp-gan.md explains each key. Those left at None follow the critic or the noisy count."""

    code = "dpvger.estimate.dp_gan"
    fit_code = "dpvger.measure.dp_gan.fitting"
    uses_public_data = True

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
        super().check_suits(study)
        if self.critic == "convolutional" and study.encoder.kind != "pixels":
            raise ValueError(
                f"a convolutional critic needs `encoder: pixels`, and the study has {study.encoder.kind}. "
                "Use `critic: dense`."
            )


def split_for(
    kind: GeneratorKind, budget: Budget, evaluation: Evaluation, labels: int, round: int = 1
) -> Split:
    """Only `gaussian` is known to keep to Gaussian differential privacy, where the share costs less."""
    # With almost nothing left of mu, the generator's delta would round to 0.
    split = split_mu if type(kind) is GaussianSettings and not evaluation.holds_out(round) else split_epsilon
    return split(budget, evaluation.share_in(round), evaluation.sensitivity(labels))


GENERATORS = Registry[GeneratorKind](GaussianSettings, DpGanSettings)

GeneratorSettings = Annotated[SerializeAsAny[GeneratorKind], BeforeValidator(GENERATORS.parse)]
