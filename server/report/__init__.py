"""`report.html`: one self-contained page about a run, from a simulation or a real server."""
