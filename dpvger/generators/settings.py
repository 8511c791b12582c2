"""What a site may say under `generator`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from dpvger.settings import Settings, kind_alone


class GaussianSettings(Settings):
    kind: Literal["gaussian"] = "gaussian"


GeneratorSettings = Annotated[GaussianSettings, BeforeValidator(kind_alone)]
