"""The public description of a record. Nothing in it may be read off private data."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dpvger.base.settings import Settings, problem_at
from dpvger.errors import suggest
from dpvger.studies.calendar import PeriodSetting
from dpvger.studies.spelling import name_key

EVERYONE = "all"
"""The one stratum of a study whose outcome is no class."""
MOST_GROUPS, MOST_TERMS = 10, 500  # Of a study with such an outcome.
DateOrder = Literal["dmy", "mdy", "ymd"]


def _unset(given: Any) -> bool:
    """A key that is left out of stored studies while unset, as a run's identity rests on them."""
    return not given


def _is_bounds(given: Any) -> bool:
    """Classes that are named min and max are written as a list, or with their values in lists."""
    if not isinstance(given, dict) or not given.keys() <= Column.model_fields.keys():
        return False
    return any(isinstance(given.get(key), str | int | float) for key in ("min", "max"))


def _as_groups(given: Any) -> Any:
    if isinstance(given, list | tuple | range):
        names = [str(name) for name in given]
        if len(set(names)) < len(names):
            raise ValueError("lists a value twice. Keep one of the two.")
        return {name: [name] for name in names}
    if isinstance(given, dict):
        if any(map(_is_bounds, (given, *given.values()))):
            raise ValueError(
                "holds bounds, but takes classes, as in [short, long]. To predict a number, write "
                "`outcome: {kind: number, column: stay, min: 1, max: 60}` in place of `label` and `labels`."
            )
        return {name: raw if isinstance(raw, list | tuple) else [raw] for name, raw in given.items()}
    raise ValueError("should be a list such as [a, b], or groups such as {dead: [1], alive: [2, 3]}.")


def _disjoint(groups: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    values = [value for group in groups.values() for value in group]
    if len(set(values)) < len(values):
        raise ValueError("puts one value in two groups. Keep it in one.")
    return groups


Groups = Annotated[dict[str, tuple[str, ...]], BeforeValidator(_as_groups), AfterValidator(_disjoint)]
"""Names, in order, each with the values in a file that stand for it. A list means one value per name."""


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int | float) else given


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error}). Put it in single quotes.") from None
    return pattern


def _known_encoding(name: str) -> str:
    try:
        b"ab\0\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Use a name such as utf-8 or cp1250.") from None
    return name


def _as_mark(given: Any) -> Any:
    words = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|", "point": "."}
    return words.get(given, given) if isinstance(given, str) else given


def _as_scale(given: Any) -> Any:
    if given not in (None, "linear", "log"):
        raise ValueError("should be log or linear. Correct it, or leave it out.")
    return None if given == "linear" else given


def _names_only(given: Any) -> Any:
    if isinstance(given, str | bool):
        raise ValueError("is for files with no header. List all their columns in order, or leave it out.")
    return given


Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Pattern = Annotated[str, AfterValidator(_compiles)]


class Condition(Settings):
    """A test of one cell: it is among `values`, or it is a number from `min` to `max`."""

    values: Texts | None = None
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _values_or_bounds(self) -> Self:
        if (self.values is None) == (self.min is None and self.max is None):
            raise ValueError("should be values such as [a, b], or bounds such as {min: 18}.")
        return self


Conditions = dict[
    str,
    Annotated[
        Condition, BeforeValidator(lambda it: it if isinstance(it, dict | Condition) else {"values": it})
    ],
]


class Column(Settings):
    """A number with public bounds, or a category with public values. `codes` are texts for numbers.

    With `bins`, each of so many equal ranges of a number has an effect of its own. With `scale: log`, equal
    ratios count as equal steps. `integer` is for synthetic rows, and `step` for odds ratios: they change
    no vector.
    """

    min: float | None = None
    max: float | None = None
    typical: float | None = None
    bins: int | None = Field(default=None, ge=3, le=64)
    scale: Annotated[Literal["log"] | None, BeforeValidator(_as_scale)] = None
    integer: bool = Field(default=False, exclude_if=_unset)
    step: float | None = Field(default=None, gt=0, exclude_if=_unset)
    values: Groups | None = None
    other: bool = False
    missing: Texts = ()
    codes: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _number_or_category(self) -> Self:
        if self.values is not None:
            if (self.min, self.max, self.typical) != (None, None, None):
                raise ValueError("has both values and bounds. Keep `values`, or `min` and `max`.")
            for key in ("bins", "scale", "integer", "step"):
                if getattr(self, key):
                    raise problem_at(key, "is for numbers. Remove it.")
            if not self.values:
                raise problem_at("values", "is empty. List the categories, from public knowledge.")
            if self.codes:
                raise problem_at("codes", "is for numbers. Merge categories as in {values: {a: [1, 2]}}.")
            if self.other and "other" in self.values:
                raise problem_at("other", "clashes with the category named other. Keep one of the two.")
        elif self.min is None or self.max is None:
            raise ValueError("needs `min` and `max`, or `values`. Take them from public knowledge.")
        elif self.other:
            raise problem_at("other", "is for categories. Remove it, or list `values`.")
        elif self.min >= self.max:
            raise problem_at("max", f"{self.max:g} is not above min, {self.min:g}. Correct the bounds.")
        elif self.integer and (self.min % 1 or self.max % 1):
            raise problem_at("integer", "needs bounds that are whole numbers. Round `min` and `max`.")
        elif self.scale and self.min <= 0:
            raise problem_at(
                "min",
                f"{self.min:g} has no logarithm, which `scale: log` needs. Give a bound above 0, such as the "
                "least value that can be measured: lower values, 0 among them, then count as that bound.",
            )
        elif self.typical is not None and not self.min <= self.typical <= self.max:
            raise problem_at(
                "typical", f"{self.typical:g} is outside the bounds. Choose a value within them."
            )
        return self

    @property
    def categories(self) -> tuple[str, ...]:
        """Empty for a number."""
        return (*(self.values or ()), *(["other"] if self.other else []))

    @property
    def bounds(self) -> tuple[float, float]:
        """Of a number."""
        assert self.min is not None
        assert self.max is not None
        return self.min, self.max

    @property
    def terms(self) -> int:
        """How many entries of a vector it takes under `curves`, the mark of a missing value among them."""
        size = len(self.categories)
        return 1 + (1 if size == 2 else size or max((self.bins or 0) - 1, 3))


class Survival(Settings):
    """The time to an event, which is 1 in `event`. A record with 0 there is censored at its time.

    The time is in `time`, or it is the days from the date in `start` to the first of `end` that is filled.
    Whoever lasts beyond the `horizon` is censored at it. `group` names a category with a curve for each
    value. `codes` are texts for 0 and 1.
    """

    kind: Literal["survival"]
    time: str | None = None
    start: str | None = None
    end: Texts = ()
    event: str
    horizon: float = Field(ge=1e-6, le=1e12)
    group: str | None = None
    codes: dict[str, Annotated[int, Field(ge=0, le=1)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _a_time_or_two_dates(self) -> Self:
        if [bool(self.start), bool(self.end)] != [not self.time] * 2:
            raise ValueError("needs either `time`, a column of numbers, or the dates `start` and `end`.")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.time, self.start, *self.end, self.event)))

    @property
    def events(self) -> dict[str, tuple[str, ...]]:
        """The texts for 0, and those for 1."""
        codes = {"0": 0, "1": 1} | self.codes
        return {str(event): tuple(text for text in codes if codes[text] == event) for event in (0, 1)}

    def meaning(self) -> dict[str, Any]:
        return self.model_dump(include={"kind", "horizon", "group"})


class Number(Settings):
    """A continuous outcome. Its keys are those of a column of numbers."""

    kind: Literal["number"]
    column: str
    min: float = Field(ge=-1e30)
    max: float = Field(le=1e30)
    scale: Annotated[Literal["log"] | None, BeforeValidator(_as_scale)] = None
    integer: bool = False
    missing: Texts = ()
    codes: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _sound_bounds(self) -> Self:
        Column.model_validate(self.model_dump(exclude={"kind", "column"}))
        return self

    @property
    def measure(self) -> Column:
        return Column(**self.model_dump(exclude={"kind", "column"}))

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def meaning(self) -> dict[str, Any]:
        return self.model_dump(include={"kind", "min", "max", "scale"})


def _as_outcome(given: Any) -> Any:
    if given is None or isinstance(given, Survival | Number):
        return given
    kind = given.get("kind") if isinstance(given, dict) else None
    if kind not in ("survival", "number"):
        raise ValueError(
            "should be {kind: survival, time: COLUMN, event: COLUMN, horizon: 365}, or {kind: number, "
            "column: COLUMN, min: 1, max: 60}. For a class, give `label` and `labels` in its place."
        )
    return (Survival if kind == "survival" else Number).model_validate(given)


class FollowUp(Settings):
    """A row is used only once `period` has passed since the date in its column `index`."""

    index: str
    period: PeriodSetting


class ImageShape(Settings):
    height: int = Field(ge=4, le=1024)
    width: int = Field(ge=4, le=1024)
    channels: int = 1

    @model_validator(mode="after")
    def _grey_or_colour(self) -> Self:
        if self.channels not in (1, 3):
            raise problem_at("channels", "should be 1 for grey or 3 for colour.")
        return self


class Schema(Settings):
    """A table has `columns`; images have `image`. The keys after those say how files spell things."""

    labels: Groups = Field(exclude_if=lambda given: len(given) < 2)
    label: str | None = None
    outcome: Annotated[Survival | Number | None, BeforeValidator(_as_outcome)] = Field(
        default=None, exclude_if=_unset
    )
    follow_up: FollowUp | None = Field(default=None, exclude_if=_unset)
    order: str | None = Field(default=None, exclude_if=_unset)
    patient: str | None = None
    id: str | None = None
    missing: Texts = ("",)
    columns: dict[str, Column] = Field(default_factory=dict)
    image: ImageShape | None = None
    keep: Conditions = Field(default_factory=dict)
    drop: Conditions = Field(default_factory=dict)
    header: Annotated[tuple[str, ...] | None, BeforeValidator(_names_only)] = None
    delimiter: Annotated[Literal[",", ";", "\t", "|"] | None, BeforeValidator(_as_mark)] = None
    decimal: Annotated[Literal[".", ","] | None, BeforeValidator(_as_mark)] = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    multiline: bool | None = None
    sheet: str | None = None
    id_pattern: Pattern | None = None
    pixel_range: tuple[float, float] | None = None
    date_order: DateOrder | None = Field(default=None, exclude_if=_unset)

    @model_validator(mode="before")
    @classmethod
    def _one_stratum_without_labels(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("outcome") and not given.get("labels"):
            return {**given, "labels": [EVERYONE]}
        return given

    @model_validator(mode="after")
    def _labels_or_an_outcome(self) -> Self:
        if not self.outcome:
            if not 2 <= (size := len(self.labels)) <= 1000:
                text = f"has {size} labels. List from 2 to 1,000, as in [home, readmitted]."
                raise problem_at("labels", text)
            return self
        if self.label or tuple(self.labels) != (EVERYONE,):
            raise problem_at("outcome", "stands in place of `label` and `labels`. Remove those, or this.")
        taken = [name_key(name) for name in (*self.outcome.columns, self.patient, self.id) if name]
        if len(set(taken)) < len(taken):
            raise problem_at("outcome", "names one column twice, or an id. Give each role its own column.")
        for name in self.columns:
            if name_key(name) in map(name_key, self.outcome.columns):
                raise problem_at(f"columns.{name}", "is part of the outcome. Remove it from `columns`.")
        if isinstance(self.outcome, Survival) and (group := self.outcome.group):
            categories = [name for name, column in self.columns.items() if column.categories]
            if group not in categories:
                remedy = suggest(group, categories) if categories else "List it there with its `values`."
                raise problem_at("outcome.group", f"{group!r} is no category under `columns`. {remedy}")
            if len(self.columns[group].categories) > MOST_GROUPS:
                raise problem_at("outcome.group", f"has more than {MOST_GROUPS} values. Merge some.")
        if (terms := sum(column.terms for column in self.columns.values())) > MOST_TERMS:
            text = "A number takes 4, and a category one for each value and 1. Keep those known to matter."
            raise problem_at("columns", f"has {terms:,} terms, but `outcome` takes {MOST_TERMS}. {text}")
        return self

    @model_validator(mode="after")
    def _roles_are_apart(self) -> Self:
        ids = {name_key(name) for name in (self.patient, self.id) if name}
        for name in self.columns:
            if name_key(name) in ids or (self.label and name_key(name) == name_key(self.label)):
                raise problem_at(f"columns.{name}", "is the label or an id. Remove it from `columns`.")
        for key, conditions in (("keep", self.keep), ("drop", self.drop)):
            if conditions and not self.columns:
                raise problem_at(key, "is for tables. Leave the unwanted images out of the folder or file.")
            if named := [name for name in conditions if name_key(name) in ids]:
                raise problem_at(
                    f"{key}.{named[0]}", "would publish ids, as a study is public. Filter the export instead."
                )
        for key in ("outcome", "follow_up", "order"):
            if getattr(self, key) and self.image:
                raise problem_at(key, "is for tables, not images. Remove it.")
        if self.order and not self.identifier:
            raise problem_at("order", "orders a patient's rows, but `patient` is missing. Name that column.")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise problem_at("pixel_range", "should be [black, white], the lower value first.")
        return self

    @property
    def image_shape(self) -> ImageShape:
        """For code that only a study of images reaches."""
        assert self.image is not None
        return self.image

    @property
    def identifier(self) -> str | None:
        """The column whose values become `Records.ids`."""
        return self.patient or self.id

    @property
    def targets(self) -> tuple[str, ...]:
        """A table's columns that hold the label or the outcome."""
        return self.outcome.columns if self.outcome else (self.label,) if self.label else ()

    @property
    def ordered_by(self) -> str | None:
        """The column that says which of an id's rows is the first. Without one, their arrival does."""
        start = self.outcome.start if isinstance(self.outcome, Survival) else None
        column = self.order or (self.follow_up.index if self.follow_up else start)
        return column if self.identifier else None

    @property
    def unit(self) -> Literal["record", "patient"]:
        """What the guarantee protects."""
        return "patient" if self.patient else "record"

    def meaning(self) -> dict[str, Any]:
        """What fixes the meaning of a vector. How files spell things is left out, and so are the labels."""
        columns: dict[str, list[Any]] = {
            name: [*(column.categories or (column.min, column.max, column.typical))]
            for name, column in self.columns.items()
        }
        columns |= {name: [*columns[name], each.bins] for name, each in self.columns.items() if each.bins}
        columns |= {name: [*columns[name], each.scale] for name, each in self.columns.items() if each.scale}
        image = self.image and [self.image.height, self.image.width, self.image.channels]
        found = {"columns": columns, "column order": list(columns), "image": image, "unit": self.unit}
        return found | ({"outcome": self.outcome.meaning()} if self.outcome else {})
