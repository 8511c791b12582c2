"""A scenario's `data`: a schema, where the records are, and the dates that deal them to rounds."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from dpvger.base.settings import problem_at
from dpvger.base.yaml_file import beside, validated
from dpvger.data import named
from dpvger.data.images import arrays, folders
from dpvger.data.named import DATA_SETS
from dpvger.errors import InputError, suggest
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.schema import Pattern, Schema
from dpvger.studies.study import Study


class Data(Schema):
    source: str | None = Field(default=None, min_length=1)
    test: str | None = Field(default=None, min_length=1)
    test_share: float | None = Field(default=None, gt=0, lt=1)
    public_share: float = Field(default=0.0, ge=0, lt=1)
    site_column: str | None = None
    round_column: str | None = None
    round_pattern: Pattern | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_defaults(cls, given: Any) -> Any:
        data_set = DATA_SETS.get(str(given.get("source"))) if isinstance(given, dict) else None
        if data_set and data_set.labels and not given.get("outcome"):
            return {"labels": data_set.labels, **given}
        return given

    @model_validator(mode="after")
    def _keys_have_their_columns(self) -> Self:
        dated = self.follow_up or self.order or getattr(self.outcome, "start", None)
        for key in ("round_pattern",) if dated else ("round_pattern", "date_order"):
            if getattr(self, key) and not self.round_column:
                raise problem_at(key, "applies to `round_column`, which is missing. Name that column.")
        if self.columns and not self.targets:
            raise problem_at("label", "is missing. Name the column that holds the label.")
        return self


@dataclass(frozen=True)
class Source:
    """`test_every` is set for a published table whose test split is fixed."""

    name: str
    path: Path
    test_every: int | None = None


def find_source(given: str, settings: Path) -> Source:
    """A path, from the folder of the file `settings`; failing that, a named data set."""
    path = beside(settings, Path(given))
    if path.exists():
        return Source(given, path)
    if data_set := DATA_SETS.get(given):
        return Source(given, named.fetch(data_set), data_set.test_every)
    remedy = "Paths start from that file's folder." if path.suffix else suggest(given, DATA_SETS)
    raise InputError(f"{settings}: {given!r} is not a named data set, and {path} does not exist. {remedy}")


def has_test_part(path: Path, schema: Schema) -> bool:
    if schema.image is None:
        return False
    parts = arrays.parts_of(path) if arrays.holds_arrays(path) else folders.parts_of(path, schema)
    return "test" in parts and ("train" in parts or "" in parts)


def study_of(name: str, data: Data, encoder: EncoderSettings, settings: Path, first: Path) -> Study:
    """Without `data.image`, the shape that all images in `first` share is taken to be public."""
    schema = {key: getattr(data, key) for key in Schema.model_fields}
    if encoder.reads == "images" and not data.columns and data.image is None:
        schema["image"] = _common_shape(first, data, settings)
    encoder = encoder.located(settings.parent)
    return validated(Study, {"name": name, "data": schema, "encoder": encoder}, str(settings))


def _common_shape(path: Path, data: Data, settings: Path) -> dict[str, int]:
    shapes: set[tuple[int, ...]] = set()
    if arrays.holds_arrays(path):
        part = "train" if "train" in (parts := arrays.parts_of(path)) else min(parts, default="train")
        with arrays.streams_of(path, part, ()) as streams:
            shapes.add(arrays.layout(streams["images"].shape, None, str(path))[:3])
    else:
        found = folders.parts_of(path, data)
        files = [*found.get("train", ()), *found.get("", ())] or found.get("test", [])
        for file in (file for file, _ in files if len(shapes) < 2 and arrays.is_picture(file)):
            with suppress(folders.Unusable):
                shapes.add(folders.open_picture(file).pixels.shape)
    if not shapes:
        raise InputError(
            f"{path}: holds no image that can be read. Check the path; for a table, set "
            f"`encoder: curves` and `data.columns` in {settings}."
        )
    height, width, channels = min(shapes)
    if len(shapes) > 1 or not 4 <= min(height, width) <= max(height, width) <= 1024:
        raise InputError(
            f"{settings}: data.image: is missing, and the images in {path} differ in size or colour, or are "
            "not 4 to 1024 pixels a side. Add a shape, as in {height: 64, width: 64, channels: 1}."
        )
    return {"height": height, "width": width, "channels": 3 if channels >= 3 else 1}
