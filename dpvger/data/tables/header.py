"""Finds a table's header and the wanted columns in it, and judges each row below it by itself."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import islice, zip_longest
from operator import getitem, itemgetter

import numpy as np

from dpvger.data.cells import CHUNK_ROWS, UNKNOWN, Chunk, Coded, Request, cell_reader, numbering, outcome_test
from dpvger.errors import InputError, NoColumn, NoHeader
from dpvger.studies.numbers import NOT_A_NUMBER
from dpvger.studies.spelling import name_key, tidy

HEAD_ROWS = 100
CHUNK_CHARACTERS = 32 << 20
TOO_MANY_CELLS = "more cells than the header; put quotes around text that holds the delimiter"
ROW_NAMES = "a cell more than the header, perhaps R's row names; export with row.names = FALSE"
ROW_NAME_CUT = "a first cell that has no header, as R's row names have, was left out"
TOO_FEW_CELLS = "fewer cells than the header; the last ones were read as missing"
EXTRA_CELL = "an empty cell more than the header has; the columns may have shifted"
SHIFTED_ID = "not as many cells as the header, so the id's cell is uncertain; make the two agree"
OPEN_QUOTE = (
    "a quote that does not close within its row, so the lines after it were read as rows of their own; if "
    "it is a stray one, remove it or set data.multiline to false, and if they are one note, to true"
)
EMPTY = "a row of empty cells"
TOO_LONG = "the line is too long"
_DROPPING = (TOO_LONG, TOO_MANY_CELLS, SHIFTED_ID, ROW_NAMES)

Row = tuple[int, list[str] | None]
"""A line's number from 1, and its cells; None if it is too long to read."""


class Unclosed(list[str]):
    """A line that was read by itself, though it leaves a quote open."""


class RowNamed(list[str]):
    """A row as R's write.table has it, less the name that came first."""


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
        header = TableHeader(line, cells or ())
        both = TableHeader(line, _stacked(above, cells or [], request))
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


class Layout:
    """Where the wanted cells are in the rows below a header, and what a row's own cells say about it.

    `word` is "row" for a workbook, which keeps cells in their columns, so that a row's length says nothing.
    """

    def __init__(self, header: TableHeader, source: str, request: Request, decimal: str, word: str) -> None:
        schema, labelled = request.schema, request.labelled
        self.header, self.decimal, self._word, self._labelled = header, decimal, word, labelled
        self.positions = at = header.positions(source, request)
        self.width = max(index + 1 for index, name in enumerate(header.names) if name.strip())
        self._has_ids = labelled and bool(schema.identifier)
        self._id_may_shift = labelled and at.get(schema.identifier or "", 0) > 0
        self._label_at = at.get(("", *schema.targets)[-1], -1) if labelled else -1
        self._is_label = outcome_test(schema, decimal)
        # Rows to predict that have no header may leave their outcome's cells out.
        spare = () if header.line or labelled else schema.targets
        self._absent_label = sorted(place for name in spare for place in header.matches(name)[:1])
        self._used = [at[name] for name in (request.columns if labelled else schema.columns) if name in at]
        self._readers = {
            at[name]: cell_reader(it, schema, decimal) for name, it in schema.columns.items() if name in at
        }

    def chunks(self, rows: Iterable[Row]) -> Iterator[Chunk]:
        rest, empty, unclosed = iter(rows), list[str](), list[str]()
        while (chunk := self._chunk(rest, empty, unclosed)).size:
            yield chunk
        yield replace(chunk, skipped={EMPTY: empty}, noted={OPEN_QUOTE: unclosed})

    def _chunk(self, rows: Iterator[Row], empty: list[str], unclosed: list[str]) -> Chunk:
        """The next rows. A text is kept once for each column: millions of copies would be slow to visit."""
        pick, texts = itemgetter(*self.positions.values(), 0), [numbering() for _ in self.positions]
        lines, faults, places, characters = list[int](), list[str](), list[int](), 0
        for line, cells in rows:
            if isinstance(cells, Unclosed):
                unclosed.append(f"line {line}")
            if line <= self.header.line:
                continue
            text = "".join(cells or ())
            if cells is not None and not text.strip(" \t\xa0\0\x1a"):
                # Only predictions must line up with their input.
                empty += [f"{self._word} {line}"] if len(cells) > 1 and not self._labelled else []
                continue
            lines.append(line)
            faults.append(self._fault(cells))
            places += map(getitem, texts, pick(self._filled(cells or [])))
            characters += len(text)
            if len(lines) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
                break
        columns = np.fromiter(places, np.int32, len(places)).reshape(len(lines), len(texts)).T.copy()
        causes = np.array(faults, object)
        return Chunk(
            len(lines),
            lambda row: f"{self._word} {lines[row]}",
            dict(zip(self.positions, map(Coded, map(list, texts), columns), strict=True)),
            faults={cause: causes == cause for cause in _DROPPING},
            remarks={cause: causes == cause for cause in (TOO_FEW_CELLS, EXTRA_CELL, ROW_NAME_CUT)},
            usual_decimal=self.decimal,
        )

    def is_row(self, cells: list[str]) -> bool:
        """Whether one line's cells could be a record. It takes a known label, or values that can be read."""
        if self._fault(cells) in _DROPPING:
            return False
        whole = len(cells) + len(self._absent_label) >= self.width
        if self._label_at < 0:
            return whole and self._is_legible(cells)
        return self._is_label(self._filled(cells)[self._label_at]) and (whole or self._is_legible(cells))

    def is_one_row(self, joined: list[str], lines: list[list[str]], paired: bool) -> bool:
        """Whether a quote may make `joined` of these lines, of which none is a row but perhaps an end.

        A note's first or last line can pass for a row by chance. It stands apart only if the other lines
        have the delimiters of a second row, and the joined row would not give the same record. If the last
        line's quotes are `paired`, it is no note's end.
        """
        first, last = lines[0], lines[-1]

        def stands_apart(cells: list[str], others: list[list[str]]) -> bool:
            own, both = self._filled(cells), self._filled(joined)
            room = sum(len(each) - 1 for each in others) >= self.width - 1
            return room and (
                self._fault(joined) in _DROPPING or any(own[at] != both[at] for at in self._used)
            )

        if self.is_row(last):
            return not (paired or self.is_row(first) or stands_apart(last, lines[:-1]))
        whole = len(first) >= self.width
        return not (
            whole and stands_apart(first, lines[1:]) and self.is_row(first) and self._is_legible(first)
        )

    def _is_legible(self, cells: list[str]) -> bool:
        meanings = [read(self._filled(cells)[at]) for at, read in self._readers.items()]
        remarks = {remark for _, made in meanings for remark in made}
        return not remarks & {UNKNOWN, NOT_A_NUMBER} and not all(math.isnan(value) for value, _ in meanings)

    def _filled(self, cells: list[str]) -> list[str]:
        if len(cells) >= self.width:
            return cells
        for at in self._absent_label if len(cells) + len(self._absent_label) == self.width else ():
            cells = [*cells[:at], "", *cells[at:]]
        return [*cells, *[""] * (self.width - len(cells))]

    def _fault(self, cells: list[str] | None) -> str:
        """Another cell taken for the id would let one patient count twice, so such a row is not mended."""
        most = len(self.header.names)
        if cells is None:
            return TOO_LONG
        if isinstance(cells, RowNamed):
            return ROW_NAMES if self._has_ids else ROW_NAME_CUT
        if self._word == "row" or self.width - len(self._absent_label) <= len(cells) <= most:
            return ""
        numbered = len(cells) == most + 1 and cells[0].strip('" ').isdigit()
        if numbered and self._label_at >= 0 and self._is_label(cells[self._label_at + 1]):
            return ROW_NAMES
        if "".join(cells[most:]).strip():
            return TOO_MANY_CELLS
        return SHIFTED_ID if self._id_may_shift else TOO_FEW_CELLS if len(cells) < most else EXTRA_CELL
