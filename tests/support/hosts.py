"""Hosts in network namespaces of their own, and a real HTTP proxy. No packet can leave this machine.

A wire carries IP packets between two TUN devices, and itself delays and drops them: not every kernel
has netem.
"""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress

CLONE_NEWNET, TUNSETIFF, IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001
libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), "cannot make or enter a network namespace; run this as root")


class Machine:
    """This thread, and each process that it starts, is on the machine that was last made or entered."""

    def __init__(self, address):
        _checked(libc.unshare(CLONE_NEWNET))
        self.address, self._namespace = address, os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    def enter(self):
        _checked(libc.setns(self._namespace, CLONE_NEWNET))

    def plug(self, peer):
        self.enter()
        device = os.open("/dev/net/tun", os.O_RDWR)
        request = fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"wire%d", IFF_TUN_NO_PI))
        name = request[:16].rstrip(b"\0").decode()
        subprocess.run(["ip", "address", "add", self.address, "peer", peer.address, "dev", name], check=True)
        subprocess.run(["ip", "link", "set", name, "up"], check=True)
        return device


class Wire:
    """Each way, a packet takes `delay` seconds, or is lost with the chance `loss`. Both may be changed."""

    def __init__(self, one, other, delay, loss):
        self.delay, self.loss, self.sent, self.lost = delay, loss, 0, 0
        ends = one.plug(other), other.plug(one)
        threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, one, other):
        under_way = deque()
        while True:
            wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
            for end in select.select([one, other], [], [], wait)[0]:
                packet, lost = os.read(end, 1 << 16), random.random() < self.loss
                self.sent, self.lost = self.sent + 1, self.lost + lost
                if not lost:
                    under_way.append((time.monotonic() + self.delay, other if end == one else one, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                with suppress(OSError):
                    os.write(*under_way.popleft()[1:])


@contextmanager
def tinyproxy(folder, address, *settings):
    """Yields its process once it listens. Its log is proxy.log in `folder`."""
    host, port = address.split(":")
    (config := folder / "proxy.conf").write_text("\n".join([f"Listen {host}", f"Port {port}", *settings, ""]))
    with (folder / "proxy.log").open("w") as log:
        process = subprocess.Popen(["tinyproxy", "-d", "-c", config], stdout=log, stderr=log)
    try:
        while "Accepting connections" not in (folder / "proxy.log").read_text():
            assert process.poll() is None, (folder / "proxy.log").read_text()
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()
