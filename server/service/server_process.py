"""A real server's process: the gateway in a thread, the ServerApp in the main one, and a SuperLink beside."""

import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from dpvger.base import stopping
from dpvger.base.disk import check_secret, exclusive, read_limited
from dpvger.base.logs import describe, logging_to_stderr
from dpvger.errors import Failure, InputError
from dpvger.federation import credentials, monitoring
from dpvger.federation.monitoring import HealthWriter
from dpvger.federation.setup import split_address, sum_keys
from dpvger.studies.calendar import written
from server.service.config import LOCK, ServerAlert, ServerConfig
from server.service.host import RealHost
from server.service.link.gateway import Gateway
from server.service.link.superlink import Session, SuperLink
from server.service.reaper import reaper

MAX_FAILED_STARTS = 5
PULSE_SECONDS = 1.0
RETRY_SECONDS = 60.0  # At most, after a failed turn, unless `poll` is longer.
Check = Callable[[HealthWriter], None]
log = logging.getLogger(__name__)


@contextmanager
def _locked(config: ServerConfig) -> Iterator[None]:
    config.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    refusal = f"{config.folder}: another server is using this folder. Stop it first."
    with exclusive(config.folder / LOCK, refusal, 2), logging_to_stderr("server"):
        yield


@contextmanager
def holding(config: ServerConfig) -> Iterator[RealHost]:
    """The folder, without a link to the sites, and so without a health record."""
    with _locked(config):
        (config.folder / monitoring.FILE).unlink(missing_ok=True)
        yield RealHost(config)


def run_server(config: ServerConfig) -> None:
    """Raises KeyboardInterrupt when it is stopped. A SuperLink that dies or stalls is replaced."""
    identity = _identity(config)
    checks: list[Check] = [partial(_check_certificate, identity[0], credentials.expiries(identity[0])[0])]
    with _locked(config), pulsing(HealthWriter(config.folder / monitoring.FILE), checks) as record:
        record.report(ServerAlert.STARTING, "the server is starting, and the sites need time to connect.")
        host = RealHost(config)
        with _listen(config) as listener, reaper() as (scratch, mark):
            link = SuperLink(scratch, mark, partial(record.report, ServerAlert.SUPERLINK_DOWN))
            gateway = Gateway(link.trust, host.library.terms)
            gateway.cohort = partial(sum_keys, config.folder / "keys")
            checks.append(partial(_check_copies, gateway))
            with gateway.serving(listener, *identity):
                _keep_link(config, host, link, gateway, record)


def _keep_link(
    config: ServerConfig, host: RealHost, link: SuperLink, gateway: Gateway, record: HealthWriter
) -> None:
    failed_starts = 0
    while True:
        try:
            with link.session() as session:
                failed_starts = 0
                log.info("Serving %s at %s.", config.study.name, config.settings.listen)
                _serve(host, session, gateway, record, config.poll)
        except (httpx.HTTPError, Failure) as error:
            gateway.upstream = None
            if (failed_starts := failed_starts + 1) > MAX_FAILED_STARTS:
                raise Failure("flower-superlink fails to start. Check the installation.") from error
            log.warning("The SuperLink failed (%s). Starting another.", type(error).__name__)
            record.report(ServerAlert.STARTING, "the server is starting again with a new SuperLink.")


def _serve(host: RealHost, session: Session, gateway: Gateway, record: HealthWriter, poll: float) -> None:
    """Outlasts all but the SuperLink's failure: a full disk, for one, may be cleared.

    The start lasts until the sites have had time to connect again, or they would be blamed for it.
    """
    failures, started = 0, time.monotonic() + min(host.patience, RETRY_SECONDS)

    def admit(keys: dict[bytes, str]) -> None:
        session.register(keys)
        gateway.admitted, gateway.nodes, gateway.upstream = keys, session.nodes, session.url

    def wait(seconds: float) -> None:
        """In short steps, each of which is a sign of life."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not session.ended.wait(min(left, PULSE_SECONDS)):
            stopping.check()

    def rest(seconds: float) -> None:
        nonlocal failures
        failures = 0
        if time.monotonic() > started or host.all_connected:
            record.report(ServerAlert.STARTING, None)
        record.report(ServerAlert.TURN_FAILING, None)
        wait(seconds)

    while not session.ended.is_set():
        try:
            host.run(session.grid, admit, rest)
        except httpx.HTTPError:
            raise
        except Exception as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError) else describe(error)
            if isinstance(error, OSError) and error.filename:
                cause += f" ({error.filename})"
            log.error("A turn failed: %s. The server will try again.", cause)
            record.report(ServerAlert.TURN_FAILING, f"the server's turns fail: {cause}. It keeps trying.")
        failures += 1
        wait(max(poll, min(poll * min(failures, 10), RETRY_SECONDS)))
    raise Failure("flower-superlink has ended")


@contextmanager
def pulsing(record: HealthWriter, checks: list[Check]) -> Iterator[HealthWriter]:
    """Runs the checks in a thread, which gives a sign of life whenever the calling thread has used any CPU.

    So a long training is alive, and a call that blocks is not. Only Linux shows another thread's clock.
    """
    linux, done = sys.platform == "linux", threading.Event()
    clock = time.pthread_getcpuclockid(threading.get_ident()) if linux else time.CLOCK_PROCESS_CPUTIME_ID

    def pulse() -> None:
        used = 0
        while not done.wait(PULSE_SECONDS):
            if used != (used := time.clock_gettime_ns(clock)):
                record.beat()
            for check in checks:
                check(record)

    threading.Thread(target=pulse, daemon=True).start()
    try:
        yield record
    finally:
        done.set()


def _check_certificate(path: Path, in_use: float, record: HealthWriter) -> None:
    """The status judges the file, which may have been replaced since the gateway loaded it."""
    replaced, ended = True, in_use < time.time()
    with suppress(InputError):
        replaced = credentials.expiries(path)[0] != in_use
    text = (
        f"the server still uses the certificate that {'ended' if ended else 'ends'} at {written(in_use)}, "
        "although its file has changed. Restart the server."
    )
    record.report(ServerAlert.CERTIFICATE_ENDED, text if replaced and ended else None)
    record.report(ServerAlert.CERTIFICATE_ENDING, text if replaced and not ended else None)


def _check_copies(gateway: Gateway, record: HealthWriter) -> None:
    prefix, duplicated = f"{ServerAlert.SITE_DUPLICATED}:", gateway.duplicated()
    sites = {f"{prefix}{site}": site for key, site in gateway.admitted.items() if key in duplicated}
    for code in record.health.troubles.keys() - sites.keys():
        if code.startswith(prefix):
            record.report(code, None)
    for code, site in sites.items():
        text = f"{site} runs twice, and may spend its budget twice. Its operator must stop one of the copies."
        log.warning("%s", text)
        record.report(code, text)


def _identity(config: ServerConfig) -> tuple[Path, Path]:
    certificate, key = config.file(config.settings.certificate), config.file(config.settings.key)
    for path in (certificate, key):
        read_limited(path, credentials.MAX_BYTES)
    check_secret(key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key}: are no PEM certificate and its key, without a password. Check the "
            "paths, or run `dpvger server certificate`."
        ) from None
    return certificate, key


def _listen(config: ServerConfig) -> socket.socket:
    host, port = split_address(config.settings.listen)
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise InputError(
            f"{config.path}: listen: cannot use {host}:{port} ({describe(error)}). Choose another address."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
