"""Shows what a site would drop or change in a file, and drafts a scenario from a table's header."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import dropwhile, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from dpvger.base.console import say, show, show_table, working
from dpvger.base.plugins import Plugins
from dpvger.base.yaml_file import load_settings
from dpvger.data.cells import CLAMPED, OTHER, UNKNOWN
from dpvger.data.dates import date_readings
from dpvger.data.notes import (
    SUSPECT_SHARE,
    Reading,
    column_cause,
    lost_share,
    notes_on,
    rows_in_words,
    suspect_causes,
)
from dpvger.data.reading import read_records
from dpvger.data.source import Data, Source, find_source, has_test_part, study_of
from dpvger.data.tables import delimited, formats, workbook
from dpvger.data.tables.header import HEAD_ROWS, Row, TableHeader
from dpvger.errors import InputError, suggest
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.numbers import MISSING, NOT_A_NUMBER
from dpvger.studies.records import Records
from dpvger.studies.schema import Survival
from dpvger.studies.spelling import name_key, number_readings, tidy
from dpvger.studies.study import Study

MOST_IMAGES_ENCODED = 500
_REMEDY = "Correct the export or the study; to leave rows out on purpose, use data.keep or data.drop."
_COUNTED = {
    "Missing": (MISSING,),
    "Clamped": (CLAMPED,),
    "Unknown": (UNKNOWN, NOT_A_NUMBER),
    "As other": (OTHER,),
}


class Described(BaseModel):
    """What a scenario and a study.yaml have in common. Their other keys are checked where they are used."""

    plugins: Plugins = ()
    data: Data
    encoder: EncoderSettings
    sites: Any = None

    def sources(self) -> list[str]:
        sites = self.sites if isinstance(self.sites, list) else []
        own = [site.get("source") for site in sites if isinstance(site, dict)]
        return [str(source) for source in (self.data.source, *own) if source]


def check_files(
    settings: Path, files: Sequence[Path], overrides: Sequence[str] = (), refuse_losses: bool = False
) -> Data:
    """Raises InputError if a file cannot be read, or gives no record at all."""
    described = load_settings(settings, Described, overrides)
    data, sources = described.data, [Source(str(file), file) for file in files]
    sources = sources or [find_source(name, settings) for name in described.sources()]
    if not sources:
        raise InputError(f"{settings}: names no `data.source`. Add the file to check to the command.")
    study = study_of("check", data, described.encoder, settings, sources[0].path)
    parts = [(source, "train") for source in sources]
    if data.test and not files:
        parts.append((find_source(data.test, settings), "test"))
    else:
        parts += [(source, "test") for source in sources if has_test_part(source.path, study.data)]
    problems = []
    for source, part in parts:
        name = source.name + (" (test)" if part == "test" else "")
        extra = [column for column in (data.site_column, data.round_column) if column and part == "train"]
        with working(f"Reading {name}"):
            reading = read_records(source.path, study.data, part, () if files else extra)
        _show(name, reading, study)
        if not len(reading.records):
            problems.append(f"{name}: gives no usable record. Check the causes above.")
        elif causes := suspect_causes(reading):
            show(f"{name}: a site would call this export suspect: {'; '.join(causes)}.")
        if refuse_losses and len(reading.records) and (share := lost_share(reading)) >= SUSPECT_SHARE:
            problems.append(f"{name}: {share:.0%} of its rows are dropped, for the causes above. {_REMEDY}")
    show("These counts are exact, and so not private. Keep them at the site, and set no bound from them.")
    if problems:
        raise InputError(problems[0])
    return data


def _show(name: str, reading: Reading, study: Study) -> None:
    rows, records = len(reading.records), reading.records.first_per_id()
    show(f"{name}: {rows_in_words(rows + reading.dropped)} read, {reading.dropped:,} dropped.")
    for note in notes_on(reading, name):
        show(f"  {note.removeprefix(f'{name}: ')}")
    if rows > len(records):
        show(f"Keeping the first row of each {study.data.unit} leaves {len(records):,}.")
    if study.data.columns:
        show_table(["Column", *_COUNTED], (_column_row(each, reading) for each in study.data.columns))
    if study.data.image and rows:
        level = records.values.max() / np.iinfo(records.values.dtype).max
        show(f"The brightest pixel is at {level:.1%} of white. If that is low, set data.pixel_range.")
    title, counts = _outcomes(records, study)
    show_table([title, "Records"], ([name, f"{count:,}"] for name, count in counts.items()))
    show("" if study.encoder.kind in ("curves", "table") else f"\n{_clipped(records, study)}\n")


def _outcomes(records: Records, study: Study) -> tuple[str, dict[str, int]]:
    outcome, found = study.data.outcome, records.outcomes
    if outcome is None or found is None:
        counts = np.bincount(records.labels, minlength=len(study.labels))
        return "Label", dict(zip(study.labels, counts.tolist(), strict=True))
    if isinstance(outcome, Survival):
        events, whole = found[:, 1] > 0, found[:, 0] >= np.float32(outcome.horizon)
        rows = {
            "event": events,
            "censored earlier": ~events & ~whole,
            "no event by the horizon": ~events & whole,
        }
        return "Outcome", {name: int(each.sum()) for name, each in rows.items()}
    edges = (np.geomspace if outcome.scale else np.linspace)(outcome.min, outcome.max, 6)
    counts = np.bincount(edges[1:-1].searchsorted(found[:, 0], "right"), minlength=5)
    return outcome.column, {
        f"{a:.4g} to {b:.4g}": it for (a, b), it in zip(pairwise(edges), counts, strict=True)
    }


def _column_row(name: str, reading: Reading) -> list[str]:
    counts = (sum(reading.tally[column_cause(name, it)] for it in remarks) for remarks in _COUNTED.values())
    share = 1 / max(len(reading.records), 1)
    return [name, *(f"{count:,} ({count * share:.1%})" if count else "0" for count in counts)]


def _clipped(records: Records, study: Study) -> str:
    from dpvger.base.devices import CPU  # A draft needs no PyTorch.
    from dpvger.encoders.choice import encoder_of

    encoder, values = encoder_of(study), records.values
    if study.data.image:
        values = values[:: 1 + len(values) // MOST_IMAGES_ENCODED]
    parts = (values[start : start + 16384] for start in range(0, len(values), 16384))
    if study.encoder.kind != "vectors":  # That encoder would scale them down itself.
        parts = (encoder.encode(part, CPU).numpy() for part in parts)
    clipped = sum(int((np.sqrt(np.nansum(it**2, 1)) > encoder.bound * 1.0001).sum()) for it in parts)
    among = f", in a sample of {len(values)}" if len(values) < len(records) else ""
    share = clipped / max(len(values), 1)
    return f"Rows clipped: {share:.1%}{among} (longer than {encoder.bound:.3g} once encoded)."


_NO_HEADER = "no line looks like a header. Name one of its columns with --label"
_TEMPLATE = """\
# Fill in the blanks from public knowledge: a data dictionary, a protocol, what is physically possible.
# Never take a bound or a category from the records: this file is shared, and that would leak them.
name: {name}
data:
  source: {source}
{outcome}
  {patient}
  # order: COLUMN, the date or number that says which of a patient's rows is the first
  missing: [""]  # add codes such as "?"
  # Make each {{min: 18, max: 100, typical: 70}} or {{values: [F, M]}}. Add `scale: log` to a skewed number,
  # like a laboratory value, and `integer: true` to a whole one. Delete names, ids, free text, and
  # whatever is not yet known at the time of the prediction.
  columns:
{columns}
encoder: curves
privacy:
  epsilon:  # such as 1
  delta:  # such as 1e-6
rounds: 1
sites: 1
"""
_OUTCOMES = {
    ("label",): """\
  label: {label}
  labels: []  # its values, the outcome last: [home, readmitted]; or merged: {{alive: [2, 3], dead: [1]}}""",
    ("time", "event"): """\
  outcome:
    kind: survival
    time: {time}
    event: {event}  # 1 for the event, and 0 for a patient who was last seen without it
    horizon:  # the latest time of interest, in the unit of `time`
    # group: COLUMN, a category with a curve for each value""",
    ("number",): """\
  outcome:
    kind: number
    column: {number}
    min:
    max:
    # scale: log, if it is skewed, as a length of stay is""",
}


def write_draft(file: Path, roles: dict[str, str], out: Path | None) -> None:
    """`roles` names the columns of the outcome and the patient. No value of any record reaches the draft."""
    given = tuple(role for role in roles if role != "patient")
    if not (outcome := _OUTCOMES.get(given or ("label",))):
        raise InputError("A study has one outcome. Give --label, or --time with --event, or --number.")
    header = _header(file, roles[given[0]] if given else None)
    names = list(dict.fromkeys(name for name in map(tidy, header) if name))
    roles = {role: _column(file, names, name) for role, name in roles.items()}
    quoted = {"label": " # the column to predict; remove it from `columns`"}
    quoted |= {role: _quoted(name) for role, name in roles.items()}
    patient = roles.get("patient")
    source = os.path.relpath(file.parent.resolve() / file.name, (out.parent if out else Path()).resolve())
    text = _TEMPLATE.format(
        name="_".join(re.findall(r"[A-Za-z0-9]+", file.name.partition(".")[0]))[:60] or "study",
        source=_quoted(source),
        outcome=outcome.format(**quoted),
        patient=f"patient: {_quoted(patient)}" if patient else "# patient: COLUMN, if one can have many rows",
        columns="\n".join(f"    {_quoted(name)}: {{}}" for name in names if name not in roles.values()),
    )
    if out is None:
        show(text.rstrip())
        return
    try:
        with out.open("x", encoding="utf-8") as draft:
            draft.write(text)
    except OSError as error:
        raise InputError(f"{out}: cannot be created ({error.strerror}). Choose another --out.") from None
    say(f"Wrote {out}. Fill in its blanks, then check it with: dpvger data check")


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"\w[\w./-]*", text, re.ASCII) and text != "null"
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _column(file: Path, names: list[str], given: str) -> str:
    if found := TableHeader(0, names).matches(given):
        return names[found[0]]
    raise InputError(f"{file}: has no column {given!r}. {suggest(given, names)}")


def _header(file: Path, label: str | None) -> list[str]:
    kind = formats.format_of(file)
    if kind in formats.READERS:
        return [name for name in formats.column_names(file, kind) if not name.startswith("__index_level_")]
    if kind == workbook.KIND:
        with workbook.sheets_of(file) as sheets:
            found = [_candidate(workbook.sheet_rows(file, sheet), label) for sheet in sheets]
    else:
        with closing(delimited.lines_of(file, None)) as lines:
            head = list(islice(lines, HEAD_ROWS))
        found = [_candidate(delimited.split_rows(head, mark), label) for mark in delimited.DELIMITERS]
    *_, line, cells = max(found)
    if len(cells) < 2:
        problem = f"no header line names {label!r}. Correct the option" if label else _NO_HEADER
        raise InputError(
            f"{file}: {problem}; or, if it has no header, write the scenario by hand and list the columns "
            "under `data.header`."
        )
    say(f"Took line {line} as the header. Make sure that it is no record.")
    return cells


def _candidate(rows: Iterable[Row], label: str | None) -> tuple[bool, int, int, list[str]]:
    """Whether the label settled it, how wide it is, its line and its cells; no cells if it may be a record.

    It names the label and is no record, as a value may be spelt like its column; of several, the last before
    the records start, as a title may mention it. If no row names the label, it is the first wide row.
    """
    head = [(line, [tidy(cell) for cell in cells or ()]) for line, cells in islice(rows, HEAD_ROWS)]
    widths = [_width(cells) for _, cells in head]
    widest, key = max(widths, default=0), name_key(label or "")
    wide = [at for at, width in enumerate(widths) if width > 0.6 * widest]
    named = [
        at for at, (_, cells) in enumerate(head) if key and widths[at] > 1 and key in map(name_key, cells)
    ]

    def may_be_a_record(at: int) -> bool:
        cells = head[at][1]
        place = [name_key(cell) == key for cell in cells]
        under_label = any([name_key(it) == key for it in head[up][1]] == place for up in named if up < at)
        others = [cell if name_key(cell) != key else "" for cell in cells]
        return under_label or _may_be_a_record(others, [below for _, below in head[at + 1 :]])

    headers = [at for at in named or wide[:1] if not may_be_a_record(at)]
    if named and named[0] <= wide[0] and (named[0] in wide or not headers):
        headers = named[:1]  # Columns may be named by numbers or dates.
    if not headers:
        return False, widest, 0, []
    return bool(named), widest, *head[max((at for at in headers if at <= wide[0]), default=headers[0])]


def _width(cells: list[str]) -> int:
    """Filled cells. A row that lacks only its first ones is full, as a data frame's index has no names."""
    names = list(dropwhile(lambda cell: not cell, cells))
    return len(cells) if len(names) > 1 and all(names) else sum(map(bool, cells))


def _may_be_a_record(cells: list[str], below: list[list[str]]) -> bool:
    return any(
        number_readings(cell, ".", False)
        or date_readings(cell, 2000)
        or any(row[index : index + 1] == [cell] for row in below)
        for index, cell in enumerate(cells)
        if cell
    )
