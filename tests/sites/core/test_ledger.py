"""The ledger on the oldest SQLite that sites have, and what its log says of a deletion."""

import re

from dpvger.studies.calendar import Moment
from tests.support import toy
from tests.support.commands import ROOT
from tests.support.hospital import open_site, pass_round

# What SQLite's statements gained from 3.35 on.
NEWER_SQL = re.compile(
    r"\b(RETURNING|STRICT|MATERIALIZED|DROP COLUMN|(RIGHT|FULL)( OUTER)? JOIN|DISTINCT FROM)\b| ->>? '"
    r"|\b(unixepoch|timediff|concat|concat_ws|string_agg|octet_length|unhex|ceil|floor|pow|sqrt|jsonb\w*)\(",
    re.IGNORECASE,
)
STATEMENT = re.compile(r'"[^"]*\b(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|CREATE|ALTER|RETURNING)\b[^"]*"')


def test_no_statement_needs_more_than_sqlite_3_34():
    sources = [path for name in ("dpvger", "sites", "server") for path in (ROOT / name).rglob("*.py")]
    statements = [each for path in sources for each in STATEMENT.findall(path.read_text("utf-8"))]
    assert len(statements) > 20
    assert [each for each in statements if NEWER_SQL.search(each)] == []
    assert NEWER_SQL.search("UPDATE deliveries SET held = 0 RETURNING round")


def notes(site, kind):
    return [(event.records, event.note) for event in site.ledger.events() if event.kind == kind]


def test_only_records_that_no_release_used_count_as_lost(tmp_path):
    site = open_site(tmp_path)
    pass_round(site, 1, toy.records(10))
    site.deliver("missed", toy.records(7), 2)
    site.deliver("empty", toy.records(0), 2)
    site.advance(Moment(2, 2))
    assert (10, "arrived in round 1") in notes(site, "deleted")
    assert [(e.round, e.records) for e in site.ledger.events() if e.kind == "lost"] == [(2, 7)]


def test_records_that_a_resumption_skips_are_lost_even_after_a_later_release(tmp_path):
    site = open_site(tmp_path, retention=3)
    site.deliver("skipped", toy.records(7), 1)
    site.ledger.halt("a test")
    site.ledger.resume(1)
    for round in (2, 3, 4):
        pass_round(site, round, toy.records(5) if round == 2 else None)
    assert notes(site, "deleted") == [(7, "arrived in round 1, unreleased"), (5, "arrived in round 2")]
    assert [records for records, _ in notes(site, "lost")] == [7]
