"""Ctrl-C and SIGTERM, made dependable.

A process that a script starts in the background inherits SIGINT as ignored, and Python discards a
KeyboardInterrupt that is raised inside a finaliser. So the handler is always installed, and it also leaves
a mark that long loops check.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_listening = False
_requests = 0
_shielded = False


def listen() -> None:
    """From now on, SIGINT and SIGTERM raise KeyboardInterrupt in the main thread."""
    global _listening
    _listening = True
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle)


def relisten() -> None:
    """Takes the signals back from a library that installed its own handlers, if they were ours before."""
    if _listening:
        listen()


def _handle(number: int, frame: FrameType | None) -> None:
    global _requests
    _requests += 1
    check()


def requested() -> bool:
    return _requests > 0


def repeated() -> bool:
    return _requests > 1


def check() -> None:
    """Raises KeyboardInterrupt if a stop was ever requested."""
    if _requests and not _shielded:
        raise KeyboardInterrupt


@contextmanager
def shielded() -> Iterator[None]:
    """Lets a start-up or clean-up finish. The next `check` acts on a stop that was requested meanwhile."""
    global _shielded
    before, _shielded = _shielded, True
    try:
        yield
    finally:
        _shielded = before
