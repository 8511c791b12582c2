"""A slice of the faults benchmark, and a planted bug for each of its checks."""

import math
import os

import pytest

from dpvger.secagg.share import Share
from sites.core.ledger import Ledger
from sites.core.site import Site
from tests.support import mishaps


def play(folder, seed, quota, **choices):
    with mishaps.trial(folder, seed, quota, training=False, **choices) as trial:
        trial.play()
        return trial.faults, trial.check()


def test_faults_in_a_growing_sum_break_no_promise(tmp_path):
    faults, patients = play(tmp_path, 1, 100, names="abcdef", rounds=4, risk=4)
    assert len(faults) >= 6
    assert patients["once"] >= 3 * 4 * mishaps.PATIENTS


def ids_forgotten(patch):
    patch.setattr(Ledger, "hashed", lambda self, ids: [os.urandom(16) for _ in ids])


def batch_dropped(patch):
    patch.setattr(Site, "_waiting", lambda self, round: [] if round == 2 else self.store.record_files())


def member_awaited_for_ever(patch):
    honest = Share.is_on
    patch.setattr(Share, "is_on", lambda self, roster: self.header.site != "a" and honest(self, roster))
    patch.setattr(mishaps.Trial, "lost_after", math.inf)


@pytest.mark.parametrize(
    ("plant", "words"),
    [(ids_forgotten, "twice"), (batch_dropped, "has lost records"), (member_awaited_for_ever, "hangs")],
)
def test_a_planted_bug_fails_its_check_and_the_log_is_kept(tmp_path, monkeypatch, plant, words):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=words):
        play(tmp_path, 0, 0, names="ab", rounds=2)
    assert words in (tmp_path / "faults.log").read_text()
