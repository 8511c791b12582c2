"""Starts a real `flower-superlink` on loopback, and opens a run on it for the ServerApp in this process.

The SuperLink gets no SuperExec, so nothing would execute a bundle that somebody handed to its Control API.
It keeps its state in memory: all that matters is in the library, and every message can be repeated.
"""

import os
import secrets
import socket
import ssl
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.interceptors.http.runtime_token import RuntimeTokenHttpInterceptor
from flwr.supercore.interceptors.http.superexec_auth import SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor
from flwr.supercore.runtime.runtime_http_client import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

import dpvger
from dpvger.base import stopping
from dpvger.base.disk import write_atomically
from dpvger.base.offline import NO_CALLS_HOME
from dpvger.errors import Failure
from dpvger.federation import credentials
from server.service.link.grid import LinkGrid

LOOPBACK = "127.0.0.1"
PROBE_SECONDS = 5.0  # For which a probe waits.
STALL_SECONDS = 15.0  # Without an answer and without work.
BUSY_SECONDS = 300.0  # Without an answer, whatever the work.
WORK_SECONDS = 0.25  # Of CPU time. An idle SuperLink uses far less within STALL_SECONDS.
_BUNDLE = f"""
[project]
name = "dpvger"
version = "{dpvger.__version__}"
[tool.flwr.app]
publisher = "dpvger"
[tool.flwr.app.components]
serverapp = "server.service.flower_app:app"
clientapp = "sites.core.app:app"
"""


class _Direct(ProtobufClient):
    """Raises on the first failure, where Flower's clients would retry for ever, and never uses a proxy."""

    def __init__(
        self, url: str, trust: ssl.SSLContext, *interceptors: ProtobufClientInterceptor, timeout: float = 120
    ) -> None:
        self._base_url, self._interceptors, self._retry_invoker = url, interceptors, None
        self._client = httpx.Client(verify=trust, timeout=timeout, trust_env=False)


class _Control(_Direct, ControlHttpClient):
    pass


class _Runtime(_Direct, RuntimeHttpClient):
    pass


@dataclass
class Session:
    """`ended` is set once the SuperLink's process is gone."""

    url: str
    grid: LinkGrid
    control: ControlHttpClient
    ended: threading.Event
    nodes: dict[bytes, int] = field(default_factory=dict)

    def register(self, keys: Iterable[bytes]) -> None:
        """A key stays registered after its site is dropped; the gateway and the ServerApp both refuse it."""
        for key in set(keys) - self.nodes.keys():
            self.nodes[key] = self.control.RegisterNode(control.RegisterNodeRequest(public_key=key)).node_id


class SuperLink:
    """`scratch` and `mark` come from the reaper. Only this process trusts its certificate.

    `report` is told what is wrong with the SuperLink, and None whenever it answers.
    """

    def __init__(
        self, scratch: Path, mark: dict[str, str], report: Callable[[str | None], None] = lambda text: None
    ) -> None:
        self._scratch, self._mark, self._report = scratch, mark, report
        self._secret = secrets.token_bytes(32)
        credentials.write_certificate(scratch / "link.crt", scratch / "link.key", [LOOPBACK])
        write_atomically(scratch / "secret", self._secret, 0o600)
        self.trust = credentials.trusting(scratch / "link.crt")

    @contextmanager
    def session(self) -> Iterator[Session]:
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        url = f"https://{LOOPBACK}:{port}"
        answered, ended, unwanted = threading.Event(), threading.Event(), threading.Event()
        with self._launch(port) as process, _Control(url, self.trust) as client:

            def watch() -> None:
                try:
                    fate = self._watch(process, url, answered)
                    if not unwanted.is_set():
                        self._report(f"the SuperLink {fate}. The server is starting another.")
                finally:
                    process.kill()
                    ended.set()

            threading.Thread(target=watch, daemon=True).start()
            try:
                while not answered.wait(0.1):
                    stopping.check()
                    if ended.is_set():
                        raise Failure("flower-superlink did not start")
                token = self._claim_run(url, client)
                with _Runtime(url, self.trust, RuntimeTokenHttpInterceptor(token)) as task, _beating(task):
                    yield Session(url, _grid(task, token), client, ended)
            finally:
                unwanted.set()
                process.kill()

    def _launch(self, port: int) -> subprocess.Popen[bytes]:
        scratch, script = self._scratch, Path(sysconfig.get_path("scripts")) / "flower-superlink"
        command = [
            *([sys.executable, str(script)] if script.exists() else [script.name]),
            *("--host", LOOPBACK, "--port", str(port), "--isolation", "process"),
            *("--ssl-ca-certfile", f"{scratch}/link.crt", "--ssl-certfile", f"{scratch}/link.crt"),
            *("--ssl-keyfile", f"{scratch}/link.key", "--superexec-auth-secret-file", f"{scratch}/secret"),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        ]
        # Some of Flower's variables would open further ports.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
        own = {"FLWR_HOME": str(scratch), "FLWR_LOG_LEVEL": "CRITICAL", **NO_CALLS_HOME, **self._mark}
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=quiet, stdout=quiet, env=inherited | own, start_new_session=True
        )

    def _watch(self, process: subprocess.Popen[bytes], url: str, answered: threading.Event) -> str:
        """Probes the SuperLink until it has ended or must be killed, which fails every call that waits on it.

        One that computes, or waits for a CPU or the disk, is busy and not stalled.
        """
        silent = idle = used = 0.0
        with suppress(psutil.Error), _Control(url, self.trust, timeout=PROBE_SECONDS) as client:
            child = psutil.Process(process.pid)
            while process.poll() is None:
                began = time.monotonic()
                time.sleep(1 if answered.is_set() else 0.1)
                with suppress(httpx.HTTPError):
                    client.ListNodes(control.ListNodesRequest())
                    silent = idle = 0.0
                    self._report(None)
                    answered.set()
                    continue
                waited = min(
                    time.monotonic() - began, PROBE_SECONDS
                )  # This process may have stood still too.
                silent += waited
                if (cpu := sum(child.cpu_times()[:2])) > used + WORK_SECONDS:
                    idle, used = 0.0, cpu
                elif child.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    idle += waited
                if idle >= STALL_SECONDS or silent >= BUSY_SECONDS:
                    return "has stalled"
                if idle >= PROBE_SECONDS or (answered.is_set() and silent >= STALL_SECONDS):
                    self._report("the SuperLink does not answer. The server replaces it if that lasts.")
        return "has ended"

    def _claim_run(self, url: str, client: ControlHttpClient) -> str:
        """Flower wants a bundle for each run. This one only names the apps, and nobody fetches it."""
        bundle = build_fab_from_files({"pyproject.toml": _BUNDLE.encode()})[0]
        run = client.StartRun(control.StartRunRequest(fab=Fab(content=bundle))).run_id
        signer = SuperExecAuthHttpInterceptor(
            master_secret=self._secret, protected_methods=["/flwr.proto.Runtime/AcquireTask"]
        )
        with _Runtime(url, self.trust, signer) as executor:
            claim = executor.AcquireTask(
                runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            )
        if not claim.token or claim.task.run_id != run:
            raise Failure("flower-superlink did not hand over the run")
        return claim.token


def _grid(task: RuntimeHttpClient, token: str) -> LinkGrid:
    given = task.PullTaskInput(runtime.PullTaskInputRequest())
    TaskIdentity.run_id, TaskIdentity.task_id = given.run.run_id, given.task_id
    TaskIdentity.node_id = given.context.node_id
    grid = LinkGrid(task, token)
    grid.set_run(run_from_proto(given.run))
    return grid


@contextmanager
def _beating(task: RuntimeHttpClient) -> Iterator[None]:
    """Keeps the run alive while the main thread trains. If it lapses, the grid's next call fails."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(10):
            with suppress(httpx.HTTPError, RuntimeError):
                task.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
