"""A secure sum that a release began must open in every later one. Its records and keys are made up.

`python -m tests.formats.test_stored_sums FOLDER` writes the sample of a new format.
"""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from server.simulate.disks import recover
from sites.operate.maintenance import plain_receipts
from tests.support.commands import ROOT
from tests.support.consortium import VECTORS, Ring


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


def test_a_stored_second_pass_ends_with_the_least_noise(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/4/steps/sum", tmp_path / "sum")
    for key in folder.glob("*/sum.key"):
        key.chmod(0o600)
    ring = Ring(folder, losses=1, study=VECTORS)
    assert [each.missing for each in ring.library.pending.values()] == [["c", "d"]]
    ring.turn()
    ring.close()
    [header] = ring.library.totals.values()
    assert [each.part for each in header.sum.members.values()] == [0.5] * 4
    assert abs(sum(ring.library.replay.counts.values()) - 1200) < 60
    # The noise that c and d take out is drawn again from stored seeds, and must be the same as it was.
    assert [(each.count, each.form["pilot"]) for each in header.labels.values()] == [(603, 597), (601, 623)]


def test_stored_receipts_are_read_and_a_stored_step_is_finished(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/4/steps", tmp_path / "steps")
    shutil.copy(folder / "receipts.json", folder / "sum/a")
    [header] = plain_receipts(SimpleNamespace(folder=folder / "sum/a"))
    assert (header.share.first, header.share.last) == (3, 4)
    recover(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["new", "receipts.json", "sum"]
    assert (folder / "new").read_bytes() == b"bytes"


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
