"""The site's connection to the SuperLink: outward only, over TLS, signed with the site's key.

It stands in for `flower-supernode`, which would run whatever code the server sends. This one never fetches
the app bundle. All of the site's imports of Flower's internals are here.

Large objects travel in pieces that take a few seconds each, and go on where they were after a new connection.
So only a stall runs into a time limit, whatever the message and however slow the line.
"""

import hashlib
import json
import logging
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import recorddict_pb2 as records
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_body,
    get_object_tree,
    get_object_type_from_object_content,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.wrappers_pb2 import StringValue, UInt64Value

from dpvger.base.logs import describe
from dpvger.errors import Failure, InputError
from dpvger.federation import monitoring, protocol
from dpvger.federation.credentials import load_private_key, on_the_wire, trusting
from dpvger.secagg.messages import HINT_BYTES
from sites.service.config import SiteAlert, SiteConfig

HEARTBEAT = 30.0  # The SuperLink counts a site as gone after twice as many seconds of silence.
STALL = 60.0  # Seconds that one request may stand still.
FIRST_PIECE = 16 << 10  # Bytes. Later pieces grow with the line's speed.
ASKED_BYTES = HINT_BYTES + 2 * protocol.REFERENCE_BYTES  # Of a message, but for its model.
ASKED_ENTRIES, ROUND_ENTRIES = 4000, 8  # In its lists together, and so many more for each round so far.
SMALL_BYTES = 16 << 10  # Of its other objects.
_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED.
_PROCESS = secrets.token_hex(8)
Credentials = tuple[ssl.SSLContext, ec.EllipticCurvePrivateKey]
log = logging.getLogger(__name__)


def _refuse_unbounded(response: httpx.Response) -> None:
    size = response.headers.get("content-length", "")
    if not response.is_success:
        response.raise_for_status()
    if not size.isdecimal() or int(size) > protocol.OBJECT_BYTES or "content-encoding" in response.headers:
        raise httpx.DecodingError("The response has no size that is safe to read.")


def _refuse_costly(content: bytes, rounds: int) -> None:
    """Before Flower unpacks an object, which takes it a microsecond for each entry of a list."""
    excess = len(content) > SMALL_BYTES
    if excess and get_object_type_from_object_content(content) == ConfigRecord.__name__:
        items = records.ConfigRecord.FromString(get_object_body(content, ConfigRecord)).items
        if not (excess := len(items) > ASKED_ENTRIES):
            model = max((len(each.value.bytes) for each in items if each.key == "model"), default=0)
            entries = sum(len(getattr(it, "vals", ())) for each in items for _, it in each.value.ListFields())
            excess = len(content) - model > ASKED_BYTES or entries > ASKED_ENTRIES + ROUND_ENTRIES * rounds
    if excess:
        raise ValueError("The message asks too much.")


class Fleet(FleetHttpClient):
    """Flower's client, but it follows no redirect, ignores the environment and reads no endless response."""

    def __init__(
        self, address: str, trust: ssl.SSLContext, key: ec.EllipticCurvePrivateKey, proxy: str | None = None
    ) -> None:
        self.sign_with(key)
        self._base_url, self._retry_invoker = f"https://{address}", None
        self._proxy, self._trust = proxy, trust
        self._client = self._dial()
        self._line: socket.socket | None = None
        self._cut, self._switch = False, threading.Lock()

    def _dial(self) -> httpx.Client:
        return httpx.Client(
            verify=self._trust,
            proxy=self._proxy,
            trust_env=False,
            timeout=STALL,
            headers={"accept-encoding": "identity", monitoring.PROCESS_HEADER: _PROCESS},
            event_hooks={
                "request": [lambda request: request.extensions.update(trace=self._trace)],
                "response": [_refuse_unbounded],
            },
        )

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        """Keeps a handle on the one connection, which TLS would take away."""
        if event.endswith(("connect_tcp.started", "connect_tcp.complete")):
            with self._switch:
                self._hang_up()
                if stream := details.get("return_value"):
                    self._line = stream.get_extra_info("socket").dup()
                if self._cut:
                    self._hang_up()
                    raise ConnectionAbortedError

    def _hang_up(self) -> None:
        if self._line:
            with suppress(OSError), self._line:
                self._line.shutdown(socket.SHUT_RDWR)
            self._line = None

    def cut(self, cut: bool = True) -> None:
        """From any thread: ends the request under way, and lets no other begin."""
        with self._switch:
            self._cut = cut
            self._hang_up()

    def close(self) -> None:
        self._client.close()
        with self._switch:
            self._hang_up()

    def renew(self, credentials: Callable[[], Credentials] | None) -> None:
        self.close()
        if credentials:
            with suppress(InputError):  # Those in use may still serve.
                self._trust, key = credentials()
                self.sign_with(key)
        self._client = self._dial()

    def sign_with(self, key: ec.EllipticCurvePrivateKey) -> None:
        self.public_key = on_the_wire(key.public_key())
        self._interceptors = (NodeAuthHttpInterceptor(key, key.public_key()),)

    def greet(self) -> Any:
        """The gateway's `time`, `version`, `study` and `cohort`, and the `site` that it knows this key as."""
        path = "/v1/fleet/greet"
        answer = self._unary_unary(
            path=path, rpc_method=path, request=StringValue(), response_type=StringValue
        )
        return json.loads(answer.value)

    def push_piece(self, name: str, offset: int, piece: bytes) -> int:
        """Returns how much of the object the gateway holds."""
        path = f"/v1/fleet/push-piece?offset={offset}"
        request = PushObjectRequest(object_id=name, object_content=piece)
        held = self._unary_unary(path=path, rpc_method=path, request=request, response_type=UInt64Value)
        return int(held.value)

    def pull_piece(self, request: PullObjectRequest, offset: int, size: int) -> PullObjectResponse:
        path = f"/v1/fleet/pull-object?offset={offset}&size={size}"
        return self._unary_unary(
            path=path, rpc_method=path, request=request, response_type=PullObjectResponse
        )


class _Recalled(Exception):
    """The server has sent the message again. A new connection would make it recall that one too."""


class Link:
    """`start` has a thread `run`, which signs off and returns once `stop` is set. It may be started again.

    Each new connection reads its `credentials` afresh, so a new key or certificate needs no restart.
    """

    def __init__(
        self,
        client: Fleet,
        answer: Callable[[Message], Message],
        poll: float,
        credentials: Callable[[], Credentials] | None = None,
        record: monitoring.HealthWriter | None = None,
    ) -> None:
        self._client, self._answer, self._poll = client, answer, poll
        self._credentials, self._record = credentials, record
        self._node = Node()
        self._failures = 0
        self._piece = FIRST_PIECE
        self._unfinished: dict[str, bytearray] = {}
        self._rounds, self._in_hand = 0, threading.Lock()
        self.thread, self.stop = threading.Thread(), threading.Event()

    def start(self, rounds: int) -> None:
        """Unless it runs. So many `rounds` have ended, which bounds what a message may list."""
        self._rounds = rounds
        if not self.thread.is_alive():
            self.stop.clear()
            self._client.cut(False)
            self._failures, self.thread = 0, threading.Thread(target=self.run, daemon=True)
            self.thread.start()

    def cut(self) -> bool:
        """No byte passes from now on, and no further message is handled. False while one still is."""
        self.stop.set()
        self._client.cut()
        return not self._in_hand.locked()

    def run(self) -> None:
        """Every failure leads to a new connection, on which the server repeats what was under way."""
        while not self.stop.is_set():
            try:
                self._converse()
            except Exception as error:
                if self.stop.is_set():
                    break
                log.warning("No connection to the server: %s Releases wait here meanwhile.", explain(error))
                if self._record:
                    self._record.report(
                        SiteAlert.NO_CONNECTION, f"no connection to the server: {explain(error)}"
                    )
                self._failures += 1
                self.stop.wait(self._poll * min(self._failures, 6))
        with suppress(Exception), self._client:
            self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))

    def _converse(self) -> None:
        client = self._client
        client.renew(self._credentials)
        request = fleet.ActivateNodeRequest(public_key=client.public_key, heartbeat_interval=HEARTBEAT)
        self._node = Node(node_id=client.ActivateNode(request).node_id)
        log.info("Connected to the server.", extra={"ends": "No connection"})
        beaten = time.monotonic()
        while not self.stop.is_set():
            if time.monotonic() > beaten + HEARTBEAT / 3:
                beaten = time.monotonic()
                client.SendNodeHeartbeat(
                    SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT)
                )
            pulled = client.PullMessages(fleet.PullMessagesRequest(node=self._node))
            if self._record:
                self._record.beat(contact=True)
                self._record.report(SiteAlert.NO_CONNECTION, None)
            if pulled.messages_list:
                run = pulled.messages_list[0].metadata.run_id
                with suppress(_Recalled):
                    self._handle(run, pulled.message_object_trees[0])
                self._failures = 0
            else:
                self.stop.wait(min(self._poll, HEARTBEAT / 3))

    def _handle(self, run: int, tree: ObjectTree) -> None:
        contents = self._receive(run, tree)
        with self._in_hand:
            if self.stop.is_set():
                return
            reply = self._reply(self._unpack(tree.object_id, contents))
        self._send(run, reply)

    def _receive(self, run: int, tree: ObjectTree) -> dict[str, bytes]:
        names = [each.object_id for each in iterate_object_tree(tree)]
        if len(names) > protocol.MAX_OBJECTS:
            raise ValueError
        contents = {name: self._pull(run, name) for name in names}
        self._client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self._node, run_id=run, message_object_id=tree.object_id)
        )
        return contents

    def _unpack(self, name: str, contents: dict[str, bytes]) -> Message:
        for content in contents.values():
            _refuse_costly(content, self._rounds)
        message = inflate_object_from_contents(name, contents)
        if not isinstance(message, Message):
            raise TypeError
        message.metadata.__dict__["_message_id"] = name
        return message

    @contextmanager
    def _paced(self) -> Iterator[int]:
        """Gives the size of the next piece, which aims at a tenth of the time that counts as a stall."""
        if self.stop.is_set():
            raise TimeoutError
        began = time.monotonic()
        yield self._piece
        growth = min(STALL / 10 / max(time.monotonic() - began, 1e-6), 2)
        self._piece = min(max(int(self._piece * growth), FIRST_PIECE), protocol.PIECE_BYTES)

    def _pull(self, run: int, name: str) -> bytes:
        """An object's name is its SHA-256, which tells when it is whole."""
        request = PullObjectRequest(node=self._node, run_id=run, object_id=name)
        content = self._unfinished.get(name, bytearray())
        digest, waits, self._piece = hashlib.sha256(content), 0, FIRST_PIECE
        while digest.hexdigest() != name:
            with self._paced() as size:
                found = self._client.pull_piece(request, len(content), size)
            if not found.object_found:
                raise _Recalled
            if not found.object_available:
                waits, self._piece = waits + 1, FIRST_PIECE
                if waits > 600 or self.stop.wait(0.1):
                    raise TimeoutError
                continue
            content += found.object_content
            digest.update(found.object_content)
            if len(found.object_content) == size and len(content) <= protocol.OBJECT_BYTES:
                self._unfinished = {name: content}
            elif digest.hexdigest() != name:
                self._unfinished.clear()
                raise ValueError
        self._unfinished.pop(name, None)
        return bytes(content)

    def _send_ahead(self, name: str, content: bytes) -> bytes:
        """Hands a large object to the gateway. Returns what is left for Flower's own call to carry."""
        if len(content) <= FIRST_PIECE:
            return content
        held, self._piece = self._client.push_piece(name, 0, b""), FIRST_PIECE
        while held < len(content):
            with self._paced() as size:
                before, held = held, self._client.push_piece(name, held, content[held : held + size])
            if held <= before:
                raise ValueError
        return b""

    def _reply(self, message: Message) -> Message:
        try:
            return self._answer(message)
        except Exception as error:
            log.error("The server sent a message of an unknown kind, to no effect (%s).", describe(error))
            return Message(Error(0, protocol.Status.FAILED.value), reply_to=message)

    def _send(self, run: int, reply: Message) -> None:
        """Flower has a field for the time that the reply took. It stays empty."""
        reply.metadata.__dict__["_message_id"] = reply.object_id
        objects = get_all_nested_objects(reply)
        left = {name: self._send_ahead(name, each.deflate()) for name, each in objects.items()}
        pushed = self._client.PushMessages(
            fleet.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
        )
        if not pushed.objects_to_push:  # The SuperLink has dropped the reply.
            raise TimeoutError
        for name, content in left.items():
            if name in pushed.objects_to_push:
                request = PushObjectRequest(node=self._node, run_id=run, session_id=pushed.session_id)
                request.object_id, request.object_content = name, content
                if not self._client.PushObject(request).stored:
                    raise TimeoutError


def credentials_of(config: SiteConfig) -> Credentials:
    key = load_private_key(config.file(config.settings.key))
    return trusting(config.file(config.settings.certificate)), key


def greeting(config: SiteConfig) -> tuple[dict[str, Any], float]:
    """The gateway's answer, and how far this clock is ahead of its. A running client's link is left alone."""
    settings = config.settings
    with Fleet(settings.server, *credentials_of(config), settings.proxy) as fleet:
        try:
            fleet.greet()  # The handshakes would blur the time.
            began, answer = time.time(), fleet.greet()
            return answer, (began + time.time()) / 2 - float(answer["time"])
        except Exception as error:
            raise Failure(f"No connection to {settings.server}: {explain(error)}") from None


def explain(error: Exception) -> str:
    """In our own words: a server's text does not belong in the site's log."""
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        return {
            401: "it refuses this site's signature. Check that the clocks of both machines are right.",
            403: "it has not admitted this site's key. Send the site's keys file to its operator.",
            503: "it is starting.",
        }.get(status, f"it answers with status {status}.")
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = (
                "Ask its operator for the new one"
                if cause.verify_code == _EXPIRED
                else "Check `server`, and that `certificate` holds the one that the server now uses"
            )
            return f"its certificate is refused ({cause.verify_message}). {remedy}."
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ProxyError) and str(error).startswith("5"):  # The status comes first.
        return "the proxy cannot reach it."
    if isinstance(error, httpx.ProxyError):
        return (
            "the proxy refuses. It must allow CONNECT to the server's port, and `proxy` may need a password."
        )
    if isinstance(error, httpx.TransportError):
        return f"it cannot be reached ({type(error).__name__})."
    return f"a message could not be handled ({describe(error)})."
