"""The rule by which a site calls an export suspect."""

from dpvger.data.notes import suspect_causes as doubts_on

__all__ = ["doubts_on"]
