"""A scenario, played by the commands of a deployment. This process only drops the exports and watches."""

import json
import math
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpvger.base import stopping
from dpvger.base.console import say
from dpvger.base.devices import CPU
from dpvger.base.disk import exclusive
from dpvger.base.files import MODEL_FILE
from dpvger.errors import Failure, InputError
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.studies.calendar import written
from dpvger.studies.records import Records
from server.core import results
from server.core.index import Index
from server.operate import upkeep
from server.operate.new_server import create_server, create_study
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.service import config as server_config
from server.service.config import State
from server.service.host import RealHost
from server.service.reaper import reaper
from sites.core.ledger import Ledger
from sites.operate import maintenance, participants
from sites.operate.new_site import PUBLIC_KEY, create_site
from sites.service import config as site_config

MARK = "federation.lock"
SHORTEST_PERIOD = 10
PATIENCE = 600


class TooSlow(Exception):
    """A round was missed."""


class DemoFederation:
    """`out` is the server's folder, and holds those of the sites. A site's `offline` rounds are ignored."""

    def __init__(self, scenario: Scenario, stream: Stream, out: Path) -> None:
        if stream.study.data.image is None:
            raise InputError(f"{scenario.name}: is a table. Choose a scenario of images, or see the guide.")
        if out.exists() and not (out / MARK).exists() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out}: holds something that is not a federation. Choose another --out.")
        self._scenario, self._stream, self._out = scenario, stream, out
        self._rounds = range(1, len(scenario.rounds) + 1)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def suitable_period(self) -> int:
        """From the machine's load, and from the time that a fit of the first site's first batch takes."""
        scenario, study = self._scenario, self._stream.study
        policy = scenario.policy(scenario.sites[0])
        labels = scenario.timetable.declared(1, 1, study.labels)
        plan = Plan(
            study=study,
            site=policy.name,
            round=1,
            labels=labels,
            budget=policy.privacy,
            generator=policy.generator,
        )
        began = time.monotonic()
        fit_batch(FitJob(plan, self._stream.arrivals.at(0, 1), self._stream.public), CPU)
        fits = 3 * len(scenario.sites) * (time.monotonic() - began)
        load = min(os.getloadavg()[0] / (os.cpu_count() or 1), 3)
        return math.ceil(max(fits, SHORTEST_PERIOD * max(1, load)))

    def play(self, period: int) -> results.Json:
        out = self._out
        out.mkdir(parents=True, exist_ok=True)
        with exclusive(out / MARK, f"{out}: another federation is using it. Wait, or choose another --out."):
            for old in set(out.iterdir()) - {out / MARK}:
                shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
            with ExitStack() as running:
                closing_sites = running.enter_context(ExitStack())
                scratch, mark = running.enter_context(reaper())
                server, sites = self._set_up(scratch, period)
                closing_sites.callback(_close, sites)
                running.callback(self._stop)
                self._start("server", "server.serve", server.path, mark)
                for site in sites:
                    self._start(f"site-{site.settings.name}", "sites.client", site.path, mark)
                say(f"Started a server and {len(sites)} sites. A round lasts {period} seconds.")
                self._pass_rounds(sites)
                scored = self._await_model(server, sites)
            if not scored:
                RealHost(server).score_skipped_rounds()
        outcome: results.Json = json.loads((out / results.FILE).read_bytes())
        return outcome

    def _set_up(
        self, scratch: Path, period: int
    ) -> tuple[server_config.ServerConfig, list[site_config.SiteConfig]]:
        scenario, study, out = self._scenario, self._stream.study, self._out
        data = {
            "labels": study.labels,
            "image": study.data.image,
            "patient" if study.data.patient else "id": "id",
        }
        calendar = {
            "start": written(time.time() + period + 2),
            "period": f"{period} seconds",
            "rounds": [{"labels": each and list(each)} for each in scenario.timetable.labels],
        }
        shared = {key: getattr(scenario, key) for key in ("aggregation", "evaluation", "card")}
        create_study(scratch / "study.yaml", {**dict(study), "data": data, **calendar, **shared})
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        training = {"classifier": scenario.classifier.model_dump(mode="json"), "seed": scenario.seed}
        choices = {"listen": address, "validation": "validation.npz", **training}
        choices |= {"half_life": scenario.half_life} if scenario.half_life else {}
        path = create_server(out, scratch / "study.yaml", ["127.0.0.1"], choices, [out / MARK])
        server, sites = server_config.load_config(path), []
        self._export(replace(self._stream.test, ids=None), out / "validation.npz")
        for each in scenario.sites:
            policy, folder = scenario.policy(each), out / "sites" / each.name
            choices = {
                **policy.model_dump(mode="json"),
                "server": address,
                "fitting_window": f"{period * 0.75} s",
            }
            if self._stream.public is not None and policy.generator.uses_public_data:
                self._export(replace(self._stream.public, ids=None), out / "public.npz")
                choices["public"] = "../../public.npz"
            sites.append(
                site_config.load_config(create_site(folder, out / "study.yaml", out / "server.crt", choices))
            )
            upkeep.admit(server, each.name, folder / PUBLIC_KEY)
        participants.introduce(list(filter(participants.joins, sites)))
        return server, sites

    def _export(self, records: Records, path: Path) -> None:
        ids = np.char.add(f"{path.stem}-", np.arange(len(records)).astype(str))
        labels = np.array(self._stream.study.labels)[records.labels]
        with (partial := path.with_suffix(".part")).open("wb") as file:
            np.savez(
                file, images=records.values, labels=labels, ids=ids if records.ids is None else records.ids
            )
        partial.rename(path)

    def _start(self, name: str, module: str, config: Path, mark: dict[str, str]) -> None:
        (self._out / "logs").mkdir(exist_ok=True)
        with (self._out / "logs" / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", module, str(config)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "OMP_NUM_THREADS": "1", **mark},
                start_new_session=True,
            )

    def _stop(self) -> None:
        """What does not stop when asked is left to the reaper."""
        with stopping.shielded():
            for process in self._processes.values():
                process.terminate()
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(20)
        self._processes = {}

    def _wait(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise Failure(f"{name} has ended by itself. See {self._out / 'logs' / name}.log.")
            if time.monotonic() > deadline:
                raise Failure(
                    f"the releases or the model did not arrive. See the logs in {self._out / 'logs'}."
                )
            time.sleep(0.1)
            stopping.check()

    def _pass_rounds(self, sites: list[site_config.SiteConfig]) -> None:
        """A round's exports are dropped as soon as intake has closed for the one before."""
        calendar = sites[0].calendar
        self._drop(sites, 1)
        for round in self._rounds:
            self._wait_for_time(calendar.closing(round))
            self._drop(sites, round + 1)
            self._wait_for_time(calendar.end(round))
            for index, site in enumerate(sites):
                self._check(site, round, len(self._stream.arrivals.at(index, round)))
            say(f"Round {round} of {len(self._rounds)} has ended.")

    def _wait_for_time(self, when: float) -> None:
        self._wait(lambda: time.time() >= when)

    def _drop(self, sites: list[site_config.SiteConfig], round: int) -> None:
        for index, site in enumerate(sites):
            if len(records := self._stream.arrivals.at(index, round)):
                self._export(records, site.folder / "inbox" / f"round-{round}.npz")

    def _check(self, site: site_config.SiteConfig, round: int, exported: int) -> None:
        with _ledger(site) as ledger:
            events, released = ledger.events(), ledger.released_round()
        arrived = Counter[int]()
        for event in events:
            arrived[event.round] += event.records if event.kind == "arrived" else 0
        due = site.study.timetable.next_release(round - 1, site.settings.release_every) == round
        lost = any(event.kind == "lost" for event in events)
        if arrived[round] != exported or lost or (due and released < round):
            raise TooSlow(f"{site.settings.name} missed round {round}")

    def _await_model(self, server: server_config.ServerConfig, sites: list[site_config.SiteConfig]) -> bool:
        """Waits until every site has the model of all releases. False if a round was left unscored."""
        copies = [folder / MODEL_FILE for folder in (server.folder, *(site.folder for site in sites))]

        def done() -> bool:
            if any(map(maintenance.undelivered, sites)) or not all(map(Path.exists, copies)):
                return False
            scores = State.load(server.folder).rounds
            if not scores or scores[-1]["releases"] < len(Index(server.releases).releases):
                return False
            return len({copy.read_bytes() for copy in copies}) == 1

        self._wait(done, PATIENCE)
        rounds = {each.round for each in Index(server.releases).releases}
        return rounds == {each["round"] for each in State.load(server.folder).rounds}


def _close(sites: list[site_config.SiteConfig]) -> None:
    """However the federation ends, it never resumes, so its records and id hashes go."""
    with stopping.shielded():
        for site in sites:
            maintenance.close(site)


@contextmanager
def _ledger(site: site_config.SiteConfig) -> Iterator[Ledger]:
    try:
        with closing(Ledger(site.folder)) as ledger:
            yield ledger
    except (InputError, sqlite3.OperationalError):
        raise TooSlow(f"{site.settings.name} did not have its ledger ready") from None
