import pytest

from dpvger.base import stopping
from server.simulate.backend import Workers
from tests.support import toy
from tests.support.commands import run_here


@pytest.mark.parametrize("command", ["compare", "plan"])
def test_stopped_trials_say_that_nothing_was_written_and_leave_no_folder(
    command, tmp_path, monkeypatch, capsys
):
    def stop(*arguments):
        monkeypatch.setattr(stopping, "_requests", 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(Workers, "run", stop)
    arguments = [toy.scenario(tmp_path), "--backend=local", "--seeds=1", "--out", tmp_path / "out"]
    assert run_here("dpvger", command, *arguments) == 1
    said = capsys.readouterr().err
    assert ("Nothing was written" in said, "is kept" in said) == (True, False)
    assert not (tmp_path / "out").exists()
