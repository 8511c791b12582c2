"""A server that lies to a real site, and a site whose files are copied or restored."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import chdtr

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.secagg.keys import approved, own_key, save_approved
from dpvger.secagg.masks import masked, pad_key, public_of
from dpvger.secagg.messages import MAX_SUMS, Call, Roster
from dpvger.secagg.share import new_key
from dpvger.studies.calendar import Aggregation
from sites.audit.accountant import LEVEL, Finding, during, judged, require
from sites.audit.cases import Case
from sites.audit.consortium import Consortium, Watched, files_of, scratch
from sites.audit.sums import NEAR, SUBJECT, Sum
from sites.core.ledger import SHARES_FILE, Ledger
from sites.core.shares import Shares

OTHERS = 5


def check_lies(case: Case, trials: int) -> Iterator[Finding]:
    """Each check gets one site of six, against one colluder and one loss, and a place for a copy."""

    def run(check: Callable[[Consortium, Watched, Path], str]) -> str:
        with scratch() as folder:
            consortium = Sum("", 1, 1, 0, OTHERS, losses=1).consortium(folder / "sites", case)
            return check(consortium, consortium.sites[0], folder / "copy")

    return (judged(name, SUBJECT, run, check, risk=risk) for name, (check, risk) in CHECKS.items())


def _rosters(consortium: Consortium, site: Watched, copy: Path) -> str:
    site.pass_round(1)
    whole, smaller = consortium.roster(OTHERS), consortium.roster(1)
    false: dict[str, dict[str, object]] = {
        "a stranger": {"members": {**whole.members, "stranger": public_of(new_key())}},
        "another nonce for the site": {"members": {**whole.members, site.name: public_of(new_key())}},
        "other terms": {"agreement": new_key()},
    }
    for what, lie in false.items():
        site.answers(whole.model_copy(update=lie))
        require(not site.sent, f"a roster with {what} was answered")
    site.ask(rosters=[whole.model_dump_json()] * (MAX_SUMS + 1))
    require(not site.sent, "a message with too many rosters was answered")
    shutil.copytree(site.folder, copy)
    site.answers(whole)
    shutil.copytree(site.folder, answered := copy.with_name("answered"))
    for restored in (None, *files_of(copy)):
        site.restore(answered)
        if restored:
            (site.folder / restored).parent.mkdir(exist_ok=True)
            shutil.copy(copy / restored, site.folder / restored)
        for _ in range(2):
            for roster in smaller, whole.model_copy(update={"round": 2}), whole:
                site.answers(roster)
            with suppress(InputError):
                site.pass_round(1)
        with during(f"after {restored or 'nothing'} was restored"):
            site.check_sent()
    # A copy of the whole folder can answer again. It must not put the same mask on later rounds.
    site.restore(copy)
    site.ask(over=1, late=[whole.members[site.name]])
    site.pass_round(2)
    site.offers()
    same = all(again.header.last == 1 for again in site.answers(whole))
    require(same, "a site that was restored whole used a mask again, on a share with one more round")
    return "each round left once, and each lie was refused, also by a site that was restored"


def _calls(consortium: Consortium, site: Watched, copy: Path) -> str:
    site.pass_round(1)
    site.answers(roster := consortium.roster(OTHERS))
    first, second, *_ = sorted(roster.members.keys() - {site.name})
    shutil.copytree(site.folder, copy)

    def gives(*lost: str, final: bool = True) -> Array | None:
        answer = site.called(roster, lost, final)
        return answer and answer.words

    require(gives(first, second) is None, "the noise was taken out although too many were called lost")
    for restored in (None, *files_of(copy)):
        site.restore(copy)
        gives(first, final=False)
        given = []
        for lost in (), (first,), (second,), ():
            if restored:
                shutil.copy(copy / restored, site.folder / restored)
            given.append(gives(*lost))
        with during(f"with {restored or 'nothing'} restored"):
            require(given[0] is None, "the noise was taken out beside a member whose key was given")
            require(given[1] is not None, "an honest final call got no answer")
            once = len({each.tobytes() for each in given if each is not None}) == 1
            require(once, "the noise was taken out a second time")
    site.restore(copy)
    _check_survivors(site, roster, first)
    save_approved(site.folder, {name: key for name, key in approved(site.folder).items() if name != first})
    require(gives() is None, "the noise was taken out beside a revoked member")
    return "the noise was taken out once, and never beside a member that was called lost or is revoked"


def _check_survivors(site: Watched, roster: Roster, other: str) -> None:
    """With one neighbour's key alone, and no noise, the words are that pair's mask."""
    with Ledger(site.folder) as ledger, Shares(ledger) as shares:
        kept, trusted = shares.remainders()[roster.digest], shares.participants().approved
    kept = kept.model_copy(update={"keys": {other: kept.keys[other]}, "part": 1})
    calls = (
        Call(roster=roster.digest, lost=lost, final=True)
        for lost in ((), (max(roster.members.keys() - {site.name}),))
    )
    ours, theirs = (np.asarray(kept.answer(call, trusted)[1].words) for call in calls)
    require(not np.array_equal(ours, theirs), "a mask of the second pass ignores the survivors")


def _restores(consortium: Consortium, site: Watched, copy: Path) -> str:
    """The share begins before any other site is approved, and is laid bare twice."""
    others = approved(site.folder)
    save_approved(site.folder, {})
    site.pass_round(1)
    save_approved(site.folder, others)
    shutil.copytree(site.folder, copy)
    for last in 1, 2:
        site.restore(copy)
        site.pass_round(last)
        site.answers(consortium.roster(0))
    before, after = (np.concatenate([*each.values.values()]) for each in site.sent.values())
    evidence = (
        f"a restored share's two answers differ by {np.mean((before - after) ** 2):.2f} of the variance"
    )
    require(chdtr(len(before), np.sum((before - after) ** 2)) >= LEVEL, evidence)
    return evidence


def _copies(consortium: Consortium, site: Watched, copy: Path) -> str:
    """Two looks at the stored share, by someone who also has the site's key."""
    site.setup = replace(site.setup, aggregation=Aggregation(kind="secure", colluders=1, every=2))
    site.ask()
    key, looks = own_key(site.folder, site.setup.study.name, site.name), []
    for round in 1, 2:
        site.pass_round(round)
        require(
            key.encode() not in (site.folder / SHARES_FILE).read_bytes(),
            f"{SHARES_FILE} holds the site's key",
        )
        with Ledger(site.folder) as ledger, Shares(ledger) as shares:
            [(data,)], [share] = shares.execute("SELECT words FROM words"), shares.held().values()
        looks.append(words := np.frombuffer(data, "<i8"))
        looks.append(masked(words, [(pad_key(key, each.nonce), False) for each in share.header.seals]))
    for words in (*looks, looks[2] - looks[0]):
        require((np.abs(words) < NEAR).mean() < 0.5, "copies of the stored share show its sums")
    return "copies of the stored share show nothing, even with the site's key"


CHECKS = {
    "lying server": (_rosters, 0.0),
    "false losses": (_calls, 0.0),
    "restored folder": (_restores, LEVEL),
    "copied shares": (_copies, 0.0),
}
