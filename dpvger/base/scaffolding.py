"""What the set-up commands of sites and server share."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from dpvger.base.disk import write_atomically
from dpvger.errors import InputError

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


def beside(settings: Path, given: Path) -> Path:
    """A path in a settings file starts from that file's own folder."""
    return settings.parent / os.path.expanduser(given)
