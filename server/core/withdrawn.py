"""Tombstones: what the server has dropped, and must not take again. Only its operator writes them."""

import json
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from dpvger.base.disk import write_atomically
from dpvger.base.settings import Settings
from dpvger.errors import InputError
from dpvger.secagg.messages import Roster

FILE = "withdrawn.json"
_NAME = re.compile(r"(.+)-(\d+)\.safetensors(\.refused)?")


def shelved(folder: Path) -> list[tuple[str, int, Path]]:
    """The site and round of each release file by its name, those set aside included."""
    names = ((_NAME.fullmatch(path.name), path) for path in folder.glob("*.safetensors*"))
    return sorted((name[1], int(name[2]), path) for name, path in names if name)


def is_sum(name: str) -> bool:
    """Whether a file's name, in the place of its site, is that of a secure sum."""
    return bool(re.fullmatch(r"sum-[0-9a-f]{16}", name))


class Withdrawn(Settings):
    """`sites` may send nothing. `releases` keeps each SHA-256, so that a rollback is still noticed.

    A withdrawn sum is among `sites`, by its name, and its shares are among their members' `releases`.
    """

    format: Literal[1] = 1
    sites: tuple[str, ...] = ()
    releases: dict[str, dict[int, str]] = Field(default_factory=dict)

    @classmethod
    def load(cls, library: Path) -> Self:
        try:
            return cls.model_validate(json.loads((library / FILE).read_bytes()))
        except FileNotFoundError:
            return cls()
        except ValueError:
            raise InputError(
                f"{library / FILE}: is damaged, or of a later format. Restore it: without it, withdrawn "
                "releases would come back."
            ) from None

    def save(self, library: Path) -> None:
        write_atomically(library / FILE, self.model_dump_json(indent=1).encode())

    def covers(self, site: str, round: int) -> bool:
        return site in self.sites or round in self.releases.get(site, ())

    def bars(self, roster: Roster) -> bool:
        """Whether its sum can never enter the library."""
        return not {roster.name, *roster.members}.isdisjoint(self.sites)
