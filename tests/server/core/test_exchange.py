"""Contract lines 3, 6, 9 and 11, on the messages of the real Flower apps."""

import json
import shutil

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

import dpvger
from dpvger import InputError, Study
from dpvger.federation import protocol
from server.core.exchange import Exchange
from server.core.index import file_name
from server.core.library import Library
from server.simulate.consortium import LocalGrid
from sites.core.ledger import Ledger
from tests.support import toy
from tests.support.hospital import Fits, open_site, pass_round, rounds_released

NODE = 2


@pytest.fixture
def site(tmp_path):
    site = open_site(tmp_path / "north")
    for round in (1, 2):
        pass_round(site, round, toy.records(200, seed=round))
    return site


def ask(site, kind=protocol.RELEASES, **fields):
    grid = LocalGrid({NODE: site.folder})
    request = {"version": protocol.VERSION, "study": json.dumps(toy.STUDY.terms()), "have": [], **fields}
    [reply] = grid.send_and_receive(
        [Message(RecordDict({protocol.RECORD: ConfigRecord(request)}), NODE, kind)]
    )
    assert list(reply.content) == [protocol.RECORD]
    return dict(reply.content[protocol.RECORD])


def collect(site, folder, study=toy.STUDY):
    warnings = []
    library = Library(folder, study, warnings.append)
    exchange = Exchange(LocalGrid({NODE: site.folder}), library, {NODE: "north"}.get, warnings.append)
    exchange.ask_for_releases()
    exchange.settle(0)
    return library, warnings


def test_a_reply_holds_the_committed_releases_and_follows_the_ledger_alone(site):
    reply = ask(site)
    assert reply == {
        "status": "ok",
        "releases": [site.ledger.release(1), site.ledger.release(2)],
        "more": False,
    }
    site.deliver("waiting", toy.records(33), 3)
    assert ask(site) == reply


def test_no_message_raises_a_budget_seeds_or_triggers_a_fit(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits)
    site.deliver("export", toy.records(20), 1)
    assert ask(site, epsilon=100.0, seed=1, refit=True, retention=9, round=5)["releases"] == []
    assert not fits.jobs
    pass_round(site, 1)
    plan = fits.jobs[0].plan
    assert (plan.budget, plan.reproducible, site.store.record_files()) == (toy.BUDGET, False, [])


def test_the_text_of_an_exception_reaches_neither_server_nor_log(site, monkeypatch, caplog):
    monkeypatch.setattr(Ledger, "outgoing", lambda self: float("Ada " + "Lovelace"))
    assert ask(site) == {"status": "failed"}
    assert "ValueError" in caplog.text
    assert "Lovelace" not in caplog.text


def test_a_backlog_arrives_in_several_replies(site, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "REPLY_BYTES", 1)
    assert len(ask(site)["releases"]) == 1
    library, warnings = collect(site, tmp_path / "releases")
    assert (sorted(library.known("north")), warnings) == ([1, 2], [])


def test_a_rolled_back_ledger_stops_releasing(site, tmp_path):
    shutil.copy(site.ledger.path, tmp_path / "backup")
    pass_round(site, 3, toy.records(50))
    known = collect(site, tmp_path / "releases")[0].known("north")
    site.close()
    shutil.copy(tmp_path / "backup", site.ledger.path)
    site = open_site(site.folder)
    library, warnings = collect(site, tmp_path / "releases")
    pass_round(site, 4, toy.records(50))
    assert "stopped releasing" in warnings[0]
    assert (rounds_released(site), library.known("north")) == ([1, 2], known)


def test_another_study_is_refused_by_field(site, tmp_path):
    library, warnings = collect(
        site, tmp_path / "releases", Study(name="toy", data=toy.STUDY.data, encoder="dct")
    )
    assert not library.known("north")
    assert "encoder" in warnings[0]


def test_a_site_keeps_a_model_and_refuses_what_is_none(site, tmp_path):
    release = dpvger.fit_release(toy.STUDY, *toy.images(200), toy.BUDGET)
    model = dpvger.train([release], classifier=toy.QUICK).to_bytes()
    assert ask(site, protocol.MODEL, model=model) == {"status": "ok"}
    for bad in (model[:-1], release.data, b"\x80\x04K\x01."):
        assert ask(site, protocol.MODEL, model=bad) == {"status": "failed"}
    assert (site.folder / "model.safetensors").read_bytes() == model


def test_the_library_refuses_other_bytes_for_a_known_round_and_another_sites_name(site, tmp_path):
    library, _ = collect(site, tmp_path / "releases")
    counts = library.replay.counts
    library.add("north", site.ledger.release(1))
    again = dpvger.fit_release(toy.STUDY, *toy.images(9), toy.BUDGET, site="north", round=1)
    with pytest.raises(InputError, match="differs from the one already held"):
        library.add("north", again.data)
    with pytest.raises(InputError, match="in the name of 'north'"):
        library.add("south", again.data)
    assert library.replay.counts == counts
    assert (library.folder / file_name("north", 1)).read_bytes() == site.ledger.release(1)


def test_a_bad_file_in_the_library_is_refused_by_name_and_fetched_again(site, tmp_path):
    folder = tmp_path / "releases"
    library, _ = collect(site, folder)
    (library.folder / file_name("north", 1)).write_bytes(site.ledger.release(1)[:-3] + b"bad")
    foreign = Study(name="other", data=toy.STUDY.data, encoder="pixels")
    dpvger.fit_release(foreign, *toy.images(9), toy.BUDGET, site="far").save(
        library.folder / file_name("far", 1)
    )
    with (library.folder / file_name("huge", 1)).open("wb") as file:
        file.truncate(1 << 30)
    library, warnings = collect(site, folder)
    causes = [("far-0001", "another study"), ("huge-0001", "over the limit"), ("north-0001", "damaged")]
    for warning, (name, cause) in zip(warnings, causes, strict=True):
        assert name in warning
        assert cause in warning
    assert sorted(library.replay.releases) == [("north", 1), ("north", 2)]
