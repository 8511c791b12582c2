"""CSV and TSV, plain or compressed.

The header alone settles the delimiter, and each byte its own encoding, so no row changes how another reads.
"""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from dpvger.base import stopping
from dpvger.data import limits
from dpvger.data.chunks import Chunk, Request
from dpvger.data.tables.header import (
    HEAD_ROWS,
    Row,
    RowNamed,
    Spanning,
    TableHeader,
    best_header,
    chunks_below,
)
from dpvger.errors import InputError
from dpvger.studies.spelling import OR_WINDOWS

DELIMITERS = (",", ";", "\t", "|")
MAX_LINES_IN_A_CELL = 1000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Line = tuple[int, str | None]


def read_delimited(path: Path, request: Request) -> Iterator[Chunk]:
    with closing(lines_of(path, request.schema.encoding)) as lines:
        head = list(islice(lines, HEAD_ROWS))
        delimiter, header = _layout(head, request)
        shape = len(header.names), header.line, request.schema.multiline
        rows = split_rows(chain(head, lines), delimiter, *shape)
        for chunk in chunks_below(header, rows, str(path), request):
            chunk.usual_decimal = "," if delimiter == ";" else "."
            yield chunk


def _layout(head: list[Line], request: Request) -> tuple[str, TableHeader]:
    names, pinned = request.schema.header, request.schema.delimiter
    options = [
        (mark, best_header(split_rows(head, mark), request))
        for mark in sorted(DELIMITERS, key=lambda mark: mark != pinned)
    ]
    # The earlier line wins, as a record's note may list the columns with another delimiter.
    delimiter, header = max(options, key=lambda option: (option[1].score(request), -option[1].line))
    if names is None:
        return delimiter, header

    def fitting(mark: str) -> list[int]:
        return [line for line, cells in split_rows(head, mark) if len(cells or ()) >= max(2, len(names) - 1)]

    # Decimal commas can make a comma fit by chance, so it loses ties.
    marks: list[str] = [pinned] if pinned else list(reversed(DELIMITERS))
    mark = max(marks, key=lambda mark: len(fitting(mark)))
    in_a_record = mark != delimiter and any(line <= header.line for line in fitting(mark))
    if header.score(request) == len(request.columns) and not in_a_record:
        return delimiter, header
    return mark, TableHeader(0, names)


def lines_of(path: Path, encoding: str | None) -> Generator[Line, None, None]:
    """Each line with its number; None in place of one that is too long."""
    start = _measured(path)
    with (
        limits.open_unpacked(path) as raw,
        io.TextIOWrapper(raw, _encoding(start, encoding), OR_WINDOWS) as file,
    ):
        for number in count(1):
            line = file.readline(limits.MAX_LINE)
            if not line:
                return
            whole = len(line) < limits.MAX_LINE or line.endswith("\n")
            while not whole and line and not line.endswith("\n"):
                line = file.readline(limits.MAX_LINE)
            yield number, line if whole else None


def _measured(path: Path) -> bytes:
    """The file's first bytes, after a quick pass that refuses a damaged or oversized file."""
    limits.check_size(path, path.stat().st_size, "text")
    size = feeds = returns = 0
    with limits.decoding(path, "a text file"), path.open("rb") as raw:
        file = limits.unpacking(raw, limits.first_bytes(path, 10))
        start = block = file.read(1 << 22)
        while block:
            stopping.check()
            codes = np.frombuffer(block, np.uint8)
            size += len(block)
            feeds += int(np.count_nonzero(codes == ord("\n")))
            returns += int(np.count_nonzero(codes == ord("\r")))
            limits.check_size(path, size, "text", packed=raw.tell())
            limits.check_rows(path, max(feeds, returns) - 1)
            block = file.read(1 << 22)
    if not start.strip(b" \t\r\n" + codecs.BOM_UTF8):
        raise InputError(f"{path}: is empty. Export it again.")
    return bytes(start[:4])


def _encoding(start: bytes, pinned: str | None) -> str:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if pinned and codecs.lookup(pinned).name not in ("utf-16", "utf-32"):
        return pinned
    return "utf-16-le" if start[1::2] == b"\0\0" else "utf-16-be" if start[::2] == b"\0\0" else "utf-8"


def split_rows(
    lines: Iterable[Line], delimiter: str, width: int = 0, below: int = 0, multiline: bool | None = None
) -> Iterator[Row]:
    """Rows as RFC 4180 has them, except that a stray quote spoils its own line only.

    Past line `below`, a quoted cell spans lines only if that gives a row of about `width` cells. It then
    does so whatever those lines look like: read apart, one patient's note could become many records.
    With `multiline` false, it never does.
    """
    source, returned = iter(lines), deque[Line]()
    header_is_quoted = False

    def pull() -> Line | None:
        return returned.popleft() if returned else next(source, None)

    def continued(first: str, taken: list[Line], most: int) -> Iterator[str]:
        yield first
        while len(taken) < most and (line := pull()):
            taken.append(line)
            yield line[1] or "\n"

    for number, text in iter(pull, None):
        if text is None or '"' not in text:
            yield number, None if text is None else text.rstrip("\n").split(delimiter)
            continue
        taken: list[Line] = []
        alone = multiline is False and bool(width) and number > below
        cells = _parsed(continued(text, taken, 0 if alone else MAX_LINES_IN_A_CELL), delimiter, strict=True)
        if number <= below:
            header_is_quoted = text.startswith('"')
        elif header_is_quoted and cells and len(cells) == width + 1 and _named_by_r(text, delimiter):
            cells = RowNamed(cells[1:])
        suspect = bool(taken and width and number > below)
        if (cells is None and (taken or alone)) or (cells and suspect and not _about(cells, width)):
            returned.extendleft(reversed(taken))
            cells = [cell.strip('" ') for cell in text.rstrip("\n").split(delimiter)]
        elif cells and suspect and not multiline and text.count(delimiter) + 1 >= width:
            swallowed = [at for at, line in taken if line and line.count(delimiter) + 1 >= width]
            cells = Spanning(cells, swallowed) if swallowed else cells
        yield number, cells or _parsed([text.rstrip("\n")], delimiter, strict=False)


def _named_by_r(line: str, delimiter: str) -> bool:
    """R quotes a row's name, and no number. A writer that quotes all cells may end rows with a delimiter."""
    bare = re.sub(r'"[^"]*"', "", line).strip(f"{delimiter}\n")
    ends_open = line.rstrip("\n").endswith(delimiter)
    return bool(re.match(r'"\d+"' if ends_open else '"', line) and (bare or not ends_open))


def _about(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _parsed(lines: Iterable[str], delimiter: str, strict: bool) -> list[str] | None:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict))
    except csv.Error:
        return None
