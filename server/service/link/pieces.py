"""Large objects on their way to or from one site, held by the gateway while they cross the line in pieces.

Flower limits a request's age, a push session and the silence between heartbeats to minutes. So the SuperLink
only ever sees whole objects, over loopback, and each request on the real line is short.
"""

from dataclasses import dataclass, field

from dpvger.federation import protocol


@dataclass
class Pieces:
    """Objects go by their hashes, so a repeated message finds what an earlier attempt left."""

    arriving: dict[str, bytearray] = field(default_factory=dict)
    leaving: dict[str, bytes] = field(default_factory=dict)

    def add(self, name: str, offset: int, piece: bytes) -> int:
        """Returns the offset at which the site should go on. Older objects make room, up to the limits."""
        held = self.arriving[name] = self.arriving.pop(name, bytearray())
        if offset == len(held):
            held += piece
        while (
            len(self.arriving) > protocol.MAX_OBJECTS
            or sum(map(len, self.arriving.values())) > protocol.OBJECT_BYTES
        ):
            del self.arriving[next(iter(self.arriving))]
        if name not in self.arriving:
            raise ValueError("The object is too large.")
        return len(held)

    def cut(self, name: str, offset: int, size: int) -> bytes:
        """The object is let go with its last piece."""
        whole = self.leaving[name]
        if offset + size >= len(whole):
            del self.leaving[name]
        return whole[offset : offset + size]
