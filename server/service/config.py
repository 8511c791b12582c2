"""A real server's folder: server.yaml, the sites that it admits, and how it stands."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from dpvger.base.disk import write_atomically
from dpvger.base.plugins import OwnFile
from dpvger.base.settings import Settings
from dpvger.base.yaml_file import beside, load_settings
from dpvger.errors import InputError
from dpvger.federation.credentials import load_public_key, on_the_wire
from dpvger.federation.setup import tidy_address
from dpvger.federation.study_file import StudyFile, load_study
from dpvger.learning.settings import ClassifierSettings, HalfLife
from dpvger.studies.calendar import Seconds
from server.core.index import Withdrawn

FILE = "server.yaml"
LOCK = "server.lock"
ADMIN_LOCK = "admin.lock"
STATE_FILE = "state.json"


class ServerAlert(StrEnum):
    """In the health record, a trouble that concerns one site is under CODE:SITE."""

    NOT_RUNNING = "not-running"
    STARTING = "starting"
    STALLED = "stalled"
    DISK_FULL = "disk-full"
    TURN_FAILING = "turn-failing"
    SUPERLINK_DOWN = "superlink-down"
    SETTINGS_CHANGED = "settings-changed"
    CERTIFICATE_ENDING = "certificate-ending"
    CERTIFICATE_ENDED = "certificate-ended"
    SITE_SILENT = "site-silent"
    SITE_DUPLICATED = "site-duplicated"
    SITE_HALTED = "site-halted"
    SITE_TROUBLE = "site-trouble"
    RELEASES_REFUSED = "releases-refused"
    SUM_WAITING = "sum-waiting"
    SUM_SPOILED = "sum-spoiled"
    SUMS_LOST = "sums-lost"
    DRIFT = "drift"
    RELEASE_IMPLAUSIBLE = "release-implausible"


class ServerFile(OwnFile):
    """Paths start from the file's own folder. `validation` names labelled records that are public."""

    study: Path
    folder: Path
    listen: Annotated[str, AfterValidator(tidy_address)]
    certificate: Path
    key: Path
    validation: Path | None = None
    metrics: Annotated[str, AfterValidator(tidy_address)] | None = None
    classifier: ClassifierSettings = ClassifierSettings()
    half_life: HalfLife = None
    keep_models: int = Field(default=12, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"
    poll: Annotated[Seconds, Field(ge=0.05, le=3600)] | None = None
    grace: Annotated[Seconds, Field(ge=0)] | None = None
    lost_after: Annotated[Seconds, Field(gt=0)] | None = None


@dataclass(frozen=True)
class ServerConfig:
    path: Path
    settings: ServerFile
    study: StudyFile

    def file(self, given: Path) -> Path:
        return beside(self.path, given)

    @property
    def folder(self) -> Path:
        return self.file(self.settings.folder)

    @property
    def releases(self) -> Path:
        return self.folder / "releases"

    @property
    def poll(self) -> float:
        return self.settings.poll or min(30.0, max(0.5, self.study.period.shortest / 10))

    @property
    def grace(self) -> float:
        """How long the first site that is ready for a secure sum waits for the others."""
        given = self.settings.grace
        return min(self.study.period.shortest / 4, 24 * 3600.0) if given is None else given

    @property
    def lost_after(self) -> float:
        """How long a step of a sum waits for a member. It outlasts the time that a site is off the line."""
        return self.settings.lost_after or min(max(self.study.period.shortest, 120.0), 7 * 86400.0)

    def key_path(self, site: str) -> Path:
        return self.folder / "keys" / f"{site}.pub"

    def admitted(self, warn: Callable[[str], None]) -> dict[bytes, str]:
        """The site behind each listed key. A key that is listed under two names counts for neither."""
        names: dict[bytes, list[str]] = {}
        for path in sorted((self.folder / "keys").glob("*.pub")):
            try:
                names.setdefault(on_the_wire(load_public_key(path)), []).append(path.stem)
            except InputError as error:
                warn(str(error))
        for sites in names.values():
            if len(sites) > 1:
                warn(f"{' and '.join(sites)} have the same key, and are refused. Remove one from keys/.")
        return {key: sites[0] for key, sites in names.items() if len(sites) == 1}


def load_config(path: Path) -> ServerConfig:
    """`path` is the server's file, or the folder that holds it."""
    path = path / FILE if path.is_dir() else path
    settings = load_settings(path, ServerFile)
    study = load_study(beside(path, settings.study))
    if study.aggregation:
        study = study.as_begun(State.load(beside(path, settings.folder)).terms)
    return ServerConfig(path, settings, study)


class State(Settings):
    """The model and the results were made with `training`, and without what `withdrawn` lists."""

    format: Literal[1] = 1
    terms: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    withdrawn: Withdrawn = Withdrawn()
    rounds: list[dict[str, Any]] = Field(default_factory=list)
    sites: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / STATE_FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValueError:
            raise InputError(
                f"{folder / STATE_FILE}: is damaged, or of a later format. Upgrade dpvger, or delete "
                "the file: the earlier scores are lost, and the resumptions of sites that have left."
            ) from None

    def save(self, folder: Path) -> None:
        write_atomically(folder / STATE_FILE, self.model_dump_json(indent=1).encode())
