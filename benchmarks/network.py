"""The demo federation across five network namespaces, by the real clock. As root: network [SECONDS [sum]]

    north ---------------------------- server
    harbour, valley ---- tinyproxy --- server

Every wire delays and drops packets, and the proxy wants a password. North's wire is cut for round 2 and
a little more, harbour rotates its key in round 3, and the proxy restarts in round 4. A round lasts SECONDS,
and with `sum` the study uses the secure sum.
"""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import httpx

from dpvger.base.files import MODEL_FILE
from dpvger.federation.study_file import load_study
from dpvger.release import load_release
from server.operate.status import status
from server.service import config as server_config
from sites.core.ledger import Ledger
from sites.operate import participants
from sites.service.config import load_config
from tests.support.commands import ROOT, environment, line, wait_until
from tests.support.hosts import Machine, Wire, tinyproxy

DELAY, LOSS = 0.05, 0.02
SITES = ("north", "harbour", "valley")
PROXY = ("BasicAuth ward secret", "ConnectPort 9092")


class Federation(ExitStack):
    def __init__(self, seconds: str = "60", *summing: str) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.at = {name: Machine(f"10.0.0.{n}") for n, name in enumerate(("hub", "proxy", *SITES), 1)}
        pairs = {"north": "hub", "proxy": "hub", "harbour": "proxy", "valley": "proxy"}
        self.wires = {one: Wire(self.at[one], self.at[other], DELAY, LOSS) for one, other in pairs.items()}
        self.demo = [sys.executable, ROOT / "deploy/demo.py"]
        options = [self.at["hub"].address, seconds, *["--colluders=1"] * bool(summing)]
        assert self.start("hub", [*self.demo, "set-up", *options]).wait() == 0
        if summing:
            participants.introduce([load_config(self.folder / site) for site in SITES])
        self.calendar = load_study(self.folder / "hub/study.yaml").calendar()
        self._add("hub/server.yaml", "metrics: 127.0.0.1:9464")
        for site in SITES:
            self._add(f"{site}/site.yaml", "metrics: site.prom")
            if pairs[site] == "proxy":
                self._add(f"{site}/site.yaml", f"proxy: http://ward:secret@{self.at['proxy'].address}:3128")

    def _add(self, name: str, setting: str) -> None:
        with (self.folder / name).open("a") as file:
            print(setting, file=file)

    def start(self, host: str, command: list[str | Path]) -> subprocess.Popen[str]:
        self.at[host].enter()
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(command, cwd=self.folder, env=environment(), **piped)
        threading.Thread(target=_echo, args=(host, process.stdout), daemon=True).start()
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def run(self, host: str, *arguments: str) -> None:
        assert self.start(host, line("dpvger", *arguments)).wait() == 0, arguments

    def proxy(self) -> subprocess.Popen[bytes]:
        self.at["proxy"].enter()
        return self.enter_context(tinyproxy(self.folder, f"{self.at['proxy'].address}:3128", *PROXY))

    def wait_for_round(self, round: float) -> None:
        """Round 2.5 is the middle of round 2."""
        start, end = self.calendar.end(0), self.calendar.end(1)
        time.sleep(max(0, start + (round - 1) * (end - start) - time.time()))

    def metrics(self) -> str:
        self.at["hub"].enter()
        return httpx.get("http://127.0.0.1:9464/metrics", trust_env=False, timeout=60).text


def _echo(host: str, lines: Iterable[str]) -> None:
    for text in lines:
        print(f"{host:<8}{text}", end="", flush=True)


def play(federation: Federation) -> None:
    proxy = federation.proxy()
    federation.start("hub", line("dpvger", "server", "run", "hub"))
    for site in SITES:
        federation.start(site, line("dpvger", "site", "run", site))
    feed = federation.start("hub", [*federation.demo, "feed"])
    federation.wait_for_round(1.5)
    federation.run("valley", "site", "doctor", "valley")
    federation.wait_for_round(2)
    federation.wires["north"].loss = 1
    federation.wait_for_round(3.25)
    federation.wires["north"].loss = LOSS
    federation.run("harbour", "site", "rotate-key", "harbour")
    federation.run("hub", "server", "admit", "hub", "harbour", "harbour/site.pub", "--replace")
    federation.wait_for_round(4.25)
    proxy.kill()
    proxy.wait()
    federation.proxy()
    assert feed.wait() == 0


def check(federation: Federation) -> None:
    folder = federation.folder
    model = (folder / "hub" / MODEL_FILE).read_bytes()
    summing = status(server_config.load_config(folder / "hub")).get("aggregation")
    for site in SITES:
        wait_until(lambda site=site: (folder / site / MODEL_FILE).read_bytes() == model)
        with closing(Ledger(folder / site)) as ledger:
            committed, used = [each.sha256 for each in ledger.receipts()], ledger.used_count()
        if summing:
            spans = [each["members"][site] for each in summing["sums"] if site in each["members"]]
            covered = [round for first, last in sorted(spans) for round in range(first, last + 1)]
            assert covered == [1, 2, 3, 4, 5]
        else:
            arrived = [load_release(path).sha256 for path in sorted(folder.glob(f"hub/releases/{site}-*"))]
            assert (arrived, len(arrived)) == (committed, 5)
        federation.run(site, "site", "status", site, "--check")
        assert f'dpvger_site_readable{{site="{site}"}} 1' in (folder / site / "site.prom").read_text()
        print(f"{site}: all five rounds arrived, of {used:,} records, and it has the last model.")
    alerts = status(server_config.load_config(folder / "hub"))["alert_details"]
    assert {each["code"] for each in alerts} <= {"drift"}, alerts  # The digits change in every round.
    assert federation.metrics().count("dpvger_server_site_connected{") == len(SITES)
    for name, wire in federation.wires.items():
        print(f"The wire of {name} lost {wire.lost:,} of {wire.sent:,} packets.")


if __name__ == "__main__":
    with Federation(*sys.argv[1:]) as federation:
        play(federation)
        check(federation)
