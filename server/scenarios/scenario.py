"""A scenario: a study, plus a data set and how it arrives at simulated sites."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from dateutil.relativedelta import relativedelta
from pydantic import BeforeValidator, Field, model_validator

from dpvger.base.plugins import OwnFile
from dpvger.base.settings import Name, Settings, problem_at
from dpvger.base.yaml_file import load_settings, validated
from dpvger.data.source import Data
from dpvger.errors import InputError, suggest
from dpvger.learning.settings import ClassifierSettings, HalfLife
from dpvger.measure.settings import GaussianSettings, GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.studies.calendar import Aggregation, PeriodSetting, Timetable
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.schema import Texts
from dpvger.studies.spelling import tidy
from dpvger.studies.study import Card, Threshold
from sites.core.site import Keeping, Policy

MAX_ROUNDS = 10_000
MAX_SITES = 1000


def _iso(given: Any) -> date:
    try:
        return date.fromisoformat(str(given))
    except ValueError:
        raise ValueError(f"is {given!r:.40}. Write the date year first, as in 2021-04-03.") from None


Day = Annotated[date, BeforeValidator(_iso)]


class Round(Settings):
    """Without `labels`, all of them arrive. `values`, or `start` and `end`, refer to `data.round_column`."""

    labels: Texts | None = None
    values: Texts | None = None
    start: Day | None = None
    end: Day | None = None

    @model_validator(mode="after")
    def _values_or_dates(self) -> Self:
        if (self.start is None) != (self.end is None) or (self.start and self.values is not None):
            raise ValueError("should have both `start` and `end`, or `values`. Keep one of the two forms.")
        if self.start and self.end and self.end < self.start:
            raise problem_at("end", "is before `start`. Correct the dates.")
        return self


def _counted(given: Any) -> Any:
    """`month` is short for `1 month`."""
    return f"1 {given}" if str(given).isalpha() else given


class RoundSeries(Settings):
    """Short for a list of rounds that follow one another."""

    start: Day
    period: Annotated[PeriodSetting, BeforeValidator(_counted)]
    count: int = Field(ge=1, le=MAX_ROUNDS)

    def rounds(self) -> list[Round]:
        days, rest = divmod(int(self.period.seconds), 86400)
        if rest:
            raise problem_at("period", f"is {self.period}. Use whole days, as in 1 year, 3 months or 7 days.")
        step = relativedelta(months=self.period.months, days=days)
        try:
            edges = [self.start + step * number for number in range(self.count + 1)]
        except (ValueError, OverflowError):
            raise problem_at("count", "runs past the year 9999. Lower it.") from None
        return [Round(start=first, end=following - timedelta(1)) for first, following in pairwise(edges)]


def _check_rounds(rounds: Sequence[Round], column: str | None) -> None:
    """For a validator: every round picks its records in the same way, and no two pick the same."""
    ways = {"dates" if round.start else "hash" if round.values is None else "values" for round in rounds}
    if not column and ways != {"hash"}:
        raise problem_at("data.round_column", "is missing. Name the column that the rounds refer to.")
    if column and ways not in ({"dates"}, {"values"}):
        raise problem_at(
            "rounds",
            "does not say which records each round takes from `data.round_column`. Give every round "
            "`values`, or write {start: 2021-01-01, period: 1 year, count: 3}.",
        )
    for number, (earlier, later) in enumerate(pairwise(rounds), start=1):
        if earlier.end and later.start and later.start <= earlier.end:
            raise problem_at(f"rounds.{number}.start", "is not after the round before. Correct the dates.")
    _check_apart("rounds", [round.values or () for round in rounds])


def _check_apart(key: str, groups: Sequence[Sequence[str]]) -> None:
    first: dict[str, int] = {}
    for index, group in enumerate(groups):
        for value in group:
            if first.setdefault(tidy(value), index) != index:
                raise problem_at(f"{key}.{index}.values", f"{value!r} is listed earlier too. Keep it in one.")


class Resources(Settings):
    """What one fit reserves. Without `gpus`, the sites share whatever GPUs there are."""

    cpus: float = Field(default=1.0, ge=0.01)
    gpus: float | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _whole_above_one(self) -> Self:
        for key, amount in (("cpus", self.cpus), ("gpus", self.gpus or 0)):
            if (amount > 1 and amount % 1) or 0 < amount < 0.001:
                raise problem_at(key, f"is {amount:g}. Use a fraction from 0.01 to 1, or a whole number.")
        return self


class SiteSettings(Keeping):
    """A site gets a `share` of the data, the rows with its `values` in the site column, or its own `source`.

    Sites without a `share` divide evenly what the others leave.
    """

    share: float | None = Field(default=None, ge=0, le=1)
    values: Texts | None = None
    source: str | None = Field(default=None, min_length=1)
    offline: tuple[Annotated[int, Field(ge=1)], ...] = ()
    privacy: Budget | None = None
    generator: GeneratorSettings | None = None
    resources: Resources | None = None

    @property
    def takes(self) -> tuple[str, ...]:
        """The values of `data.site_column` that stand for this site."""
        return (self.name,) if self.values is None else self.values


def _how_many(given: Any, most: int) -> int | None:
    if isinstance(given, list | tuple):
        return None
    if not str(given).isdecimal() or not 1 <= int(given) <= most:
        raise ValueError(f"should be a list, or a whole number from 1 to {most:,}, but is {given!r:.80}.")
    return int(given)


def _rounds(given: Any) -> Any:
    if isinstance(given, dict):
        return RoundSeries.model_validate(given).rounds()
    return [{}] * count if (count := _how_many(given, MAX_ROUNDS)) else given


def _sites(given: Any) -> Any:
    if count := _how_many(given, MAX_SITES):
        given = [f"site{n + 1:0{len(str(count))}d}" for n in range(count)]
    return [{"name": site} if isinstance(site, str) else site for site in given]


class Window(NamedTuple):
    """The rounds that feed one release or one share of a sum, and the round at whose end it is `due`."""

    first: int
    last: int
    due: int


class Scenario(OwnFile):
    name: Name
    seed: int = Field(default=0, ge=0, lt=2**63)
    data: Data
    encoder: EncoderSettings
    generator: GeneratorSettings = GaussianSettings()
    privacy: Budget
    aggregation: Aggregation | None = None
    evaluation: Evaluation | None = None
    rounds: Annotated[tuple[Round, ...], BeforeValidator(_rounds), Field(min_length=1, max_length=MAX_ROUNDS)]
    sites: Annotated[
        tuple[SiteSettings, ...], BeforeValidator(_sites), Field(min_length=1, max_length=MAX_SITES)
    ]
    classifier: ClassifierSettings = ClassifierSettings()
    half_life: HalfLife = None
    resources: Resources = Resources()
    positive: str | None = None
    threshold: Threshold = None
    card: Card | None = None

    @model_validator(mode="after")
    def _known_labels(self) -> Self:
        for number, round in enumerate(self.rounds):
            for label in round.labels or ():
                if label not in self.data.labels:
                    remedy = suggest(label, self.data.labels)
                    raise problem_at(
                        f"rounds.{number}.labels", f"{label!r} is not one of the labels. {remedy}"
                    )
        if all(round.labels == () for round in self.rounds):
            raise problem_at("rounds", "no label ever arrives. List some under `labels`.")
        return self

    @model_validator(mode="after")
    def _known_subgroups(self) -> Self:
        if self.evaluation:
            self.evaluation.check_suits(self.data, len(self.rounds))
        return self

    @model_validator(mode="after")
    def _sites_fit_together(self) -> Self:
        names = [site.name.casefold() for site in self.sites]
        for index, site in enumerate(self.sites):
            if names.index(names[index]) < index:
                raise problem_at(f"sites.{index}.name", f"{site.name!r} is used twice. Rename one site.")
            if max(site.offline, default=0) > len(self.rounds):
                text = f"names round {max(site.offline)}, but the last is {len(self.rounds)}. Remove it."
                raise problem_at(f"sites.{index}.offline", text)
        total = sum(site.share or 0 for site in self.sites)
        if total > 1 + 1e-9:
            raise problem_at(
                "sites", f"the shares add up to {total:g}. Lower a `share` until they make 1 or less."
            )
        return self

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        data = self.data
        for index, site in enumerate(self.sites):
            if bool(site.source) == bool(data.source):
                key = f"sites.{index}.source" if any(each.source for each in self.sites) else "data.source"
                cause = "is set beside `data.source`" if site.source else "is missing"
                raise problem_at(key, f"{cause}. Give either `data.source`, or a `source` for every site.")
            if site.source and data.site_column:
                raise problem_at("data.site_column", "is set, but each site has a `source`. Remove it.")
            if site.share is not None and (site.source or data.site_column):
                way = "its `source`" if site.source else "`data.site_column`"
                raise problem_at(f"sites.{index}.share", f"is set, but {way} decides its records. Remove it.")
            if site.values is not None and not data.site_column:
                raise problem_at(f"sites.{index}.values", "needs `data.site_column`. Name that column.")
        if data.site_column:
            _check_apart("sites", [site.takes for site in self.sites])
        _check_rounds(self.rounds, data.round_column)
        return self

    @property
    def timetable(self) -> Timetable:
        trained = self.evaluation.trained if self.evaluation else 0
        return Timetable(len(self.rounds), tuple(round.labels for round in self.rounds), trained)

    @property
    def shares(self) -> list[float]:
        given = [site.share for site in self.sites if site.share is not None]
        rest = max(0.0, 1 - sum(given)) / max(1, len(self.sites) - len(given))
        return [rest if site.share is None else site.share for site in self.sites]

    def windows(self, site: SiteSettings, shares: bool = False) -> Iterator[Window]:
        """What reaches the server by the calendar alone: a site's batches, or the `shares` that it keeps.

        A site that is offline sends its releases later, or keeps its share for the next sum.
        """
        policy, summing = self.policy(site), self.aggregation
        folds = shares and (policy.joins_sums if summing else policy.folds)
        timetable, last, released, sent = self.timetable, len(self.rounds), 0, 0
        online = set(range(1, last + 1)) - set(site.offline)
        for round in range(1, max(online, default=0) + 1):
            released = round if timetable.next_release(released, site.release_every) == round else released
            due = not folds or timetable.latest_due(round, summing.every if summing else None) == round
            due = (due and (round in online or not (folds and summing))) or round == max(online)
            if due and released > sent:
                yield Window(sent + 1, released, round)
                sent = released

    def policy(self, site: SiteSettings) -> Policy:
        return Policy(
            name=site.name,
            retention=site.retention,
            release_every=site.release_every,
            aggregation=site.aggregation,
            evaluation=site.evaluation,
            privacy=site.privacy or self.privacy,
            generator=site.generator or self.generator,
        )


def summing_sites(scenario: Scenario) -> list[SiteSettings]:
    return [site for site in scenario.sites if scenario.aggregation and scenario.policy(site).joins_sums]


def shipped() -> dict[str, Path]:
    """A wheel carries the scenarios beside this file; a clone has them at its root."""
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_scenario(given: str) -> Path:
    """A path, or the bare name of a shipped scenario."""
    if Path(given).is_file():
        return Path(given)
    if path := shipped().get(given.removesuffix(".yaml")):
        return path
    raise InputError(
        f"{given}: is neither a file nor a shipped scenario. {suggest(Path(given).stem, shipped())}"
    )


def load_scenario(path: Path, overrides: Sequence[str] = ()) -> Scenario:
    return load_settings(path, Scenario, overrides)


# The same scenario with one thing changed.


def with_epsilon(scenario: Scenario, epsilon: float) -> Scenario:
    """At every site. Each keeps its delta."""
    budgets = [
        scenario.policy(site).privacy.model_copy(update={"epsilon": epsilon}) for site in scenario.sites
    ]
    sites = (
        site.model_copy(update={"privacy": own}) for site, own in zip(scenario.sites, budgets, strict=True)
    )
    return scenario.model_copy(update={"sites": tuple(sites)})


def with_release_every(scenario: Scenario, rounds: int | None) -> Scenario:
    """At every site, with retention raised to match. None gives the default schedule."""
    sites = (
        site.model_copy(update={"release_every": rounds, "retention": max(site.retention, rounds or 1)})
        for site in scenario.sites
    )
    return scenario.model_copy(update={"sites": tuple(sites)})


def with_sum(scenario: Scenario, **changes: int | None) -> Scenario:
    """With these keys of `aggregation` changed. A scenario without one gets a sum against one colluder."""
    aggregation = scenario.aggregation or Aggregation(kind="secure", colluders=1)
    return scenario.model_copy(update={"aggregation": aggregation.model_copy(update=changes)})


def without_sum(scenario: Scenario) -> Scenario:
    return scenario.model_copy(update={"aggregation": None})


def with_encoder(scenario: Scenario, kind: str) -> Scenario:
    """With that kind's defaults, unless it is the scenario's own."""
    keys = {name: getattr(scenario, name) for name in scenario.model_fields_set} | {"encoder": kind}
    return scenario if kind == scenario.encoder.kind else validated(Scenario, keys, f"--encoders {kind}")


def with_sites(scenario: Scenario, count: int, out_of: int) -> Scenario:
    """`count` new sites with the scenario's budget and generator, each with one part in `out_of`."""
    sites = tuple(SiteSettings(name=f"site{number + 1}", share=1 / out_of) for number in range(count))
    return scenario.model_copy(update={"sites": sites})
