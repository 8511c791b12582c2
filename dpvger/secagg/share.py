"""A site's share, from its first fold to its last answer. It outlives the records, with part of the noise."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.base.settings import Settings
from dpvger.secagg import masks
from dpvger.secagg.masks import KeyPair, derived, masked, noise_part, public_of
from dpvger.secagg.messages import (
    Answer,
    AnswerHeader,
    Call,
    Hex,
    Layout,
    Losses,
    MaskedHeader,
    Offer,
    Roster,
    Seal,
    ShareHeader,
    Statistic,
    StoredRoster,
    digest_of,
    from_text,
    pack_masked,
)

MOST_STORED = 0.5
"""Of a release's variance. Two answers of a restored share then differ by a release's noise, or more."""

Participants = dict[str, Hex]
"""The public key of each site that this one has approved, and its own."""


def new_key(*seed: str | int) -> str:
    """A private X25519 key. With a seed it is no secret, and serves `--reproducible` alone."""
    return (hashlib.sha256(repr(seed).encode()).digest() if seed else os.urandom(32)).hex()


def participants_digest(participants: Participants) -> str:
    return digest_of(sorted(participants.items()))


def _keys_digest(roster: Roster, participants: Participants) -> str:
    return digest_of([participants.get(name) for name in sorted(roster.members)])


class Masked(NamedTuple):
    header: MaskedHeader
    data: bytes


class ShareKeys(Settings):
    """Fixed before a share is offered, so that no later approval makes the site fail a roster.

    `share` is the private half of its nonce. The noise that it gets on leaving follows from the `seed`.
    """

    cohort: Participants
    share: Hex
    seed: Hex
    losses: Losses = None

    def __repr__(self) -> str:
        return "ShareKeys()"


class Remainder(Settings):
    """What a site keeps of a masked share until its sum opens: the `seed` of its removable noise, and `keys`
    for both passes with each neighbour. `trusted` is a digest of the members' keys, as they were approved.

    `lost` only grows. The second pass must not hold a member with whom a key has been given up.
    """

    site: str
    last: int
    sha256: str
    roster: StoredRoster
    losses: int
    trusted: Hex
    part: float
    statistics: tuple[Statistic, ...]
    seed: Hex
    keys: dict[str, tuple[Hex, Hex]]
    lost: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "Remainder()"

    def without(self, lost: Iterable[str]) -> Self:
        others = self.roster.members.keys() - {self.site}
        return self.model_copy(update={"lost": tuple(sorted(others & {*self.lost, *lost}))})

    def answer(self, call: Call, approved: Participants) -> tuple[Self | None, Answer]:
        """Keys are given freely: they can only lay bare a plain release. The noise is taken out once.

        If a member is no longer `approved`, the site gives up all its keys, and so its place in the sum. No
        word may depend on that: a restored copy would put one mask on two contents.
        """
        trusts = _keys_digest(self.roster, approved) == self.trusted
        after = self.without(call.lost if trusts else self.roster.members)
        keys = {name: first for name, (first, _) in self.keys.items() if name in after.lost}
        header = AnswerHeader(site=self.site, roster=self.roster.digest, lost=after.lost, keys=keys)
        if not call.final or set(call.lost) != set(after.lost) or len(after.lost) > self.losses or not trusts:
            return after, Answer(header)
        survivors = []
        for name in self.keys.keys() - after.lost:
            key = derived(bytes.fromhex(self.keys[name][1]), "second pass", digest_of(after.lost))
            survivors.append((key, self.site < name))
        noise = _noise(self.statistics, 1 - self.part, bytes.fromhex(self.seed))
        words = masked(-noise.astype("<i4"), survivors)
        return None, Answer(header.model_copy(update={"final": True}), words)


@dataclass(frozen=True)
class Share:
    """`seed` is None except under `--reproducible`. `keys` is None until a sum is due.

    A nonce stands for one content. Otherwise a site that was brought back from a copy could put one mask on
    two, whose difference is a batch with next to no noise. So a share that grows loses its keys, and one that
    is `offered`, and may be on a roster, must not grow.
    """

    header: ShareHeader
    seed: int | None = None
    keys: ShareKeys | None = None
    offered: bool = False

    def _with(self, **changes: object) -> Self:
        return replace(self, header=self.header.model_copy(update=changes))

    def extended(self, last: int, labels: tuple[str, ...]) -> Self:
        declared = tuple(dict.fromkeys([*self.header.declared, *labels]))
        return replace(self._with(last=last, declared=declared), keys=None, offered=False)

    def padded(self, words: Array, recipient: str) -> tuple[Self, Array]:
        """Each batch gets a new pad before it is stored, so that no copies of the share show anything."""
        nonce, key = masks.new_pad(recipient)
        seals = (*self.header.seals, Seal(recipient=recipient, nonce=nonce))
        return self._with(seals=seals), masked(words, [(key, True)])

    def unscored(self) -> Self:
        """Its histograms will be replaced by noise. That is another content, which needs another nonce."""
        return replace(self._with(binning=None), keys=None, offered=False) if self.header.binning else self

    def with_keys(self, participants: Participants, losses: int) -> Self:
        seed = () if self.seed is None else (self.seed, self.header.site, self.header.first)
        noise = new_key(*seed, "noise") if seed else new_key()
        keys = ShareKeys(cohort=participants, share=new_key(*seed), seed=noise, losses=losses)
        return replace(self, keys=keys, offered=False)

    def has_keys_for(self, key: str) -> bool:
        return self.keys is not None and self.keys.cohort[self.header.site] == public_of(key)

    def offer(self, round: int) -> Offer:
        assert self.keys is not None
        return Offer(
            round=round,
            agreement=self.header.terms.agreement(participants_digest(self.keys.cohort), self.keys.losses),
            nonce=public_of(self.keys.share),
            cohort_size=len(self.keys.cohort),
            binning=self.header.binning,
        )

    def is_on(self, roster: Roster) -> bool:
        """Whether the roster has this share's nonce and terms, and none but approved members."""
        if self.keys is None or not roster.members.keys() <= self.keys.cohort.keys():
            return False
        if len(roster.members) > 1 and not self.header.terms.colluders:
            return False
        offer = self.offer(roster.round)
        return (roster.agreement, roster.members.get(self.header.site)) == (offer.agreement, offer.nonce)

    def alone(self, words: Array, key: str) -> Masked:
        """As a plain release, which relies on no other site. The caller must destroy the share."""
        site, terms = self.header.site, self.header.terms.model_copy(update={"colluders": 0})
        share = self._with(terms=terms).with_keys({site: public_of(key)}, 0)
        offer = share.offer(self.header.last)
        roster = Roster(
            round=offer.round, agreement=offer.agreement, members={site: offer.nonce}, binning=offer.binning
        )
        return share.mask(words, roster, key, {})[0]

    def mask(
        self, words: Array, roster: Roster, key: str, approved: Participants
    ) -> tuple[Masked, Remainder | None]:
        """What may leave. The caller must destroy the share as it keeps that: it is masked once.

        `key` is the site's own. The noise follows from the share's seed and the roster, so a restored copy
        either repeats an answer exactly, or draws independent noise.
        Raises ValueError for a roster that the share is not on, or that has an unusable nonce.
        """
        if self.keys is None or not self.is_on(roster):
            raise ValueError("The share is not on this roster.")
        header = (self if self.header.binning == roster.binning else self.unscored()).header
        keys, names, layout = self.keys, sorted(roster.members), header.terms.layout
        absent, trusted = (header.terms.colluders, keys.losses or 0), _keys_digest(roster, keys.cohort)
        part = max(header.part, noise_part(len(names), *absent))
        if keys.losses is None and _keys_digest(roster, approved) != trusted:
            part = 1  # It has no second pass to refuse.
        context = digest_of([roster.digest, part])
        top, seed, scores = (
            derived(bytes.fromhex(keys.seed), use, context) for use in ("top", "removable", "scores")
        )
        own = [each for each in header.seals if each.recipient == public_of(key)]
        words = masked(words, [(masks.pad_key(key, each.nonce), False) for each in own])
        statistics = layout.statistics
        if layout.evaluation and not header.binning:  # Scores of another model are destroyed unseen.
            words = np.where(layout.scores, _noise(statistics, header.part, scores), words)
        if part > header.part:
            words += _noise(statistics, part - header.part, top)
        if keys.losses is not None:
            words += _noise(statistics, 1 - part, seed)
        index = names.index(header.site)
        others = {
            at: KeyPair(keys.cohort[names[at]], roster.members[names[at]])
            for at in masks.neighbours(index, len(names), sum(absent))
        }
        pairs = masks.pair_keys(
            KeyPair(key, keys.share), index, others, roster.digest, keys.losses is not None
        )
        fields = {**dict(header), "part": part, "seals": [it for it in header.seals if it not in own]}
        stated = MaskedHeader(
            **fields, cohort=participants_digest(keys.cohort), roster=roster, losses=keys.losses
        )
        data = pack_masked(stated, masked(words, [(first, index < at) for at, (first, _) in pairs.items()]))
        if keys.losses is None or not pairs:
            return Masked(stated, data), None
        return Masked(stated, data), Remainder(
            site=header.site,
            last=header.last,
            sha256=files.sha256_of(data),
            roster=roster,
            losses=keys.losses,
            trusted=trusted,
            part=part,
            statistics=statistics,
            seed=seed.hex(),
            keys={names[at]: (first.hex(), second.hex()) for at, (first, second) in pairs.items()},
        )


def _noise(statistics: Sequence[Statistic], part: float, seed: bytes) -> Array:
    sizes = [each.size for each in statistics]
    if part <= 0:
        return np.zeros(sum(sizes), "<i8")
    from dpvger.privacy.curator import Curator  # A site's main process needs PyTorch for nothing else.
    from dpvger.privacy.randomness import Randomness

    return Curator(Randomness(seed, private=True), part).words([it.mechanism for it in statistics], sizes)


class Term(NamedTuple):
    """What a fold's fit hands back to its site. It may have next to no noise, and never leaves the site."""

    layout: Layout
    words: Array

    def to_bytes(self) -> bytes:
        """For the way from a worker. They are no container, so `parse_release` refuses them."""
        return b"\n".join([self.words.data, self.layout.model_dump_json().encode()])


def parse_term(data: bytes) -> Term:
    end = data.rindex(b"\n")
    return Term(from_text(Layout, data[end + 1 :].decode()), np.frombuffer(data, "<i8", end // 8))
