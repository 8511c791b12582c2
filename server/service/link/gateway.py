"""The only port that sites can reach: TLS by uvicorn, then eight of the SuperLink's Fleet calls and no more.

The SuperLink serves its unauthenticated Control API on the same port as the Fleet API, caps no message, and
does not check that a reply names its true sender. The gateway itself answers for pieces of large objects,
and for the greeting by which a site tries its set-up.
"""

import json
import logging
import socket
import ssl
import threading
import time
from base64 import b64decode
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import DeactivateNodeRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PullObjectResponse, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue, UInt64Value
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from dpvger.federation import protocol
from dpvger.federation.monitoring import PROCESS_HEADER

SMALL = 64 << 10
LIMITS = {
    "greet": SMALL,
    "activate-node": SMALL,
    "deactivate-node": SMALL,
    "send-node-heartbeat": SMALL,
    "pull-messages": SMALL,
    "pull-object": SMALL,
    "confirm-message-received": SMALL,
    "push-messages": SMALL,
    "push-object": protocol.OBJECT_BYTES,
    "push-piece": protocol.PIECE_BYTES + SMALL,
}
RETURNS, RETURN_SECONDS = 3, 60.0
_SIGNED = (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER, TIMESTAMP_HEADER)
Forward = Callable[[str, bytes], Awaitable[bytes]]
log = logging.getLogger(__name__)


@dataclass
class Pieces:
    """Large objects on their way to or from one site, by their hashes, so that a repeat finds what is left.

    Flower limits a request's age, a push session and the silence between heartbeats to minutes. So the
    SuperLink only ever sees whole objects, over loopback, and each request on the real line is short.
    """

    arriving: dict[str, bytearray] = field(default_factory=dict)
    leaving: dict[str, bytes] = field(default_factory=dict)

    def add(self, name: str, offset: int, piece: bytes) -> int:
        """Returns the offset at which the site should go on. Older objects make room, up to the limits."""
        held = self.arriving[name] = self.arriving.pop(name, bytearray())
        if offset == len(held):
            held += piece
        while (
            len(self.arriving) > protocol.MAX_OBJECTS
            or sum(map(len, self.arriving.values())) > protocol.OBJECT_BYTES
        ):
            del self.arriving[next(iter(self.arriving))]
        if name not in self.arriving:
            raise ValueError("The object is too large.")
        return len(held)

    def cut(self, name: str, offset: int, size: int) -> bytes:
        """The object is let go with its last piece."""
        whole = self.leaving[name]
        if offset + size >= len(whole):
            del self.leaving[name]
        return whole[offset : offset + size]


@dataclass
class _Callers:
    """The processes that use one key, by the ids in their requests.

    After a restart the earlier id stays away, and a broken line changes no id. Two copies take turns. One
    late request of a killed process makes two returns, so it takes three.
    """

    ids: deque[str] = field(default_factory=lambda: deque(maxlen=16))
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=RETURNS))

    def note(self, process: str, leaving: bool) -> None:
        if leaving:
            self.returns.clear()
        elif not self.ids or process != self.ids[-1]:
            if process in self.ids:
                self.returns.append(time.monotonic())
            self.ids.append(process)

    @property
    def several(self) -> bool:
        times = list(self.returns)
        return len(times) == RETURNS and times[0] > time.monotonic() - RETURN_SECONDS


class Gateway:
    """Its owner sets `upstream` (the SuperLink's URL, or None), `admitted`, `nodes` and `cohort`."""

    def __init__(self, trust: ssl.SSLContext, terms: dict[str, Any] | None = None) -> None:
        self._public = {"version": protocol.VERSION, "study": terms}
        self.upstream: str | None = None
        self.admitted: Mapping[bytes, object] = {}
        self.nodes: dict[bytes, int] = {}
        self.cohort: Callable[[], dict[str, str]] = dict
        self._pieces: defaultdict[bytes, Pieces] = defaultdict(Pieces)
        self._callers: defaultdict[bytes, _Callers] = defaultdict(_Callers)
        self._client = httpx.AsyncClient(verify=trust, timeout=120, trust_env=False)

    def duplicated(self) -> list[bytes]:
        """The keys that several processes are using at once."""
        return [key for key, callers in self._callers.copy().items() if callers.several]

    @contextmanager
    def serving(self, listener: socket.socket, certificate: Path, key: Path) -> Iterator[None]:
        config = uvicorn.Config(
            Starlette(routes=[Route("/v1/fleet/{call}", self._handle, methods=["POST"])]),
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = server.force_exit = True
            thread.join(5)

    async def _handle(self, request: Request) -> Response:
        call, upstream = request.path_params["call"], self.upstream
        if call not in LIMITS:
            return Response(status_code=404)
        if upstream is None:
            return Response(status_code=503)
        if (key := self._signer(request)) is None:
            log.warning("Refused a request whose key is not admitted.")
            return Response(status_code=403)
        if call != "greet" and (process := request.headers.get(PROCESS_HEADER)):
            self._callers[key].note(process[:64], leaving=call == "deactivate-node")
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > LIMITS[call] or "transfer-encoding" in request.headers:
            log.warning("Refused an oversized request from a site.")
            return Response(status_code=413)
        headers = {name: request.headers.get(name, "") for name in ("content-type", *_SIGNED)}

        async def forward(call: str, body: bytes) -> bytes:
            answer = await self._client.post(f"{upstream}/v1/fleet/{call}", content=body, headers=headers)
            return answer.raise_for_status().content

        try:
            return Response(await self._answer(request, key, forward), media_type=headers["content-type"])
        except httpx.HTTPStatusError as error:
            return Response(status_code=error.response.status_code)
        except (httpx.HTTPError, ClientDisconnect):
            return Response(status_code=503)
        except (DecodeError, KeyError, ValueError):
            return Response(status_code=400)

    async def _answer(self, request: Request, key: bytes, forward: Forward) -> bytes:
        call, body = request.path_params["call"], await request.body()
        if call == "greet":
            greeting = {
                **self._public,
                "site": self.admitted[key],
                "cohort": self.cohort(),
                "time": time.time(),
            }
            return bytes(StringValue(value=json.dumps(greeting)).SerializeToString())
        if call == "push-piece" or (call == "pull-object" and request.query_params):
            return await self._piece(request, key, forward)
        if call == "push-messages" and not _is_own_reply(body):
            raise ValueError
        if call == "activate-node" and key in self.nodes:
            # A site that was killed never signed off, and would be locked out for a minute.
            with suppress(httpx.HTTPStatusError):
                farewell = DeactivateNodeRequest(node_id=self.nodes[key])
                await forward("deactivate-node", farewell.SerializeToString())
        if call == "push-object" and not (push := PushObjectRequest.FromString(body)).object_content:
            push.object_content = bytes(self._pieces[key].arriving.pop(push.object_id))
            body = push.SerializeToString()
        return await forward(call, body)

    async def _piece(self, request: Request, key: bytes, forward: Forward) -> bytes:
        """Each piece counts as a heartbeat, by which the SuperLink also checks the signature's time."""
        beat = SendNodeHeartbeatRequest(
            node=Node(node_id=self.nodes[key]), heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        await forward("send-node-heartbeat", beat.SerializeToString())
        pieces, offset, body = self._pieces[key], int(request.query_params["offset"]), await request.body()
        if request.path_params["call"] == "push-piece":
            push = PushObjectRequest.FromString(body)
            held = UInt64Value(value=pieces.add(push.object_id, offset, push.object_content))
            return bytes(held.SerializeToString())
        if (name := PullObjectRequest.FromString(body).object_id) not in pieces.leaving:
            found = PullObjectResponse.FromString(answer := await forward("pull-object", body))
            if not found.object_available:
                return answer
            pieces.leaving = {name: found.object_content}
        piece = pieces.cut(name, offset, int(request.query_params["size"]))
        found = PullObjectResponse(object_found=True, object_available=True, object_content=piece)
        return bytes(found.SerializeToString())

    def _signer(self, request: Request) -> bytes | None:
        """Checked before a body is read. The SuperLink checks again, with the time and the node."""
        with suppress(KeyError, ValueError):
            key, signature, stamp = (request.headers[name] for name in _SIGNED)
            if (raw := b64decode(key)) in self.admitted:
                genuine = verify_signature(
                    bytes_to_public_key(raw), stamp.encode("ascii"), b64decode(signature)
                )
                return raw if genuine else None
        return None


def _is_own_reply(body: bytes) -> bool:
    """The SuperLink ties `node` to the signature, and a reply's sender to the node that was asked."""
    push = PushMessagesRequest.FromString(body)
    [message], [tree] = push.messages_list, push.message_object_trees
    metadata = message.metadata
    return (
        metadata.src_node_id == push.node.node_id
        and bool(metadata.reply_to_message_id)
        and metadata.message_id == tree.object_id
        and len(list(iterate_object_tree(tree))) <= protocol.MAX_OBJECTS
    )
