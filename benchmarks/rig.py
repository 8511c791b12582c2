"""The rig is in tests/support."""

from tests.support.rig import rows

__all__ = ["rows"]
