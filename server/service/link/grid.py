"""Flower's HTTP grid, with a `pull_messages` that never waits and that a site cannot mislead.

Flower's own blocks for minutes on a half-uploaded reply, raises on a malformed one, and takes the sender's
name from bytes that the sender wrote.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.runtime.runtime_http_client import RuntimeHttpClient
from flwr.superlink.grid.http_grid import HttpGrid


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
    """It reports a message as lost once its site falls silent or connects anew, so messages can live long.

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
