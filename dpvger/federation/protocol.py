"""The two messages from the server to a site, and the replies. Either message may be repeated at will.

RELEASES asks for the releases that the server lacks. It holds `study` (the terms, as JSON), `have` (a
"ROUND:SHA256" for each release of this site that the server holds or has withdrawn) and `skip` (the SHA-256
of each that it refused). The reply holds `releases` (oldest first) and `more` (whether the size limit held
some back). A site that has resumed without its ledger adds `resumed`, the rounds after which it did.

In a secure sum, masked shares travel as releases do, each under its last round. The request may add `rosters`
and `hints` (as JSON), `over` (the latest round whose sum takes no more shares) and `late` (the nonces of the
site's offers that missed it). The reply adds `offers` and `hints`, the digest of those that the site holds.

MODEL holds `study` and `model`; an empty `model` recalls the site's copy. Every reply holds a `status`, and
a site's own `study` if the two differ.
"""

import hashlib
from enum import StrEnum

from dpvger.base.files import MAX_BYTES

VERSION = 1
RECORD = "dpvger"
RELEASES = "query.releases"
MODEL = "query.model"
REPLY_BYTES = 32 << 20  # A reply stops growing here, but always takes one release.
OBJECT_BYTES = MAX_BYTES + (1 << 20)  # Of one request or response on the wire.
PIECE_BYTES = 4 << 20  # At most. Large objects cross the line in pieces, each in a request of its own.
HINT_BYTES = 16 << 20
MAX_OBJECTS = 3  # Flower sends a message as a tree of objects: the message, its records, and our one record.


class Status(StrEnum):
    """Fixed codes: the text of an exception could quote a record."""

    OK = "ok"
    OTHER_VERSION = "other-version"
    OTHER_STUDY = "other-study"
    HALTED = "halted"
    FAILED = "failed"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def mention(round: int, sha256: str) -> str:
    """One entry of `have`."""
    return f"{round}:{sha256}"
