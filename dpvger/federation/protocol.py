"""The two messages from the server to a site, and the replies. Either message may be repeated at will.

Both hold the protocol's `version` and `study` (the terms, as JSON). Every reply holds a `status`, and the
site's own `study` if the two differ. RELEASES is a `Request`, answered by a `Reply`. MODEL holds `model`,
which if empty recalls the site's copy, and for a table the published cohort, as `reference`. Its
`receipts` are the headers of the releases that were opened from the site's own shares.

On the wire, a message is one flat record. Fields that a party does not know are ignored.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from dpvger.base.files import MAX_BYTES
from dpvger.release import MAX_ROUND
from dpvger.secagg.messages import FromMember, ToMember

VERSION = 1
RECORD = "dpvger"
RELEASES = "query.releases"
MODEL = "query.model"
REPLY_BYTES = 32 << 20  # A reply stops growing here, but always takes one release.
OBJECT_BYTES = MAX_BYTES + (1 << 20)  # Of one request or response on the wire.
PIECE_BYTES = 4 << 20  # At most. Large objects cross the line in pieces, each in a request of its own.
REFERENCE_FILE, REFERENCE_BYTES = "reference.json", 4 << 20
MAX_OBJECTS = 3  # Flower sends a message as a tree of objects: the message, its records, and our one record.


class Status(StrEnum):
    """Fixed codes: the text of an exception could quote a record."""

    OK = "ok"
    OTHER_VERSION = "other-version"
    OTHER_STUDY = "other-study"
    HALTED = "halted"
    FAILED = "failed"


Round = Annotated[int, Field(ge=0, le=MAX_ROUND, strict=True)]


@dataclass(frozen=True)
class Held:
    """A site's release or masked share, as the server knows it. A `pending` share waits for its sum.

    One that was `withdrawn` after it was damaged or lost has no `sha256`.
    """

    first: int
    round: int
    sha256: str
    pending: bool = False
    withdrawn: bool = False


class Request(ToMember):
    """Asks for the releases and masked shares that the server lacks, but for those that it says to `skip`.

    `have` holds a "ROUND:SHA256" for each that it knows, and `first` the round that each begins with.
    """

    have: list[str]
    first: list[Round] = Field(default_factory=list)
    pending: list[Round] = Field(default_factory=list)
    withdrawn: list[Round] = Field(default_factory=list)
    skip: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, held: Iterable[Held], skip: Iterable[str], sums: ToMember) -> Self:
        held = sorted(held, key=lambda each: each.round)
        return cls.model_construct(
            have=[mention(each.round, each.sha256) for each in held if each.sha256],
            first=[each.first for each in held if each.sha256],
            pending=[each.round for each in held if each.pending],
            withdrawn=[each.round for each in held if each.withdrawn],
            skip=sorted(skip),
            **dict(sums),
        )

    @property
    def held(self) -> list[Held]:
        named = {int(round): sha256 for round, sha256 in (each.split(":") for each in self.have)}
        firsts, pending, withdrawn = (
            dict(zip(named, self.first, strict=False)),
            set(self.pending),
            set(self.withdrawn),
        )
        return [
            Held(firsts.get(round, round), round, sha256, round in pending, round in withdrawn)
            for round, sha256 in (dict.fromkeys(withdrawn, "") | named).items()
        ]


class Reply(FromMember):
    """`releases` has the answers to calls, and then releases and masked shares, oldest first.

    `more` says that the size limit held some back.
    `resumed` holds the rounds after which the site began afresh without its ledger. `gone` holds those of
    shares that the server once confirmed and now lacks, and that the site no longer keeps. A real site is
    `quiet`, and off the line, for so many seconds before each round's end.
    """

    releases: list[bytes]
    more: bool
    resumed: list[Round] = Field(default_factory=list)
    gone: list[Round] = Field(default_factory=list)
    quiet: float = Field(default=0, ge=0, le=1e9)


def mention(round: int, sha256: str) -> str:
    """One entry of `have`."""
    return f"{round}:{sha256}"
