"""The fault benchmark, `make federation` and the guide, each from end to end."""

import json
import re
import secrets
import shlex
import subprocess
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from dpvger.federation.study_file import StudyFile
from server.service.config import ServerFile, State
from server.service.config import load_config as server_config
from server.service.reaper import reaper
from sites.core.ledger import Ledger
from sites.service.config import SiteFile
from sites.service.config import load_config as site_config
from tests.support import faults, toy
from tests.support.commands import ROOT, alive, environment, line, loopback_only, run_here, wait_until
from tests.support.rig import Hospital, Party, free_address, rows


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


# In the order in which their commands are run.
GUIDE = "".join(
    page(name)
    for name in (
        "tutorials/deployment",
        "how-to/oversee-a-site",
        "how-to/back-up",
        "how-to/run-a-site",
        "how-to/run-the-server",
    )
)


@pytest.mark.slow
def test_one_fault_of_each_kind_breaks_no_promise(tmp_path):
    injected, totals = faults.run(tmp_path, len(faults.FAULTS), seed=1)
    assert (injected.keys(), totals["releases"]) == (faults.FAULTS.keys(), 13)


@pytest.mark.slow
def test_a_federation_runs_on_the_real_clock_and_leaves_no_process_or_record(tmp_path):
    sites = [{"name": "north", "share": 0.6}, {"name": "harbour", "retention": 2, "release_every": 2}]
    scenario = toy.scenario(tmp_path, rounds=[{"labels": [0, 1]}, {"labels": [2, 3]}], sites=sites)
    out, mark = tmp_path / "federation", secrets.token_hex(8)
    command = line("server.simulate.federation", scenario, "--out", out, "--period", 6)
    done = subprocess.run(
        [*(loopback_only() or ()), *command], env=environment(TEST_MARK=mark), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((out / "results.json").read_text())
    assert (results["private"], [each["releases"] for each in results["rounds"]]) == (True, [1, 3])
    assert results["final"]["accuracy"] > 0.7
    assert {name: site["epsilon"] for name, site in results["sites"].items()} == {"harbour": 4, "north": 4}
    with closing(Ledger(out / "sites" / "north")) as ledger:
        kinds = [event.kind for event in ledger.events()]
    assert (
        kinds.index("deleted") < kinds.index("released", kinds.index("released") + 1) < kinds.index("closed")
    )
    wait_until(lambda: not marked(mark))


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get("TEST_MARK") == mark else []
    return alive(found)


class Reader(ExitStack):
    """Follows the guide on loopback. The client reads its time from a file, and both poll faster."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.mark = folder, self.enter_context(reaper())[1]

    def run(self, words):
        if words[0] != "dpvger":
            subprocess.run(" ".join(words), shell=True, check=True)
        elif words[1:3] == ["server", "run"]:
            self._add(words[3], "poll: 0.3 s\n")
            self.server = self._start(Party, server_config(self.folder / words[3]), words)
        elif words[1:3] == ["site", "run"]:
            self._add(words[3], "poll: 0.1 s\nsettle: 0 s\n")
            config = site_config(self.folder / words[3])
            self.set_time(config.calendar.end(0) + 60)
            self.site = self._start(Hospital, config, ["tests.support.rig_site", words[3], "clock.json"])
        else:
            if words[2] == "doctor":
                wait_until(lambda: State.load(self.server.folder).training)  # Its first turn is over.
            if words[2] == "predict":
                self._pass_a_round()
            assert run_here(*words) == 0, words

    def _add(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)

    def _start(self, kind, config, arguments):
        party = kind(config, arguments, self.mark)
        party.start()
        self.callback(lambda: print(party.log))
        self.callback(party.kill)
        return party

    def set_time(self, when):
        (self.folder / "clock.part").write_text(json.dumps({"wall": when, "steady": when}))
        (self.folder / "clock.part").replace(self.folder / "clock.json")

    def _pass_a_round(self):
        site, end = self.site, self.site.config.calendar.end(1)
        site.says("Took in a file")
        self.set_time(end - 60)
        site.says("Committed the release of round 1")
        self.set_time(end + 60)
        site.drop(rows(range(50)))
        site.says("Took in a file", 2)
        wait_until((site.folder / "model.safetensors").exists)


@pytest.mark.slow
def test_the_guides_commands_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "admissions.csv").write_text(rows(range(100, 600)))
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", " ")
    script = script.replace("hub.example.org", "127.0.0.1").replace("9092", free_address().partition(":")[2])
    # The guide's study must not have begun by the real clock, which the officer's commands also read.
    script = script.replace("2027-01-01", "2127-01-01")
    assert "example.org" not in script
    with Reader(tmp_path) as reader:
        for command in script.splitlines():
            reader.run(shlex.split(command))
            if command.endswith("--round 1 --yes"):
                wait_until(lambda: not (tmp_path / "north" / "model.safetensors").exists())
        family = reader.server.family()
        assert (reader.site.process.wait(120), reader.server.stop()) == (0, 0)
        wait_until(lambda: not alive(family))
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 501
    output = capsys.readouterr().out
    for words in (
        "On 50 held records",
        "On 500 records",
        "500 records; batches: 1",
        "epsilon 1, delta 1e-06",
        "records erased: 1",
    ):
        assert words in output


def test_the_guide_names_every_setting():
    common, *sections = page("reference/settings").split("\n## ")
    for kind, section in zip((StudyFile, SiteFile, ServerFile), sections, strict=True):
        assert [key for key in kind.model_fields if f"`{key}`" not in common + section] == []
