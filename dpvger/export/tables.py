"""From a table's raw columns to vectors."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from dpvger.base.devices import CPU
from dpvger.encoders.choice import column_encoder, encoder_of
from dpvger.export.graph import Graph, Value, side_by_side
from dpvger.studies.numbers import NumberReader
from dpvger.studies.schema import Column, Schema
from dpvger.studies.spelling import Lookup, tidy, value_key
from dpvger.studies.study import Study

STEPS_PER_BIN = 512  # Straight lines over so many steps are within about 1e-6 of a curve.
_SPACE = r"[\s\pZ]"
_NUMBER = re.compile(r"(-?)(\d+)\.?(\d*)", re.ASCII)


def raw_columns(graph: Graph, schema: Schema) -> list[Value]:
    """`Records.values`, column by column."""
    return [
        _category(graph.input(name, object, 1), column, schema)
        if column.categories
        else _number(graph.input(name, np.float32, 1), column, schema)
        for name, column in schema.columns.items()
    ]


def _number(given: Value, column: Column, schema: Schema) -> Value:
    cells = given
    for code, meaning in NumberReader(column, schema.missing, ".", True).numeric_codes.items():
        cells = given.op("Equal", code).op("Where", meaning, cells)
    return cells.op("IsNaN").op("Where", cells, cells.op("Clip", column.min, column.max))


def _category(given: Value, column: Column, schema: Schema) -> Value:
    assert column.values is not None
    listed, missing = Lookup(column.values.values()), ("", *schema.missing, *column.missing)
    cells = given.constant(np.nan)
    if column.other:
        cells = _is(given, missing, Lookup([missing])).op("Where", cells, len(column.values))
    for position, spellings in enumerate(column.values.values()):
        cells = _is(given, spellings, listed).op("Where", position, cells)
    return cells


def _is(given: Value, spellings: Iterable[str], lookup: Lookup) -> Value:
    """Case and a number's form are free, unless the study tells two values apart by them."""
    forms = []
    for text in spellings:
        forms.append(_literal(text))
        if lookup.is_clear(text):
            forms.append(f"(?i:{_literal(text)}|{_loose(value_key(text))})")
    return given.op("RegexFullMatch", pattern=f"{_SPACE}*(?:{'|'.join(forms)}){_SPACE}*")


def _literal(text: str) -> str:
    forms = {unicodedata.normalize("NFD", tidy(text)), tidy(text), text.strip()}
    return "|".join("".join(map(_character, form)) for form in sorted(forms))


def _character(character: str) -> str:
    return f"{_SPACE}+" if character == " " else rf"\x{{{ord(character):x}}}"


def _loose(key: str) -> str:
    if not (number := _NUMBER.fullmatch(key)):
        return _literal(key)
    sign, whole, fraction = number.groups()
    if key == "0":
        return "[+-]?0+(?:[.,]0*)?|false"
    digits = f"0*{whole.lstrip('0')}" + (f"[.,]{fraction}0*" if fraction else "(?:[.,]0*)?")
    return (sign or r"\+?") + digits + "|true" * (key == "1")


def table_vectors(columns: list[Value], study: Study) -> Value:
    if study.encoder.kind == "vectors":
        rows, bound = side_by_side(*columns), encoder_of(study).bound
        return rows.op("IsNaN").op("Where", 0, rows).unit(bound) * bound
    return side_by_side(*(_terms(study, *pair) for pair in zip(study.data.columns, columns, strict=True)))


def _terms(study: Study, name: str, cells: Value) -> Value:
    """Looked up in a table of the encoder's own outputs, whose last rows are those of a missing value."""
    column, missing = study.data.columns[name], cells.op("IsNaN")
    if column.categories:
        knots, place = np.arange(len(column.categories), dtype=float), cells
    else:
        assert column.min is not None
        assert column.max is not None
        steps, place = STEPS_PER_BIN * (column.bins or 4), cells.cast(np.float64)
        knots = (np.geomspace if column.scale else np.linspace)(column.min, column.max, steps + 1)
        low, high = np.log(knots[[0, -1]]) if column.scale else knots[[0, -1]]
        place = ((place.op("Log") if column.scale else place) - low) * (steps / (high - low))
        place = place.op("Clip", 0, steps).cast(np.float32)
    table = cells.constant(column_encoder(study, name).encode(np.r_[knots, np.nan, np.nan][:, None], CPU))
    place = missing.op("Where", len(knots), place)
    whole = place.op("Floor")
    row = whole.op("Squeeze", [1]).cast(np.int64)
    below, above = table.op("Gather", row), table.op("Gather", row + 1)
    return below + (above - below) * (place - whole)
