"""A real server's process: the gateway in a thread, the ServerApp in the main one, and a SuperLink beside."""

import logging
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from dpvger.base import stopping
from dpvger.base.disk import exclusive, read_limited
from dpvger.base.logs import describe, logging_to_stderr
from dpvger.base.scaffolding import split_address
from dpvger.errors import Failure, InputError
from dpvger.federation import credentials
from server.service.config import LOCK, ServerConfig
from server.service.host import RealHost
from server.service.janitor import janitor
from server.service.link.gateway import Gateway
from server.service.link.superlink import Session, SuperLink

MAX_FAILED_STARTS = 5
log = logging.getLogger(__name__)


@contextmanager
def holding(config: ServerConfig) -> Iterator[RealHost]:
    config.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    refusal = f"{config.folder}: another server is using this folder. Stop it first."
    with exclusive(config.folder / LOCK, refusal, 2), logging_to_stderr("server"):
        yield RealHost(config)


def run_server(config: ServerConfig) -> None:
    """Raises KeyboardInterrupt when it is stopped. A SuperLink that dies is replaced."""
    identity = _identity(config)
    with holding(config) as host, _listen(config) as listener, janitor() as (scratch, mark):
        link = SuperLink(scratch, mark)
        gateway = Gateway(link.trust, host.library.terms)
        failed_starts = 0
        with gateway.serving(listener, *identity):
            while True:
                try:
                    with link.session() as session:
                        failed_starts = 0
                        log.info("Serving %s at %s.", config.study.name, config.settings.listen)
                        _serve(host, session, gateway, config.poll)
                except (httpx.HTTPError, Failure) as error:
                    gateway.upstream = None
                    if (failed_starts := failed_starts + 1) > MAX_FAILED_STARTS:
                        raise Failure("flower-superlink fails to start. Check the installation.") from error
                    log.warning("The SuperLink failed (%s). Starting another.", type(error).__name__)


def _serve(host: RealHost, session: Session, gateway: Gateway, poll: float) -> None:
    """Outlasts all but the SuperLink's failure: a full disk, for one, may be cleared."""

    def admit(keys: dict[bytes, str]) -> None:
        session.register(keys)
        gateway.admitted, gateway.nodes, gateway.upstream = keys, session.nodes, session.url

    failures = 0
    while True:
        turns = host.turns_taken
        try:
            host.run(session.grid, admit)
        except httpx.HTTPError:
            raise
        except Exception as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError) else describe(error)
            log.error("A turn failed: %s. The server will try again.", cause)
        failures = failures + 1 if turns == host.turns_taken else 1
        time.sleep(poll * min(failures, 10))
        stopping.check()


def _identity(config: ServerConfig) -> tuple[Path, Path]:
    certificate, key = config.file(config.settings.certificate), config.file(config.settings.key)
    for path in (certificate, key):
        read_limited(path, credentials.MAX_BYTES)
    credentials.check_secret(key)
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
