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
from flwr.app import Error, Message
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import message_from_proto, run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.interceptors.http.runtime_token import RuntimeTokenHttpInterceptor
from flwr.supercore.interceptors.http.superexec_auth import SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor
from flwr.supercore.runtime.runtime_http_client import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid

import dpvger
from dpvger.base import stopping
from dpvger.base.disk import write_atomically
from dpvger.base.machine import NO_CALLS_HOME
from dpvger.errors import Failure
from dpvger.federation import credentials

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


@dataclass
class _Awaited:
    """`connection` is the node's at the time of sending. `reply` has the metadata that was checked."""

    sent: Message
    connection: str | None
    recalled: bool = False
    reply: Message | None = None
    tree: ObjectTree = field(default_factory=ObjectTree)
    objects: dict[str, bytes] = field(default_factory=dict)


class LinkGrid(HttpGrid):
    """Flower's HTTP grid, with a `pull_messages` that never waits and that a site cannot mislead.

    Flower's own blocks for minutes on a half-uploaded reply, raises on a malformed one, and takes the
    sender's name from bytes that the sender wrote.

    A message counts as lost once its site falls silent or connects anew, so messages can live long.
    A transfer that outlasts `ttl` goes on where it was when the message is repeated.
    """

    ttl = 86400.0

    def __init__(self, client: RuntimeHttpClient, token: str) -> None:
        super().__init__(token=token)
        self._client = client
        self._awaited: dict[str, _Awaited] = {}
        self._connections: dict[int, str] = {}

    def get_nodes(self) -> Iterable[NodeInfo]:
        nodes = list(super().get_nodes())
        self._connections |= {node.node_id: node.last_activated_at for node in nodes}
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        names = list(super().push_messages(messages))
        for name, message in zip(names, messages, strict=False):
            if name:
                self._awaited[name] = _Awaited(message, self._connections.get(message.metadata.dst_node_id))
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """A message to a node that has since connected anew is reported as lost, so that it is sent again.

        It is recalled, so that no copies queue up, and still followed to its end, as the SuperLink frees only
        what is confirmed.
        """
        wanted, replies = set(message_ids), []
        self._collect_announcements()
        for name, awaited in list(self._awaited.items()):
            if reply := self._fetched(awaited):
                del self._awaited[name]
                self._free(awaited.tree.object_id)
                if reply.has_error():
                    self._free(name)
            elif awaited.connection != self._connections.get(awaited.sent.metadata.dst_node_id):
                reply = _lost(awaited)
                if not awaited.recalled:
                    awaited.recalled = True
                    self._free(name)
            if reply and name in wanted:
                replies.append(reply)
        return replies

    def _collect_announcements(self) -> None:
        silent = [name for name, awaited in self._awaited.items() if awaited.reply is None]
        if not silent:
            return
        pulled = self._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=silent))
        for proto, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if awaited := self._awaited.get(proto.metadata.reply_to_message_id):
                awaited.reply, awaited.tree = message_from_proto(proto), tree

    def _fetched(self, awaited: _Awaited) -> Message | None:
        """The reply, once all of it is there."""
        if awaited.reply is None or awaited.reply.has_error():
            return awaited.reply
        for name in {each.object_id for each in iterate_object_tree(awaited.tree)} - awaited.objects.keys():
            request = PullObjectRequest(node=self.node, run_id=self.run.run_id, object_id=name)
            found = self._runtime_client.PullObject(request)
            if not found.object_found:
                return _lost(awaited)
            if not found.object_available:
                return None
            awaited.objects[name] = found.object_content
        try:
            whole = inflate_object_from_contents(awaited.tree.object_id, awaited.objects)
            if not isinstance(whole, Message):
                return _lost(awaited)
            awaited.reply.content = whole.content
        except Exception:  # A site's bytes can fail in any of Flower's parsers.
            return _lost(awaited)
        return awaited.reply

    def _free(self, name: str) -> None:
        self._runtime_client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self.node, run_id=self.run.run_id, message_object_id=name)
        )


def _lost(awaited: _Awaited) -> Message:
    return Message(Error(0, "lost"), reply_to=awaited.sent)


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
                with (
                    _Runtime(url, self.trust, RuntimeTokenHttpInterceptor(token)) as task,
                    _beating(task, process),
                ):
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
def _beating(task: RuntimeHttpClient, process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Keeps the run alive while the main thread trains. If it lapses, the grid's next call fails."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(10):
            with suppress(httpx.HTTPError, RuntimeError):
                task.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        process.kill()  # Ends a beat that waits, so that its socket is not closed under it.
        thread.join()
