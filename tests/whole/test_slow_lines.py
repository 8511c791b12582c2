"""The real SuperLink, gateway and link, with the time that counts as a stall scaled down."""

import os

import httpx
import pytest

from dpvger.federation import protocol
from server.core import exchange
from server.service.link.gateway import Pieces
from sites.service import link
from tests.support.slow_line import Line


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "PATIENCE", 0.5)
        with Line(tmp_path_factory.mktemp("line"), poll=0.05) as line:
            yield line


@pytest.fixture
def line(started):
    started.relay.rate = started.relay.lifetime = float("inf")
    return started


@pytest.mark.slow
def test_each_request_is_short_however_long_a_message_takes(line, monkeypatch):
    monkeypatch.setattr(link, "STALL", 1.0)
    sizes, send = [], line.fleet._send

    def measured(context):
        response = send(context)
        sizes.append(len(context.request.content) + len(response.content))
        return response

    monkeypatch.setattr(line.fleet, "_send", measured)
    line.relay.rate, large = 4e6, os.urandom(600_000)
    line.upload(large, b"later")
    line.download(large)
    assert (line.received[-2:], line.models[-1]) == ([large, b"later"], large)
    assert 8 * max(sizes) / line.relay.rate < link.STALL / 4
    assert sum(sizes) < 2.2 * len(large)


@pytest.mark.slow
def test_a_line_that_keeps_dropping_still_carries_a_message_larger_than_any_connection(line):
    line.relay.lifetime, large = 300_000, os.urandom(700_000)
    line.upload(large)
    line.download(large)
    assert (line.received[-1], line.models[-1]) == (large, large)


@pytest.mark.slow
def test_the_gateway_refuses_pieces_beyond_the_limit(line, monkeypatch):
    monkeypatch.setattr(protocol, "OBJECT_BYTES", 50_000)
    with line.dial() as fleet:  # The link's own has one connection, which it is using.
        assert fleet.push_piece("a", 0, bytes(30_000)) == 30_000
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            fleet.push_piece("a", 30_000, bytes(30_000))


def test_pieces_count_once_and_a_site_holds_few_objects():
    pieces = Pieces()
    assert [pieces.add("a", offset, b"xy") for offset in (0, 0, 9, 2)] == [2, 2, 2, 4]
    for name in range(20):
        pieces.add(str(name), 0, b"z")
    assert len(pieces.arriving) == protocol.MAX_OBJECTS
