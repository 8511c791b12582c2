"""Files that survive a crash, and folders that one process holds at a time."""

import codecs
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from dpvger.errors import InputError

PARTIAL = ".partial"
UNFINISHED = (".part", PARTIAL, ".tmp", ".filepart", ".crdownload", "~")  # How copying tools name their work.


def write_atomically(path: Path, data: bytes, mode: int = 0o666, durable: bool = True) -> None:
    """After a kill, and if `durable` a power cut, `path` holds what it held before or all of `data`."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the folder's new, renamed and deleted entries durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_partial_files(folder: Path) -> None:
    """Clears what a killed `write_atomically` left. Only the folder's sole writer may call this."""
    for path in folder.glob(f".*{PARTIAL}"):
        path.unlink(missing_ok=True)


def read_limited(path: Path, limit: int) -> bytes:
    """The file's bytes, unless there are more than `limit` of them."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read((size or limit) + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{path}: is over the limit of {limit >> 20} MiB. Check that it is the right file.")
    return data


def check_secret(path: Path) -> None:
    if path.stat().st_mode & 0o007:
        raise InputError(f"{path}: is open to every user of this machine. Run chmod 600 on it.")


@contextmanager
def exclusive(lock: Path, refusal: str, wait: float = 0) -> Iterator[None]:
    """Holds `lock` or raises `refusal`. The system frees the lock when its holder dies."""
    try:
        held = FileLock(lock).acquire(timeout=wait)
    except Timeout:
        raise InputError(refusal) from None
    with held:
        yield


def is_held(lock: Path) -> bool:
    """Takes a free lock for an instant, so whoever wants it for good should be ready to wait."""
    try:
        with FileLock(lock).acquire(timeout=0):
            return False
    except Timeout:
        return True


OR_WINDOWS = "dpvger-or-cp1252"
"""An error handler: bytes that are not UTF-8 read as Windows-1252, so no row sets the encoding of another."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(OR_WINDOWS, _as_windows)


def decoded(file: IO[bytes], start: bytes, pinned: str | None = None) -> IO[str]:
    """`file`, whose first bytes are `start`. A byte-order mark overrides the `pinned` encoding."""
    if pinned is None or codecs.lookup(pinned).name in ("utf-16", "utf-32"):
        pinned = (
            "utf-16-le" if start[1:4:2] == b"\0\0" else "utf-16-be" if start[:4:2] == b"\0\0" else "utf-8"
        )
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), pinned)
    return io.TextIOWrapper(file, encoding, OR_WINDOWS)
