"""The server's status as an endpoint for Prometheus. It holds nothing of a site's records."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from prometheus_client import start_http_server

from dpvger.base.logs import describe
from dpvger.base.scaffolding import split_address
from dpvger.errors import InputError
from dpvger.federation.gauges import Gauge, Gauges, one
from server.operate.status import SiteStatus, read_status
from server.service.config import ServerConfig


def _gauges(config: ServerConfig) -> Iterator[Gauge]:
    found = read_status(config)
    alerts = Counter((str(each.code), each.site or "") for each in found.alerts)
    yield "alerts", "Alerts, by code.", [({"code": c, "site": s}, count) for (c, s), count in alerts.items()]
    yield "round", "The calendar's round.", one(found.round)
    yield "chosen_model_round", "That of an earlier model which the sites get.", one(found.chosen_model)
    yield "certificate_expiry_timestamp_seconds", "When the certificate ends.", one(found.certificate_expires)
    of_sites: dict[str, tuple[str, Callable[[SiteStatus], float | None]]] = {
        "admitted": ("Whether its key is listed.", lambda site: site.admitted),
        "connected": ("Whether it is known to be connected.", lambda site: bool(site.connected)),
        "last_heard_timestamp_seconds": ("Its last answer.", lambda site: site.last_heard),
        "has_model": ("Whether it has the model that is served.", lambda site: site.has_model),
        "releases": ("Its releases in the library.", lambda site: len(site.releases)),
        "newest_round": ("That of its newest release.", lambda site: max(site.releases, default=0)),
    }
    for name, (meaning, read) in of_sites.items():
        yield f"site_{name}", meaning, [({"site": key}, read(site)) for key, site in found.sites.items()]
    if summing := found.aggregation:
        sums = [({"state": "opened"}, len(summing["sums"])), ({"state": "waiting"}, len(summing["unopened"]))]
        missing = Counter(site for each in summing["unopened"] for site in each["missing"])
        yield "sums", "Secure sums.", sums
        yield (
            "site_shares_missing",
            "Sums that wait for it.",
            [({"site": s}, missing[s]) for s in found.sites],
        )


@contextmanager
def serving_metrics(config: ServerConfig) -> Iterator[None]:
    if config.settings.metrics is None:
        yield
        return
    host, port = split_address(config.settings.metrics)
    gauges = Gauges("dpvger_server", {"study": config.study.name}, partial(_gauges, config))
    try:
        server, _ = start_http_server(port, host.strip("[]"), gauges)
    except OSError as error:
        raise InputError(
            f"{config.path}: metrics: cannot use {host}:{port} ({describe(error)}). Choose another address."
        ) from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
