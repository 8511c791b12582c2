"""Finds a table's header, and the wanted columns in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from operator import itemgetter

import numpy as np

from dpvger.data.readers.chunks import CHUNK_ROWS, Chunk, Request
from dpvger.data.spelling import name_key, tidy
from dpvger.errors import InputError

HEAD_ROWS = 100
CHUNK_CHARACTERS = 32 << 20
TOO_MANY_CELLS = "more cells than the header; put quotes around text that holds the delimiter"
TOO_FEW_CELLS = "fewer cells than the header; the last ones were read as missing"
TOO_LONG = "the line is too long"

Row = tuple[int, list[str] | None]
"""A line's number from 1, and its cells; None if it is too long to read."""


@dataclass(frozen=True)
class Header:
    """`line` is 0 where the names do not come from a line of the file."""

    line: int
    names: Sequence[str]

    def matches(self, name: str) -> list[int]:
        """The closest spelling wins, so a file may have both `K` and `k`."""
        for key in (tidy, lambda text: tidy(text).casefold(), name_key):
            wanted = key(name)
            if found := [index for index, cell in enumerate(self.names) if key(cell) == wanted]:
                return found
        return []

    def score(self, request: Request) -> int:
        keys = set(map(name_key, self.names))
        return sum(name_key(name) in keys for name in request.columns)

    def positions(self, source: str, request: Request) -> dict[str, int]:
        found = {name: self.matches(name) for name in (*request.columns, *request.optional)}
        if absent := [name for name in request.columns if not found[name]]:
            raise InputError(self._lacking(source, absent, len(absent) < len(request.columns)))
        taken: dict[int, str] = {}
        for name in request.columns:
            if len(found[name]) > 1:
                raise InputError(f"{source}: has two columns named {name!r}. Rename or remove one.")
            if name in request.schema.columns and taken.setdefault(found[name][0], name) != name:
                raise InputError(self._lacking(source, [name], True))
        return {name: indices[0] for name, indices in found.items() if indices}

    def _lacking(self, source: str, absent: list[str], is_header: bool) -> str:
        problem = f"{source}: has no column {', '.join(map(repr, absent[:12]))}"
        problem += f" and {len(absent) - 12} more." if len(absent) > 12 else "."
        if not is_header:
            return f"{problem} Check the file; if it has no header, list its columns under `data.header`."
        # Only a line known to be a header is quoted: any other may be a patient's.
        close = get_close_matches(absent[0], [tidy(name) for name in self.names], n=1, cutoff=0.75)
        return f"{problem} {f'Is it {close[0]!r}? ' if close else ''}Correct the header, or the study."


def best_header(rows: Iterable[Row], request: Request) -> Header:
    """The first row that names all the wanted columns, or else the one that names most."""
    best, most = Header(0, ()), 0
    for line, cells in islice(rows, HEAD_ROWS):
        header = Header(line, cells or ())
        if (score := header.score(request)) > most:
            best, most = header, score
        if most == len(request.columns):
            break
    return best


def chunks_below(
    header: Header, rows: Iterable[Row], source: str, request: Request, ragged: bool = False
) -> Iterator[Chunk]:
    """`ragged` formats keep cells in their columns, so a row's length says nothing about it."""
    positions = header.positions(source, request)
    width = max(index + 1 for index, name in enumerate(header.names) if name.strip())
    pick, blank = itemgetter(*positions.values(), 0), [""] * width
    absent_label = _absent_label(header, request)
    found: list[tuple[int, str, tuple[str, ...]]] = []
    characters = 0
    for line, cells in rows:
        if line <= header.line or (cells is not None and not (text := "".join(cells)).strip(" \t\xa0\0\x1a")):
            continue
        fault = ""
        if cells is None:
            fault, cells, text = TOO_LONG, blank, ""
        elif len(cells) == width - 1 and absent_label is not None:
            cells.insert(absent_label, "")
        elif len(cells) < width:
            fault, cells = "" if ragged else TOO_FEW_CELLS, cells + blank
        elif not ragged and "".join(cells[len(header.names) :]).strip():
            fault = TOO_MANY_CELLS
        found.append((line, fault, pick(cells)))
        characters += len(text)
        if len(found) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
            yield _chunk(found, list(positions), "row" if ragged else "line")
            found, characters = [], 0
    yield _chunk(found, list(positions), "row" if ragged else "line")


def _absent_label(header: Header, request: Request) -> int | None:
    """Rows to predict that have no header may leave their label's cell out."""
    if header.line or request.labelled or not request.schema.label:
        return None
    return next(iter(header.matches(request.schema.label)), None)


def _chunk(found: list[tuple[int, str, tuple[str, ...]]], names: list[str], word: str) -> Chunk:
    lines, faults = [row[0] for row in found], np.array([row[1] for row in found], object)
    return Chunk(
        len(found),
        lambda row: f"{word} {lines[row]}",
        {name: [row[2][index] for row in found] for index, name in enumerate(names)},
        faults={cause: faults == cause for cause in (TOO_LONG, TOO_MANY_CELLS)},
        remarks={TOO_FEW_CELLS: faults == TOO_FEW_CELLS},
    )
