"""What Ray's workers rely on, without Ray: copies of folders, and sites that are a round ahead."""

import json
from contextlib import closing, nullcontext, suppress
from itertools import count

import pytest

import dpvger
from dpvger.errors import Failure
from server.scenarios.scenario import Resources
from server.simulate import simulation
from server.simulate.backend import LocalBackend, on_worker, wanted_by
from server.simulate.disks import Copy, Unflushed, commit
from sites.core.ledger import Ledger
from tests.server.simulate.test_secure_sum import SUM
from tests.server.simulate.test_simulation import releases
from tests.support import toy
from tests.support.pages import loaded

SITES = [{"name": "a"}, {"name": "b", "retention": 2, "release_every": 2}, {"name": "c", "offline": [2]}]


class Killed(Exception):
    pass


class Cluster(LocalBackend):
    """Steps run on copies, and the run is killed before its write number `kill`."""

    elsewhere = True

    def __init__(self, kill=None):
        self.kill, self.writes = kill, count()

    def run(self, steps, disk):
        for step in steps:
            [(result, changes)] = on_worker(
                dpvger.__version__, Resources(gpus=0), [(step, Copy.of(step.folder))]
            )
            commit(step.folder, changes, self)
            yield result

    def write(self, *given):
        if next(self.writes) == self.kill:
            raise Killed
        Unflushed().write(*given)

    remove, flush = Unflushed.remove, Unflushed.flush


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(simulation, "MOST_FLUSHED", 0)
    monkeypatch.setattr(simulation, "write_report", lambda *given: None)


def run(study, out, backend=None):
    return simulation.simulate(*study, out, backend and nullcontext(backend), reproducible=True)


def test_a_cluster_run_that_is_killed_again_and_again_ends_as_a_local_one(tmp_path):
    study, kills = loaded(tmp_path, sites=SITES, rounds=3, aggregation=SUM), 0
    for kills in range(100):
        with suppress(Killed):
            outcome = run(study, tmp_path / "cluster", Cluster(kill=4 + kills))
            break
    assert kills > 4
    assert outcome == run(study, tmp_path / "local")
    assert releases(tmp_path / "cluster") == releases(tmp_path / "local")
    assert sum(site["used"] for site in outcome["sites"].values()) == 4000
    with closing(Ledger(tmp_path / "cluster/sites/a")) as ledger:
        assert len(ledger.dropped()) == len(ledger.outgoing()) == 3


def test_a_round_is_scored_as_it_was_heard_though_the_sites_have_gone_on(tmp_path, monkeypatch):
    study = loaded(tmp_path, sites=SITES, rounds=3)
    with monkeypatch.context() as patch:
        patch.setattr(simulation._SimulatedHost, "_score", lambda host, round: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(study, tmp_path / "run", Cluster())
    with closing(Ledger(tmp_path / "run/sites/a")) as ledger:
        assert ledger.closed_round() == 2
    assert [each["releases"] for each in run(study, tmp_path / "run")["rounds"]] == [2, 4, 8]


def test_a_run_whose_site_has_lost_its_share_stops(tmp_path, monkeypatch):
    study = loaded(tmp_path, sites=["a"], rounds=2, aggregation={**SUM, "every": 2})
    with monkeypatch.context() as patch:
        patch.setattr(simulation._SimulatedHost, "_score", lambda host, round: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(study, tmp_path / "run")
    (tmp_path / "run/sites/a/shares.sqlite").unlink()
    with pytest.raises(Failure, match="sites/a: has lost records"):
        run(study, tmp_path / "run")


def test_a_site_sends_its_share_before_it_goes_offline_for_good(tmp_path):
    study = loaded(tmp_path, sites=["a", {"name": "b", "offline": [4]}], rounds=4)
    sites = run(study, tmp_path / "run")["sites"]
    assert (sites["a"]["sent"], sites["b"]["sent"][:3]) == ([1, 2, 4], [1, 2, 3])
    assert "b-0003" in releases(tmp_path / "run")


@pytest.mark.parametrize("site", ["a", {"name": "a", "release_every": 1}])
def test_a_run_from_before_the_growing_schedule_releases_in_every_round(tmp_path, site):
    identity = simulation.identity_of(*loaded(tmp_path, sites=["a"], rounds=4), True)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 2, "identity": identity, "rounds": []}))
    for _ in ("resumed", "scored again"):
        assert run(loaded(tmp_path, sites=[site], rounds=4), tmp_path / "run")["sites"]["a"]["sent"] == [
            1,
            2,
            3,
            4,
        ]


def test_only_backbones_and_gans_go_to_a_gpu_unasked(tmp_path):
    sites = ["light", {"name": "gan", "generator": "dp-gan"}, {"name": "asks", "resources": {"gpus": 0.5}}]
    scenario = loaded(tmp_path, sites=sites)[0]
    assert [each.gpus for each in wanted_by(scenario).values()] == [0, None, 0.5]
    frozen = dpvger.Study(name="scans", data=toy.STUDY.data, encoder="frozen").encoder
    scans = scenario.model_copy(update={"encoder": frozen})
    assert [each.gpus for each in wanted_by(scans).values()] == [None, None, 0.5]
