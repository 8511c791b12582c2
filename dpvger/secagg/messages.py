"""What sites and the server tell each other of a sum: layouts, offers, rosters, masked shares and answers."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, Json, PlainSerializer, model_validator

from dpvger.base import files
from dpvger.base.files import MAX_BYTES, Array
from dpvger.base.settings import Name, Settings, kept_for_latest
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.release import MAX_MEMBERS, MAX_ROUND, Contribution
from dpvger.secagg.masks import shared_secrets
from dpvger.studies.evaluation import Binning, Evaluation

Vector = tuple[Annotated[float, Field(ge=-1e12, le=1e12)], ...]
Parsed = TypeVar("Parsed", bound=Settings)


class Hint(Settings):
    """What earlier sums say of one label: its mean, how far records lie from it, and their number in a sum.

    It comes from the server. Any hint is safe, since the noise is scaled to the clip that a site uses.
    """

    centre: Vector
    clip: float = Field(gt=0)
    count: int = Field(ge=0, le=10**10)


Hints = dict[str, Hint]


class Statistic(Settings):
    """`size` numbers, which one record moves by at most the mechanism's sensitivity."""

    mechanism: Mechanism
    size: int = Field(ge=1, le=1 << 25)


class LabelLayout(Settings):
    """An empty `centre` is the origin. That of a table's joint statistics is their probe."""

    centre: Vector
    statistics: tuple[Statistic, ...] = Field(min_length=1, max_length=64)


class Layout(Settings):
    """It has every label of the study, so each holds noise whether or not its records arrive.

    With an `evaluation`, each label's last statistic is its histograms of scores. `joint` has a table's
    statistics of all labels' records, whose `places` come last and have no label.
    """

    budget: Budget
    labels: dict[str, LabelLayout]
    evaluation: Evaluation | None = Field(default=None, exclude_if=lambda given: given is None)
    joint: LabelLayout | None = Field(default=None, exclude_if=lambda given: given is None)

    def places(self) -> Iterator[tuple[str | None, Mechanism, slice]]:
        start = 0
        for label, own in (*self.labels.items(), (None, self.joint)):
            for statistic in own.statistics if own else ():
                yield label, statistic.mechanism, slice(start, start + statistic.size)
                start += statistic.size

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return tuple(Statistic(mechanism=it, size=at.stop - at.start) for _, it, at in self.places())

    @property
    def scores(self) -> Array:
        """Which words are histograms of scores."""
        return np.concatenate([np.full(it.size, it.mechanism.name == SCORES) for it in self.statistics])

    @property
    def tallied(self) -> bool:
        """Whether it holds a table's histograms, and not moments of vectors."""
        return any(mechanism.name == "histogram" for _, mechanism, _ in self.places())

    @property
    def size(self) -> int:
        return max((place.stop for *_, place in self.places()), default=0)


class Fold(Settings):
    """Asks a fit for a term of a share, with `part` of the variance. A new share has no `layout` yet."""

    part: float = Field(ge=0, le=1)
    layout: Layout | None = None
    hints: Hints = Field(default_factory=dict)


FORMAT = 2
KIND = "masked share"
ANSWER = "answer"
MAX_SUMS = 16  # In one message. A site has one share, or two just after it changes its budget.
HINT_BYTES = 16 << 20

Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
RoundNumber = Annotated[int, Field(ge=1, le=MAX_ROUND)]
Scored = Annotated[Binning | None, Field(exclude_if=lambda given: given is None)]
Names = Annotated[tuple[Name, ...], Field(max_length=MAX_MEMBERS)]
Losses = Annotated[int | None, Field(ge=0, le=MAX_MEMBERS, exclude_if=lambda given: given is None)]
"""How many members a sum may lose. A share that was offered in format 1 has None, and only one pass."""


@lru_cache(maxsize=MAX_MEMBERS)
def _usable(key: str) -> str:
    shared_secrets("00" * 32, key)
    return key


PublicKey = Annotated[Hex, AfterValidator(_usable)]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@lru_cache(maxsize=2)
def hints_digest(hints: str) -> str:
    return hashlib.sha256(hints.encode()).hexdigest()


@lru_cache(maxsize=8)
def _parsed(kind: type[Settings], text: str) -> Any:
    return kind.model_validate_json(text)


def from_text(kind: type[Parsed], given: Parsed | str) -> Parsed:
    """Terms and rosters are long, and alike in all shares of a sum. Kept as JSON text, each is read once."""
    return _parsed(kind, given) if isinstance(given, str) else given


class SumTerms(Settings):
    """What the members of a sum have in common, besides the participants. A plain share has 0 `colluders`."""

    study: Name
    digest: Hex
    colluders: int = Field(ge=0)
    private: bool
    layout: Layout

    def agreement(self, participants: str, losses: int | None) -> str:
        """`participants` is their digest."""
        return _agreement(_text_of(self), participants, losses)


@kept_for_latest
def _text_of(terms: SumTerms) -> str:
    return terms.model_dump_json()


StoredTerms = Annotated[
    SumTerms, BeforeValidator(partial(from_text, SumTerms)), PlainSerializer(lambda it: _text_of(it), str)
]


@lru_cache(maxsize=8)
def _agreement(terms: str, participants: str, losses: int | None) -> str:
    """Python takes milliseconds to write a layout's centres, and each share asks several times."""
    return digest_of([json.loads(terms), participants, *([] if losses is None else [losses])])


class Offer(Settings):
    """A share is ready for the sum of `round`. Its nonce is a public key that was made for it alone."""

    round: RoundNumber
    agreement: Hex
    nonce: PublicKey
    cohort_size: int = Field(ge=1, le=MAX_MEMBERS)
    binning: Scored = None


class Roster(Settings):
    """The members of one sum, with their nonces, and the one model whose scores it holds."""

    round: RoundNumber
    agreement: Hex
    members: dict[Name, Hex] = Field(min_length=1, max_length=MAX_MEMBERS)
    binning: Scored = None

    @cached_property
    def digest(self) -> str:
        """Every mask is derived from it, so members who were told different things cancel nothing."""
        scored = [self.binning.model_dump(mode="json")] if self.binning else []
        return digest_of([self.round, self.agreement, sorted(self.members.items()), *scored])

    @property
    def name(self) -> str:
        """Stands where a release has the name of its site."""
        return f"sum-{self.digest[:16]}"


StoredRoster = Annotated[
    Roster, BeforeValidator(partial(from_text, Roster)), PlainSerializer(lambda it: it.model_dump_json(), str)
]


class Call(Settings):
    """Asks a member of the `roster`, by its digest, for its keys with those who are `lost`.

    If it is `final`, the member is also to take its removable noise out of the survivors' sum.
    """

    roster: Hex
    lost: Names = ()
    final: bool = False


class _Message(BaseModel):
    def fields(self) -> dict[str, Any]:
        """As a flat record for the wire, in which each roster and offer is JSON."""
        return self.model_dump(round_trip=True, exclude_defaults=True)


class ToMember(_Message):
    """`over` is the latest round whose sum takes no more shares, and `late` the nonces that missed it.

    `seal` is the server's key for the pads on shares. Any is safe: at worst, a pad hides nothing from it.
    """

    rosters: list[StoredRoster] = Field(default_factory=list, max_length=MAX_SUMS)
    calls: list[Json[Call]] = Field(default_factory=list, max_length=MAX_SUMS)
    seal: PublicKey | None = None
    hints: str = ""
    over: int = 0
    late: list[str] = Field(default_factory=list, max_length=MAX_SUMS)


class FromMember(_Message):
    """`hints` is the digest of those that the site holds. A site outside the sum gives neither field."""

    offers: list[Json[Offer]] | None = None
    hints: str | None = None


class Seal(Settings):
    """A pad, whose key follows from the `nonce` and the private half of the `recipient`'s key."""

    recipient: PublicKey
    nonce: PublicKey


class ShareHeader(Settings):
    """A share holds a site's rounds `first` to `last`, and noise of `part` of a release's variance.

    Its histograms hold the scores of the model in `binning`; without one, only noise. Each batch has left a
    pad on it, which its `seals` name.
    """

    site: Name
    first: RoundNumber
    last: RoundNumber
    declared: tuple[str, ...]
    part: float = Field(gt=0, le=1)
    terms: StoredTerms
    binning: Scored = None
    seals: tuple[Seal, ...] = Field(default=(), max_length=100_000)


class MaskedHeader(ShareHeader):
    """With `losses`, the words hold a whole release's noise, and `part` is what the second pass leaves."""

    cohort: Hex  # The participants' digest.
    roster: StoredRoster
    losses: Losses = None

    @model_validator(mode="after")
    def _belongs_to_its_roster(self) -> Self:
        agrees = self.roster.agreement == self.terms.agreement(self.cohort, self.losses)
        known = set(self.declared) <= set(self.terms.layout.labels)
        if not (agrees and known and self.site in self.roster.members and self.first <= self.last):
            raise ValueError("does not agree with the roster that it names. Get a fresh copy.")
        return self


@dataclass(frozen=True)
class MaskedShare:
    header: MaskedHeader
    words: Array
    sha256: str

    @property
    def contribution(self) -> Contribution:
        header = self.header
        return Contribution(first=header.first, last=header.last, part=header.part, sha256=self.sha256)


def _within_limit(data: bytes, source: str) -> bytes:
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: is over the limit of {MAX_BYTES >> 20} MiB. Use a smaller encoder.")
    return data


def pack_masked(header: MaskedHeader, words: Array) -> bytes:
    """A site must not destroy its share for bytes that no server would take."""
    data = files.pack(KIND, FORMAT, header.terms.digest, header.model_dump(mode="json"), {"words": words})
    return _within_limit(data, "the new share")


def parse_masked(data: bytes, source: str) -> MaskedShare:
    contents = files.unpack(_within_limit(data, source), KIND, FORMAT, source)
    header = validated(MaskedHeader, contents.header, source)
    words = contents.arrays.get("words")
    if words is None or (words.dtype.str, words.shape) != ("<i8", (header.terms.layout.size,)):
        raise InputError(f"{source}: does not have the layout that it names. Get a fresh copy.")
    return MaskedShare(header, words, files.sha256_of(data))


class AnswerHeader(Settings):
    """A member's `keys` with the neighbours that it has been told are `lost`, then or earlier.

    A `final` answer has words too. Added to all survivors', they take out the removable noise. As they hold
    noise alone, 32 bits suffice: the total of 1,000 members' would wrap at 33 standard deviations.
    """

    site: Name
    roster: Hex
    lost: Names
    keys: dict[Name, Hex] = Field(max_length=MAX_MEMBERS)
    final: bool = False


class Answer(NamedTuple):
    header: AnswerHeader
    words: Array | None = None

    def to_bytes(self) -> bytes:
        arrays = {} if self.words is None else {"words": self.words}
        return files.pack(ANSWER, 1, "", self.header.model_dump(mode="json"), arrays)


def parse_answer(data: bytes, source: str) -> Answer:
    contents = files.unpack(data, ANSWER, 1, source)
    header, words = validated(AnswerHeader, contents.header, source), contents.arrays.get("words")
    if (None if words is None else (words.dtype.str, words.ndim)) != (("<i4", 1) if header.final else None):
        raise InputError(f"{source}: does not hold the words that it names. Get a fresh copy.")
    return Answer(header, words)
