"""CSV and TSV, plain or compressed.

The header alone settles the delimiter, and each byte its own encoding, so no row changes how another reads.
"""

import codecs
import csv
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from dpvger.base import stopping
from dpvger.base.disk import decoded
from dpvger.data import limits
from dpvger.data.cells import Chunk, Request
from dpvger.data.tables.header import HEAD_ROWS, Layout, Row, RowNamed, TableHeader, Unclosed, best_header
from dpvger.errors import InputError

DELIMITERS = (",", ";", "\t", "|")
MAX_LINES_IN_A_CELL = 1000

Line = tuple[int, str | None]


def read_delimited(path: Path, request: Request) -> Iterator[Chunk]:
    with closing(lines_of(path, request.schema.encoding)) as lines:
        head = list(islice(lines, HEAD_ROWS))
        delimiter, layout = _layout(head, str(path), request)
        below_title = chain(head[max(layout.header.line - 1, 0) :], lines)
        yield from layout.chunks(split_rows(below_title, delimiter, layout, request.schema.multiline))


def _layout(head: list[Line], source: str, request: Request) -> tuple[str, Layout]:
    def laid_out(mark: str, header: TableHeader) -> tuple[str, Layout]:
        return mark, Layout(header, source, request, "," if mark == ";" else ".", "line")

    names, pinned = request.schema.header, request.schema.delimiter
    options = [
        (mark, best_header(split_rows(head, mark), request))
        for mark in sorted(DELIMITERS, key=lambda mark: mark != pinned)
    ]
    # The earlier line wins, as a record's note may list the columns with another delimiter.
    delimiter, header = max(options, key=lambda option: (option[1].score(request), -option[1].line))
    if names is None:
        return laid_out(delimiter, header)

    def fitting(mark: str) -> list[tuple[int, list[str]]]:
        rows = split_rows(head, mark)
        return [(line, cells) for line, cells in rows if cells and len(cells) >= max(2, len(names) - 1)]

    # Decimal commas can make a comma fit by chance, so it loses ties.
    marks: list[str] = [pinned] if pinned else list(reversed(DELIMITERS))
    mark = max(marks, key=lambda mark: len(fitting(mark)))
    # The file has a header after all, unless those names are in a record or below one.
    in_a_record = any(
        mark != delimiter or (line < header.line and laid_out(mark, TableHeader(0, names))[1].is_row(cells))
        for line, cells in fitting(mark)
        if line <= header.line
    )
    if header.score(request) == len(request.columns) and not in_a_record:
        return laid_out(delimiter, header)
    return laid_out(mark, TableHeader(0, names))


def lines_of(path: Path, encoding: str | None) -> Generator[Line, None, None]:
    """Each line with its number; None in place of one that is too long."""
    start = _measured(path)
    with limits.open_unpacked(path) as raw, decoded(raw, start, encoding) as file:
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


def split_rows(
    lines: Iterable[Line], delimiter: str, layout: Layout | None = None, multiline: bool | None = True
) -> Iterator[Row]:
    """Rows as RFC 4180 has them, except that a quote that does not close within its row spoils no other.

    With a `layout`, a quoted cell spans lines only if that gives a row of the header's length, and, unless
    `multiline` is true, takes in no line that is a row by itself. With `multiline` false, it never does.
    """
    source, returned = iter(lines), deque[Line]()
    guard, header_is_quoted = None if multiline else layout, False
    width, header_line = (len(layout.header.names), layout.header.line) if layout else (0, 0)

    def pull() -> Line | None:
        return returned.popleft() if returned else next(source, None)

    def alone(text: str | None) -> list[str]:
        return _line_alone(text or "", delimiter, width) or [""]

    def continued(first: str, taken: list[Line]) -> Iterator[str]:
        yield first
        while len(taken) < MAX_LINES_IN_A_CELL and (line := pull()):
            taken.append(line)
            yield line[1] or "\n"
            if guard and guard.is_row(alone(line[1])):  # Only reached if the quote is still open.
                return

    def spanning(first: str, cells: list[str]) -> list[str]:
        taken: list[Line] = []
        joined = _parsed(continued(first, taken), delimiter, strict=True)
        if joined and (not layout or _about(unnamed(first, joined), width)):
            apart = (alone(text) for _, text in taken)
            paired = (taken[-1][1] or "").count('"') % 2 == 0
            if not guard or guard.is_one_row(joined, [cells, *apart], paired):
                return joined
        returned.extendleft(reversed(taken))
        return cells

    def unnamed(text: str, cells: list[str]) -> list[str]:
        named = header_is_quoted and len(cells) == width + 1 and _named_by_r(text, delimiter)
        return RowNamed(cells[1:]) if named and not isinstance(cells, Unclosed) else cells

    for number, text in iter(pull, None):
        if text is None or '"' not in text:
            yield number, None if text is None else text.rstrip("\n").split(delimiter)
            continue
        cells = _line_alone(text, delimiter, width)
        if isinstance(cells, Unclosed):
            cells = list(cells) if multiline is False and number > header_line else spanning(text, cells)
        yield number, cells and unnamed(text, cells)
        header_is_quoted |= number == header_line and text.startswith('"')


def _line_alone(text: str, delimiter: str, width: int) -> list[str] | None:
    """A quote that is left open protects no delimiter, unless it opens in the last column."""
    cells = _parsed([text.rstrip("\n") + "\n"], delimiter, strict=False)
    if not cells or not cells[-1].endswith("\n"):
        return cells
    rest = cells[-1:] if len(cells) == width else cells[-1].split(delimiter)
    return Unclosed([*cells[:-1], *(cell.strip('" \n') for cell in rest)])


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
