"""From a table's raw columns to vectors."""

import numpy as np
import torch

from dpvger.encoders.choice import encoder_of
from dpvger.encoders.columns import Block, ColumnEncoder
from dpvger.export.categories import category
from dpvger.export.graph import Graph, Value, side_by_side
from dpvger.studies.numbers import NumberReader
from dpvger.studies.schema import Column, Schema
from dpvger.studies.study import Study

STEPS_PER_BIN = 512  # Straight lines over so many steps are within about 1e-6 of a curve.


def raw_columns(graph: Graph, schema: Schema) -> list[Value]:
    """`Records.values`, column by column."""
    return [
        category(graph, name, column, schema)
        if column.categories
        else _number(graph.input(name, np.float32, 1), column, schema)
        for name, column in schema.columns.items()
    ]


def _number(given: Value, column: Column, schema: Schema) -> Value:
    cells = given
    for code, meaning in NumberReader(column, schema.missing, ".", True).numeric_codes.items():
        cells = given.op("Equal", code).op("Where", meaning, cells)
    return cells.op("IsNaN").op("Where", cells, cells.op("Clip", column.min, column.max))


def table_vectors(columns: list[Value], study: Study) -> Value:
    encoder = encoder_of(study)
    if isinstance(encoder, ColumnEncoder):
        return side_by_side(*(_terms(*pair) for pair in zip(encoder.blocks.values(), columns, strict=True)))
    rows = side_by_side(*columns)
    return rows.op("IsNaN").op("Where", 0, rows).unit(encoder.bound) * encoder.bound


def _terms(block: Block, cells: Value) -> Value:
    """Looked up in a table of the block's own entries, whose last rows are those of a missing value."""
    column, missing = block.column, cells.op("IsNaN")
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
    table = cells.constant(block.encode(torch.from_numpy(np.r_[knots, np.nan, np.nan]).float()))
    place = missing.op("Where", len(knots), place)
    whole = place.op("Floor")
    row = whole.op("Squeeze", [1]).cast(np.int64)
    below, above = table.op("Gather", row), table.op("Gather", row + 1)
    return below + (above - below) * (place - whole)
