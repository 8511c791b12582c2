"""What a study may say under `encoder`. These enter the study's digest, defaults included."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from dpvger.settings import Settings, kind_alone


class GradientsSettings(Settings):
    kind: Literal["gradients"] = "gradients"


class DctSettings(Settings):
    kind: Literal["dct"] = "dct"


class PixelsSettings(Settings):
    kind: Literal["pixels"] = "pixels"


class TableSettings(Settings):
    kind: Literal["table"] = "table"


EncoderSettings = Annotated[
    GradientsSettings | DctSettings | PixelsSettings | TableSettings,
    Field(discriminator="kind"),
    BeforeValidator(kind_alone),
]
