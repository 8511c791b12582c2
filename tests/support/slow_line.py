"""The real SuperLink, gateway, link and exchange, with a line between them that can be slowed or cut."""

import hashlib
import socket
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

from flwr.app import ConfigRecord, Message, RecordDict

from dpvger.federation import credentials, protocol
from dpvger.secagg.coordinator import Coordinator
from server.core.exchange import Exchange
from server.core.site_state import SiteState
from server.service.link.gateway import Gateway
from server.service.link.superlink import SuperLink
from server.service.reaper import reaper
from sites.service.link import Fleet, Link
from tests.support.rig import Relay, wait


class Line(ExitStack):
    """One site behind a `relay`. Its `outbox` goes to `received`, one by one, and `models` come back."""

    def __init__(self, folder, poll=0.5):
        super().__init__()
        self.outbox, self.received, self.models, self._poll = [], [], [], poll
        self.relay = self.enter_context(closing(Relay()))
        certificate, secret = folder / "server.crt", folder / "server.key"
        credentials.write_certificate(certificate, secret, ["127.0.0.1"])
        credentials.write_site_key(folder / "site.key", folder / "site.pub")
        key = credentials.load_private_key(folder / "site.key")
        self.dial = partial(Fleet, self.relay.address, credentials.trusting(certificate), key, self.relay.url)
        self.fleet = self.dial()
        superlink = SuperLink(*self.enter_context(reaper()))
        gateway, (host, port) = Gateway(superlink.trust), self.relay.address.split(":")
        listener = self.enter_context(socket.create_server((host, int(port))))
        self.enter_context(gateway.serving(listener, certificate, secret))
        session = self.enter_context(superlink.session())
        session.register([self.fleet.public_key])
        gateway.admitted, gateway.nodes, gateway.upstream = session.nodes, session.nodes, session.url
        library = SimpleNamespace(
            terms={}, aggregation=None, coordinator=Coordinator(None, 0), held=lambda site: [], add=self._add
        )
        library.note_reply, library.receipts = lambda: None, lambda site: {}
        self._sites = defaultdict(SiteState)
        self.exchange = Exchange(session.grid, library, lambda node: "far", print, self._sites)
        link = Link(self.fleet, self._answer, poll)
        threading.Thread(target=link.run, daemon=True).start()
        self.callback(link.stop.set)

    def _add(self, site, release):
        self.received.append(release)

    def _answer(self, message):
        if model := message.content[protocol.RECORD].get("model"):
            self.models.append(model)
        fields = {"status": "ok", "releases": [] if model else self._missing()[:1], "more": False}
        return Message(RecordDict({protocol.RECORD: ConfigRecord(fields)}), reply_to=message)

    def _missing(self):
        return [release for release in self.outbox if release not in self.received]

    def upload(self, *releases, seconds=240):
        self.outbox += releases
        self._turns(self.exchange.ask_for_releases, lambda: not self._missing(), seconds)

    def download(self, model, seconds=240):
        self._turns(
            lambda: self.exchange.offer_model(model),
            lambda: self._sites["far"].model == hashlib.sha256(model).hexdigest(),
            seconds,
        )

    def _turns(self, send, done, seconds):
        def turn():
            send()
            self.exchange.settle(0)
            time.sleep(self._poll)
            return done()

        wait(turn, "the message", seconds)
