"""The kinds of encoder, and what a study may say of each. That enters its digest, defaults included."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.machine import own_folder
from dpvger.base.plugins import KindSettings, Registry
from dpvger.errors import InputError
from dpvger.studies.schema import Column, Schema
from dpvger.studies.spelling import name_key

MAX_VALUES = 4096
_RESNET = {
    "model": "microsoft/resnet-50",
    "revision": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "sha256": "fca7567354d0cb0b7258a44810150f7c1abf8e955cff9320b043c0554ba81f8e",
}
CURVES_LIMITS = {"columns": 200, "terms": 1000, "labels": 50}
REFERENCE_FILE, MAX_ATTACHMENT = "reference-{:.12}.safetensors", 8 << 20
_attached: dict[str | None, bytes] = {}


class EncoderKind(KindSettings):
    """A kind of encoder. Its fields are the keys that a study may set beside `kind`.

    Attributes:
        code: Its `Encoder` class, as "module:Class", which is called with the study.
        reads: Whether its records are rows of a `"table"` or `"images"`.
        pooled: Whether it gives unit vectors that lie close together, so that labels share a centre.
    """

    role = "encoder"
    reads: ClassVar[Literal["table", "images"]] = "images"
    pooled: ClassVar[bool] = False

    def suited(self, schema: Schema) -> Schema:
        """The schema that this encoder reads. Raises ValueError, with a remedy, if this one will not do."""
        return schema

    def located(self, folder: Path) -> Self:
        """These settings, with any path in them taken from `folder`, that of the scenario."""
        return self

    def attachment(self, folder: Path = Path()) -> bytes:
        """A file that must travel with the study, if any. `folder` has it, unless `attach` was given it."""
        return b""

    def keep_attachment(self, folder: Path) -> None:
        """Puts that file beside a study in `folder`."""


class GradientsSettings(EncoderKind):
    code = "dpvger.encoders.gradients:Gradients"

    kind: Literal["gradients"] = "gradients"


class ColourSettings(EncoderKind):
    code = "dpvger.encoders.colour:Colour"
    pooled = True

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
    pooled = True

    kind: Literal["pretrained"] = "pretrained"


class BlocksSettings(BackboneSettings):
    """The model's first `blocks` blocks, with its files pinned."""

    model: str = Field(default=_RESNET["model"], min_length=1, max_length=500)
    side: int = Field(default=80, ge=14, le=1024)
    blocks: int = Field(default=7, ge=1, le=1000)
    dimension: int = Field(default=128, ge=2, le=256)

    @model_validator(mode="before")
    @classmethod
    def _default_pins(cls, given: Any) -> Any:
        default = isinstance(given, dict) and given.get("model", _RESNET["model"]) == _RESNET["model"]
        return {**_RESNET, **given} if default else given


class FrozenSettings(BlocksSettings):
    """With `features: grid`, averaged on a `grid` x `grid` grid.

    `both` is `colour`, and averages over the middle and the whole of an image, and a grey one's grid.
    """

    code = "dpvger.encoders.backbone:Frozen"
    pooled = True

    kind: Literal["frozen"] = "frozen"
    grid: int = Field(default=3, ge=1, le=8)
    features: Literal["both", "grid"] = Field(default="both", exclude_if=lambda given: given == "grid")

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, given: Any) -> Any:
        """Stored studies spell out `grid`, and those from before `features` had the grid alone."""
        return {"features": "grid", **given} if isinstance(given, dict) and "grid" in given else given


class ReferenceSettings(BlocksSettings):
    """`features` that are whitened on the public `images`, by the file that has the SHA-256 `checksum`."""

    code = "dpvger.encoders.reference:Reference"

    kind: Literal["reference"] = "reference"
    blocks: int = Field(default=8, ge=1, le=1000)
    features: Literal["both", "colour", "backbone"] = "both"
    images: Path | None = Field(default=None, exclude=True)
    checksum: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")

    @property
    def file_name(self) -> str:
        return REFERENCE_FILE.format(self.checksum)

    def suited(self, schema: Schema) -> Schema:
        if not self.checksum:
            raise ValueError("has no `checksum` yet. Run `dpvger data reference` on this file.")
        return schema

    def located(self, folder: Path) -> Self:
        self.attachment(folder)
        return super().located(folder)

    def attachment(self, folder: Path = Path()) -> bytes:
        if not self.checksum or self.checksum in _attached:
            return _attached.get(self.checksum, b"")
        places = [each / self.file_name for each in (folder, own_folder()) if each]
        if not (path := next(filter(Path.is_file, places), None)):
            raise InputError(
                f"{places[0]}: is missing, and `encoder.checksum` pins it. Copy it there from whoever ran "
                "`dpvger data reference`."
            )
        if attach(data := read_limited(path, MAX_ATTACHMENT)) != self.checksum:
            raise InputError(f"{path}: is not the file that `encoder.checksum` pins. Get a fresh copy.")
        return data

    def keep_attachment(self, folder: Path) -> None:
        write_atomically(folder / self.file_name, self.attachment(), 0o644)

    def __getstate__(self) -> dict[Any, Any]:
        """The file goes along to a simulation's workers, which may have other disks."""
        return super().__getstate__() | {"attachment": _attached.get(self.checksum, b"")}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        attach(state["attachment"])
        super().__setstate__(state)


def attach(data: bytes) -> str:
    """Keeps an encoder's file for any study in this process that pins the SHA-256, which it returns."""
    _attached[checksum := hashlib.sha256(data).hexdigest()] = data
    return checksum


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
    ReferenceSettings,
    VectorsSettings,
)

EncoderSettings = Annotated[SerializeAsAny[EncoderKind], BeforeValidator(ENCODERS.parse)]
