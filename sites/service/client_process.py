"""A real site's process: the scheduler in the main thread, and the link in another."""

import json
import logging
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from flwr.app import Context, Message, RecordDict

from dpvger.base import stopping
from dpvger.base.machine import forbid_core_dumps
from dpvger.errors import Failure, InputError
from dpvger.federation import protocol
from dpvger.federation.protocol import Status
from dpvger.studies.records import Records
from dpvger.studies.study import Study, disagreement
from sites.core.app import app
from sites.core.ledger import FILE as LEDGER
from sites.service.config import CLOSED, SiteAlert, SiteConfig
from sites.service.expiry import holding
from sites.service.link import Fleet, Link, credentials_of
from sites.service.scheduler import Scheduler
from sites.service.worker import Job, Worker, probe_request

log = logging.getLogger(__name__)


def run_site(config: SiteConfig) -> None:
    """Returns when the site is closed, and raises KeyboardInterrupt when it is stopped."""
    settings, folder = config.settings, config.folder
    if (folder / CLOSED).exists():
        raise InputError(f"{folder}: the site is closed, and never releases again. Stop its service.")
    check_place(config)
    credentials = partial(credentials_of, config)
    fleet = Fleet(settings.server, *credentials(), settings.proxy)
    public = public_records(config)
    forbid_core_dumps()
    with (
        stopping.shielded(),
        holding(folder),
        closing(Worker(settings.generator.kind, settings.proxy)) as worker,
        closing(Scheduler(_with_usable_device(config), worker, public)) as scheduler,
    ):

        def answer(message: Message) -> Message:
            own: dict[str, bool | float | int | str] = {"folder": str(folder), "ended": scheduler.now.ended}
            reply = app(message, Context(0, 0, own, RecordDict(), {}))
            scheduler.guard.health.report(SiteAlert.SERVER_DIFFERS, _mismatch(message, reply))
            reply.content.config_records[protocol.RECORD]["quiet"] = config.calendar.window + config.margin
            return reply

        log.info(
            "%s is running, in round %d. Its inbox is %s.",
            settings.name,
            scheduler.now.ended + 1,
            folder / "inbox",
        )
        link = Link(fleet, answer, config.poll, credentials, scheduler.guard.health)
        _keep(scheduler, link, EncoderProbe(worker, config.study.study), config.poll)
        log.info("The site is closed.")


def check_place(config: SiteConfig) -> None:
    """A second folder would mean a second ledger, and nobody would delete the records in the first."""
    home, folder = config.path.parent, config.folder
    left_behind = (home / LEDGER).exists() and not (folder / LEDGER).exists()
    if left_behind or not folder.is_dir():
        cause = f"has no ledger, while {home} has one" if left_behind else "is no existing folder"
        raise InputError(
            f"{config.path}: folder: {folder} {cause}. To move a site, move all that its old folder holds; "
            "for a new site, create the folder."
        )


def _with_usable_device(config: SiteConfig) -> SiteConfig:
    """A new site is refused a GPU that is not there. One that may hold records must run to delete them."""
    if config.settings.device.startswith("cuda"):
        from dpvger.base.devices import pick_device

        try:
            pick_device(config.settings.device)
        except InputError as error:
            if not (config.folder / LEDGER).exists():
                raise InputError(f"{config.path}: {error}") from None
            log.error("%s: %s Until a restart, the site fits on the CPU.", config.path, error)
            return replace(config, settings=config.settings.model_copy(update={"device": "cpu"}))
    return config


def _mismatch(message: Message, reply: Message) -> str | None:
    theirs, ours = (each.content.config_records[protocol.RECORD] for each in (message, reply))
    if ours["status"] == Status.OTHER_STUDY:
        field = disagreement(json.loads(str(ours["study"])), json.loads(str(theirs["study"])))
        return (
            f"the server's study differs from this site's in {field!r:.80}. Use the same file, and restart."
        )
    other = ours["status"] == Status.OTHER_VERSION
    return "the server speaks another version of the protocol. Upgrade both sides." if other else None


class EncoderProbe:
    """Encodes no records in a child, which fetches any weights that the encoder needs."""

    def __init__(self, worker: Worker, study: Study) -> None:
        self._job: Job | None = worker.start(probe_request(study))

    def poll(self) -> None:
        try:
            if self._job and self._job.result() is not None:
                self._job = None
        except (InputError, Failure) as error:
            self._job = None
            log.error(
                "The encoder cannot be loaded: %s. Every fit fails until that is mended. Deletion goes on.",
                str(error).rstrip("."),
            )


def _keep(scheduler: Scheduler, link: Link, probe: EncoderProbe, poll: float) -> None:
    """A stop first finishes the round that is closing, or its records could expire before the next start."""
    scheduler.cut_line, told = link.cut, False
    try:
        while True:
            if stop := stopping.requested():
                link.stop.set()
            if not scheduler.tick():
                return
            if stop and (stopping.repeated() or not scheduler.owes_release):
                raise KeyboardInterrupt
            if stop and not told:
                log.warning("The site stops once this round's release is committed. Ask again to stop now.")
                told = True
            if stop or scheduler.quiet:
                link.stop.set()
            else:
                link.start(scheduler.now.ended)
            probe.poll()
            # Ticks keep to the clock. Else the moment of return would follow from that of the commit.
            step = min(poll, 0.1 if scheduler.busy else 1.0)
            time.sleep(step - time.time() % step)
    finally:
        link.stop.set()
        if link.thread.is_alive():
            link.thread.join(2)


def public_records(config: SiteConfig) -> Records | None:
    if config.settings.public is None:
        return None
    from dpvger.data.reading import read_records

    path = config.file(config.settings.public)
    if path.resolve().is_relative_to((config.folder / "inbox").resolve()):
        raise InputError(f"{config.path}: public: is in the inbox. Name a file that is already published.")
    return read_records(path, config.study.without_ids()).records
