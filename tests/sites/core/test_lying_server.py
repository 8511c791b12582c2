"""Whatever the server says, no sum of what it gets has less noise than the guarantee needs.

The sites hold no records, so whatever is not garbage is pure noise, whose size can be measured.
"""

import json
import shutil
from itertools import combinations, product

import numpy as np
import pytest

from dpvger import Study
from dpvger.base.files import MODEL_FILE
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from dpvger.privacy.budget import step_of
from dpvger.secagg.keys import PARTICIPANTS_FILE, approved, own_key, save_approved
from dpvger.secagg.masks import KeyPair, derived, masked, pad_key, pair_keys, public_of, shared_secrets
from dpvger.secagg.messages import digest_of, parse_masked
from dpvger.secagg.opening import added
from dpvger.secagg.share import new_key
from dpvger.studies.calendar import Moment
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import SHARES_FILE
from tests.support import scored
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


def in_sigmas(share, words):
    places = share.header.terms.layout.places()
    return words * np.concatenate(
        [np.full(at.stop - at.start, step_of(it) / it.sigma) for _, it, at in places]
    )


def least_noise(*shares):
    """The least variance, in units of the promised one, of any sum or difference of the shares."""
    shares = [each for each in shares if each]
    words = np.stack([each.words for each in shares])
    signs = np.array([it for it in product((-1, 0, 1), repeat=len(words)) if any(it)])
    return np.mean(in_sigmas(shares[0], signs @ words) ** 2, 1).min()


def variance_of(shares, answers=(), masks=()):
    return np.mean(in_sigmas(shares[0], added(shares, answers, masks).words) ** 2)


def is_uniform(answers):
    """Whether their total is still under a mask."""
    return np.mean((sum(each.words for each in answers) / 2**31) ** 2) == about(1 / 3)


def given_up(answers, among):
    """The masks that the keys in these answers take off the shares of `among`."""
    keys = {
        frozenset([it.header.site, other]): key for it in answers for other, key in it.header.keys.items()
    }
    pairs = (
        (*pair & set(among), *pair - set(among), key)
        for pair, key in keys.items()
        if len(pair & set(among)) == 1
    )
    return [(bytes.fromhex(key), other < site) for site, other, key in pairs]


def about(variance):
    return pytest.approx(variance, rel=0.45)  # Over five standard errors for 310 values.


@pytest.mark.parametrize(("names", "variance"), [("abcdef", 6 / 4), ("abcd", 2), ("abc", 3), ("ab", 2)])
def test_calling_sites_absent_only_makes_the_others_add_more(ring, names, variance):
    roster = ring.roster(names)
    shares = [ring.answer(name, roster) for name in names]
    assert sum(each.header.part for each in shares) == pytest.approx(variance)
    assert least_noise(*shares) == about(len(names))
    assert least_noise(*shares[1:]) > GARBAGE
    assert variance_of(shares, [ring.call(name, roster, final=True) for name in names]) == about(variance)


@pytest.mark.parametrize(("colluders", "losses", "variance"), [(4, 0, 3), (1, 0, 6 / 5), (1, 2, 2)])
def test_more_colluders_or_losses_call_for_more_noise(tmp_path, colluders, losses, variance):
    ring = Ring(tmp_path, "abcdef", colluders=colluders, losses=losses)
    ring.fold(1)
    roster = ring.roster("abcdef")
    shares = [ring.answer(name, roster) for name in "abcdef"]
    answers = [ring.call(name, roster, final=True) for name in "abcdef"]
    assert sum(each.header.part for each in shares) == pytest.approx(variance)
    assert variance_of(shares, answers) == about(variance)


def test_a_member_that_is_falsely_called_lost_shows_a_plain_release(ring):
    roster = ring.roster("abcdef")
    shares = {name: ring.answer(name, roster) for name in "abcdef"}
    answers = [ring.call(name, roster, "f", final=True) for name in "abcde"]
    assert variance_of([shares["f"]], masks=given_up(answers, "f")) == about(1)
    assert variance_of([shares[it] for it in "abcde"], answers, given_up(answers, "abcde")) == about(5 / 4)
    own = ring.call("f", roster, final=True)  # It has heard of no loss, and so does answer.
    assert (is_uniform([own]), is_uniform([*answers, own]), is_uniform(answers)) == (True, True, False)


def test_a_restored_site_that_answers_for_two_groups_keeps_over_half_a_dose(tmp_path):
    """The server's best linear estimate of a's sums from all that it can unmask, with z as its colluder."""
    groups, names = ("bcde", "fghi"), "abcdefghiz"
    wide = Study(
        name="sums", data={"labels": STUDY.labels}, encoder={"kind": "vectors", "length": 96, "bound": 2}
    )
    ring = Ring(tmp_path / "ring", names, losses=4, study=wide)
    ring.fold(1)
    roster, folder, answers = ring.roster(names), ring.folder / "a", []
    shares = {name: ring.answer(name, roster) for name in names}
    known = ring.sites["z"].shares.remainders()[roster.digest].keys
    shutil.copytree(folder, tmp_path / "copy")
    for group, lost in groups, groups[::-1]:
        ring.sites["a"].close()
        shutil.copytree(tmp_path / "copy", folder, dirs_exist_ok=True)
        answers.append([ring.call(name, roster, lost, final=True) for name in "a" + group])

    def bare(some):
        masks = given_up(answers[0] + answers[1], some) + [
            (bytes.fromhex(known[it][0]), False) for it in some
        ]
        return masked(sum(shares[it].words for it in some), masks)

    views = [own := bare("a"), *map(bare, groups)]
    for given, group, lost in zip(answers, groups, groups[::-1], strict=True):
        keys = (
            derived(bytes.fromhex(known[it][1]), "second pass", digest_of(tuple(lost))) for it in "a" + group
        )
        views.append(own + bare(group) + masked(sum(it.words for it in given), [(it, False) for it in keys]))
    covariance, signal = np.cov(in_sigmas(shares["a"], np.array(views))), np.array([1, 0, 0, 1, 1])
    # Beside a's own third, there is its removable 2/3, or either group's 4/3 less what that group shows.
    expected = 1 / 3 + 1 / (3 / 2 + 2 / (4 / 3 * 2 / 3))
    assert 1 / (signal @ np.linalg.solve(covariance, signal)) == pytest.approx(expected, abs=0.06)


def test_other_survivors_for_each_site_give_garbage(ring):
    roster = ring.roster("abcdef")
    assert all(ring.answer(name, roster) for name in "abcdef")
    told = {"a": "f", "b": "f", "c": "e", "d": "", "e": "f", "f": "e"}
    answers = {name: ring.call(name, roster, lost, final=True) for name, lost in told.items()}
    for size in range(1, 7):
        assert all(map(is_uniform, combinations(answers.values(), size)))


@pytest.mark.parametrize("restored", [None, LEDGER, SHARES_FILE])
def test_a_site_takes_its_noise_out_once_and_never_beside_a_member_whose_key_it_gave(ring, restored):
    roster, folder = ring.roster("abcdef"), ring.sites["a"].folder
    ring.answer("a", roster)
    ring.sites["a"].close()
    copy = restored and (folder / restored).read_bytes()

    def call(lost, final=True):
        if restored:
            (folder / restored).write_bytes(copy)
        return ring.call("a", roster, lost, final)

    assert list(call("b", final=False).header.keys) == ["b"]
    assert call("").words is None
    assert (first := call("b")).words is not None
    for lost in "", "c", "bcdef":
        assert (again := call(lost)) is None or again.to_bytes() == first.to_bytes()


def test_a_site_keeps_its_noise_if_too_many_are_called_lost(ring):
    roster = ring.roster("abcdef")
    share, answer = ring.answer("a", roster), ring.call("a", roster, "bc", final=True)
    assert (answer.words, sorted(answer.header.keys)) == (None, ["b", "c"])
    assert variance_of([share], masks=given_up([ring.call("a", roster, "def", True)], "a")) == about(1)


def test_a_stolen_key_and_swapped_nonces_unmask_nothing(ring):
    """The server plays every neighbour, with all the secrets that it can work out."""
    true, stolen = ring.roster("abcdef"), own_key(ring.folder / "a", STUDY.name, "a")
    nonces, sites = {name: new_key() for name in "bcdef"}, approved(ring.folder / "a")
    members = {"a": true.members["a"], **{name: public_of(key) for name, key in nonces.items()}}
    share = ring.answer("a", roster := ring.roster("abcdef", members=members))

    def unmasked(keys):
        pairs = (
            pair_keys(
                KeyPair(keys[it], nonces[it]),
                at,
                {0: KeyPair(public_of(stolen), members["a"])},
                roster.digest,
            )
            for at, it in enumerate("bcdef", 1)
        )
        return variance_of([share], masks=[(each[0][0], False) for each in pairs])

    def without_the_crossed_secret(at, name):
        known = shared_secrets(stolen, sites[name]) + shared_secrets(nonces[name], members["a"])
        return [
            derived(b"".join(known + more), f"mask 0 {at}", roster.digest)
            for more in ([], shared_secrets(stolen, members[name]))
        ]

    guesses = [without_the_crossed_secret(at, name) for at, name in enumerate("bcdef", 1)]
    for keys in zip(*guesses, strict=True):
        assert variance_of([share], masks=[(key, False) for key in keys]) > GARBAGE
    assert unmasked({name: own_key(ring.folder / name, STUDY.name, name) for name in nonces}) == about(1)


@pytest.mark.parametrize("change", ["revoked", "plain"])
@pytest.mark.parametrize("when", ["before the roster", "between the passes"])
def test_a_site_that_stops_trusting_keeps_all_of_its_noise(ring, change, when):
    def distrust():
        if change == "revoked":
            save_approved(
                ring.folder / "a", {k: v for k, v in approved(ring.folder / "a").items() if k != "f"}
            )
        else:
            ring.policies["a"] = {"aggregation": "plain"}
            ring.reopen("a")
        ring.sites["a"].advance(Moment(1, 1))

    roster = ring.roster("abcdef")
    if when == "before the roster":
        distrust()
    shares = [ring.answer(name, roster) for name in "abcdef"]
    if when == "between the passes":
        distrust()
    answer = ring.call("a", roster, final=True)
    assert (answer.words, answer.header.lost) == (None, tuple("bcdef"))
    assert variance_of(shares[:1], masks=given_up([answer], "a")) == about(1)


@pytest.mark.parametrize("change", ["revoked", "no scores"])
def test_a_restored_site_that_changes_its_mind_puts_no_mask_on_other_words(tmp_path, change):
    ring = Ring(tmp_path, "abcdef", study=scored.STUDY, evaluation=scored.GROUPED)
    for site in ring.sites.values():
        (site.folder / MODEL_FILE).write_bytes(scored.model_bytes())
    ring.fold(1)
    roster, folder = ring.roster("abcdef", binning=ring.offer("a").binning), ring.sites["a"].folder
    shutil.copytree(folder, tmp_path / "copy")
    first, final = ring.answer("a", roster), ring.call("a", roster, final=True)
    assert first.header.binning
    assert final.words is not None
    ring.sites["a"].close()
    shutil.copytree(tmp_path / "copy", folder, dirs_exist_ok=True)
    if change == "revoked":
        save_approved(folder, {name: key for name, key in approved(folder).items() if name != "f"})
    else:
        ring.policies["a"] = {"evaluation": False}
    ring.reopen("a")
    again, answer = ring.answer("a", roster), ring.call("a", roster, final=True)
    assert (again and again.sha256) == (first.sha256 if change == "revoked" else None)
    assert answer is None or answer.words is None


@pytest.mark.parametrize("approved_first", [True, False])
def test_a_restored_folder_gives_no_batch_with_less_than_a_releases_noise(tmp_path, approved_first):
    """The share is laid bare twice, the second time with one more round."""
    ring = Ring(tmp_path, "abcdef")
    folder = ring.sites["a"].folder
    ring.approve("abcdef" if approved_first else "a")
    ring.sites["a"].advance(Moment(1, 0))
    ring.approve("abcdef")
    ring.sites["a"].close()
    shutil.copytree(folder, tmp_path / "copy")
    bare = []
    for last in 1, 2, 2:
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "copy", folder)
        ring.reopen("a")
        ring.fold(last)
        share = ring.answer("a", roster := ring.roster("a"))
        assert (share.header.first, share.header.last, roster.round) == (1, last, last)
        bare.append(in_sigmas(share, share.words))
    assert min(np.mean((a - b) ** 2) for a, b in combinations(bare, 2)) > 0.55
    assert np.mean(np.mean(bare, 0) ** 2) > 0.55 / 3


def test_a_restored_folder_repeats_its_answers_to_the_same_roster(ring):
    roster, folder = ring.roster("abcde"), ring.sites["a"].folder
    shutil.copytree(folder, ring.folder / "copy")
    first = ring.answer("a", roster).sha256, ring.call("a", roster, final=True).to_bytes()
    ring.sites["a"].close()
    shutil.copytree(ring.folder / "copy", folder, dirs_exist_ok=True)
    assert (ring.answer("a", roster).sha256, ring.call("a", roster, final=True).to_bytes()) == first


@pytest.mark.parametrize("met_the_server", [True, False])
def test_copies_of_a_share_show_nothing_without_the_key_to_its_pads(tmp_path, met_the_server):
    ring, copies = Ring(tmp_path, "ab", every=4), []
    site, own = ring.sites["a"], own_key(tmp_path / "a", STUDY.name, "a")
    if met_the_server:
        ring.turn()
    for round in 1, 2, 3:
        ring.fold(round)
        [(key, share)] = site.shares.held().items()
        copies.append(site.shares._words(key))
    for words in (*copies, *np.diff(copies, axis=0)):
        assert np.mean(in_sigmas(share, words) ** 2) > GARBAGE
    for key in own, ring.seal_keys[0]:
        words = masked(copies[-1], [(pad_key(key, it.nonce), False) for it in share.header.seals])
        left = np.mean(in_sigmas(share, words) ** 2)
        assert left > GARBAGE if (key == own) == met_the_server else left == about(1 / 2)
    ring.fold(4)
    ring.offer("a")
    assert own.encode() not in (site.folder / SHARES_FILE).read_bytes()


def test_a_message_that_asks_too_much_is_refused(ring):
    roster = ring.roster("abcdef").model_dump_json()
    assert ring.ask("a", rosters=[roster] * 17) == {"status": "failed"}
    assert len(ring.ask("a", rosters=[roster] * 16)["releases"]) == 1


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


def test_no_share_is_offered_before_its_sum(tmp_path):
    ring = Ring(tmp_path, "ab", every=2)
    ring.fold(1)
    assert ring.sites["a"].advance(Moment(2, 1))
    assert ring.ask("a")["offers"] == []
    assert ring.sites["a"].advance(Moment(2, 2))
    assert ring.offer("a").round == 2
