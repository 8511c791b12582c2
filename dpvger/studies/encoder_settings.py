"""What a study may say under `encoder`. These enter the study's digest, defaults included."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from dpvger.base.settings import Settings, kind_alone


class GradientsSettings(Settings):
    kind: Literal["gradients"] = "gradients"


class DctSettings(Settings):
    kind: Literal["dct"] = "dct"


class PixelsSettings(Settings):
    kind: Literal["pixels"] = "pixels"


class TableSettings(Settings):
    kind: Literal["table"] = "table"


class PretrainedSettings(Settings):
    """`model` is a hub name or a folder. It sees images at `side` pixels; `dimension` values are kept."""

    kind: Literal["pretrained"] = "pretrained"
    model: str = Field(default="facebook/dinov2-small", min_length=1, max_length=500)
    revision: str | None = None
    side: int = Field(default=224, ge=14, le=1024)
    dimension: int = Field(default=256, ge=2, le=1024)


EncoderSettings = Annotated[
    GradientsSettings | DctSettings | PixelsSettings | TableSettings | PretrainedSettings,
    Field(discriminator="kind"),
    BeforeValidator(kind_alone),
]
