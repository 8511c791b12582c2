"""Tries now what could fail once the study runs. It stores no record, and sends nothing but a greeting."""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base import stopping
from dpvger.errors import Failure, InputError
from dpvger.federation import credentials, protocol
from dpvger.federation.setup import check_owner
from dpvger.measure.job import WIDEST, FitJob, HeldModel, Plan
from dpvger.secagg.keys import KEY_FILE, fingerprint
from dpvger.secagg.messages import Fold
from dpvger.studies.calendar import written
from dpvger.studies.evaluation import Binning
from dpvger.studies.records import Records, joined
from dpvger.studies.study import disagreement
from sites.core.ledger import FILE as LEDGER
from sites.operate import maintenance, participants
from sites.service.client_process import check_place, public_records
from sites.service.config import SiteConfig
from sites.service.inbox import INBOX
from sites.service.link import greeting
from sites.service.worker import Worker, fit_request, probe_request, read_request, read_result

OK, WARNING, FAILED, NOT_TRIED = "ok", "warning", "FAILED", "not tried"
AHEAD, BEHIND = 5.0, 300.0  # Seconds of the server's clock, beyond which Flower refuses a signature.
LEAST_BYTES, AMPLE_BYTES = 100e6, 1e9
Verdict = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    check: str
    result: str
    text: str


def findings(config: SiteConfig, worker: Worker, sample: Path | None = None) -> Iterator[Finding]:
    """The server is greeted before the sample is read, so it learns nothing of that by the time."""
    own, far, work = _OwnFolder(config), _FarSide(config), _Rehearsal(config, worker, sample)
    checks: tuple[Callable[[], Verdict], ...] = (
        *(own.disk, own.ledger, own.certificate, *[own.cohort] * bool(config.study.aggregation)),
        *(far.connection, far.clock, far.study),
        *(work.encoder, work.export, work.fit),
    )
    for check in checks:
        try:
            yield Finding(check.__name__, *check())
        except (InputError, Failure, OSError, sqlite3.Error) as error:
            yield Finding(check.__name__, FAILED, str(error))


@dataclass(frozen=True)
class _OwnFolder:
    config: SiteConfig

    def disk(self) -> Verdict:
        folder, metrics = self.config.folder, self.config.settings.metrics
        check_place(self.config)
        check_owner(folder)
        for place in (folder, *folder.glob(INBOX), *([self.config.file(metrics).parent] if metrics else [])):
            try:
                with tempfile.TemporaryFile(dir=place, prefix=".", buffering=0) as file:
                    file.write(b"a trial")
                    os.fsync(file.fileno())
            except OSError as error:
                return FAILED, f"{place}: cannot be written ({error.strerror}). Check it, and its owner."
        free = shutil.disk_usage(folder).free
        if free < AMPLE_BYTES:
            return FAILED if free < LEAST_BYTES else WARNING, f"Only {free / 1e6:.0f} MB are free. Make room."
        return OK, f"The folder can be written, and {free / 1e9:,.0f} GB are free."

    def ledger(self) -> Verdict:
        if sqlite3.sqlite_version_info < (3, 34):
            return WARNING, f"SQLite {sqlite3.sqlite_version} is untried. Use 3.34 or later."
        if not (self.config.folder / LEDGER).exists():
            if self.config.watermarks().existed:
                return FAILED, "The folder was in use before, but its ledger is gone. Restore the backup."
            return OK, "The client will begin one."
        with maintenance.open_ledger(self.config) as ledger:
            maintenance.check_settings(self.config, ledger)
            if reason := ledger.fact("halted"):
                return FAILED, f"The site has stopped releasing: {reason}. See `dpvger site resume --help`."
            return OK, f"It suits the study (releases: {len(ledger.receipts())})."

    def certificate(self) -> Verdict:
        config, last = self.config, self.config.study.timetable.last
        ends = max(credentials.expiries(config.file(config.settings.certificate)))
        needed = config.calendar.end(last) if last else time.time() + 366 * 86400
        if ends < max(needed, time.time()):
            result, tense = (FAILED, "ended") if ends < time.time() else (WARNING, "ends mid-study,")
            return result, f"It {tense} on {written(ends)[:10]}. Ask the server's operator for the next one."
        return OK, f"It is valid until {written(ends)[:10]}."

    def cohort(self) -> Verdict:
        config, aggregation = self.config, self.config.study.aggregation
        if not (aggregation and participants.joins(config)):
            return OK, "By its own file, this site stays out of the secure sum."
        if not (config.folder / KEY_FILE).exists():
            return (
                FAILED,
                f"There is no {KEY_FILE}. Make one with `dpvger site cohort`, and have it approved.",
            )
        if len(members := participants.own_participants(config)) == 1:
            return FAILED, "No other site is approved. See `dpvger site approve --help`."
        text = f"It has {len(members)} sites. All must see the fingerprint {fingerprint(members)}"
        if len(members) <= aggregation.colluders + 1:
            return WARNING, f"{text}. Below {aggregation.colluders + 2} sites, each adds all of the noise."
        return OK, text


class _FarSide:
    def __init__(self, config: SiteConfig) -> None:
        self._config = config
        self._answer: dict[str, Any] | None = None
        self._ahead = 0.0

    def connection(self) -> Verdict:
        settings = self._config.settings
        self._answer, self._ahead = greeting(self._config)
        name = self._answer.get("site")
        if name != settings.name:
            return FAILED, f"The server knows this key as {name!r:.100}. Have it admitted as {settings.name}."
        return OK, f"{settings.server} has admitted this key{', through the proxy' * bool(settings.proxy)}."

    def clock(self) -> Verdict:
        if (lead := self._config.watermarks().lead()) > AHEAD:
            return (
                WARNING,
                f"It was set back. The site keeps to the time that it had reached, {lead:.0f} s on.",
            )
        if self._answer is None:
            return NOT_TRIED, "It needs the connection."
        text = f"It is {abs(self._ahead):.1f} s {'ahead of' if self._ahead > 0 else 'behind'} the server's."
        if abs(self._ahead) < AHEAD / 2:
            return OK, text
        return WARNING if -BEHIND < self._ahead < AHEAD else FAILED, f"{text} Keep both clocks on NTP."

    def study(self) -> Verdict:
        study, answer = self._config.study, self._answer
        progress = study.progress(time.time())
        if (last := study.timetable.last) and progress["round"] > last:
            return FAILED, f"It has {progress['phase']}. Check `start`, `period` and `rounds`."
        if answer is None:
            return NOT_TRIED, "It needs the connection."
        if answer.get("version") != protocol.VERSION:
            return FAILED, "The server speaks another version of the protocol. Upgrade dpvger on both sides."
        if field := disagreement(study.all_terms(), answer.get("study")):
            return FAILED, f"The server's differs in {field!r:.80}. Use the same study file."
        return OK, f"It agrees with the server's: {progress['phase']}."


class _Rehearsal:
    """In child processes, as the client works. The release is destroyed unseen, so it costs no budget."""

    def __init__(self, config: SiteConfig, worker: Worker, sample: Path | None) -> None:
        self._config, self._worker, self._sample = config, worker, sample
        self._records, self._encodes = joined(config.study.data, []), False

    def _run(self, request: bytes) -> bytes:
        job = self._worker.start(request)
        while (result := job.result()) is None:
            time.sleep(0.02)
            stopping.check()
        return result

    def encoder(self) -> Verdict:
        self._run(probe_request(self._config.study.study))
        self._encodes = True
        return OK, f"{self._config.study.encoder.kind} loads."

    def export(self) -> Verdict:
        if self._sample is None:
            return NOT_TRIED, "Add a sample export to the command, as large as a round's."
        request = read_request(self._sample, self._config.study.data)
        records, _, causes = read_result(self._run(request))
        self._records = records.first_per_id()
        if causes or not len(records):
            places = (
                f"See where with `dpvger data check {self._config.file(self._config.settings.study)} FILE`."
            )
            return FAILED, f"It looks wrong: {'; '.join(causes) or 'it gives no record'}. {places}"
        return OK, f"It gives {len(self._records):,} records, one for each {self._config.study.data.unit}."

    def fit(self) -> Verdict:
        if not self._encodes:
            return NOT_TRIED, "It needs the encoder."
        config, settings, took = self._config, self._config.settings, 0.0
        for job in slowest_jobs(config, self._records):
            request, began = fit_request(job, settings.device), time.monotonic()
            self._run(request)
            took = max(took, time.monotonic() - began)
        window = config.calendar.window
        text = (
            f"The slowest that a server can ask for took {took:.1f} s on {len(self._records):,} records, and "
            f"`fitting_window` is {window:,.0f} s."
        )
        if 3 * took * settings.batch_rounds < window:
            return OK, text
        return WARNING if took < window else FAILED, f"{text} Leave room for three fits of a whole batch."


def slowest_jobs(config: SiteConfig, records: Records) -> Iterator[FitJob]:
    """Both score the costliest model that a site accepts.

    A plain release with no probe takes a table's own steps. A share has every statistic, and a full probe.
    """
    import torch

    from dpvger.encoders.choice import encoder_of
    from dpvger.measure.table import tallied
    from dpvger.models.classifiers import Network, Regression
    from dpvger.models.families import PERIODS
    from dpvger.models.model import Model
    from dpvger.models.steps import Probe, is_stepped

    settings, study, held = config.settings, config.study.study, None
    labels, evaluation = study.labels, config.study.evaluation if settings.evaluation else None
    if evaluation:
        size, outcome = encoder_of(study).dimension, study.data.outcome
        network = (
            Regression(
                (size, PERIODS if outcome.kind == "survival" else Probe.first(study).family.outputs), ()
            )
            if outcome
            else Network((size, WIDEST, len(labels)), torch.Generator())
        )
        binning = Binning(model="0" * 64, labels=len(labels), known=labels, centre=0, spread=1)
        held = HeldModel(binning, Model(study, network, dict.fromkeys(labels, 1), True, {}).to_bytes())
    choices: dict[str, Any] = {"budget": settings.privacy, "generator": settings.generator}
    plan = Plan(study=study, site=settings.name, round=1, labels=labels, evaluation=evaluation, **choices)
    yield FitJob(plan, records, public_records(config), held)
    if settings.generator.summable:
        probe: tuple[float, ...] = ()
        if tallied(study) and is_stepped(study):
            first = Probe.first(study)
            ones = np.ones((first.family.outputs, len(first.whitening)))
            full = replace(first, whitening=first.whitening + 1, weights=ones)
            probe = tuple(full.vector(study).tolist())
        yield FitJob(plan.model_copy(update={"fold": Fold(part=1), "probe": probe}), records, None, held)
