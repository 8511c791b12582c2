"""Reads data as a site would, and shows what would be dropped or changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from dpvger.base.console import show, show_table, working
from dpvger.base.devices import CPU
from dpvger.base.plugins import Plugins
from dpvger.base.yaml_file import load_settings
from dpvger.data import cells
from dpvger.data.reading import (
    SUSPECT_SHARE,
    Reading,
    column_cause,
    lost_share,
    notes_on,
    read_records,
    rows_in_words,
    suspect_causes,
)
from dpvger.data.source import Data, Source, find_source, has_test_part, study_of
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import EncoderSettings
from dpvger.studies.numbers import MISSING, NOT_A_NUMBER
from dpvger.studies.records import Records
from dpvger.studies.study import Study

MOST_IMAGES_ENCODED = 500
_REMEDY = "Correct the export or the study; to leave rows out on purpose, use data.keep or data.drop."
_COUNTED = {
    "Missing": (MISSING,),
    "Clamped": (cells.CLAMPED,),
    "Unknown": (cells.UNKNOWN, NOT_A_NUMBER),
    "As other": (cells.OTHER,),
}


class _Described(BaseModel):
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
    described = load_settings(settings, _Described, overrides)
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
    counts = np.bincount(records.labels, minlength=len(study.labels))
    show_table(["Label", "Records"], zip(study.labels, (f"{count:,}" for count in counts), strict=True))
    show(f"\n{_clipped(records, study)}\n")


def _column_row(name: str, reading: Reading) -> list[str]:
    counts = (sum(reading.tally[column_cause(name, it)] for it in remarks) for remarks in _COUNTED.values())
    share = 1 / max(len(reading.records), 1)
    return [name, *(f"{count:,} ({count * share:.1%})" if count else "0" for count in counts)]


def _clipped(records: Records, study: Study) -> str:
    encoder, values = encoder_of(study), records.values
    if study.data.image:
        values = values[:: 1 + len(values) // MOST_IMAGES_ENCODED]
    parts = (encoder.encode(values[start : start + 16384], CPU) for start in range(0, len(values), 16384))
    clipped = sum(int(part.norm(dim=1).gt(encoder.bound * 1.0001).sum()) for part in parts)
    among = f", in a sample of {len(values)}" if len(values) < len(records) else ""
    share = clipped / max(len(values), 1)
    return f"Rows clipped: {share:.1%}{among} (longer than {encoder.bound:.3g} once encoded)."
