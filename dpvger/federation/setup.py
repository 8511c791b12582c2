"""What the set-up of sites and server shares: addresses, folders, and the one file that goes each way."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, Base64Bytes, Field

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.files import MAX_HEADER_BYTES
from dpvger.base.settings import Name, Settings
from dpvger.errors import InputError
from dpvger.secagg.messages import PublicKey
from dpvger.studies.encoder_settings import REFERENCE_FILE

HOST = r"\[[0-9a-fA-F:.]+\]|\w[\w-]{0,62}(?:\.\w[\w-]{0,62})*"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError, with a remedy, unless it is HOST:PORT."""
    found = re.fullmatch(rf"(?:https://)?({HOST}):(\d{{1,5}})/?", address.strip())
    if not found or not 1 <= int(found[2]) <= 65535:
        raise ValueError(f"{address!r:.80} is no address. Write HOST:PORT, as in server.example.org:9092.")
    return found[1], int(found[2])


def tidy_address(address: str) -> str:
    return "{}:{}".format(*split_address(address))


def new_folder(folder: Path, allowed: Iterable[Path] = ()) -> None:
    """Makes a folder for its owner alone. It may exist, if it holds none but the `allowed` files."""
    allowed = [*allowed, *folder.glob(REFERENCE_FILE.format("*"))]
    given = {path.resolve() for path in allowed} | {folder.resolve() / "lost+found"}
    if folder.exists() and (folder.is_file() or any(p.resolve() not in given for p in folder.iterdir())):
        raise InputError(f"{folder}: is in use. Choose a new or empty folder; nothing is overwritten.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"{folder}: cannot be created ({error.strerror}). Choose another folder.") from None


def write_yaml(path: Path, settings: dict[str, Any], comment: str) -> None:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
    if text.startswith("{"):
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    write_atomically(path, f"# {comment}\n{text}".encode(), 0o644)


def check_owner(folder: Path) -> None:
    """Files that root writes into a service's folder would be closed to the service."""
    if not folder.is_dir():
        raise InputError(f"{folder}: does not exist. Check the key `folder`.")
    if (owner := folder.stat().st_uid) != os.geteuid():
        raise InputError(f"{folder}: belongs to another user. Run this as that user: sudo -u '#{owner}' ...")


INVITATION = "invitation.json"
KEYS_SUFFIX = ".keys.json"


class _SetUpFile(Settings):
    format: Literal[1] = 1

    @classmethod
    def load(cls, path: Path) -> Self:
        """No error quotes the file, which could be a private key that was sent by mistake."""
        data = read_limited(path, MAX_HEADER_BYTES)
        try:
            return cls.model_validate(json.loads(data))
        except (ValueError, RecursionError):
            wanted = f"the server's {INVITATION}" if cls is Invitation else f"a site's NAME{KEYS_SUFFIX}"
            raise InputError(f"{path}: is not {wanted}, or is damaged. Ask for that file.") from None

    def save(self, path: Path) -> Path:
        write_atomically(path, self.model_dump_json(indent=1).encode(), 0o644)
        return path


class Invitation(_SetUpFile):
    """The address that sites dial, and the bytes of the server's certificate, study and reference file."""

    server: Annotated[str, AfterValidator(tidy_address)]
    certificate: Base64Bytes
    study: Base64Bytes
    reference: Base64Bytes = Field(default=b"", exclude_if=lambda given: not given)


class SiteKeys(_SetUpFile):
    """The key that a site signs with, in OpenSSH format, and its key for the secure sum if it takes part."""

    study: Name
    site: Name
    signing: str
    summing: PublicKey | None = None


def sum_keys(folder: Path) -> dict[str, str]:
    """Of the sites that a server's `keys` folder admits. Only the sites' own fingerprints vouch for them."""
    found = {}
    for path in sorted(folder.glob("*.pub")):
        with suppress(InputError):  # A site that was admitted by its signing key alone has no such file.
            found[path.stem] = SiteKeys.load(path.with_name(f"{path.stem}{KEYS_SUFFIX}")).summing
    return {site: key for site, key in found.items() if key}
