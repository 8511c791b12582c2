"""The only port that sites can reach: TLS by uvicorn, then eight of the SuperLink's Fleet calls and no more.

The SuperLink serves its unauthenticated Control API on the same port as the Fleet API, caps no message, and
does not check that a reply names its true sender.
"""

import logging
import socket
import ssl
import threading
from base64 import b64decode
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import uvicorn
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto.fleet_pb2 import DeactivateNodeRequest, PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from dpvger.federation import protocol

SMALL = 64 << 10
LIMITS = {
    "activate-node": SMALL,
    "deactivate-node": SMALL,
    "send-node-heartbeat": SMALL,
    "pull-messages": SMALL,
    "pull-object": SMALL,
    "confirm-message-received": SMALL,
    "push-messages": SMALL,
    "push-object": protocol.OBJECT_BYTES,
}
_SIGNED = (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER, TIMESTAMP_HEADER)
log = logging.getLogger(__name__)


class Gateway:
    """Its owner keeps `upstream` (the SuperLink's URL, or None), `admitted` and `nodes` up to date."""

    def __init__(self, trust: ssl.SSLContext) -> None:
        self.upstream: str | None = None
        self.admitted: Collection[bytes] = ()
        self.nodes: dict[bytes, int] = {}
        self._client = httpx.AsyncClient(verify=trust, timeout=120, trust_env=False)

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
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > LIMITS[call] or "transfer-encoding" in request.headers:
            log.warning("Refused an oversized request from a site.")
            return Response(status_code=413)
        headers = {name: request.headers.get(name, "") for name in ("content-type", *_SIGNED)}
        try:
            body = await request.body()
            if call == "push-messages" and not _is_own_reply(body):
                return Response(status_code=400)
            if call == "activate-node" and key in self.nodes:
                # A site that was killed never signed off, and would be locked out for a minute.
                farewell = DeactivateNodeRequest(node_id=self.nodes[key]).SerializeToString()
                await self._client.post(
                    f"{upstream}/v1/fleet/deactivate-node", content=farewell, headers=headers
                )
            answer = await self._client.post(f"{upstream}/v1/fleet/{call}", content=body, headers=headers)
        except (httpx.HTTPError, ClientDisconnect):
            return Response(status_code=503)
        return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))

    def _signer(self, request: Request) -> bytes | None:
        """Checked before a body is read. The SuperLink checks again, with the time and the node."""
        with suppress(KeyError, ValueError):
            key, signature, time = (request.headers[name] for name in _SIGNED)
            if (raw := b64decode(key)) in self.admitted:
                genuine = verify_signature(
                    bytes_to_public_key(raw), time.encode("ascii"), b64decode(signature)
                )
                return raw if genuine else None
        return None


def _is_own_reply(body: bytes) -> bool:
    """The SuperLink ties `node` to the signature, and a reply's sender to the node that was asked."""
    try:
        push = PushMessagesRequest.FromString(body)
        [message], [tree] = push.messages_list, push.message_object_trees
    except (DecodeError, ValueError):
        return False
    metadata = message.metadata
    return (
        metadata.src_node_id == push.node.node_id
        and bool(metadata.reply_to_message_id)
        and metadata.message_id == tree.object_id
        and len(list(iterate_object_tree(tree))) <= protocol.MAX_OBJECTS
    )
