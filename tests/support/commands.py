"""Runs the product's commands, in this process or in one of their own."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import psutil

from dpvger.base import stopping

ROOT = Path(__file__).parents[2]


def line(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def environment(**more):
    """For a child process that must import this checkout from any folder."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def run_here(module, *arguments):
    """The exit status of `python -m module`, without the seconds that a new process spends on imports."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with (
            mock.patch.object(sys, "argv", [module, *map(str, arguments)]),
            mock.patch.object(stopping, "_listening", False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
            runpy.run_module(module, run_name="__main__")
    except SystemExit as leaving:
        return leaving.code or 0
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return 0


def wait_until(condition, seconds=180):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


@cache
def loopback_only():
    """A prefix that runs a command in a network namespace of its own, or None where that is not allowed."""
    prefix = [
        "unshare",
        "-n" if os.geteuid() == 0 else "-rn",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else None


def alive(processes):
    """Those that still run. A zombie has ended, even if nobody has collected it yet."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
