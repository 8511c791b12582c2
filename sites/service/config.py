"""site.yaml: all that a real site decides for itself."""

import re
import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from dpvger.base.plugins import OwnFile
from dpvger.base.yaml_file import beside, load_settings
from dpvger.errors import InputError
from dpvger.federation.setup import tidy_address
from dpvger.federation.study_file import StudyFile, load_study
from dpvger.studies.calendar import Calendar, Seconds
from sites.core.ledger import Ledger
from sites.core.site import Policy, Setup, as_begun
from sites.service.watermarks import Clock, Watermarks

FILE = "site.yaml"
CLIENT_LOCK = "client.lock"  # Held by a client for as long as it runs.
RECORDS_LOCK = "records.lock"  # Held while records or the ledger change.
DELETING_LOCK = "deleting.lock"  # Held by a client that could not start, and only deletes.
CLOSED = "closed"
RESUMED = "resumed"  # A line for each resumption, outside the ledger that may be lost again.


class SiteAlert(StrEnum):
    NOT_RUNNING = "not-running"
    ONLY_DELETING = "only-deleting"
    STALLED = "stalled"
    DISK_FULL = "disk-full"
    FAILING = "failing"
    NO_CONNECTION = "no-connection"
    SERVER_DIFFERS = "server-differs"
    SETTINGS_CHANGED = "settings-changed"
    HALTED = "halted"
    DELETION_OVERDUE = "deletion-overdue"
    RELEASE_LATE = "release-late"
    RELEASE_UNCONFIRMED = "release-unconfirmed"
    COHORT_MISSING = "cohort-missing"
    BACKUP_STALE = "backup-stale"
    RECORDS_LOST = "records-lost"
    FILE_REJECTED = "file-rejected"
    EXPORT_SUSPECT = "export-suspect"
    EXPORT_UNUSUAL = "export-unusual"
    EXPORT_REPEATED = "export-repeated"


def _proxy(given: str) -> str:
    if not re.fullmatch(r"http://\S+", given):
        raise ValueError("is no HTTP proxy. Write it as in http://proxy.example.org:3128.")
    return given


def _text_file(path: Path) -> Path:
    if path.suffix != ".prom":
        raise ValueError("should name a file that ends in .prom, as the node exporter reads no other.")
    return path


class SiteFile(Policy, OwnFile):
    """Paths start from the file's own folder. Times left at None follow the study's period."""

    study: Path
    folder: Path
    server: Annotated[str, AfterValidator(tidy_address)]
    certificate: Path
    key: Path
    proxy: Annotated[str, AfterValidator(_proxy)] | None = None
    fitting_window: Annotated[Seconds, Field(gt=0)] | None = None
    settle: Annotated[Seconds, Field(ge=0)] | None = None
    poll: Annotated[Seconds, Field(ge=0.05, le=60)] | None = None
    public: Path | None = None
    metrics: Annotated[Path, AfterValidator(_text_file)] | None = None
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")


@dataclass(frozen=True)
class Schedule:
    """Where a site's records are, and when they go. Of the study it needs the start and the period alone."""

    path: Path
    settings: SiteFile
    study: StudyFile | Calendar
    clock: Clock = field(default=Clock(), kw_only=True)

    def file(self, given: Path) -> Path:
        return beside(self.path, given)

    @property
    def folder(self) -> Path:
        return self.file(self.settings.folder)

    @property
    def calendar(self) -> Calendar:
        period = self.study.period.shortest
        usual = min(period / 2, max(60.0, period / 20), 12 * 3600.0)
        return Calendar(self.study.start, self.study.period, self.settings.fitting_window or usual)

    @property
    def margin(self) -> float:
        """So long before intake closes, the site signs off. A message in hand then costs the fit no time."""
        window = self.calendar.window
        return min(300.0, window / 4, (self.study.period.shortest - window) / 8)

    @property
    def settle(self) -> float:
        given = self.settings.settle
        return min(30.0, self.study.period.shortest / 20) if given is None else given

    @property
    def poll(self) -> float:
        return self.settings.poll or min(10.0, max(0.25, self.study.period.shortest / 40))

    def expiry(self, round: int) -> float:
        """When the records that arrived in `round` are deleted."""
        return self.calendar.end(self.settings.last_round(round))

    def watermarks(self) -> Watermarks:
        return Watermarks(self.folder, self.clock)


@dataclass(frozen=True)
class SiteConfig(Schedule):
    study: StudyFile

    def setup(self, first_round: int) -> Setup:
        study = self.study
        return Setup(
            study.study,
            self.settings,
            study.timetable,
            first_round,
            calendar=study.calendar_terms(),
            evaluation=study.evaluation,
            aggregation=study.aggregation,
        )

    def check(self) -> None:
        for key, seconds in (("fitting_window", self.calendar.window), ("settle", self.settle)):
            if seconds >= self.study.period.shortest:
                raise InputError(
                    f"{self.path}: {key}: is not shorter than the study's period, {self.study.period}. "
                    "Shorten it."
                )
        try:
            self.settings.generator.check_suits(self.study)
        except ValueError as error:
            raise InputError(f"{self.path}: generator: {error}") from None


def load_site_file(path: Path) -> tuple[Path, SiteFile]:
    """`path` is the site's file, or the folder that holds it."""
    path = path / FILE if path.is_dir() else path
    return path, load_settings(path, SiteFile)


def load_config(path: Path) -> SiteConfig:
    path, settings = load_site_file(path)
    study = load_study(beside(path, settings.study))
    with suppress(InputError, sqlite3.Error), Ledger(beside(path, settings.folder)) as ledger:
        study, settings = study.as_begun(ledger.fact("study")), as_begun(settings, ledger)
    config = SiteConfig(path, settings, study)
    config.check()
    return config
