"""A large message each way through a throttling proxy on loopback: slow_line [MEGABYTES [MBIT_PER_SECOND]]

The SuperLink, the gateway, the site's link and the server's exchange are the real ones, with their real time
limits. The releases and the model are random bytes, since the line does not look inside.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import record
from tests.support.slow_line import Line


def main(megabytes: float = 24, megabits: float = 2) -> None:
    large, least = os.urandom(int(megabytes * 1e6)), 8 * megabytes / megabits
    with tempfile.TemporaryDirectory() as folder, Line(Path(folder), poll=2) as line:
        line.relay.rate = megabits * 1e6
        for what, carry in {
            "A large release, then a small one": lambda: line.upload(large, b"later", seconds=60 + 3 * least),
            "A large model": lambda: line.download(large, seconds=60 + 3 * least),
        }.items():
            began, before = time.monotonic(), line.relay.carried
            carry()
            took, sent = time.monotonic() - began, (line.relay.carried - before) / len(large)
            record("slow-line", what, took)
            print(f"{what}: {took:.0f} s, {took / least:.2f} x the line's least, {sent:.2f} x the bytes")
        assert (line.received, line.models) == ([large, b"later"], [large])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
