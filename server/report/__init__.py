"""`report.html`: one self-contained page about a run, from a simulation or a real server."""

from server.report.page import FILE, write_report

__all__ = ["FILE", "write_report"]
