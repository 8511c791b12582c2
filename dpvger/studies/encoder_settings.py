"""The kinds of encoder, and what a study may say of each. That enters its digest, defaults included."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from dpvger.base.plugins import KindSettings, Registry
from dpvger.studies.schema import Column, Schema
from dpvger.studies.spelling import name_key

MAX_VALUES = 4096
_RESNET = {
    "model": "microsoft/resnet-50",
    "revision": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "sha256": "fca7567354d0cb0b7258a44810150f7c1abf8e955cff9320b043c0554ba81f8e",
}
CURVES_LIMITS = {"columns": 200, "terms": 1000, "labels": 50}


class EncoderKind(KindSettings):
    """A kind of encoder. Its fields are the keys that a study may set beside `kind`.

    Attributes:
        code: Its `Encoder` class, as "module:Class", which is called with the study.
        reads: Whether its records are rows of a `"table"` or `"images"`.
    """

    role = "encoder"
    reads: ClassVar[Literal["table", "images"]] = "images"

    def suited(self, schema: Schema) -> Schema:
        """The schema that this encoder reads. Raises ValueError, with a remedy, if this one will not do."""
        return schema

    def located(self, folder: Path) -> Self:
        """These settings, with any path in them taken from `folder`, that of the scenario."""
        return self


class GradientsSettings(EncoderKind):
    code = "dpvger.encoders.gradients:Gradients"

    kind: Literal["gradients"] = "gradients"


class ColourSettings(EncoderKind):
    code = "dpvger.encoders.colour:Colour"

    kind: Literal["colour"] = "colour"


class DctSettings(EncoderKind):
    code = "dpvger.encoders.images:Dct"

    kind: Literal["dct"] = "dct"


class PixelsSettings(EncoderKind):
    code = "dpvger.encoders.images:Pixels"

    kind: Literal["pixels"] = "pixels"

    def suited(self, schema: Schema) -> Schema:
        if (image := schema.image) and image.height * image.width * image.channels > MAX_VALUES:
            raise ValueError(f"pixels takes at most {MAX_VALUES} values an image. Use dct.")
        return schema


class TableSettings(EncoderKind):
    code = "dpvger.encoders.columns:Table"
    reads = "table"

    kind: Literal["table"] = "table"

    def suited(self, schema: Schema) -> Schema:
        if logged := [name for name, column in schema.columns.items() if column.scale]:
            raise ValueError(
                f"table draws straight lines, and cannot use `scale: log` of the column {logged[0]}. "
                "Use `encoder: curves`, or remove `scale`."
            )
        return schema


class CurvesSettings(EncoderKind):
    code = "dpvger.encoders.columns:Curves"
    reads = "table"

    kind: Literal["curves"] = "curves"

    def suited(self, schema: Schema) -> Schema:
        terms = sum(column.terms for column in schema.columns.values())
        for what, size, remedy in (
            ("columns", len(schema.columns), "Keep those that are known to matter"),
            ("terms", terms, "A number takes 4, and a category one for each value and 1. Merge rare values"),
            ("labels", len(schema.labels), "Merge some"),
        ):
            if size > CURVES_LIMITS[what]:
                raise ValueError(
                    f"curves takes at most {CURVES_LIMITS[what]:,} {what}, and the study has {size:,}. "
                    f"{remedy}, or use `encoder: table`."
                )
        return schema


class BackboneSettings(EncoderKind):
    """`model` is a hub name or a folder. It sees images at `side` pixels; `dimension` values are kept."""

    model: str = Field(default="facebook/dinov2-small", min_length=1, max_length=500)
    revision: str | None = None
    side: int = Field(default=224, ge=14, le=1024)
    dimension: int = Field(default=256, ge=2, le=1024)
    sha256: str | None = Field(default=None, pattern="^[0-9a-f]{64}$", exclude_if=lambda given: given is None)

    def copy_in(self, folder: Path) -> Path:
        """Where a model's folder has this study's files. Without a checksum, only a name shows a revision."""
        return folder / self.revision if self.revision and not self.sha256 else folder

    def located(self, folder: Path) -> Self:
        local = (self.copy_in(folder / self.model) / "config.json").is_file()
        return self.model_copy(update={"model": str((folder / self.model).resolve())}) if local else self


class PretrainedSettings(BackboneSettings):
    """The whole model's output, projected on fixed random axes."""

    code = "dpvger.encoders.backbone:Backbone"

    kind: Literal["pretrained"] = "pretrained"


class FrozenSettings(BackboneSettings):
    """The model's first `blocks` blocks, pooled on a `grid` x `grid` grid, with its files pinned."""

    code = "dpvger.encoders.backbone:Frozen"

    kind: Literal["frozen"] = "frozen"
    model: str = Field(default=_RESNET["model"], min_length=1, max_length=500)
    side: int = Field(default=80, ge=14, le=1024)
    blocks: int = Field(default=7, ge=1, le=1000)
    grid: int = Field(default=3, ge=1, le=8)
    dimension: int = Field(default=128, ge=2, le=256)

    @model_validator(mode="before")
    @classmethod
    def _default_pins(cls, given: Any) -> Any:
        default = isinstance(given, dict) and given.get("model", _RESNET["model"]) == _RESNET["model"]
        return {**_RESNET, **given} if default else given


class VectorsSettings(EncoderKind):
    """Features that the user computed: `length` numbers, scaled down to a Euclidean norm of at most `bound`.

    They are the columns x0, x1 and so on, unless `data.columns` names others.
    """

    code = "dpvger.encoders.columns:Vectors"
    reads = "table"

    kind: Literal["vectors"] = "vectors"
    length: int = Field(ge=1, le=MAX_VALUES)
    bound: float = Field(ge=1e-3, le=1e4)

    def suited(self, schema: Schema) -> Schema:
        # So wide that a long vector is scaled as a whole, and keeps its direction.
        wide = Column(min=-1000 * self.bound, max=1000 * self.bound)
        columns = schema.columns or {f"x{index}": wide for index in range(self.length)}
        if {name_key(name) for name in (schema.label, schema.patient, schema.id) if name} & set(columns):
            raise ValueError("vectors reads the label's or the id's column too. Rename that column.")
        if len(columns) != self.length or any(each.categories or each.scale for each in columns.values()):
            raise ValueError(
                f"vectors of length {self.length} need just so many numbers, and no category or scale, under "
                "`data.columns`. Correct the length, or leave `data.columns` out."
            )
        return schema.model_copy(update={"columns": columns})


ENCODERS = Registry[EncoderKind](
    GradientsSettings,
    ColourSettings,
    DctSettings,
    PixelsSettings,
    TableSettings,
    CurvesSettings,
    PretrainedSettings,
    FrozenSettings,
    VectorsSettings,
)

EncoderSettings = Annotated[SerializeAsAny[EncoderKind], BeforeValidator(ENCODERS.parse)]
