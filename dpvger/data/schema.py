"""The public description of a record. Nothing in it may be read off private data."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dpvger.settings import Settings, problem_at


def _as_groups(given: Any) -> Any:
    if isinstance(given, list | tuple | range):
        names = [str(name) for name in given]
        if len(set(names)) < len(names):
            raise ValueError("lists a value twice. Keep one of the two.")
        return {name: [name] for name in names}
    if isinstance(given, dict):
        return {name: raw if isinstance(raw, list | tuple) else [raw] for name, raw in given.items()}
    raise ValueError("should be a list such as [a, b], or groups such as {dead: [1], alive: [2, 3]}.")


def _disjoint(groups: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    values = [value for group in groups.values() for value in group]
    if len(set(values)) < len(values):
        raise ValueError("puts one value in two groups. Keep it in one.")
    return groups


Groups = Annotated[dict[str, tuple[str, ...]], BeforeValidator(_as_groups), AfterValidator(_disjoint)]
"""Names, in order, each with the values in a file that stand for it. A list means one value per name."""


class Column(Settings):
    """A number with public bounds, or a category with public values."""

    min: float | None = None
    max: float | None = None
    typical: float | None = None
    values: Groups | None = None
    other: bool = False
    missing: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _number_or_category(self) -> Self:
        if self.values is not None:
            if (self.min, self.max, self.typical) != (None, None, None):
                raise ValueError("has both values and bounds. Keep `values`, or `min` and `max`.")
        elif self.min is None or self.max is None:
            raise ValueError("needs `min` and `max`, or `values`. Take them from public knowledge.")
        elif self.min >= self.max:
            raise problem_at("max", f"{self.max:g} is not above min, {self.min:g}. Correct the bounds.")
        elif self.typical is not None and not self.min <= self.typical <= self.max:
            raise problem_at(
                "typical", f"{self.typical:g} is outside the bounds. Choose a value within them."
            )
        return self

    @property
    def categories(self) -> tuple[str, ...]:
        """Empty for a number."""
        return (*(self.values or ()), *(["other"] if self.other else []))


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
    """A table has `columns`; images have `image`."""

    labels: Groups = Field(min_length=2, max_length=1000)
    label: str | None = None
    patient: str | None = None
    id: str | None = None
    missing: tuple[str, ...] = ("",)
    columns: dict[str, Column] = Field(default_factory=dict)
    image: ImageShape | None = None

    @property
    def unit(self) -> Literal["record", "patient"]:
        """What the guarantee protects."""
        return "patient" if self.patient else "record"

    def meaning(self) -> dict[str, Any]:
        """What fixes the meaning of a vector. How files spell things is left out, and so are the labels."""
        columns = {
            name: list(column.categories) or [column.min, column.max, column.typical]
            for name, column in self.columns.items()
        }
        image = self.image and [self.image.height, self.image.width, self.image.channels]
        return {"columns": columns, "column order": list(columns), "image": image, "unit": self.unit}
