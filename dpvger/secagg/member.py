"""A site's side of the secure sum, as a state machine. Each step returns a new state, and stores nothing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from pydantic import TypeAdapter

from dpvger.base.files import Array
from dpvger.privacy.budget import Budget
from dpvger.secagg.messages import HINT_BYTES, Answer, FromMember, Hints, ToMember, hints_digest
from dpvger.secagg.share import MOST_STORED, Masked, Participants, Remainder, Share

_HINTS = TypeAdapter(Hints)

Words = Callable[[str], Array | None]
"""Those of a share, by its id. A share whose words are damaged is given up."""


class Trust(NamedTuple):
    """The sites whose noise this one relies on just now, and its own private key."""

    approved: Participants
    key: str


@dataclass(frozen=True)
class Member:
    """`shares` are those not yet masked, by id, oldest first. `due` is the latest round that ends with a sum.

    `hints` is the server's JSON, which applies from the next share. `seal` is the server's key for pads.
    `remainders` are of the masked shares whose sums are not yet open, by their roster's digest.
    """

    shares: Mapping[str, Share]
    due: int = 0
    hints: str = "{}"
    seal: str | None = None
    remainders: Mapping[str, Remainder] = field(default_factory=dict)

    @property
    def clipping(self) -> Hints:
        return _HINTS.validate_json(self.hints)

    def extending(self, after: int, budget: Budget, labels: tuple[str, ...]) -> tuple[Self, str | None]:
        """The share that can take the next batch: one that ends with `after`, with its budget and labels.

        It loses its keys, so that it is not offered during the fit.
        """
        for key, share in self.shares.items():
            layout, follows = share.header.terms.layout, share.header.last == after and not share.offered
            follows &= share.header.part <= MOST_STORED
            if follows and layout.budget == budget and set(labels) <= set(layout.labels):
                return replace(self, shares={**self.shares, key: replace(share, keys=None)}), key
        return self, None

    def unscored(self) -> Self:
        """For a site that has come to refuse private scores."""
        return replace(self, shares={key: share.unscored() for key, share in self.shares.items()})

    def at_sum(self, round: int, trust: Callable[[], Trust], losses: Callable[[int], int]) -> Self:
        """Gives keys to every share that has begun by `round`, at whose end a sum is due.

        A share gets new ones if the site's own key has been replaced.
        """
        due, shares = max(round, self.due), dict(self.shares)
        for key, share in self.shares.items():
            if share.header.first <= due and not share.has_keys_for((now := trust()).key):
                shares[key] = share.with_keys(now.approved, losses(len(now.approved)))
        return replace(self, shares=shares, due=due)

    def alone(self, keys: list[str], words: Words, key: Callable[[], str]) -> tuple[Self, list[Masked]]:
        """These shares leave as plain releases, on the terms of `receive`."""
        sent = [self.shares[it].alone(found, key()) for it in keys if (found := words(it)) is not None]
        return replace(self, shares={it: own for it, own in self.shares.items() if it not in keys}), sent

    def answer(self, message: ToMember, trust: Callable[[], Trust]) -> tuple[Self, list[Answer]]:
        """The caller must store the answers, and the new state, before any leaves."""
        remainders, answers = dict(self.remainders), []
        for call in message.calls:
            if known := remainders.pop(call.roster, None):
                after, answer = known.answer(call, trust().approved)
                remainders |= {call.roster: after} if after else {}
                answers.append(answer)
        return replace(self, remainders=remainders), answers

    def receive(
        self, message: ToMember, words: Words, trust: Callable[[], Trust]
    ) -> tuple[Self, list[Masked]]:
        """Masks each offered share that is on a roster, and offers the others. Returns the masked shares.

        The caller must store them, and destroy the shares that the new state lacks, before any leaves.
        One that came too late grows on until the next sum: if the server lied about that, it has cost the
        server a sum.
        """
        shares, remainders, masked, hints = dict(self.shares), dict(self.remainders), [], self.hints
        for roster in message.rosters:
            key = next((key for key, it in shares.items() if it.offered and it.is_on(roster)), None)
            if key and shares[key].has_keys_for((now := trust()).key):
                share = shares.pop(key)
                if (found := words(key)) is not None:
                    sent, remainder = share.mask(found, roster, now.key, now.approved)
                    remainders |= {roster.digest: remainder} if remainder else {}
                    masked.append(sent)
        for key, share in shares.items():
            if share.keys:
                waits = share.offered and share.offer(self.due).nonce not in message.late
                shares[key] = replace(share, offered=self.due > max(message.over, 0) or waits)
        if 0 < len(message.hints) <= HINT_BYTES:
            with suppress(ValueError):
                _HINTS.validate_json(message.hints)
                hints = message.hints
        seal = message.seal or self.seal
        return replace(self, shares=shares, hints=hints, seal=seal, remainders=remainders), masked

    def reply(self) -> FromMember:
        offers = [share.offer(self.due) for share in self.shares.values() if share.offered]
        return FromMember.model_construct(offers=offers, hints=hints_digest(self.hints))
