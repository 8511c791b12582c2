"""The two messages from the server to a site, and the replies. Either message may be repeated at will.

RELEASES asks for the releases that the server lacks. It holds `study` (the terms, as JSON) and `have` (a
"ROUND:SHA256" for each release of this site that the server knows). The reply holds `releases` (oldest first)
and `more` (whether the size limit held some back).

MODEL holds `study` and `model`. Every reply holds a `status`, and a site's own `study` if the two differ.
"""

from enum import StrEnum

VERSION = 1
RECORD = "dpvger"
RELEASES = "query.releases"
MODEL = "query.model"
REPLY_BYTES = 32 << 20  # A reply stops growing here, but always takes one release.


class Status(StrEnum):
    """Fixed codes: the text of an exception could quote a record."""

    OK = "ok"
    OTHER_VERSION = "other-version"
    OTHER_STUDY = "other-study"
    HALTED = "halted"
    FAILED = "failed"


def mention(round: int, sha256: str) -> str:
    """One entry of `have`."""
    return f"{round}:{sha256}"
