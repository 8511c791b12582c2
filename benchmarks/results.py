"""The manual's figures: `results.json` holds them, and the tables under docs/results are written from it.

DPVGER_STORE=1 python -m benchmarks.NAME    stores a benchmark's figures, and rewrites the tables
python -m benchmarks.results                rewrites the tables after an edit by hand

An entry has the `commands` that measure it, a format for each of its `columns`, and `rows` of values to fill
the formats in turn. Texts are labels. Entries that no benchmark measures are edited by hand.
"""

import json
import os
import re
import sys
from itertools import islice
from pathlib import Path

FILE = Path(__file__).with_name("results.json")
PAGES = Path(__file__).parents[1] / "docs/results"
TABLE = re.compile(r"<!--table:([\w-]+)-->.*?<!--end-->", re.DOTALL)


def stored() -> dict:
    return json.loads(FILE.read_text("utf-8"))


def record(name: str, key: str, *figures: float | None) -> None:
    """Replaces the figures of one row, if that is asked for and the manual shows the row."""
    if os.environ.get("DPVGER_STORE") != "1" or key not in (entries := stored())[name]["rows"]:
        return
    commands, row = entries[name]["commands"], entries[name]["rows"][key]
    if not any(map(_is_running, commands)):
        print(f"Not stored: the figures of {name} are those of {' and '.join(commands)}.", file=sys.stderr)
        return
    places = [place for place, value in enumerate(row) if not isinstance(value, str)]
    for place, figure in zip(places, figures, strict=True):
        row[place] = None if figure is None else float(f"{figure:.5g}")
    write(entries)


def _is_running(command: str) -> bool:
    """Other options would be another method. A word in capitals stands for any path."""
    words, given = command[command.index("benchmarks.") :].split(), sys.orig_argv[2:]
    return len(words) == len(given) and all(a == b or a.isupper() for a, b in zip(words, given, strict=True))


def write(entries: dict) -> None:
    text = json.dumps(entries, indent=1, ensure_ascii=False)
    FILE.write_text(re.sub(r"(?<=\[)\n +|\n {4}|\n +(?=\])", _joint, text) + "\n", "utf-8")
    for page in PAGES.glob("*.md"):
        page.write_text(filled(page.read_text("utf-8"), entries), "utf-8")


def _joint(gap: re.Match) -> str:
    """Puts a row on one line."""
    return " " * (gap.string[gap.start() - 1] == ",")


def cells(entry: dict, key: str) -> dict[str, str]:
    values, found = iter(entry["rows"][key]), {}
    for title, form in entry["columns"].items():
        own = list(islice(values, form.count("{")))
        found[title] = "" if None in own else form.format(*own)
    if list(values):
        raise ValueError(f"{FILE}: the row {key} has more values than its columns take.")
    return found


def filled(page: str, entries: dict) -> str:
    """The page, with each entry's table and commands between its two marks."""

    def table(mark: re.Match) -> str:
        entry = entries[mark[1]]
        rows = [entry["columns"], *(cells(entry, key).values() for key in entry["rows"])]
        head, *body = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in rows)
        parts = [f"<!--table:{mark[1]}-->", "\n".join([head, "|" + "---|" * len(rows[0]), *body])]
        if commands := entry["commands"]:
            parts.append(f"From `{'`, then `'.join(commands)}`.")
        return "\n\n".join([*parts, "<!--end-->"])

    return TABLE.sub(table, page)


if __name__ == "__main__":
    write(stored())
