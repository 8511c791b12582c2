"""What the server knows of one site, besides its releases."""

from dataclasses import dataclass, field
from typing import Any, Self

from dpvger.federation import protocol

HALTED = "has stopped releasing, as its ledger was lost or rolled back. Its operator must act."
REFUSED = "had releases refused. The server's log says why."


@dataclass
class SiteState:
    """`model` is the SHA-256 of the one that the site confirmed, and `heard` the time of its last reply.

    A site that was `away` is offered the model again, as its folder may have been restored meanwhile.
    `resumed` holds the rounds after which it began afresh, without the ids that its lost releases used.
    `gone` holds the rounds of its shares that the server has lost, and that the site no longer keeps.
    It is off the line for the last `quiet` seconds of each round.
    """

    connected: bool = False
    heard: float | None = None
    model: str | None = None
    away: bool = False
    quiet: float = 0.0
    failed_offers: int = 0
    pause: int = 0
    resumed: set[int] = field(default_factory=set)
    gone: list[int] = field(default_factory=list)
    refused: set[str] = field(default_factory=set)
    troubles: dict[str, str] = field(default_factory=dict)

    def saved(self) -> dict[str, Any]:
        troubles = [self.troubles[kind] for kind in sorted(self.troubles, reverse=True)]
        return {
            "connected": self.connected,
            "heard": self.heard,
            "model": self.model,
            "quiet": self.quiet,
            "resumed": sorted(self.resumed),
            "gone": self.gone,
            "refused": len(self.refused),
            "trouble": next(iter(troubles), REFUSED if self.refused else None),
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        """Refused releases are forgotten, so that a restart gives them another try."""
        trouble = saved.get("trouble")
        return cls(
            heard=saved.get("heard"),
            model=saved.get("model"),
            away=True,
            quiet=saved.get("quiet", 0.0),
            resumed=set(saved.get("resumed", ())),
            gone=saved.get("gone", []),
            troubles={protocol.RELEASES: trouble} if trouble and trouble != REFUSED else {},
        )
