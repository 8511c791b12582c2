"""A site's own key for its shares, the other sites' that its operator has approved, and the server's."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from dpvger.base.disk import check_secret, read_limited, write_atomically
from dpvger.base.settings import Name, Settings
from dpvger.errors import InputError
from dpvger.release import MAX_MEMBERS
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import Hex, PublicKey
from dpvger.secagg.share import Participants, new_key, participants_digest

KEY_FILE = "sum.key"
SEAL_FILE = "seal.key"
PARTICIPANTS_FILE = "cohort.json"


class SumKey(Settings):
    """As sum.key it holds a site's private key. As sum.pub, which the other sites get, its public one."""

    format: Literal[1] = 1
    kind: Literal["private", "public"]
    study: Name
    site: Name
    key: Hex

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if self.kind == "public":
            TypeAdapter(PublicKey).validate_python(self.key)
        return self


class _ParticipantsFile(Settings):
    format: Literal[1] = 1
    sites: dict[Name, Hex] = Field(max_length=MAX_MEMBERS - 1)


def own_key(folder: Path, study: str, site: str, seed: int | None = None) -> str:
    """The site's private key, which is made on first use. The caller holds the folder."""
    return _private(folder / KEY_FILE, study, site, seed)


def sealing_keys(folder: Path) -> list[str]:
    """The server's, which is made on first use, and then any earlier ones that it keeps as seal-*.key."""
    paths = [folder / SEAL_FILE, *sorted(folder.glob("seal-*.key"))]
    return [_private(path, "any", "server") for path in paths]


def _private(path: Path, study: str, site: str, seed: int | None = None) -> str:
    if not path.exists():
        key = new_key() if seed is None else new_key(seed, site)
        write_key(path, SumKey(kind="private", study=study, site=site, key=key))
    check_secret(path)
    if (found := read_key(path)).kind != "private":  # Else all who hold it would know the site's key.
        raise InputError(f"{path}: holds a public key. Restore the private one, or delete it for a new one.")
    return found.key


def fingerprint(participants: Participants) -> str:
    """160 bits, so that whoever passes the keys round cannot find two sets that read alike."""
    digest = participants_digest(participants)
    return "-".join(digest[start : start + 5] for start in range(0, 40, 5))


def read_key(path: Path) -> SumKey:
    """No error quotes the file, which may be private."""
    data = read_limited(path, 1 << 20)
    try:
        return SumKey.model_validate(json.loads(data))
    except ValueError:
        raise InputError(f"{path}: is no key for the secure sum, or is damaged. Get a fresh copy.") from None


def write_key(path: Path, key: SumKey) -> None:
    write_atomically(path, key.model_dump_json(indent=1).encode(), 0o600 if key.kind == "private" else 0o644)


def approved(folder: Path) -> Participants:
    """The other sites. Until some are approved, a site adds all of the noise itself."""
    path = folder / PARTICIPANTS_FILE
    try:
        return _ParticipantsFile.model_validate_json(path.read_bytes()).sites
    except FileNotFoundError:
        return {}
    except ValueError:
        raise InputError(
            f"{path}: is damaged, or of a later format. Restore it, or delete it and approve the sites again."
        ) from None


def save_approved(folder: Path, sites: Participants) -> None:
    text = json.dumps(_ParticipantsFile(sites=dict(sorted(sites.items()))).model_dump(), indent=1)
    write_atomically(folder / PARTICIPANTS_FILE, text.encode(), 0o600)


def participants_of(folder: Path, site: str, key: str) -> Participants:
    """Raises InputError unless each site has a key of its own: else one party could count as several."""
    participants = {**approved(folder), site: public_of(key)}
    if len(set(participants.values())) < len(participants):
        raise InputError(f"{folder / PARTICIPANTS_FILE}: lists one key under two names. Remove one of them.")
    return participants
