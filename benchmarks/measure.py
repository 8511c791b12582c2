"""Time and memory of a command, over all its processes."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


def measure(command: Sequence[object]) -> Cost:
    """Memory is the peak sum of proportional set sizes, so that shared pages count once."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                tree = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            with suppress(subprocess.TimeoutExpired):
                run.wait(1)
    if run.returncode:
        raise SystemExit(f"Failed with status {run.returncode}: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - start, peak / 1e9)
