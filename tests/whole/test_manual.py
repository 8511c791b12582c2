"""What `make docs` does not check: the README's links, and that every command is listed."""

import re
from pkgutil import resolve_name

import pytest

from dpvger.cli import COMMANDS
from tests.support.commands import ROOT


def test_the_readmes_links_lead_to_files_and_headings():
    links = re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).is_file()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (ROOT / path).read_text("utf-8").lower()


def test_the_reference_lists_every_command():
    page = (ROOT / "docs/reference/commands.md").read_text("utf-8")
    for name, (home, _) in COMMANDS.items():
        listed = " ".join(re.findall(rf"`dpvger ({name}\b[^|\n]*)", page))
        found = resolve_name(home)
        below = {each.__name__.replace("_", "-") for each in found} if isinstance(found, tuple) else set()
        assert {name, *below} <= set(re.findall(r"[\w-]+", listed))


def test_the_architecture_gives_the_size_of_what_a_reviewer_reads():
    rows = re.findall(
        r"^\| [^|]+ \| (`.*\.py`) \| ([\d,]+) \|$", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    assert rows
    for patterns, stated in rows:
        paths = []
        for folder, names in re.findall(r"`([\w/]+)/\{?([\w,*]+)\}?\.py`", patterns):
            paths += [path for name in names.split(",") for path in (ROOT / folder).glob(f"{name}.py")]
        lines = sum(len(path.read_text("utf-8").splitlines()) for path in paths)
        assert lines == pytest.approx(int(stated.replace(",", "")), rel=0.1), patterns
