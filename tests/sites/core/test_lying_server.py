"""Whatever the server says, no sum of what it gets has less noise than the guarantee needs.

The sites hold no records, so whatever is not garbage is pure noise, whose size can be measured.
"""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

from dpvger import Study
from dpvger.federation import protocol
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from dpvger.privacy.budget import step_of
from dpvger.secagg.keys import PARTICIPANTS_FILE, approved, save_approved
from dpvger.secagg.messages import parse_masked
from dpvger.secagg.share import new_key, public_of
from dpvger.studies.calendar import Moment
from sites.core.app import app
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import SHARES_FILE
from tests.support.consortium import BUDGET, STUDY, Ring

GARBAGE = 1e6
HINTED = Study(
    name="sums", data={"labels": STUDY.labels}, encoder={"kind": "vectors", "length": 16, "bound": 4}
)


@pytest.fixture
def ring(tmp_path):
    ring = Ring(tmp_path, "abcdef")
    ring.fold(1)
    return ring


def least_noise(*shares):
    """The least variance, in units of the promised one, of any sum or difference of the shares."""
    shares = [each for each in shares if each]
    layout = shares[0].header.terms.layout
    unit = np.concatenate(
        [np.full(at.stop - at.start, step_of(it) / it.sigma) for _, it, at in layout.places()]
    )
    words = np.stack([each.words for each in shares])
    signs = [each for each in product((-1, 0, 1), repeat=len(shares)) if any(each)]
    return min(np.mean(((np.array(each) @ words) * unit) ** 2) for each in signs)


def about(variance):
    return pytest.approx(variance, rel=0.45)  # Over five standard errors for 310 values.


@pytest.mark.parametrize(("names", "variance"), [("abcdef", 6 / 5), ("abc", 3 / 2), ("ab", 2), ("a", 1)])
def test_calling_sites_absent_only_makes_the_others_add_more(ring, names, variance):
    roster = ring.roster(names)
    shares = [ring.answer(name, roster) for name in names]
    assert sum(each.header.part for each in shares) == pytest.approx(variance)
    assert least_noise(*shares) == about(variance)
    assert len(shares) == 1 or least_noise(*shares[1:]) > GARBAGE


def test_more_colluders_call_for_more_noise(tmp_path):
    ring = Ring(tmp_path, "abcdef", colluders=4)
    ring.fold(1)
    roster = ring.roster("abcdef")
    assert least_noise(*(ring.answer(name, roster) for name in "abcdef")) == about(3)


def test_a_share_answers_one_roster_and_then_only_with_the_same_bytes(ring):
    whole, smaller = ring.roster("abcdef"), ring.roster("abcde")
    first = ring.answer("a", whole)
    assert ring.answer("a", smaller) is None
    assert ring.answer("a", whole).sha256 == first.sha256
    assert ring.ask("a")["offers"] == []


@pytest.mark.parametrize("lie", [{"round": 2}, "fewer"])
def test_two_rosters_give_garbage(ring, lie):
    roster = ring.roster("abcdef")
    other = ring.roster("abcde") if lie == "fewer" else ring.roster("abcdef", **lie)
    shares = [ring.answer(name, other if name in "ab" else roster) for name in "abcdef"]
    assert all(shares)
    assert least_noise(*shares) > GARBAGE


def test_a_swapped_repeated_or_invented_nonce_gives_garbage(ring):
    true = ring.roster("abcdef").members
    mine = {name: public_of(new_key()) for name in true}
    lies = {
        "a": {**mine, "a": true["a"]},
        "b": {**true, "c": true["d"], "d": true["c"]},
        "c": {**true, "d": true["e"]},
        "d": dict.fromkeys(true, true["d"]),
    }
    rosters = {name: ring.roster("abcdef", members=members) for name, members in lies.items()}
    shares = [ring.answer(name, roster) for name, roster in rosters.items()]
    assert all(shares)
    assert least_noise(*shares) > GARBAGE


def test_a_roster_with_a_stranger_other_terms_or_a_void_nonce_is_refused(ring):
    true = ring.roster("abc")
    lies = [
        {"members": {**true.members, "ghost": public_of(new_key())}},
        {"members": {**true.members, "a": true.members["b"]}},
        {"members": {name: true.members[name] for name in "bc"}},
        {"members": {**true.members, "b": "00" * 32}},
        {"agreement": "00" * 32},
    ]
    assert [ring.answer("a", true.model_copy(update=lie)) for lie in lies] == [None] * len(lies)
    assert ring.answer("a", true)


def test_a_name_that_is_listed_twice_counts_once(ring):
    text = ring.roster("ab").model_dump_json()
    nonce = ring.offer("b").nonce
    text = text.replace('"b":', f'"b":"{nonce}",' * 5 + '"b":')
    [data] = ring.ask("a", rosters=[text])["releases"]
    assert parse_masked(data, "a").header.part == 1


def test_a_site_with_a_swapped_or_repeated_key_in_its_cohort_joins_no_sum(tmp_path):
    ring = Ring(tmp_path, "abcd")
    known = approved(tmp_path / "a")
    save_approved(tmp_path / "a", {**known, "b": public_of(new_key())})
    ring.fold(1)
    assert ring.answer("a", ring.roster("bacd")) is None
    roster = ring.roster("abcd")
    assert ring.answer("b", roster) is None
    assert least_noise(ring.answer("a", roster)) > GARBAGE
    save_approved(tmp_path / "a", {**known, "b": known["c"]})
    with pytest.raises(ValueError, match=f"{PARTICIPANTS_FILE}: lists one key under two names"):
        ring.fold(2)


@pytest.mark.parametrize(
    "hint",
    [
        {"centre": [], "clip": 1e-300, "count": 0},
        {"centre": [0.5] * 16, "clip": 1e300, "count": 10**10},
        {"centre": [1e12] * 16, "clip": 1, "count": 5},
        {"centre": [0.1] * 3, "clip": 1, "count": 5},
        {"centre": "none"},
    ],
)
def test_no_hint_fails_a_fold_or_raises_its_cost(tmp_path, hint):
    ring = Ring(tmp_path, "ab", study=HINTED)
    assert ring.ask("a", hints=json.dumps({"ill": hint, "unknown": hint}))["status"] == "ok"
    ring.fold(1, 50)
    [share] = ring.sites["a"].shares.held().values()
    for own in share.header.terms.layout.labels.values():
        mu = composed_mu(each.mechanism for each in own.statistics)
        assert 0.9999 < mu / gaussian_mu(BUDGET.epsilon, BUDGET.delta) <= 1


def test_sites_that_were_given_other_hints_share_no_roster(tmp_path):
    ring = Ring(tmp_path, "abcd", study=HINTED)
    for name in "bcd":
        ring.ask(name, hints=json.dumps({"ill": {"centre": [], "clip": 0.3, "count": 10**6}}))
    ring.fold(1)
    ours, theirs = ring.roster("abcd"), ring.roster("bacd")
    assert (ring.answer("a", theirs), ring.answer("b", ours)) == (None, None)
    shares = [ring.answer("a", ours), *(ring.answer(name, theirs) for name in "bcd")]
    assert all(shares)
    assert least_noise(*shares) > GARBAGE


@pytest.mark.parametrize("restored", [LEDGER, SHARES_FILE, "backup"])
def test_a_round_replayed_to_a_restored_site_gets_no_second_answer(ring, restored):
    whole, smaller = ring.roster("abcdef"), ring.roster("abcde")
    site = ring.sites["a"]
    site.ledger.back_up(ring.folder / "backup")
    for name in (LEDGER, SHARES_FILE):
        shutil.copy(site.folder / name, ring.folder)
    first = ring.answer("a", whole)
    site.close()
    if restored == "backup":
        (site.folder / SHARES_FILE).unlink()
    shutil.copy(ring.folder / restored, site.folder / restored.replace("backup", LEDGER))
    for _ in range(2):
        assert ring.answer("a", smaller) is None
        assert (again := ring.answer("a", whole)) is None or again.sha256 == first.sha256
        ring.reopen("a")
        ring.sites["a"].advance(Moment(1, 1))


@pytest.mark.parametrize("late", [False, True])
def test_a_site_that_is_restored_whole_never_puts_an_old_mask_on_a_new_round(ring, late):
    roster, folder = ring.roster("abcdef"), ring.sites["a"].folder
    shutil.copytree(folder, ring.folder / "copy")
    ring.answer("a", roster)
    ring.sites["a"].close()
    shutil.copytree(ring.folder / "copy", folder, dirs_exist_ok=True)
    ring.reopen("a")
    ring.ask("a", over=1, late=[roster.members["a"]] if late else [])
    ring.fold(2, 50)
    ring.ask("a")
    again = ring.answer("a", roster)
    assert again is None if late else again.header.last == 1


def test_a_site_that_is_struck_from_the_cohort_gets_no_mask_over_later_records(ring):
    roster, folder = ring.roster("abcdef"), ring.sites["a"].folder
    save_approved(folder, {name: key for name, key in approved(folder).items() if name != "f"})
    ring.fold(2, 50)
    assert ring.answer("a", roster).header.last == 1
    assert ring.answer("a", ring.roster("abcdef")) is None


def test_a_ledger_that_is_older_than_its_share_halts_the_site(tmp_path):
    ring = Ring(tmp_path, "ab", every=3)
    ring.fold(1)
    ring.sites["a"].ledger.back_up(tmp_path / "backup")
    ring.fold(2)
    ring.sites["a"].close()
    shutil.copy(tmp_path / "backup", tmp_path / "a" / LEDGER)
    ring.reopen("a")
    ring.fold(3)
    assert (ring.ask("a"), ring.sites["a"].ledger.closed_round()) == ({"status": "halted"}, 1)
    ring.sites["a"].ledger.resume(3)
    ring.fold(4)
    assert [(each.header.first, each.header.last) for each in ring.sites["a"].shares._stored().values()] == [
        (4, 4)
    ]


def while_closing(site, **fields):
    fields = {"version": 1, "study": json.dumps(STUDY.terms()), "have": [], **fields}
    message = Message(RecordDict({protocol.RECORD: ConfigRecord(fields)}), 2, protocol.RELEASES)
    own = {"folder": str(site.folder), "ended": 2, "closing": True}
    return dict(app(message, Context(0, 0, own, RecordDict(), {})).content[protocol.RECORD])


def test_no_share_is_offered_before_its_sum_and_no_reply_changes_while_a_round_closes(tmp_path):
    """Any change would tell when the fit began or ended, and so how large the batch is."""
    ring = Ring(tmp_path, "ab", every=2)
    site, hints = ring.sites["a"], json.dumps({"ill": {"centre": [], "clip": 0.3, "count": 9}})
    ring.fold(1)
    assert ring.ask("a")["offers"] == []
    ring.fold(2)
    assert while_closing(site)["offers"] == []
    roster = ring.roster("ab")
    before = while_closing(site)
    assert site.advance(Moment(3, 2))
    lies = {"rosters": [roster.model_dump_json()], "hints": hints, "over": 2, "late": [roster.members["a"]]}
    assert while_closing(site, **lies) == before
    assert ring.answer("a", roster)
