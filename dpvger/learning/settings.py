"""What a server may say under `classifier`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dpvger.base.settings import Settings, problem_at

Kind = Literal["network", "regression", "subspaces"]
HalfLife = Annotated[float | None, Field(ge=0.1, le=10**6)]
"""The rounds over which a release's weight in training halves. With None, all rounds count alike."""


class ClassifierSettings(Settings):
    """All keys but `kind` are a network's. Without `hidden`, it has a layer of 256 for images, else none."""

    kind: Kind | None = Field(default=None, exclude_if=lambda given: given is None)
    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] | None = Field(default=None, max_length=8)
    steps: int = Field(default=400, ge=1)
    batch_size: int = Field(default=256, ge=2, le=65536)
    learning_rate: float = Field(default=0.01, gt=0, le=1)

    @model_validator(mode="after")
    def _keys_suit_kind(self) -> Self:
        if self.kind not in (None, "network") and (keys := self.network_keys):
            raise problem_at(keys[0], f"is for a network, not for {self.kind}. Remove it, or change `kind`.")
        return self

    @property
    def network_keys(self) -> list[str]:
        """Those that differ from their defaults."""
        return list(self.model_dump(exclude_defaults=True, exclude={"kind"}))
