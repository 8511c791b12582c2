"""A secure sum that a release began must open in every later one. Its records and keys are made up.

`python -m tests.formats.test_stored_sums FOLDER` writes the sample of a new format.
"""

import shutil
import sys
from pathlib import Path

from tests.support.commands import ROOT
from tests.support.consortium import Ring


def write_sample(folder):
    """One sum is opened. Of the next, only `a` has masked. Every site has begun a third share."""
    ring = Ring(folder, "abc", every=2)
    for round in (1, 2):
        ring.fold(round, 200)
    ring.turn()
    for round in (3, 4):
        ring.fold(round, 200)
    ring.hear_offers()
    ring.library.name_rosters("abc")
    ring.turn(offline="bc")
    ring.fold(5, 200)
    ring.close()


def test_a_stored_sum_opens_and_stored_shares_grow(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/2/sum", tmp_path / "sum")
    for key in folder.glob("*/sum.key"):
        key.chmod(0o600)
    ring = Ring(folder, "abc", every=2)
    assert [each.missing for each in ring.library.pending.values()] == [["b", "c"]]
    ring.fold(6, 200)
    ring.turn()
    ring.close()
    assert (ring.sums(), ring.warnings) == ([dict.fromkeys("abc", (r, r + 1)) for r in (1, 3, 5)], [])
    assert abs(sum(ring.library.replay.counts.values()) - 3600) < 100


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
