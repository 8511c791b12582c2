"""A site's side of the secure sum, as a state machine. Each step returns a new state, and stores nothing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from pydantic import TypeAdapter

from dpvger.base.files import Array
from dpvger.privacy.budget import Budget
from dpvger.secagg.messages import HINT_BYTES, FromMember, Hints, ToMember, hints_digest
from dpvger.secagg.share import Participants, Share

_HINTS = TypeAdapter(Hints)


@dataclass(frozen=True)
class Member:
    """`shares` are those not yet masked, by id, oldest first. `due` is the latest round that ends with a sum.

    `hints` is the server's JSON, which applies from the next share.
    """

    shares: Mapping[str, Share]
    due: int = 0
    hints: str = "{}"

    @property
    def clipping(self) -> Hints:
        return _HINTS.validate_json(self.hints)

    def extending(self, after: int, budget: Budget, labels: tuple[str, ...]) -> tuple[Self, str | None]:
        """The share that can take the next batch: one that ends with `after`, with its budget and labels.

        It loses its keys, so that it is not offered during the fit.
        """
        for key, share in self.shares.items():
            layout, follows = share.header.terms.layout, share.header.last == after and not share.offered
            if follows and layout.budget == budget and set(labels) <= set(layout.labels):
                return replace(self, shares={**self.shares, key: replace(share, keys=None)}), key
        return self, None

    def unscored(self) -> Self:
        """For a site that has come to refuse private scores."""
        return replace(self, shares={key: share.unscored() for key, share in self.shares.items()})

    def at_sum(self, round: int, keys: Callable[[], tuple[Participants, str]]) -> Self:
        """Gives keys to every share that has begun by `round`, at whose end a sum is due."""
        due = max(round, self.due)
        shares = {
            key: share.with_keys(*keys()) if share.header.first <= due and not share.keys else share
            for key, share in self.shares.items()
        }
        return replace(self, shares=shares, due=due)

    def receive(self, message: ToMember, words: Callable[[str], Array | None]) -> tuple[Self, list[bytes]]:
        """Masks each offered share that is on a roster, and offers the others. Returns the masked shares.

        The caller must store them, and destroy the shares that the new state lacks, before any leaves.
        A share whose `words` are damaged is given up. One that came too late grows on until the next sum:
        if the server lied about that, it has cost the server a sum.
        """
        shares, masked, hints = dict(self.shares), [], self.hints
        for roster in message.rosters:
            if key := next((key for key, it in shares.items() if it.offered and it.is_on(roster)), None):
                share = shares.pop(key)
                if (found := words(key)) is not None:
                    masked.append(share.mask(found, roster))
        for key, share in shares.items():
            if share.keys:
                waits = share.offered and share.offer(self.due).nonce not in message.late
                shares[key] = replace(share, offered=self.due > max(message.over, 0) or waits)
        if 0 < len(message.hints) <= HINT_BYTES:
            with suppress(ValueError):
                _HINTS.validate_json(message.hints)
                hints = message.hints
        return replace(self, shares=shares, hints=hints), masked

    def reply(self) -> FromMember:
        offers = [share.offer(self.due) for share in self.shares.values() if share.offered]
        return FromMember.model_construct(offers=offers, hints=hints_digest(self.hints))
