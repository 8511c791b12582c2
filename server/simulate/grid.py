"""A Flower Grid that carries messages to ClientApps in this process, through the wire format."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from server.service.link.in_process import Run, begin_run, over_the_wire
from sites.core.app import app

RUN = 1
SERVER_NODE = 1


class LocalGrid(Grid):
    """`folders` maps each node to its site's folder. Nodes in `offline` cannot be reached."""

    def __init__(self, folders: dict[int, Path]) -> None:
        self.offline: set[int] = set()
        self._folders = folders
        self._run = begin_run(RUN, SERVER_NODE)
        self._numbers = count(1)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def context(self, node: int = SERVER_NODE) -> Context:
        folder = self._folders.get(node)
        return Context(RUN, node, {"folder": str(folder)} if folder else {}, RecordDict(), {})

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return [node for node in self._folders if node not in self.offline]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            node = message.metadata.dst_node_id
            if node in self._folders and node not in self.offline:
                reply = app(over_the_wire(message, ids[-1]), self.context(node))
                self._replies[ids[-1]] = over_the_wire(reply, str(next(self._numbers)))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return (self._replies.pop(each) for each in message_ids if each in self._replies)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))
