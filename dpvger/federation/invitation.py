"""The two files of a set-up: the server's invitation to every site, and each site's public keys in return."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Base64Bytes

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.files import MAX_HEADER_BYTES
from dpvger.base.scaffolding import tidy_address
from dpvger.base.settings import Name, Settings
from dpvger.errors import InputError
from dpvger.summing.roster import PublicKey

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
    """The address that sites dial, and the bytes of the server's certificate and study file."""

    server: Annotated[str, AfterValidator(tidy_address)]
    certificate: Base64Bytes
    study: Base64Bytes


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
