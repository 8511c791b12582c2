"""From bytes to text, for tables and YAML alike."""

import codecs
import io
from typing import IO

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
