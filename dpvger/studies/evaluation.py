"""What a study may say under `evaluation`, and how the cells of its histograms are laid out."""

import math
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dpvger.base.files import Array
from dpvger.base.settings import Settings, problem_at
from dpvger.errors import suggest
from dpvger.studies.schema import Number, Schema

MAX_GROUPS = 100
VALIDATION_SHARE = 0.99  # The rest keeps a release's form, and its counts, by which its scores are checked.
OWN, OTHER, WRONG, RIGHT = range(4)
"""The rows of a label's histograms where there are over two labels: the probability of that label and of one
other, were all equally common; and that of the predicted label, where it was wrong and where it was right."""
PERIOD_ENDS = np.linspace(0, 1, 5) ** 2
"""As parts of the horizon. A life table has a row of those censored at each, and the events between."""
CUT = 4.0  # In deviations.
MOMENT_WEIGHTS = np.sqrt([[0.04, 0.1, 0.48, 0.28], [0, 0.01, 0.045, 0.045]])
"""Of a number's cells, whose squares add up to 1. See `Binning.limits`."""


def _by_column(given: Any) -> Any:
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple):
        parts = [each if isinstance(each, dict) else {str(each): ()} for each in given]
        given = {name: cuts for part in parts for name, cuts in part.items()}
    if not isinstance(given, dict):
        raise ValueError("should name columns, with a number's cuts, as in [sex, {age: [65, 80]}].")
    listed = {str(name): () if cuts is None else cuts for name, cuts in given.items()}
    return {name: it if isinstance(it, list | tuple) else [it] for name, it in sorted(listed.items())}


def _rising(cuts: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(cuts)):
        raise ValueError("should rise, as in [65, 80]. Sort the cuts, and give each once.")
    return cuts


class Evaluation(Settings):
    """Private scores, which take `share` of each site's budget. `subgroups` holds each column's cuts.

    Rounds from `validate_from` on train nothing, and spend almost all of the budget on the final model.
    """

    share: float = Field(ge=0.001, le=0.5)
    bins: int = Field(default=4, ge=3, le=32)
    subgroups: Annotated[
        dict[str, Annotated[tuple[float, ...], AfterValidator(_rising)]], BeforeValidator(_by_column)
    ] = Field(default_factory=dict, max_length=8)
    validate_from: int | None = Field(default=None, ge=2, le=10**9, exclude_if=lambda given: given is None)

    @property
    def trained(self) -> int:
        """For a `Timetable`."""
        return (self.validate_from or 1) - 1

    def holds_out(self, round: int) -> bool:
        return self.validate_from is not None and round >= self.validate_from

    def share_in(self, round: int) -> float:
        return VALIDATION_SHARE if self.holds_out(round) else self.share

    def check_suits(self, schema: Schema, last: int | None = None) -> None:
        """For a validator of the file that holds `evaluation`, and whose `last` round this is."""
        if self.validate_from and last and self.validate_from > last:
            raise problem_at("evaluation.validate_from", f"is after the last round, {last}. Lower it.")
        for name, cuts in self.subgroups.items():
            key = f"evaluation.subgroups.{name}"
            if (column := schema.columns.get(name)) is None:
                remedy = suggest(name, schema.columns) if schema.columns else "Only a table has subgroups."
                raise problem_at(key, f"is not one of `data.columns`. {remedy}")
            if column.categories and cuts:
                raise problem_at(key, "is a category, whose values are its groups. Remove the cuts.")
            if not column.categories and not cuts:
                raise problem_at(key, "is a number. Say where to cut it, as in {age: [65, 80]}.")
        if len(self.groups(schema)) > MAX_GROUPS:
            raise problem_at("evaluation.subgroups", f"makes over {MAX_GROUPS} groups. Keep fewer.")

    def groups(self, schema: Schema) -> list[tuple[str, str]]:
        """Each subgroup's column and name, in the order of their histograms."""
        return [
            (name, group)
            for name, cuts in self.subgroups.items()
            for group in (_bands(cuts) if cuts else schema.columns[name].categories)
        ]

    def shape(self, schema: Schema, labels: int) -> tuple[int, int, int]:
        """Of one label's cells: all records and then each subgroup, by rows, by bins and one more cut."""
        groups = 1 + len(self.groups(schema))
        if isinstance(schema.outcome, Number):
            return groups, len(MOMENT_WEIGHTS), MOMENT_WEIGHTS.shape[1]
        return groups, 2 * len(PERIOD_ENDS) - 1 if schema.outcome else 1 if labels == 2 else 4, self.bins + 1

    def sensitivity(self, labels: int) -> float:
        """A record moves each of k histograms by a length of at most 1, and so all by the root of k."""
        return math.sqrt((1 + len(self.subgroups)) * (1 if labels <= 2 else 3))


def _bands(cuts: tuple[float, ...]) -> list[str]:
    between = (f"{low:g} to under {high:g}" for low, high in pairwise(cuts))
    return [f"under {cuts[0]:g}", *between, f"{cuts[-1]:g} or more"]


class Binning(Settings):
    """A model that sites score, by its SHA-256, and where its scores are cut. All of it is public.

    The study has `labels` labels, of which the model has met those `known`. Its log odds are expected to
    have this `centre` and `spread`. Of two labels, it predicts the second at a probability over `cut`.
    A time to an event has one label, and the log odds of its risk by the horizon. A number has one too:
    `centre` and `spread` are then of its predicted position between the bounds, and `deviation` of its error.
    """

    model: str = Field(pattern=r"^[0-9a-f]{64}$")
    labels: int = Field(ge=1, le=1000)
    known: tuple[str, ...] = Field(min_length=1, max_length=1000)
    centre: float = Field(ge=-20, le=20)
    spread: float = Field(ge=1e-4, le=10)
    cut: float = Field(default=0.5, gt=0, lt=1)
    deviation: float = Field(default=1, ge=1e-6, le=1, exclude_if=lambda given: given == 1)

    @model_validator(mode="after")
    def _knows_each_once(self) -> Self:
        if not min(self.labels, 2) <= len(set(self.known)) == len(self.known) <= self.labels:
            raise ValueError("lists a label twice, too few, or more than the study has.")
        return self

    def edges(self, bins: int) -> Array:
        """Probabilities that make bins of about equal use, and `cut`. A bin holds its upper edge."""
        odds = np.exp([NormalDist(self.centre, self.spread).inv_cdf(each / bins) for each in range(1, bins)])
        return np.sort(np.append(odds / (1 + odds), self.cut))

    def limits(self) -> Array:
        """Of what one record adds to a number's cells, in positions. The first row has 1; its gap from the
        centre; by how much that gap's square exceeds its error's; and the latter. Each is cut where it would
        be rare. The second row has what was cut off, which is too noisy to use unless records are many.
        """
        usual, error = self.spread, self.deviation
        gain = usual**2 + CUT * usual * math.sqrt(2 * usual**2 + 4 * error**2)
        return np.array([[1, CUT * math.hypot(usual, error), gain, (CUT * error) ** 2], [1] * 4]).clip(max=1)

    def confidence_edges(self, bins: int) -> Array:
        """For the probability of the predicted label, with both ends. Bins narrow towards certainty."""
        return 1 - (1 - 1 / len(self.known)) * np.linspace(1, 0, bins + 2) ** 2
