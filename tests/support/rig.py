"""A deployment of real processes on loopback, for the fault benchmark and the tests.

The sites read the time from a file, so a round lasts as long as its work takes, on any machine.
"""

import json
import math
import os
import resource
import select
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from dpvger.base.disk import write_atomically
from dpvger.errors import InputError
from server.operate import upkeep
from server.operate.new_server import create_server, create_study
from server.service import config as server_config
from server.service.reaper import reaper
from sites.core.ledger import Ledger
from sites.operate.new_site import create_site
from sites.service import config as site_config

ROOT = Path(__file__).parents[2]
STUDY = {
    "name": "wards",
    "encoder": "table",
    "data": {
        "label": "outcome",
        "labels": ["home", "readmitted"],
        "patient": "patient",
        "columns": {"age": {"min": 0, "max": 100}, "sex": {"values": ["F", "M"]}},
    },
    "start": "2030-01-01",
    "period": "1 hour",
}
# The noise on a count is about a fifth of a record, so a record that is used twice shows.
SITE = {"privacy": {"epsilon": 1000, "delta": 1e-6}, "settle": "0 s", "poll": "0.15 s", "release_every": 1}


def rows(patients):
    """An export in which the old are readmitted."""
    lines = [
        f"p{n},{20 + n % 2 * 50 + n % 7},{'FM'[n % 3 % 2]},{STUDY['data']['labels'][n % 2]}" for n in patients
    ]
    return "\n".join(["patient,age,sex,outcome", *lines, ""])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.05)
    return value


class Party:
    """One process with its folder. Its output comes through a pipe, which a full disk leaves alone."""

    def __init__(self, config, arguments, mark):
        self.config, self.folder = config, config.folder
        self.command = ["-m", *map(str, arguments)]
        self._environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **mark}
        self.process, self._lines = None, []

    @property
    def log(self):
        return "".join(self._lines)

    def start(self, python=sys.executable):
        self.process = subprocess.Popen(
            [python, *self.command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=self._environment,
        )
        threading.Thread(target=self._listen, args=(self.process.stdout,), daemon=True).start()

    def _listen(self, stream):
        with stream:
            for line in stream:
                self._lines.append(line)

    def says(self, text, times=1):
        wait(lambda: self.log.count(text) >= times or self.process.poll() is not None, repr(text))
        wait(lambda: self.log.count(text) >= times, f"{text!r} from a process that has ended", 10)

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)

    @contextmanager
    def full_disk(self):
        """Fills the folder's file system if it has one to itself; else every write of the process fails."""
        if os.path.ismount(self.folder):
            with open(self.folder / "filler", "wb", buffering=0) as filler:
                done = threading.Event()
                thread = threading.Thread(target=_fill, args=(filler, done))
                thread.start()
                try:
                    yield
                finally:
                    done.set()
                    thread.join()
                    (self.folder / "filler").unlink()
        else:
            limits = resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            try:
                yield
            finally:
                resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, limits)


def _fill(filler, done):
    """Takes whatever space is freed, too."""
    while not done.is_set():
        try:
            filler.write(bytes(1 << 20))
        except OSError:
            done.wait(0.002)


class Hospital(Party):
    def drop(self, text, name="export.csv"):
        partial = self.folder / "inbox" / f"{name}.part"
        partial.write_text(text)
        partial.rename(partial.with_name(name))

    def files(self):
        """All that can hold a record."""
        return [path for name in ("inbox", "records", "rejected") for path in (self.folder / name).glob("*")]

    def ask(self, question):
        """None while the ledger is not there to answer."""

        def attempt():
            try:
                with closing(Ledger(self.folder)) as ledger:
                    return [question(ledger)]
            except InputError:
                return [None]
            except sqlite3.OperationalError:
                return []

        return wait(attempt, "the ledger's lock")[0]

    def receipts(self):
        return {each.round: each.sha256 for each in self.ask(Ledger.receipts) or ()}


class Relay:
    """An HTTP proxy whose line can be cut or slowed. It leads only to `address`, where the server listens.

    `rate` is in bits a second. A connection is dropped once it has carried `lifetime` bytes.
    """

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = free_address()
        self._target = ("127.0.0.1", int(self.address.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cut, self.rate, self.lifetime, self.carried = False, math.inf, math.inf, 0
        self.connections = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, near):
        self.connections.add(near)
        with near, ExitStack() as ending, suppress(OSError):
            ending.callback(self.connections.remove, near)
            far = ending.enter_context(socket.create_connection(self._target))
            near.recv(4096)
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {near: far, far: near}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            carried = 0
            while not self.cut and carried < self.lifetime:
                for end in select.select(list(other), [], [], 0.05)[0]:
                    if not (data := end.recv(1 << 14)):
                        return
                    time.sleep(8 * len(data) / self.rate)
                    other[end].sendall(data)
                    carried += len(data)
                    self.carried += len(data)


class Rig(ExitStack):
    """With `small_disks`, each party gets a tmpfs of its own, which takes the right to mount."""

    def __init__(self, folder, small_disks=False, aggregation=None, rounds=None, **study):
        super().__init__()
        self.folder, self._small_disks = folder, small_disks
        self.mark = self.enter_context(reaper())[1]
        self.relay = self.enter_context(closing(Relay()))
        self.address, self.sites, self.behind = self.relay.address, {}, 0.0
        create_study(folder / "study.yaml", {**STUDY, "aggregation": aggregation, "rounds": rounds, **study})
        choices = {"listen": self.address, "poll": "0.4 s", "grace": "1 s"}
        path = create_server(self._place("server"), folder / "study.yaml", ["127.0.0.1"], choices)
        self.server = Party(server_config.load_config(path), ["server.serve", path], self.mark)
        self.callback(self.server.kill)
        self.calendar = self.server.config.study.calendar()
        self.open_round(1)

    def _place(self, name):
        (place := self.folder / name).mkdir()
        if self._small_disks:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", place], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", place])
        return place

    def add_site(self, name, tap=False, **choices):
        choices = {**SITE, "name": name, "server": self.address, "proxy": self.relay.url, **choices}
        path = create_site(
            self._place(name), self.folder / "study.yaml", self.server.folder / "server.crt", choices
        )
        upkeep.admit(self.server.config, name, path.with_name("site.pub"))
        arguments = [
            "tests.support.rig_site",
            path,
            self.folder / "clock.json",
            *[self.folder / f"{name}.tap"] * tap,
        ]
        site = self.sites[name] = Hospital(site_config.load_config(path), arguments, self.mark)
        self.callback(site.kill)
        return site

    def set_time(self, when):
        """The wall clock shows `behind` seconds less."""
        self.time = when
        write_atomically(
            self.folder / "clock.json", json.dumps({"wall": when - self.behind, "steady": when}).encode()
        )

    def open_round(self, round):
        """Ends the one before."""
        self.set_time(self.calendar.end(round - 1) + 1200)

    def close_intake(self, round):
        self.set_time(self.calendar.end(round) - 10)

    def superlink(self):
        def find():
            with suppress(psutil.Error):
                return [
                    each for each in self.server.family() if "flower-superlink" in " ".join(each.cmdline())
                ]

        return wait(find, "a SuperLink")[0]

    def library(self, name):
        paths = self.server.config.releases.glob(f"{name}-*.safetensors")
        return {int(path.stem.rpartition("-")[2]): path for path in paths}

    def logs(self):
        return "\n".join(
            f"--- {name}\n{each.log}" for name, each in {"server": self.server, **self.sites}.items()
        )
