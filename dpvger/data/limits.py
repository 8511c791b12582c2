"""How much input is taken, and how files are opened. docs/reference/data.md states these limits."""

import bz2
import gzip
import lzma
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dpvger.errors import InputError

# Per kind of file: the most that it may unpack to, and the size above which MAX_RATIO holds too.
SIZES = {"text": (4 << 30, 128 << 20), "binary": (4 << 30, 512 << 20), "workbook": (1 << 30, 16 << 20)}
MAX_RECORD_BYTES = 2 << 30
MAX_IMAGE_BYTES = 256 << 20
MAX_ROWS = 10_000_000
MAX_SIDE = 8192
MAX_LINE = 1 << 20
MAX_RATIO = 200

GZIP = b"\x1f\x8b"
ZIP = b"PK\x03\x04"


def first_bytes(path: Path, size: int = 8) -> bytes:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is not an ordinary file. Save the data to a file first.")
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, unpacking(file, first_bytes(path, 10)) as stream:
        yield stream


def unpacking(file: IO[bytes], start: bytes) -> Any:
    """The contents of a gzip, bzip2, xz, Zstandard or one-file zip that begins with `start`; else `file`."""
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.input_stream(file, "zstd")
    if start.startswith(ZIP):
        archive = zipfile.ZipFile(file)
        return archive.open(members_of(archive)[0])
    packers: dict[bytes, Any] = {GZIP: gzip.open, rb"BZh\d1AY&SY": bz2.open, b"\xfd7zXZ": lzma.open}
    return next((opener(file) for mark, opener in packers.items() if re.match(mark, start)), file)


def members_of(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.[^/]|__MACOSX)", name)]


def check_size(path: Path, unpacked: int, kind: str = "binary", packed: int | None = None) -> None:
    """`packed` is how much of the file has given `unpacked` so far; by default, all of it."""
    limit, large = SIZES[kind]
    if unpacked > limit:
        raise InputError(f"{path}: holds more than the limit of {limit >> 20:,} MiB, unpacked. Split it.")
    if unpacked > max(large, MAX_RATIO * (packed or path.stat().st_size)):
        raise InputError(
            f"{path}: unpacks to over {MAX_RATIO} times its size, the limit for a large file, as a "
            "decompression bomb does. If you trust it, save it without compression."
        )


def check_rows(source: Path | str, rows: int, bytes_per_row: int = 0) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source}: has more than the limit of {MAX_ROWS:,} rows. Split it.")
    if rows * bytes_per_row > MAX_RECORD_BYTES:
        raise InputError(
            f"{source}: its records would take more than the limit of {MAX_RECORD_BYTES >> 20:,} MiB. "
            "Split it, or choose a smaller `data.image` or fewer columns."
        )


def check_archive(path: Path, kind: str = "binary") -> None:
    """zipfile never unpacks more than a member declares, so the declared sizes can be trusted."""
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()), kind)


@contextmanager
def decoding(path: Path, kind: str) -> Iterator[None]:
    """Replaces a library's errors and drops its warnings, since both may quote the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise InputError(f"{path}: needs {package} to be read. Run: pip install {package}") from None
    except Exception:
        raise InputError(f"{path}: is damaged, cut short, or not {kind}. Export it again.") from None
