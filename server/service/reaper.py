"""Ends the processes that we started and removes their scratch folder, even if we are killed.

Those processes inherit a random mark in their environment. A small watcher waits for our end of a pipe to
close, then kills, by process id, whatever carries the mark.

Reapers nest, as a server's does in a federation's. A process then carries both marks, and the outer reaper
spares the inner watcher, which has its own folder to remove and ends by itself.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def reaper() -> Iterator[tuple[Path, dict[str, str]]]:
    """Yields a private scratch folder, and the environment to add to each process that is to be ended."""
    mark = f"DPVGER_STARTED_BY_{secrets.token_hex(16)}"
    # Ray puts sockets here, and their paths are limited to about 100 bytes.
    scratch = tempfile.mkdtemp(prefix="dpvger-", dir="/tmp" if len(tempfile.gettempdir()) > 16 else None)
    command = [sys.executable, "-P", __file__, mark, scratch]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        # A process that sets its title overwrites its environment, and so the mark, unless told not to.
        yield Path(scratch), {mark: "1", "SPT_NOENV": "1"}


def _marked(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid() and mark in process.environ():
                found += [process, *process.children(recursive=True)]
    return [process for process in found if not _is_watcher(process)]


def _is_watcher(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[1:3] == ["-P", __file__]
    return False


def _watch(mark: str, scratch: str) -> None:
    sys.stdin.buffer.read()
    deadline = time.monotonic() + 30
    while (left := _marked(mark)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
