"""A site's share, from its first fold to its mask. It outlives the records, with only part of the noise."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.base.settings import Settings
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import in_steps
from dpvger.secagg.masks import KeyPair, masked, noise_part, public_key
from dpvger.secagg.messages import (
    Hex,
    Layout,
    MaskedHeader,
    Offer,
    Roster,
    ShareHeader,
    digest_of,
    pack_masked,
)

Participants = dict[str, Hex]
"""The public key of each site that this one has approved, and its own."""


def new_key(*seed: str | int) -> str:
    """A private X25519 key. With a seed it is no secret, and serves `--reproducible` alone."""
    return (hashlib.sha256(repr(seed).encode()).digest() if seed else os.urandom(32)).hex()


def public_of(private: str) -> str:
    return public_key(bytes.fromhex(private)).hex()


def participants_digest(participants: Participants) -> str:
    return digest_of(sorted(participants.items()))


class ShareKeys(Settings):
    """Fixed before a share is offered, so that no later approval makes the site fail a roster."""

    cohort: Participants
    site: Hex
    share: Hex

    def __repr__(self) -> str:
        return "ShareKeys()"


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

    def extended(self, last: int, labels: tuple[str, ...]) -> Self:
        declared = tuple(dict.fromkeys([*self.header.declared, *labels]))
        return type(self)(self.header.model_copy(update={"last": last, "declared": declared}), self.seed)

    def unscored(self) -> Self:
        """Its histograms will be replaced by noise."""
        return replace(self, header=self.header.model_copy(update={"binning": None}))

    def with_keys(self, participants: Participants, key: str) -> Self:
        seed = () if self.seed is None else (self.seed, self.header.site, self.header.first)
        return replace(self, keys=ShareKeys(cohort=participants, site=key, share=new_key(*seed)))

    def offer(self, round: int) -> Offer:
        assert self.keys is not None
        return Offer(
            round=round,
            agreement=self.header.terms.agreement(participants_digest(self.keys.cohort)),
            nonce=public_of(self.keys.share),
            cohort_size=len(self.keys.cohort),
            binning=self.header.binning,
        )

    def is_on(self, roster: Roster) -> bool:
        """Whether the roster has this share's nonce and terms, and none but approved members."""
        if self.keys is None or not roster.members.keys() <= self.keys.cohort.keys():
            return False
        offer = self.offer(roster.round)
        return (roster.agreement, roster.members.get(self.header.site)) == (offer.agreement, offer.nonce)

    def mask(self, words: Array, roster: Roster) -> bytes:
        """The bytes that may leave. The caller must destroy the share as it keeps them: it is masked once.

        Raises ValueError for a roster that the share is not on, or that has an unusable nonce.
        """
        if self.keys is None or not self.is_on(roster):
            raise ValueError("The share is not on this roster.")
        header = (self if self.header.binning == roster.binning else self.unscored()).header
        keys, names = self.keys, sorted(roster.members)
        if header.terms.layout.evaluation and not header.binning:
            words = self._without_scores(words)
        part = max(header.part, noise_part(len(names), header.terms.colluders))
        if part > header.part:
            words = words + self._noise(part - header.part)
        members = [_pair(keys.cohort[name], roster.members[name]) for name in names]
        own, context = _pair(keys.site, keys.share), bytes.fromhex(roster.digest)
        words = masked(words, own, names.index(header.site), members, header.terms.colluders, context)
        fields = {**dict(header), "part": part, "cohort": participants_digest(keys.cohort), "roster": roster}
        return pack_masked(MaskedHeader(**fields), words)

    def _without_scores(self, words: Array) -> Array:
        """Scores of another model than the roster's are destroyed unseen, and the site stays in the sum."""
        scores = np.zeros(len(words), bool)
        for _, mechanism, place in self.header.terms.layout.places():
            scores[place] = mechanism.name == SCORES
        return np.where(scores, self._noise(self.header.part, "unscored"), words)

    def _noise(self, part: float, use: str = "top") -> Array:
        import torch  # A site's main process needs it for nothing else.

        from dpvger.privacy.curator import Curator
        from dpvger.privacy.randomness import Randomness

        header, seed = self.header, self.seed
        randomness = (
            Randomness.secret() if seed is None else Randomness.seeded(seed, header.site, header.first, use)
        )
        words = []
        for _, mechanism, place in header.terms.layout.places():
            noise = Curator(randomness, part).release(mechanism, torch.zeros(place.stop - place.start))
            words.append(in_steps(mechanism, noise.numpy()))
        return np.concatenate(words)


def _pair(site: str, share: str) -> KeyPair:
    return KeyPair(bytes.fromhex(site), bytes.fromhex(share))


class Term(NamedTuple):
    """What a fold's fit hands back to its site. It may have next to no noise, and never leaves the site."""

    layout: Layout
    words: Array

    def to_bytes(self) -> bytes:
        """For the way from a worker. They are of a kind of their own, which `parse_release` refuses."""
        return files.pack("term", 1, "", self.layout.model_dump(mode="json"), {"words": self.words})


def parse_term(data: bytes) -> Term:
    contents = files.unpack(data, "term", 1, "the new term")
    return Term(Layout.model_validate(contents.header), contents.arrays["words"])
