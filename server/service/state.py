"""state.json: the study of a real server's folder, its scores so far, and how its sites stand."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from dpvger.base.disk import write_atomically
from dpvger.base.settings import Settings
from dpvger.errors import InputError
from server.core.withdrawn import Withdrawn

FILE = "state.json"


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
            return cls.model_validate_json((folder / FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValueError:
            raise InputError(
                f"{folder / FILE}: is damaged, or of a later format. Upgrade dpvger, or delete the file: "
                "the scores of earlier rounds are lost, and the resumptions of sites that have left."
            ) from None

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILE, self.model_dump_json(indent=1).encode())
