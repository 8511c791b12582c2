"""A scenario's `data`: a schema, where the records are, and the dates that deal them to rounds."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from dpvger.base.settings import problem_at
from dpvger.base.yaml_file import beside, validated
from dpvger.data import named
from dpvger.data.images import arrays, folders
from dpvger.data.named import DATA_SETS
from dpvger.errors import InputError, suggest
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.schema import Pattern, Schema
from dpvger.studies.spelling import tidy
from dpvger.studies.study import Study

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = ("dmy", "mdy", "ymd")

_MONTHS = "january february march april may june july august september october november december"
_NOISE = re.compile(
    r"[t ,:]+\d\d?:\d\d.*|(?<=\d) \d\d?(\.\d\d)+$"
    r"|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
)
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def date_readings(text: str, near: int, pinned: Order | None = None) -> dict[Order, date]:
    """The date under each order that can read `text`. A two-digit year is the one closest to `near`.

    A time of day and its zone are ignored. A date that lacks its day, or month too, means the first.
    """
    text = _NOISE.sub("", tidy(text).casefold())
    orders = (pinned,) if pinned else ORDERS
    if re.fullmatch(r"\d{5}([.,]\d+)?", text, re.ASCII):
        return dict.fromkeys(orders, _SPREADSHEET_EPOCH + timedelta(int(text[:5])))
    if compact := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?\d{4,6}z?|[.,]0)?", text):
        text = "-".join(compact.groups())
    parts = re.findall(r"[0-9]+|[^\W\d]+", text)
    found = {}
    for order in orders:
        with suppress(ValueError, OverflowError):
            fields = _fields(parts, order, year_may_lead=bool(pinned) or bool(re.fullmatch(r"[-\d]+", text)))
            found[order] = date(
                _year(fields["y"], near), _month(fields.get("m", "1")), int(fields.get("d", 1))
            )
    return found


def _fields(parts: list[str], order: Order, year_may_lead: bool) -> dict[str, str]:
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    if not parts or (len(parts) < 3 and not words and max(map(len, parts)) != 4):
        raise ValueError
    roles: str = order
    if len(parts[0]) == 4 and 0 not in words:
        roles = "ymd"[: len(parts)]
    elif len(parts) == 2:
        roles = "my"
    elif words == [0]:
        roles = "mdy"
    elif words == [1] and not (order == "ymd" and year_may_lead and len(parts[-1]) == 2):
        roles = "dmy"
    elif order == "ymd" and not year_may_lead:
        raise ValueError
    return dict(zip(roles, parts, strict=True))


def _year(text: str, near: int) -> int:
    if len(text) not in (2, 4):
        raise ValueError
    return int(text) if len(text) == 4 else near + (int(text) - near + 50) % 100 - 50


def _month(text: str) -> int:
    if text.isdigit():
        return int(text)
    return [len(text) > 2 and name.startswith(text) for name in _MONTHS.split()].index(True) + 1


class Data(Schema):
    source: str | None = Field(default=None, min_length=1)
    test: str | None = Field(default=None, min_length=1)
    test_share: float | None = Field(default=None, gt=0, lt=1)
    public_share: float = Field(default=0.0, ge=0, lt=1)
    site_column: str | None = None
    round_column: str | None = None
    round_pattern: Pattern | None = None
    date_order: Order | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_defaults(cls, given: Any) -> Any:
        data_set = DATA_SETS.get(str(given.get("source"))) if isinstance(given, dict) else None
        return {"labels": data_set.labels, **given} if data_set and data_set.labels else given

    @model_validator(mode="after")
    def _keys_have_their_columns(self) -> Self:
        for key in ("round_pattern", "date_order"):
            if getattr(self, key) and not self.round_column:
                raise problem_at(key, "applies to `round_column`, which is missing. Name that column.")
        if self.columns and not self.label:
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
