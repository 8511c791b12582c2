"""The site's connection to the SuperLink: outward only, over TLS, signed with the site's key.

It stands in for `flower-supernode`, which would run whatever code the server sends. This one never fetches
the app bundle. All of the site's imports of Flower's internals are here.
"""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
    PushObjectRequest,
)
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from dpvger.base.logs import describe
from dpvger.federation import protocol
from dpvger.federation.credentials import on_the_wire

HEARTBEAT = 30.0  # The SuperLink counts a site as gone after twice as many seconds of silence.
log = logging.getLogger(__name__)


def _refuse_unbounded(response: httpx.Response) -> None:
    size = response.headers.get("content-length", "")
    if not response.is_success:
        response.raise_for_status()
    if not size.isdecimal() or int(size) > protocol.OBJECT_BYTES or "content-encoding" in response.headers:
        raise httpx.DecodingError("The response has no size that is safe to read.")


class Fleet(FleetHttpClient):
    """Flower's client, but it follows no redirect, ignores the environment and reads no endless response."""

    def __init__(
        self, address: str, trust: ssl.SSLContext, key: ec.EllipticCurvePrivateKey, proxy: str | None = None
    ) -> None:
        self.public_key = on_the_wire(key.public_key())
        self._base_url, self._retry_invoker = f"https://{address}", None
        self._interceptors = (NodeAuthHttpInterceptor(key, key.public_key()),)
        self._client = httpx.Client(
            verify=trust,
            proxy=proxy,
            trust_env=False,
            timeout=60,
            headers={"accept-encoding": "identity"},
            event_hooks={"response": [_refuse_unbounded]},
        )


class Link:
    """`run` belongs in a thread of its own, and returns once `stop` is set."""

    def __init__(self, client: Fleet, answer: Callable[[Message], Message], poll: float) -> None:
        self._client, self._answer, self._poll = client, answer, poll
        self._node = Node()
        self._failures = 0
        self.stop = threading.Event()

    def run(self) -> None:
        """Every failure leads to a new connection, on which the server repeats what was under way."""
        while not self.stop.is_set():
            try:
                self._converse()
            except Exception as error:
                log.warning("No connection to the server: %s Releases wait here meanwhile.", _explain(error))
                self._failures += 1
                self.stop.wait(self._poll * min(self._failures, 6))
        with suppress(Exception), self._client:
            self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))

    def _converse(self) -> None:
        client = self._client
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
            if pulled.messages_list:
                run = pulled.messages_list[0].metadata.run_id
                self._send(run, self._reply(self._receive(run, pulled.message_object_trees[0])))
                self._failures = 0
            else:
                self.stop.wait(min(self._poll, HEARTBEAT / 3))

    def _receive(self, run: int, tree: ObjectTree) -> Message:
        names = [each.object_id for each in iterate_object_tree(tree)]
        if len(names) > protocol.MAX_OBJECTS:
            raise ValueError
        message = inflate_object_from_contents(
            tree.object_id, {name: self._pull(run, name) for name in names}
        )
        if not isinstance(message, Message):
            raise TypeError
        self._client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=self._node, run_id=run, message_object_id=tree.object_id)
        )
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message

    def _pull(self, run: int, name: str) -> bytes:
        for _ in range(600):
            found = self._client.PullObject(PullObjectRequest(node=self._node, run_id=run, object_id=name))
            if found.object_available:
                return found.object_content
            if not found.object_found or self.stop.wait(0.1):
                break
        raise TimeoutError

    def _reply(self, message: Message) -> Message:
        try:
            return self._answer(message)
        except Exception as error:
            log.error("The server sent a message of an unknown kind, to no effect (%s).", describe(error))
            return Message(Error(0, protocol.Status.FAILED.value), reply_to=message)

    def _send(self, run: int, reply: Message) -> None:
        """Flower has a field for the time that the reply took. It stays empty."""
        reply.metadata.__dict__["_message_id"] = reply.object_id
        pushed = self._client.PushMessages(
            fleet.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
        )
        for name, each in get_all_nested_objects(reply).items():
            if name in pushed.objects_to_push:
                request = PushObjectRequest(node=self._node, run_id=run, session_id=pushed.session_id)
                request.object_id, request.object_content = name, each.deflate()
                if not self._client.PushObject(request).stored:
                    raise TimeoutError


def _explain(error: Exception) -> str:
    """In our own words: a server's text does not belong in the site's log."""
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        return {
            401: "it refuses this site's signature. Check that the clocks of both machines are right.",
            403: "it has not admitted this site's key. Send site.pub to its operator.",
            503: "it is starting.",
        }.get(status, f"it answers with status {status}.")
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"its certificate is refused ({cause.verify_message}). Check `certificate` and `server`."
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.TransportError):
        return f"it cannot be reached ({type(error).__name__})."
    return f"a message could not be handled ({describe(error)})."
