"""Which statistics a share holds, and where. Only shares of one layout can be added."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from dpvger.base.settings import Settings
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.studies.evaluation import Evaluation

Vector = tuple[Annotated[float, Field(ge=-1e12, le=1e12)], ...]


class Hint(Settings):
    """What earlier sums say of one label: its mean, how far records lie from it, and their number in a sum.

    It comes from the server. Any hint is safe, since the noise is scaled to the clip that a site uses.
    """

    centre: Vector
    clip: float = Field(gt=0)
    count: int = Field(ge=0, le=10**10)


Hints = dict[str, Hint]


class Statistic(Settings):
    """`size` numbers, which one record moves by at most the mechanism's sensitivity."""

    mechanism: Mechanism
    size: int = Field(ge=1, le=1 << 25)


class LabelLayout(Settings):
    """An empty `centre` is the origin."""

    centre: Vector
    statistics: tuple[Statistic, ...] = Field(min_length=1, max_length=64)


class Layout(Settings):
    """It has every label of the study, so each holds noise whether or not its records arrive.

    With an `evaluation`, each label's last statistic is its histograms of scores.
    """

    budget: Budget
    labels: dict[str, LabelLayout]
    evaluation: Evaluation | None = Field(default=None, exclude_if=lambda given: given is None)

    def places(self) -> Iterator[tuple[str, Mechanism, slice]]:
        start = 0
        for label, own in self.labels.items():
            for statistic in own.statistics:
                yield label, statistic.mechanism, slice(start, start + statistic.size)
                start += statistic.size

    @property
    def size(self) -> int:
        return sum(statistic.size for own in self.labels.values() for statistic in own.statistics)


class Fold(Settings):
    """Asks a fit for a term of a share, with `part` of the variance. A new share has no `layout` yet."""

    part: float = Field(ge=0, le=1)
    layout: Layout | None = None
    hints: Hints = Field(default_factory=dict)
