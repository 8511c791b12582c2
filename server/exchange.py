"""The server's side of the protocol, over any Flower Grid. One slow site never holds up another."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from dpvger import protocol, stopping
from dpvger.errors import InputError
from dpvger.protocol import Status
from dpvger.release import parse_release
from dpvger.study import disagreement
from server.library import Library

PATIENCE = 120.0  # Seconds after which a message counts as lost, and is sent again.

_TROUBLE = {
    Status.OTHER_VERSION: "speaks another version of the protocol. Upgrade dpvger on both sides.",
    Status.HALTED: "has stopped releasing, as its ledger was lost or rolled back. Its operator must act.",
    Status.FAILED: "could not answer a message. Its own log says where.",
}


@dataclass(frozen=True)
class _Sent:
    node: int
    site: str
    kind: str
    model: str
    time: float


class Exchange:
    """`site_of` names the site behind a node, or None for a node that is not admitted."""

    def __init__(
        self, grid: Grid, library: Library, site_of: Callable[[int], str | None], warn: Callable[[str], None]
    ) -> None:
        self._grid, self._library, self._site_of, self._warn = grid, library, site_of, warn
        self._terms = library.study.terms()
        self._open: dict[str, _Sent] = {}
        self._model_at: dict[str, str] = {}
        self._refused: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def ask_for_releases(self) -> None:
        for site, node in self._idle(protocol.RELEASES):
            self._ask(site, node)

    def offer_model(self, model: bytes) -> None:
        """Sends the model to each site that has not confirmed it."""
        sha256 = hashlib.sha256(model).hexdigest()
        for site, node in self._idle(protocol.MODEL):
            if self._model_at.get(site) != sha256:
                self._send(_Sent(node, site, protocol.MODEL, sha256, time.monotonic()), {"model": model})

    def settle(self, seconds: float) -> None:
        """Takes replies until none is awaited, or none has come for `seconds`. Late ones count next time."""
        deadline = time.monotonic() + seconds
        while self._open:
            stopping.check()
            before = set(self._open)
            for reply in self._grid.pull_messages(list(self._open)):
                sent = self._open.pop(reply.metadata.reply_to_message_id, None)
                if sent and reply.metadata.src_node_id == sent.node and reply.has_content():
                    self._take(sent, reply)
            if set(self._open) == before:
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.1)
        self._open = {
            key: sent for key, sent in self._open.items() if time.monotonic() < sent.time + PATIENCE
        }

    def _idle(self, kind: str) -> list[tuple[str, int]]:
        busy = {sent.node for sent in self._open.values() if sent.kind == kind}
        nodes = [node for node in self._grid.get_node_ids() if node not in busy]
        return sorted((site, node) for node in nodes if (site := self._site_of(node)))

    def _ask(self, site: str, node: int) -> None:
        known = {**self._refused[site], **self._library.known(site)}
        have = [protocol.mention(round, sha256) for round, sha256 in sorted(known.items())]
        self._send(_Sent(node, site, protocol.RELEASES, "", time.monotonic()), {"have": have})

    def _send(self, sent: _Sent, fields: dict[str, Any]) -> None:
        record = ConfigRecord({"version": protocol.VERSION, "study": json.dumps(self._terms), **fields})
        message = Message(RecordDict({protocol.RECORD: record}), sent.node, sent.kind, ttl=PATIENCE)
        for message_id in self._grid.push_messages([message]):
            if message_id:
                self._open[message_id] = sent

    def _take(self, sent: _Sent, reply: Message) -> None:
        try:
            fields: dict[str, Any] = dict(reply.content.config_records[protocol.RECORD])
            status = Status(fields["status"])
            if status == Status.OTHER_STUDY:
                field = disagreement(self._terms, json.loads(fields["study"]))
                self._warn(
                    f"{sent.site} has another study: its {field!s:.80} differs. Use the same study file."
                )
            elif status != Status.OK:
                self._warn(f"{sent.site} {_TROUBLE[status]}")
            elif sent.kind == protocol.MODEL:
                self._model_at[sent.site] = sent.model
            else:
                self._shelve(sent, fields["releases"], fields["more"])
        except (KeyError, ValueError, TypeError, RecursionError):
            self._warn(f"{sent.site} sent a reply that does not follow the protocol. It was ignored.")

    def _shelve(self, sent: _Sent, releases: list[bytes], more: bool) -> None:
        before = len(self._library.known(sent.site)) + len(self._refused[sent.site])
        for data in releases:
            try:
                self._library.add(sent.site, data)
            except InputError as error:
                self._warn(f"Refused. {error}")
                self._pass_over(sent.site, data)
        if more and len(self._library.known(sent.site)) + len(self._refused[sent.site]) > before:
            self._ask(sent.site, sent.node)

    def _pass_over(self, site: str, data: bytes) -> None:
        """Stops asking for a well-formed release that was refused, so that later ones get through."""
        try:
            release = parse_release(data, site)
        except InputError:
            return
        self._refused[site][release.header.round] = release.sha256
