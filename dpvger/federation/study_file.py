"""study.yaml: a study and its calendar, as the server and every real site hold it."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, TypeAdapter, field_validator, model_validator

from dpvger.base.settings import Settings, problem_at
from dpvger.base.yaml_file import load_settings
from dpvger.errors import InputError, suggest
from dpvger.release import MAX_ROUND
from dpvger.studies.calendar import Aggregation, Calendar, Instant, PeriodSetting, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.schema import Schema
from dpvger.studies.study import Card, Study, disagreement

FILE = "study.yaml"


class _Round(Settings):
    labels: tuple[str, ...] | None = None


def _rounds(given: Any) -> Any:
    if given is None or (isinstance(given, list | tuple) and given):
        return given and TypeAdapter(tuple[_Round, ...]).validate_python(given)
    if str(given).isdecimal() and 1 <= int(given) <= MAX_ROUND:
        return int(given)
    raise ValueError("should be a number from 1, or a list of rounds. Leave it out for a study with no end.")


class StudyFile(Study):
    start: Instant
    period: PeriodSetting
    rounds: Annotated[int | tuple[_Round, ...] | None, BeforeValidator(_rounds)] = None
    aggregation: Aggregation | None = None
    evaluation: Evaluation | None = None
    card: Card | None = None

    @field_validator("encoder", mode="before")
    @classmethod
    def _as_first_meant(cls, given: Any) -> Any:
        """A running study must keep its vectors, so its `frozen` has new features only if it names them."""
        keys = {"kind": given} if isinstance(given, str) else given
        return (
            {"features": "grid", **keys} if isinstance(keys, dict) and keys.get("kind") == "frozen" else given
        )

    @model_validator(mode="after")
    def _fit_for_real_sites(self) -> Self:
        if not self.data.identifier:
            raise problem_at(
                "data",
                "names no `patient` or `id`, so a repeated record could not be told from a new one. Add one.",
            )
        if self.evaluation:
            self.evaluation.check_suits(self.data, self.timetable.last)
        for number, labels in enumerate(self.timetable.labels):
            for label in set(labels or ()) - set(self.labels):
                remedy = suggest(label, self.labels)
                raise problem_at(f"rounds.{number}.labels", f"{label!r} is not one of the labels. {remedy}")
        return self

    @property
    def study(self) -> Study:
        """Without the calendar, as releases and models embed it."""
        return Study(**{key: getattr(self, key) for key in Study.model_fields})

    @property
    def timetable(self) -> Timetable:
        trained = self.evaluation.trained if self.evaluation else 0
        if isinstance(self.rounds, tuple):
            return Timetable(len(self.rounds), tuple(round.labels for round in self.rounds), trained)
        return Timetable(self.rounds, (), trained)

    def as_begun(self, terms: dict[str, Any] | None) -> Self:
        """With the schedule of sums in the `terms` that a folder has stored, if this file gives none."""
        summing = self.aggregation and self.aggregation.as_begun((terms or {}).get("aggregation"))
        return self.model_copy(update={"aggregation": summing})

    def without_ids(self) -> Schema:
        """For public files, which need none."""
        return self.data.model_copy(update={"patient": None, "id": None, "id_pattern": None})

    def calendar(self, window: float = 0.0) -> Calendar:
        return Calendar(self.start, self.period, window)

    def progress(self, time: float) -> dict[str, Any]:
        """The `round` that takes in what arrives at this time, and the study's `phase` in words."""
        round, last = self.calendar().moment(time).ended + 1, self.timetable.last
        if time < self.start.timestamp():
            return {"round": round, "phase": f"not started until {self.start.isoformat()}"}
        return {
            "round": round,
            "phase": f"ended with round {last}" if last and round > last else f"round {round}",
        }

    def calendar_terms(self) -> dict[str, Any]:
        """What real parties compare besides `Study.terms`."""
        declared = [None if each is None else sorted(each) for each in self.timetable.labels]
        plain = all(each is None for each in declared)
        terms = {**self.calendar().terms(), "rounds": self.timetable.last if plain else declared}
        return terms | self.model_dump(mode="json", include={"aggregation", "evaluation"}, exclude_none=True)

    def all_terms(self) -> dict[str, Any]:
        return self.terms() | self.calendar_terms()


def load_study(path: Path) -> StudyFile:
    study = load_settings(path, StudyFile)
    study.encoder.attachment(path.parent)
    return study


def check_unchanged(known: dict[str, Any], terms: dict[str, Any], holder: Path) -> None:
    """A folder keeps to its study. Labels may be appended, `rounds` may change, and sums or scores begin."""
    before = {key: terms.get(key) for key in ("aggregation", "evaluation")} | {**known, "rounds": None}
    field = disagreement({**terms, "rounds": None}, before)
    if field or len(terms["labels"]) < len(known["labels"]):
        raise InputError(
            f"{holder}: belongs to a study whose {field or 'labels'} differs. Restore the study as it was; "
            "only labels may be appended. For another study, set up a new folder, and close a site's old one."
        )
