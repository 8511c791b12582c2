"""The Flower ServerApp. Tests, simulations and deployments differ only in their Grid and their Host."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from server.core.exchange import Exchange
from server.core.index import Withdrawn
from server.core.library import Library
from server.core.site_state import SiteState
from server.core.trainer import Trainer


class Host(Protocol):
    """The clock, and all else that the ServerApp is given. A turn waits `patience` seconds for replies."""

    library: Library
    trainer: Trainer
    patience: float

    def turns(self) -> Iterator[int]:
        """Yields the round each time that the server should talk to the sites. A round may repeat."""

    def site_of(self, node: int) -> str | None:
        """The admitted site behind a node."""

    def reference(self) -> str:
        """The published cohort by label, as JSON, which sites compare exports with. It may be empty."""

    def after_turn(self, round: int) -> None: ...

    def warn(self, message: str) -> None: ...


def serve(grid: Grid, host: Host, sites: defaultdict[str, SiteState] | None = None) -> None:
    """Where withdrawals leave no model, the empty offer recalls the sites' copies."""
    exchange = Exchange(grid, host.library, host.site_of, host.warn, sites)
    for round in host.turns():
        exchange.ask_for_releases()
        exchange.settle(host.patience)
        while exchange.advance_sums():
            exchange.settle(host.patience)
        host.trainer.update(host.library)
        if host.trainer.model or host.library.withdrawn != Withdrawn():
            exchange.offer_model(host.trainer.data, host.reference())
            exchange.settle(0)
        host.after_turn(round)


def server_app(host: Host, sites: defaultdict[str, SiteState] | None = None) -> ServerApp:
    """`sites` is kept up to date with how each site stands."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        serve(grid, host, sites)

    return app
