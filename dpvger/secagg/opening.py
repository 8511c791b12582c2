"""One sum at the server, from its roster to its total, as a state machine. A step stores nothing."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.release import Contribution
from dpvger.secagg.masks import Mask, masked, neighbours, pad_key, public_of
from dpvger.secagg.messages import Answer, AnswerHeader, Call, MaskedHeader, MaskedShare, Roster, digest_of

MOST_NOISE = 12 << 21  # Twelve standard deviations of a dose, or more, in steps of a share's grid.


@dataclass(frozen=True)
class Opening:
    """Its steps are the shares, a call for the keys with the `lost`, and a `final` call for less noise.

    Each waits from `since`. The call is made even if none is lost, given a `roll_call`: a member that goes
    missing after it leaves the sum noisy. `losses` and `colluders` are those that the shares state.
    """

    roster: Roster
    since: float = 0.0
    lost: frozenset[str] = frozenset()
    final: bool = False
    roll_call: bool = False
    shares: Mapping[str, Contribution] = field(default_factory=dict)
    answers: Mapping[str, AnswerHeader] = field(default_factory=dict)
    losses: int | None = 0
    colluders: int = 0

    @cached_property
    def survivors(self) -> frozenset[str]:
        return frozenset(self.roster.members) - self.lost

    @cached_property
    def _lacking(self) -> frozenset[str]:
        return self.survivors - self.shares.keys()

    @cached_property
    def _has_second_pass(self) -> bool:
        if self.losses is None or len(self.lost) > self.losses:
            return False
        return any(self.shares[site].part < 1 for site in self.survivors)

    @cached_property
    def missing(self) -> frozenset[str]:
        """The survivors for whom this step waits."""
        if self._lacking or not (self.final or self.lost or (self.roll_call and self._has_second_pass)):
            return self._lacking
        heard = (it for it in self.answers.values() if it.final or not self.final)
        return self.survivors - {it.site for it in heard if self.lost == set(it.lost)}

    def call(self, site: str) -> Call | None:
        """One that was called lost, but has sent its share, is asked for all its keys."""
        if site in self.lost and site in self.shares:
            return Call(roster=self.roster.digest, lost=tuple(sorted(self.roster.members.keys() - {site})))
        if site in self.missing and not self._lacking:
            return Call(roster=self.roster.digest, lost=tuple(sorted(self.lost)), final=self.final)
        return None

    def with_share(self, share: MaskedShare) -> Self:
        header = share.header
        shares = {**self.shares, header.site: share.contribution}
        return replace(self, shares=shares, losses=header.losses, colluders=header.terms.colluders)

    def with_answer(self, answer: AnswerHeader) -> Self:
        """A server that was restored learns from the answers what it had decided."""
        state, lost = replace(self, answers={**self.answers, answer.site: answer}), frozenset(answer.lost)
        if answer.site in self.lost or not lost <= self.roster.members.keys():
            return state
        if answer.final:
            return replace(state, lost=lost, final=True)
        if lost <= self.lost or self.final:
            return state
        alone = len(lost) == len(self.roster.members) - 1
        return replace(state, lost=self.lost | ({answer.site} if alone else lost))

    def moved(self, now: float, lost_after: float, gone: Collection[str] = ()) -> Self:
        """Gives up on members that are `gone` for good, or silent for too long, until the final call."""
        if self.final or self.losses is None:
            return self
        if lost := self.missing if now >= self.since + lost_after else self.survivors.intersection(gone):
            return replace(self, lost=self.lost | lost, since=now)
        return replace(self, final=True, since=now) if not self.missing and self._has_second_pass else self

    def ready(self, now: float, lost_after: float) -> Iterator[tuple[frozenset[str], bool]]:
        """The groups that can be opened, and for each whether every member has taken its noise out.

        A lost member's share is a plain release. Those that lack the keys between them are opened together.
        """
        late = [frozenset([site]) for site in sorted(self.lost & self.shares.keys())]
        stuck = frozenset[str]().union(*(each for each in late if self.masks_on(each) is None))
        groups = [(each, False) for each in (*late, *([stuck] if len(stuck) > 1 else []))]
        refused = (set(it.lost) - self.lost for it in self.answers.values() if it.site in self.survivors)
        overdue = self.final and not self._lacking and (now >= self.since + lost_after or any(refused))
        if self.survivors and (overdue or not (self.missing or (self._has_second_pass and not self.final))):
            groups.append((self.survivors, self.final and not self.missing))
        return (each for each in groups if self.masks_on(each[0]) is not None)

    def name_of(self, group: frozenset[str]) -> str:
        return (
            self.roster.name
            if group == self.survivors
            else f"sum-{digest_of([self.roster.digest, *sorted(group)])[:16]}"
        )

    def masks_on(self, group: Collection[str]) -> list[Mask] | None:
        """What takes off the masks that do not cancel within the group. None if a key is lacking."""
        names, found = sorted(self.roster.members), []
        for index, site in enumerate(names if len(group) < len(names) else ()):
            ring = neighbours(index, len(names), self.colluders + (self.losses or 0)) if site in group else ()
            for other in (names[at] for at in ring if names[at] not in group):
                if not (key := self._key(site, other) or self._key(other, site)):
                    return None
                found.append((bytes.fromhex(key), other < site))
        return found

    def _key(self, site: str, other: str) -> str | None:
        return self.answers[site].keys.get(other) if site in self.answers else None

    def without(self, group: Collection[str]) -> Self:
        """Once those members' shares are in the library."""
        shares = {site: each for site, each in self.shares.items() if site not in group}
        return replace(self, shares=shares, lost=self.lost.union(group))


class Total(NamedTuple):
    """The words of a group's shares without masks or pads, and each member's header and contribution."""

    words: Array
    members: dict[str, tuple[MaskedHeader, Contribution]]

    @property
    def spread(self) -> float:
        """The noise's standard deviation, over that of a plain release."""
        return math.sqrt(math.fsum(each.part for _, each in self.members.values()))

    def plus(self, share: MaskedShare, seal_keys: Iterable[str]) -> "Total":
        header, keys = share.header, {public_of(key): key for key in seal_keys}
        check_seals(header, keys.values(), f"The share of {header.site}")
        own = masked(share.words, [(pad_key(keys[it.recipient], it.nonce), False) for it in header.seals])
        if (layout := header.terms.layout).evaluation and not header.binning:
            own = np.where(layout.scores, share.words, own)  # Noise took the place of those words and pads.
        own += self.words
        sent = share.contribution.model_copy(update={"part": header.part if header.losses is None else 1})
        return Total(own, {**self.members, header.site: (header, sent)})

    def corrected(self, answers: Iterable[Answer]) -> "Total":
        """Answers that add up to anything but noise are left out: each member then counts a whole dose."""
        removed, members = np.zeros(self.words.shape, "<i4"), dict(self.members)
        for answer, correction in answers:
            header, sent = members[answer.site]
            if correction is None or correction.shape != removed.shape:
                return self
            removed += correction
            members[answer.site] = header, sent.model_copy(update={"part": header.part})
        cancel = np.abs(removed, dtype=float).max() < MOST_NOISE * math.sqrt(len(members))
        return Total(self.words + removed, members) if cancel else self


NOTHING = Total(np.zeros(1, "<i8"), {})


def check_seals(header: MaskedHeader, seal_keys: Iterable[str], source: str) -> None:
    if not {each.recipient for each in header.seals} <= set(map(public_of, seal_keys)):
        raise InputError(
            f"{source}: is sealed to a key that this server lacks. Restore the earlier seal.key beside the "
            "present one, as seal-old.key, and restart the server."
        )


def added(
    shares: Iterable[MaskedShare],
    answers: Iterable[Answer] = (),
    masks: Iterable[Mask] = (),
    seal_keys: Collection[str] = (),
    total: Total = NOTHING,
) -> Total:
    """With one share in memory at a time. `answers` are every member's final one, or none."""
    for share in shares:
        total = total.plus(share, seal_keys)
    words, members = total.corrected(answers)
    return Total(masked(words, masks), members)
