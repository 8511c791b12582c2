"""Finds a table's header, and the wanted columns in it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice, zip_longest
from operator import itemgetter

import numpy as np

from dpvger.data.chunks import CHUNK_ROWS, Chunk, Request, nothing_but
from dpvger.errors import InputError
from dpvger.studies.spelling import Lookup, name_key, tidy

HEAD_ROWS = 100
CHUNK_CHARACTERS = 32 << 20
TOO_MANY_CELLS = "more cells than the header; put quotes around text that holds the delimiter"
ROW_NAMES = "a cell more than the header, perhaps R's row names; export with row.names = FALSE"
ROW_NAME_CUT = "a first cell that has no header, as R's row names have, was left out"
TOO_FEW_CELLS = "fewer cells than the header; the last ones were read as missing"
EXTRA_CELL = "an empty cell more than the header has; the columns may have shifted"
SHIFTED_ID = "not as many cells as the header, so the id's cell is uncertain; make the two agree"
SWALLOWED = (
    "a line inside a quoted cell that looks like a row; if the quote is a stray one, remove it or set "
    "data.multiline to false, and else to true"
)
MIXED = "a quoted cell ends on what looks like another row, so later cells may be another patient's"
EMPTY = "a row of empty cells"
TOO_LONG = "the line is too long"

Row = tuple[int, list[str] | None]
"""A line's number from 1, and its cells; None if it is too long to read."""


class Spanning(list[str]):
    """A row of several lines that could be rows of their own. `swallowed` numbers those after the first."""

    def __init__(self, cells: list[str], swallowed: list[int]) -> None:
        super().__init__(cells)
        self.swallowed = swallowed


class RowNamed(list[str]):
    """A row as R's write.table has it, less the name that came first."""


class NoColumn(InputError):
    """A file that lacks a wanted column."""


class NoHeader(NoColumn):
    """A file that has none of the wanted columns."""


@dataclass(frozen=True)
class TableHeader:
    """`line` is 0 where the names do not come from a line of the file."""

    line: int
    names: Sequence[str]

    def matches(self, name: str) -> list[int]:
        """The closest spelling wins, so a file may have both `K` and `k`."""
        for key in (tidy, lambda text: tidy(text).casefold(), lambda text: (_loose(text), _signs(text))):
            wanted = key(name)
            if found := [index for index, cell in enumerate(self.names) if key(cell) == wanted]:
                return found
        alike = [index for index, cell in enumerate(self.names) if _loose(cell) == _loose(name)]
        return [index for index in alike if not (_signs(name) and _signs(self.names[index]))]

    def score(self, request: Request) -> int:
        keys = set(map(name_key, self.names))
        return sum(name_key(name) in keys for name in request.columns)

    def positions(self, source: str, request: Request) -> dict[str, int]:
        found = {name: self.matches(name) for name in (*request.columns, *request.optional, *request.known)}
        if absent := [name for name in request.columns if not found[name]]:
            raise self._lacking(source, absent, len(absent) < len(request.columns))
        taken: dict[int, str] = {}
        for name in request.columns:
            if len(found[name]) > 1:
                raise InputError(f"{source}: has two columns named {name!r}. Rename or remove one.")
            if name in request.schema.columns and taken.setdefault(found[name][0], name) != name:
                raise self._lacking(source, [name], True)
        return {name: indices[0] for name, indices in found.items() if indices}

    def _lacking(self, source: str, absent: list[str], is_header: bool) -> InputError:
        problem = f"{source}: has no column {', '.join(map(repr, absent[:12]))}"
        problem += f" and {len(absent) - 12} more." if len(absent) > 12 else "."
        if not is_header:
            return NoHeader(f"{problem} If the file has no header, list its columns under `data.header`.")
        # Only a line known to be a header is quoted: any other may be a patient's.
        close = get_close_matches(absent[0], [tidy(name) for name in self.names], n=1, cutoff=0.75)
        hint = f"Is it {close[0]!r}? " if close else ""
        return NoColumn(f"{problem} {hint}Correct the header, or the study.")


def _loose(name: str) -> tuple[str, list[tuple[bool, str]]]:
    """Keeps numbers apart: q1_12 is not q11_2, and REDCap's sym____1, for choice -1, is not sym___1."""
    numbers = re.findall(r"(____|(?<![^\W_])-)?(\d+)", tidy(name))
    return name_key(name), [(bool(minus), digits) for minus, digits in numbers]


def _signs(name: str) -> list[str]:
    """What tells NEUT% from NEUT#, and CD4+ from CD4-."""
    return re.findall(r"[%#+<>]|-$", tidy(name))


def best_header(rows: Iterable[Row], request: Request) -> TableHeader:
    """The first row, or pair of rows, that names all the wanted columns, or else the row that names most."""
    best, most, above = TableHeader(0, ()), 0, list[str]()
    for line, cells in islice(rows, HEAD_ROWS):
        header, both = (
            TableHeader(line, cells or ()),
            TableHeader(line, _stacked(above, cells or [], request)),
        )
        if whole := [it for it in (header, both) if it.score(request) == len(request.columns)]:
            return whole[0]
        if (score := header.score(request)) > most:
            best, most = header, score
        above = cells or []
    return best


def _stacked(above: list[str], below: list[str], request: Request) -> list[str]:
    """A header of two rows: each column's lower name, with its group's before it if the study has it so."""
    names, group, wanted = [], "", set(map(name_key, request.columns))
    for upper, lower in zip_longest(above, below, fillvalue=""):
        group = upper.strip() or group
        name = f"{group} {lower}" if name_key(group + lower) in wanted else lower
        names.append(name if lower.strip() else upper)
    return names


def chunks_below(
    header: TableHeader, rows: Iterable[Row], source: str, request: Request, ragged: bool = False
) -> Iterator[Chunk]:
    """`ragged` formats keep cells in their columns, so a row's length says nothing about it."""
    positions = header.positions(source, request)
    width = max(index + 1 for index, name in enumerate(header.names) if name.strip())
    pick, blank = itemgetter(*positions.values(), 0), [""] * width
    absent_label = _absent_label(header, request)
    id_may_shift = request.labelled and positions.get(request.schema.identifier or "", 0) > 0
    word = "row" if ragged else "line"
    found: list[tuple[int, str, tuple[str, ...]]] = []
    empty, swallowed, characters = list[str](), list[str](), 0
    label_at = positions.get(request.schema.label or "", -1) if request.labelled else -1
    labels = Lookup(request.schema.labels.values() if label_at >= 0 else ())
    for line, cells in rows:
        text = "".join(cells or ())
        if line <= header.line:
            continue
        if cells is not None and not text.strip(" \t\xa0\0\x1a"):
            # Only predictions must line up with their input.
            empty += [f"{word} {line}"] if len(cells) > 1 and not request.labelled else []
            continue
        if cells is not None and len(cells) == width - 1 and absent_label is not None:
            cells.insert(absent_label, "")
        fault = "" if ragged else _fault(cells, width, len(header.names), id_may_shift)
        if fault and cells and len(cells) == len(header.names) + 1 and cells[0].strip('" ').isdigit():
            fault = ROW_NAMES if cells[label_at + 1] in labels else fault
        if isinstance(cells, RowNamed):
            fault = ROW_NAMES if request.labelled and request.schema.identifier else ROW_NAME_CUT
        if isinstance(cells, Spanning):
            swallowed += [f"line {each}, in the quote that opens on line {line}" for each in cells.swallowed]
            fault = MIXED if "\n" in "".join(cells[: max(positions.values())]) else fault
        found.append(
            (line, fault, pick(cells if cells and len(cells) >= width else [*(cells or ()), *blank]))
        )
        characters += len(text)
        if len(found) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
            yield _chunk(found, list(positions), word)
            found, characters = [], 0
    yield _chunk(found, list(positions), word)
    yield nothing_but({EMPTY: empty, SWALLOWED: swallowed})


def _fault(cells: list[str] | None, least: int, most: int, id_may_shift: bool) -> str:
    """Another cell taken for the id would let one patient count twice, so such a row is not mended."""
    if cells is None:
        return TOO_LONG
    if least <= len(cells) <= most:
        return ""
    if "".join(cells[most:]).strip():
        return TOO_MANY_CELLS
    return SHIFTED_ID if id_may_shift else TOO_FEW_CELLS if len(cells) < least else EXTRA_CELL


def _absent_label(header: TableHeader, request: Request) -> int | None:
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
        faults={cause: faults == cause for cause in (TOO_LONG, TOO_MANY_CELLS, SHIFTED_ID, MIXED, ROW_NAMES)},
        remarks={cause: faults == cause for cause in (TOO_FEW_CELLS, EXTRA_CELL, ROW_NAME_CUT)},
    )
