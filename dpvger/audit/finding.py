"""The outcome of one check."""

from dataclasses import dataclass

LEVEL = 1e-12
"""The chance that one statistical check accuses correct code."""


@dataclass(frozen=True)
class Finding:
    """`false_alarm` bounds the chance that correct code fails; it is zero where a check draws no secret."""

    check: str
    subject: str
    passed: bool
    evidence: str
    false_alarm: float = 0.0
