"""The faults benchmark kills a secure sum before each of its writes. This takes a sample of them."""

import pytest

from tests.support.kills import kill_before_each_write


@pytest.mark.slow
def test_a_kill_between_two_writes_loses_no_share_and_doubles_none(tmp_path):
    assert kill_before_each_write(tmp_path / "study", stride=13) >= 5
