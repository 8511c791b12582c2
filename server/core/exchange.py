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

from dpvger.base import files, stopping
from dpvger.errors import InputError
from dpvger.federation import protocol
from dpvger.federation.protocol import Reply, Request, Status
from dpvger.secagg.messages import FromMember, ToMember
from dpvger.studies.study import disagreement
from server.core.library import Library
from server.core.site_state import HALTED, SiteState

PATIENCE = 600.0  # Seconds after which a message counts as lost, unless the grid has a `ttl` of its own.
MAX_REFUSED = 1000  # Releases of one site. Beyond them, nothing more is taken from it until a restart.
MAX_PAUSE = 16  # Turns between two offers of a model that a site fails to keep.

_TROUBLE = {
    Status.OTHER_VERSION: "speaks another version of the protocol. Upgrade dpvger on both sides.",
    Status.HALTED: HALTED,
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
    """`site_of` names the site behind a node, or None for a node that is not admitted.

    What it learns of each site goes into `sites`, which a host may give it in order to keep them.
    """

    def __init__(
        self,
        grid: Grid,
        library: Library,
        site_of: Callable[[int], str | None],
        warn: Callable[[str], None],
        sites: defaultdict[str, SiteState] | None = None,
    ) -> None:
        self._grid, self._library, self._site_of, self._warn = grid, library, site_of, warn
        self._ttl: float = getattr(grid, "ttl", PATIENCE)
        self._open: dict[str, _Sent] = {}
        self._sites = defaultdict(SiteState) if sites is None else sites
        self._model: bytes | None = None
        self._offer = ""  # The SHA-256 of the model.
        self._told: dict[str, ToMember] = {}

    def ask_for_releases(self) -> None:
        for site, node in self._idle(protocol.RELEASES):
            self._ask(site, node)

    def advance_sums(self) -> bool:
        """Names the rosters that are due, and tells each site what is new. Returns whether any was told."""
        library = self._library
        idle = self._idle(protocol.RELEASES) if library.coordinator.hints_held else []
        library.open_sums()
        if idle:
            library.note_hints()
        library.name_rosters({site for site, own in self._sites.items() if own.connected})
        news = [
            (site, node)
            for site, node in idle
            if library.coordinator.news(site) not in (ToMember(), self._told.get(site))
        ]
        for site, node in news:
            self._ask(site, node)
        return bool(news)

    def offer_model(self, model: bytes, reference: str = "") -> None:
        """Sends the model to each site that has not confirmed it, with the published cohort as JSON."""
        if model != self._model:
            self._model, self._offer = model, hashlib.sha256(model).hexdigest()
        for site, node in self._idle(protocol.MODEL):
            own = self._sites[site]
            if own.pause:
                own.pause -= 1
            elif own.model != self._offer or own.away:
                self._send(site, node, protocol.MODEL, self._with_receipts(site, model, reference))

    def _with_receipts(self, site: str, model: bytes, reference: str) -> dict[str, Any]:
        """A site cannot read its own folded releases, which only the server can take the pads off."""
        own = [it.model_dump(mode="json") for it in self._library.receipts(site).values() if it.share]
        return {"model": model, "reference": reference} | ({"receipts": json.dumps(own)} if own else {})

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
                time.sleep(max(0.1, seconds / 8))
        self._open = {
            key: sent for key, sent in self._open.items() if time.monotonic() < sent.time + self._ttl
        }

    def _idle(self, kind: str) -> list[tuple[str, int]]:
        busy = {sent.node for sent in self._open.values() if sent.kind == kind}
        present = sorted((site, node) for node in self._grid.get_node_ids() if (site := self._site_of(node)))
        names = {site for site, _ in present}
        for name in {*names, *self._sites}:
            self._sites[name].connected = name in names
            self._sites[name].away |= name not in names
        return [(site, node) for site, node in present if node not in busy]

    def _ask(self, site: str, node: int) -> None:
        library = self._library
        self._told[site] = library.coordinator.news(site)
        if len(refused := self._sites[site].refused) < MAX_REFUSED:
            library.coordinator, message = library.coordinator.address(site, len(self._sites))
            self._send(
                site, node, protocol.RELEASES, Request.of(self._library.held(site), refused, message).fields()
            )

    def _send(self, site: str, node: int, kind: str, fields: dict[str, Any]) -> None:
        terms = json.dumps(self._library.terms)
        record = ConfigRecord({"version": protocol.VERSION, "study": terms, **fields})
        message = Message(RecordDict({protocol.RECORD: record}), node, kind, ttl=self._ttl)
        for message_id in self._grid.push_messages([message]):
            if message_id:
                self._open[message_id] = _Sent(node, site, kind, self._offer, time.monotonic())

    def _take(self, sent: _Sent, reply: Message) -> None:
        """Warns of a trouble when it begins, and not on every turn that it lasts."""
        if self._site_of(sent.node) != sent.site:
            return
        own = self._sites[sent.site]
        own.heard = int(time.time())
        if sent.kind == protocol.RELEASES:
            self._hear(sent.site, FromMember())
        try:
            trouble = self._read(sent, dict(reply.content[protocol.RECORD]))
        except (KeyError, ValueError, TypeError, RecursionError):
            trouble = "sent a reply that does not follow the protocol. It was ignored."
        if trouble and trouble not in own.troubles.values():
            self._warn(f"{sent.site} {trouble}")
        own.troubles.pop(sent.kind, None)
        if trouble:
            own.troubles[sent.kind] = trouble
        if sent.kind == protocol.MODEL:
            own.failed_offers = own.failed_offers + 1 if trouble else 0
            own.pause = min(max(own.failed_offers - 1, 0), MAX_PAUSE)

    def _read(self, sent: _Sent, fields: dict[str, Any]) -> str | None:
        status = Status(fields["status"])
        if status == Status.OTHER_STUDY:
            field = disagreement(self._library.terms, json.loads(fields["study"]))
            return f"has another study: its {field!s:.80} differs. Use the same study file."
        if status != Status.OK:
            return _TROUBLE[status]
        own = self._sites[sent.site]
        if sent.kind == protocol.MODEL:
            own.model, own.away = sent.model, False
        else:
            reply = Reply.model_validate(fields)
            own.resumed, own.gone, own.quiet = own.resumed | set(reply.resumed), reply.gone, reply.quiet
            self._library.note_reply()
            self._hear(sent.site, reply)
            self._shelve(sent, reply.releases, reply.more)
        return None

    def _hear(self, site: str, reply: FromMember) -> None:
        self._library.coordinator = self._library.coordinator.receive(site, reply)

    def _shelve(self, sent: _Sent, releases: list[bytes], more: bool) -> None:
        """What is refused is not asked for again, so that later releases get through."""
        refused = self._sites[sent.site].refused
        before = len(self._library.held(sent.site)) + len(refused)
        for data in releases:
            if not refused or (len(refused) < MAX_REFUSED and files.sha256_of(data) not in refused):
                try:
                    self._library.add(sent.site, data)
                except InputError as error:
                    self._warn(f"Refused. {error!s:.1000}")
                    refused.add(files.sha256_of(data))
        if more and len(self._library.held(sent.site)) + len(refused) > before:
            self._ask(sent.site, sent.node)
