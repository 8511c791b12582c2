"""Writes a table, a plot and JSON side by side."""

import csv
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dpvger.base import stopping
from dpvger.base.console import say, show
from dpvger.base.disk import write_atomically
from dpvger.errors import InputError
from dpvger.studies.spelling import inert
from server.core.results import Json, write_json
from server.trials.seeds import METRICS

FORMAT = 1
BLUE, ORANGE, GREY = "#1a5fa8", "#d55e00", "#7d8794"


def folder_for(out: Path | None, name: str) -> Path:
    """By default the first of runs/NAME, runs/NAME-2 and so on that is free. Fails before any work."""
    numbered = (Path("runs", name + (f"-{number}" if number > 1 else "")) for number in count(1))
    out = out or next(path for path in numbered if not path.is_file() and not any(path.glob("*")))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot be created ({error.strerror}). Choose another --out.") from None
    if not os.access(out, os.W_OK):
        raise InputError(f"{out}: cannot be written to. Choose another --out.")
    return out


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Trials write nothing before their end, so a stop or a failure leaves no empty folder behind."""
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if folder.resolve() != Path.cwd():
                folder.rmdir()
        if stopping.requested():
            say(
                "Stopped. Nothing was written, as the results need every trial. Fewer --seeds take less time."
            )
            raise SystemExit(1) from None
        raise


def label_scores(axis: Axis, metric: str) -> None:
    axis.set_label_text(METRICS[metric])
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if "accuracy" in metric:
        axis.set_major_formatter(PercentFormatter(1))
    axis.grid(color="#e3e7ed")


def save(stem: Path, results: Json, rows: Sequence[tuple[dict[str, str], Json]], figure: Figure) -> None:
    """Each of `rows` holds the cells that name it, and its intervals."""
    write_json(stem.with_suffix(".json"), {"format": FORMAT, "private": False, **results})
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow([*rows[0][0], *(metric + part for metric in METRICS for part in ("", "_margin"))])
    for names, scores in rows:
        figures = [scores[metric][part] for metric in METRICS for part in ("mean", "margin")]
        table.writerow([*map(inert, names.values()), *("" if x is None else f"{x:.5f}" for x in figures)])
    write_atomically(stem.with_suffix(".csv"), text.getvalue().encode("utf-8-sig"))
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The table and the JSON have every name.
        figure.savefig(picture, format="png", dpi=130)
    write_atomically(stem.with_suffix(".png"), picture.getvalue())
    show("These are exact scores from repeated use of the same records, so they are NOT PRIVATE.")
    show(f"The table, plot and JSON are {stem}.csv, .png and .json")
