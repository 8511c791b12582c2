"""The log of a long-running process. It outlives retention, so it never holds an exception's text."""

import logging
import os
import sqlite3
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REPEAT_AFTER = 3600.0


def describe(error: BaseException) -> str:
    """The type and place of an error, and the system's own words where those can quote nothing."""
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    if isinstance(error, sqlite3.Error) and hasattr(error, "sqlite_errorname"):
        return f"the ledger reports {error.sqlite_errorname}"
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Repeats a warning once an hour at most, and outlives a full disk.

    A record may say that it `ends` the warnings that begin with some words. Those are then news again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._said: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if ends := getattr(record, "ends", None):
            self._said = {said: then for said, then in self._said.items() if not said.startswith(ends)}
        if record.levelno >= logging.WARNING:
            now, text = time.monotonic(), record.getMessage()
            self._said = {said: then for said, then in self._said.items() if now - then < REPEAT_AFTER}
            if text in self._said:
                return
            self._said[text] = now
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage())
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.capitalize()}: "
        return f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(record.created))} {level}{text}"

    def handleError(self, record: logging.LogRecord) -> None:
        """A line that cannot be written is lost."""


@contextmanager
def logging_to_stderr(package: str) -> Iterator[None]:
    logger, handler = logging.getLogger(package), _Handler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
