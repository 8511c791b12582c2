"""What a status asks its operator to look into. A site's alerts follow from its records, and stay there."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Alert:
    """`code` is stable, for programs; `text` is for people. At the server, `site` names whom it is about."""

    code: str
    text: str
    site: str | None = None


def listed(alerts: Iterable[Alert]) -> dict[str, Any]:
    """The keys of a status: `alerts` holds the texts, and `alert_details` each whole alert."""
    details = [asdict(alert) for alert in alerts]
    return {"alerts": [each["text"] for each in details], "alert_details": details}
