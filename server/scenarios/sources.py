"""Reads a scenario's data, and splits off the test and public records."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpvger.base.files import Array
from dpvger.base.yaml_file import validated
from dpvger.data.notes import Reading, notes_on, rows_in_words
from dpvger.data.reading import read_records
from dpvger.data.source import Source, find_source, has_test_part, study_of
from dpvger.errors import InputError
from dpvger.learning.training import classifier_kind
from dpvger.studies.records import Records, joined
from dpvger.studies.schema import Schema
from dpvger.studies.study import Study
from server.scenarios.arrivals import (
    NO_SITE,
    UNREADABLE,
    Arrivals,
    HashedSplit,
    after_follow_up,
    assign,
    declared,
    rounds_from,
    sites_from,
)
from server.scenarios.scenario import Scenario

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Stream:
    """All that a run needs of its data. `test_sites` holds each test record's site, or -1."""

    study: Study
    arrivals: Arrivals
    test: Records
    test_sites: np.ndarray
    public: Records | None
    notes: tuple[str, ...] = ()


def load_stream(scenario: Scenario, path: Path) -> Stream:
    """`path` is the scenario's file, which relative paths start from."""
    data = scenario.data
    sources = _sources(scenario, path)
    study = study_of(scenario.name, data, scenario.encoder, path, next(iter(sources.values())).path)
    outcome = {"positive": scenario.positive, "threshold": scenario.threshold}
    study = validated(Study, dict(study) | outcome, str(path))
    _check_generators(scenario, study, path)
    classifier_kind(study, scenario.classifier)
    loader = _Loader(scenario, study.data)
    for site, source in sources.items():
        loader.add(source, site)
    if data.test:
        held_out = find_source(data.test, path)
        same = any(held_out.path.samefile(source.path) for source in sources.values())
        if same and not has_test_part(held_out.path, study.data):
            raise InputError(
                f"{path}: data.test: is the file that is learned from. Remove it, or name another."
            )
        loader.add_test(held_out, None)
    train, public = loader.joined(loader.train), loader.joined(loader.public).records
    test = loader.scored(loader.joined(loader.test), train.records, public)
    if not ((train.sites != NO_SITE) & (train.rounds > 0)).any():
        problem = f"{path}: no record reaches a site. Check the keys under `data`, `rounds` and `sites`."
        raise InputError("\n".join([problem, *loader.notes]))
    if not len(test.records):
        problem = f"{path}: no record is left to test on. Raise `data.test_share`, or check `data.test`."
        raise InputError("\n".join([problem, *loader.notes]))
    notes = (*loader.notes, *_unmatched(scenario, train))
    return Stream(study, train, test.records, test.sites, public if data.public_share else None, notes)


def _unmatched(scenario: Scenario, train: Arrivals) -> list[str]:
    column, found = scenario.data.site_column, set(np.unique(train.sites).tolist())
    return [
        f"Warning: the site {site.name} gets no row. List its spellings of {column} under its `values`."
        for index, site in enumerate(scenario.sites)
        if column and index not in found
    ]


def _sources(scenario: Scenario, path: Path) -> dict[int | None, Source]:
    """By the position of the site that owns each; None for the one that all sites share."""
    if scenario.data.source:
        return {None: find_source(scenario.data.source, path)}
    return {index: find_source(site.source or "", path) for index, site in enumerate(scenario.sites)}


def _check_generators(scenario: Scenario, study: Study, path: Path) -> None:
    own = {f"sites.{site.name}.generator": site.generator for site in scenario.sites if site.generator}
    for key, generator in {"generator": scenario.generator, **own}.items():
        try:
            generator.check_suits(study)
        except ValueError as error:
            raise InputError(f"{path}: {key}: {error}") from None


class _Loader:
    def __init__(self, scenario: Scenario, schema: Schema) -> None:
        self._scenario, self._data, self._schema = scenario, scenario.data, schema
        self.train: list[Arrivals] = []
        self.test: list[Arrivals] = []
        self.public: list[Arrivals] = []
        self.notes: list[str] = []

    def add(self, source: Source, site: int | None) -> None:
        data = self._data
        index = data.follow_up.index if data.follow_up and self._scenario.rounds[0].end else None
        reading = self._read(source, "train", (data.site_column, data.round_column, index))
        sites, rounds = self._sites(reading, site), None
        if data.round_column:
            texts = reading.extras[data.round_column]
            rounds = rounds_from(texts, self._scenario.rounds, data, str(source.path))
            if index:
                rounds = after_follow_up(rounds, reading.extras[index], self._scenario.rounds, data)
        split = HashedSplit(reading.records, self._scenario.seed, sites, rounds)
        arrivals = assign(self._scenario, reading.records, sites, rounds, split)
        wanted = self._in_study(source, arrivals)
        held_out = self._held_out(source, site, wanted, split)
        public = ~held_out & (split.draw("public") < data.public_share)
        self.test.append(arrivals.take(wanted & held_out))
        self.public.append(arrivals.take(wanted & public))
        self.train.append(arrivals.take(wanted & ~held_out & ~public))

    def _held_out(self, source: Source, site: int | None, wanted: Array, split: HashedSplit) -> Array:
        data, nothing = self._data, np.zeros(len(wanted), bool)
        if data.test:
            return nothing
        if data.test_share is None and has_test_part(source.path, self._schema):
            self.add_test(source, site)
            return nothing
        if data.test_share is None and source.test_every and not data.identifier:
            return np.asarray(wanted.cumsum() % source.test_every == 1)
        return split.draw("test") < (data.test_share or TEST_SHARE)

    def add_test(self, source: Source, site: int | None) -> None:
        """A test file needs no round column; without the site column, its records belong to no site."""
        reading = self._read(source, "test", (), self._data.site_column)
        self.test.append(assign(self._scenario, reading.records, self._sites(reading, site)))

    def _read(
        self, source: Source, part: str, extra: tuple[str | None, ...], *optional: str | None
    ) -> Reading:
        needed, others = (list(filter(None, given)) for given in (extra, optional))
        reading = read_records(source.path, self._schema, part, needed, others)
        self.notes += notes_on(reading, source.name + (" (test)" if part == "test" else ""))
        return reading

    def _sites(self, reading: Reading, site: int | None) -> Array | None:
        """None where the hash decides."""
        column = self._data.site_column
        if column in reading.extras:
            return sites_from(reading.extras[column], self._scenario)
        if site is None and self._data.source and not column:
            return None
        return np.full(len(reading.records), NO_SITE if site is None else site)

    def _in_study(self, source: Source, arrivals: Arrivals) -> Array:
        """The rows that the site and round columns do not rule out. Counts the others."""
        causes, data, sites, rounds = {}, self._data, arrivals.sites, arrivals.rounds
        if data.site_column:
            causes[f"{data.site_column} matches no site"] = sites == NO_SITE
        if data.round_column:
            causes[f"{data.round_column} is not a date; see data.round_pattern"] = rounds == UNREADABLE
            late = ", or its follow-up outlasts the last" * bool(data.follow_up)
            causes[f"{data.round_column} falls in no round{late}"] = rounds == 0
            arrives = declared(self._scenario)[rounds, arrivals.records.labels]
            causes["the row's round does not declare its label"] = ~arrives
        wanted = np.ones(len(sites), bool)
        for cause, rows in causes.items():
            if count := int((rows & wanted).sum()):
                self.notes.append(f"{source.name}: dropped {rows_in_words(count)}: {cause}")
            wanted &= ~rows
        if count := int((wanted & ((sites == NO_SITE) | (rounds == 0))).sum()):
            self.notes.append(f"{source.name}: no site's share or round's labels take {rows_in_words(count)}")
        return wanted

    def joined(self, parts: list[Arrivals]) -> Arrivals:
        records = joined(self._schema, [part.records for part in parts])
        sites, rounds = zip(*((part.sites, part.rounds) for part in parts), strict=True)
        return Arrivals(records, np.concatenate(sites), np.concatenate(rounds))

    def scored(self, test: Arrivals, *learned: Records) -> Arrivals:
        """As in training, an id gives its first row at each site. No patient is on both sides."""
        ids = test.records.ids
        if ids is None:
            return test
        if count := sum(_repeats(part) for part in self.train):
            self.notes.append(f"Sites will skip {rows_in_words(count)} for repeating an id.")
        wanted = _first_at_each_site(test)
        if count := int((~wanted).sum()):
            self.notes.append(f"The test set skips {rows_in_words(count)} for repeating an id.")
        known = {
            key for it in learned if it.ids is not None and self._data.patient for key in it.ids.tolist()
        }
        fresh = np.array([key not in known for key in ids.tolist()], bool)
        if count := int((wanted & ~fresh).sum()):
            self.notes.append(f"The test set skips {rows_in_words(count)} of patients who are in training.")
        return test.take(wanted & fresh)


def _first_at_each_site(arrivals: Arrivals) -> Array:
    assert arrivals.records.ids is not None
    people = np.unique(arrivals.records.ids, return_inverse=True)[1]
    first, ranked = np.zeros(len(people), bool), arrivals.records.ranked()
    first[ranked[np.unique(((arrivals.sites + 1) * len(people) + people)[ranked], return_index=True)[1]]] = (
        True
    )
    return first


def _repeats(arrivals: Arrivals) -> int:
    return int((~_first_at_each_site(arrivals)).sum())
