"""A scenario: a study, plus a data set and how it arrives at simulated sites."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dpvger.base.plugins import OwnFile
from dpvger.base.settings import Name, Settings, problem_at
from dpvger.base.yaml_file import load_settings
from dpvger.data.source import Data
from dpvger.errors import InputError, suggest
from dpvger.learning.settings import ClassifierSettings, HalfLife
from dpvger.measure.settings import GaussianSettings, GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.studies.calendar import Aggregation, Timetable
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.schema import Texts
from dpvger.studies.study import Card, Positive, Threshold
from server.scenarios.rounds import MAX_ROUNDS, Round, RoundSeries, check_apart, check_rounds
from sites.core.site import Keeping, Policy

MAX_SITES = 1000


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
    positive: Positive = None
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
            self.evaluation.check_suits(self.data)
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
    def _one_way_to_deal(self) -> Self:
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
            check_apart("sites", [site.takes for site in self.sites])
        check_rounds(self.rounds, data.round_column)
        return self

    @property
    def timetable(self) -> Timetable:
        return Timetable(len(self.rounds), tuple(round.labels for round in self.rounds))

    @property
    def shares(self) -> list[float]:
        given = [site.share for site in self.sites if site.share is not None]
        rest = max(0.0, 1 - sum(given)) / max(1, len(self.sites) - len(given))
        return [rest if site.share is None else site.share for site in self.sites]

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
