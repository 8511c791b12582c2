"""How a scenario's data reaches sites, rounds and the test set."""

from collections import Counter

import numpy as np
import pytest
import yaml
from PIL import Image

from dpvger import InputError
from dpvger.data.named import DATA_SETS, local_folder
from dpvger.studies.records import Records, joined
from server.scenarios.arrivals import HashedSplit, first_rows
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import load_stream
from server.simulate.simulation import simulate
from tests.support import toy

DATA = {"source": "a.csv", "label": "y", "labels": [0, 1], "columns": {"x": {"min": 0, "max": 9999}}}
YEARS = {"start": "2021-01-01", "period": "1 year", "count": 2}
MONTHS = {**YEARS, "period": "month", "count": 12}


def write(folder, rows, name="a.csv", header="x,y,who,where,when"):
    (folder / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def rows(count, where=("A",), when=("2021-01-01",)):
    return [(n, n % 2, n // 3, where[n % len(where)], when[n % len(when)]) for n in range(count)]


def load(folder, data=(), **changes):
    keys = {"name": "t", "encoder": "table", "privacy": toy.BUDGET.model_dump(), "rounds": 2, "sites": 2}
    keys |= {"data": {**DATA, **dict(data)}, "classifier": toy.QUICK, **changes}
    (folder / "t.yaml").write_text(yaml.safe_dump(keys))
    scenario = load_scenario(folder / "t.yaml")
    return scenario, load_stream(scenario, folder / "t.yaml")


def fates(stream):
    """(x, site, round) of every record; the test set is round -1 and the public one -2."""
    dealt = stream.arrivals
    found = Counter(zip(dealt.records.values[:, 0].tolist(), dealt.sites, dealt.rounds, strict=True))
    found.update((x, site, -1) for x, site in zip(stream.test.values[:, 0], stream.test_sites, strict=True))
    return found + Counter((x, 0, -2) for x in (stream.public.values[:, 0] if stream.public else ()))


def test_adding_a_record_moves_no_other_even_among_equal_records(tmp_path):
    equal = [(n % 2, n % 2) for n in range(2000)]
    write(tmp_path, equal, header="x,y")
    before = fates(load(tmp_path, {"public_share": 0.1})[1])
    write(tmp_path, [(1, 1), *equal], header="x,y")
    after = fates(load(tmp_path, {"public_share": 0.1})[1])
    assert not before - after
    assert (after - before).total() == 1
    shares = [
        sum(n for (_, _, round), n in before.items() if round == each) / 2000 for each in (-2, -1, 1, 2)
    ]
    np.testing.assert_allclose(shares, [0.08, 0.2, 0.36, 0.36], atol=0.04)


def test_adding_a_record_moves_no_equal_record_of_another_site_or_round(tmp_path):
    equal = [(0, n % 2, "ab"[n // 2 % 2], n // 4 % 2) for n in range(800)]
    data = {"site_column": "place", "round_column": "when"}
    keys = {"sites": [{"name": "a"}, {"name": "b"}], "rounds": [{"values": [0]}, {"values": [1]}]}
    found = []
    for added in ([], [(0, 1, "a", 0)]):
        write(tmp_path, added + equal, header="x,y,place,when")
        found.append(fates(load(tmp_path, data, **keys)[1]))
    assert ((found[0] - found[1]).total(), (found[1] - found[0]).total()) == (0, 1)


def test_adding_a_16_bit_image_moves_no_8_bit_one():
    images, labels = toy.images(50)
    narrow = Records(images[..., None], labels)
    wide = joined(
        toy.STUDY.data, [narrow, Records(np.full_like(narrow.values[:1], 300, np.uint16), labels[:1])]
    )
    np.testing.assert_array_equal(HashedSplit(wide, 0).draw("site")[:50], HashedSplit(narrow, 0).draw("site"))


def test_every_split_follows_patients(tmp_path):
    write(tmp_path, rows(900))
    stream = load(tmp_path, {"patient": "who", "public_share": 0.2})[1]
    groups = [set(part.ids) for part in (stream.arrivals.records, stream.test, stream.public)]
    assert all(groups)
    assert sum(map(len, groups)) == 300
    assert (stream.test.values % 3 == 0).all()


def test_the_training_file_is_no_test_file_and_a_site_with_no_row_is_named(tmp_path):
    write(tmp_path, rows(30))
    with pytest.raises(InputError, match="the file that is learned from"):
        load(tmp_path, {"test": DATA["source"]})
    stream = load(tmp_path, {"site_column": "where"}, sites=[{"name": "A"}, {"name": "typo"}])[1]
    assert [note for note in stream.notes if "gets no row" in note] == [stream.notes[-1]]
    assert "typo" in stream.notes[-1]


def test_a_test_file_loses_the_patients_of_training(tmp_path):
    write(tmp_path, rows(30))
    write(tmp_path, [(1, 0, "9.0"), (2, 1, 77)], "b.csv", "x,y,who")
    stream = load(tmp_path, {"patient": "who", "test": "b.csv"})[1]
    assert (len(stream.arrivals.records), stream.test.ids.tolist()) == (30, ["77"])
    assert "The test set skips 1 row of patients who are in training." in stream.notes


def test_sites_by_column_and_rounds_by_pattern(tmp_path):
    write(tmp_path, rows(120, where=(" uk", "IT", "FR"), when=("sty-91", "lut-92", "mar-93", "")))
    data = {"site_column": "where", "round_column": "when", "round_pattern": r"-(\d\d)$"}
    sites = [{"name": "UK"}, {"name": "italy", "values": "IT"}]
    stream = load(tmp_path, data, sites=sites, rounds=[{"values": 91}, {"values": 92}])[1]
    assert fates(stream).total() == 40
    assert all(site == x % 3 and round in (x % 4 + 1, -1) for x, site, round in fates(stream))
    assert stream.notes == (
        "a.csv: dropped 40 rows: where matches no site",
        "a.csv: dropped 40 rows: when falls in no round",
    )


def test_a_file_per_site(tmp_path):
    write(tmp_path, rows(40))
    write(tmp_path, rows(80)[40:], "b.csv")
    sites = [{"name": "a", "source": "a.csv"}, {"name": "b", "source": "b.csv"}]
    found = fates(load(tmp_path, {"source": None}, sites=sites)[1])
    assert sorted((x, site) for x, site, _ in found) == [(x, x // 40) for x in range(80)]


@pytest.mark.parametrize(
    ("when", "order", "rounds", "expected"),
    [
        (["03/04/2021", "25/04/2021"], None, MONTHS, {4}),
        (["03/04/2021", "03/25/2021"], None, MONTHS, {3}),
        (["03/04/2021"], "dmy", MONTHS, {4}),
        (["03/04/2022"], None, YEARS, {2}),
        (["2021-12-31 23:59", "1 Jan 2022", "2023-01-01", "2020-12-31", "soon"], None, YEARS, {1, 2}),
    ],
)
def test_rounds_by_date(tmp_path, when, order, rounds, expected):
    write(tmp_path, rows(60, when=when))
    stream = load(tmp_path, {"round_column": "when", "date_order": order}, rounds=rounds)[1]
    assert set(stream.arrivals.rounds) == expected
    assert fates(stream).total() == 60 * min(1, 2 / len(when))


@pytest.mark.parametrize("when", [["03/04/2021"], ["25/04/2021", "04/25/2021"], ["14-03-21", "31-04-21"]])
def test_ambiguous_dates_name_the_key_that_settles_them(tmp_path, when):
    write(tmp_path, rows(9, when=when))
    with pytest.raises(InputError, match=r"a\.csv: column 'when': .* ambiguous.*`data.date_order`"):
        load(tmp_path, {"round_column": "when"}, rounds=MONTHS)


def test_a_returning_patient_is_used_once_and_an_empty_site_still_releases(tmp_path):
    write(tmp_path, rows(300, when=("2021-05-01", "2021-06-01", "2022-05-01")))
    data = {"patient": "who", "site_column": "where", "round_column": "when"}
    scenario, stream = load(tmp_path, data, rounds=YEARS, sites=[{"name": "A"}, {"name": "B"}])
    sites = simulate(scenario, stream, tmp_path / "run")["sites"]
    assert (sites["A"]["unit"], sites["A"]["used"]) == ("patient", 100 - len(stream.test))
    assert sites["A"]["arrived"] == 3 * sites["A"]["used"]
    assert (sites["B"]["arrived"], sites["B"]["releases"]) == (0, [1, 2])


def test_a_folder_gives_its_common_shape_and_its_test_part(tmp_path):
    for name in ("train/0/a.png", "train/1/b.png", "test/1/c.png"):
        (tmp_path / "scans" / name).parent.mkdir(parents=True)
        Image.new("RGB", (10, 6)).save(tmp_path / "scans" / name)
    data = {"source": "scans", "columns": {}}
    stream = load(tmp_path, data, encoder="dct")[1]
    assert (stream.arrivals.records.values.shape, len(stream.test)) == ((2, 6, 10, 3), 1)
    Image.new("L", (10, 6)).save(tmp_path / "scans/train/1/d.png")
    with pytest.raises(InputError, match=r"data\.image: is missing"):
        load(tmp_path, data, encoder="dct")


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ({"source": "mnsit"}, {}, "Did you mean 'mnist'"),
        ({"source": None}, {}, "data.source: is missing"),
        ({"label": None}, {}, "data.label: is missing"),
        ({"labels": ["a", "b"]}, {}, "(?s)no record reaches a site.*not in data.labels"),
        ({"test_share": 1e-9}, {}, "no record is left to test on"),
        ({"site_column": "land"}, {}, "has no column 'land'"),
        ({"site_column": "where"}, {"sites": [{"name": "A", "share": 1}]}, "sites.0.share"),
        (
            {"site_column": "where"},
            {"sites": [{"name": "A"}, {"name": "B", "values": "A"}]},
            "listed earlier",
        ),
        ({}, {"sites": [{"name": "A", "values": "A"}]}, "needs `data.site_column`"),
        ({}, {"sites": [{"name": "A", "source": "a.csv"}]}, "sites.0.source"),
        ({}, {"rounds": YEARS}, "data.round_column: is missing"),
        ({"round_column": "when"}, {}, "does not say which records"),
        ({"round_column": "when"}, {"rounds": {**YEARS, "period": "often"}}, "rounds.period"),
        (
            {"round_column": "when"},
            {"rounds": {**YEARS, "start": "03/04/2021"}},
            "rounds.start: .*year first",
        ),
        ({}, {"generator": {"kind": "dp-gan", "loss": "standard", "critic": "convolutional"}}, "needs `enc"),
    ],
)
def test_a_scenario_that_cannot_work_is_refused(tmp_path, data, changes, message):
    write(tmp_path, rows(30))
    with pytest.raises(InputError, match=message):
        load(tmp_path, data, **changes)


@pytest.mark.parametrize(
    ("name", "data_set", "train", "test"),
    [
        ("stroke_trial", "stroke_trial", 9056, 2264),
        ("diabetes", "diabetes", 79758, 13796),
        ("heart_disease", "heart_disease/va", 714, 206),
        ("pneumonia", "pneumoniamnist", 4708, 624),
        ("blood_cells", "bloodmnist", 11000, 3400),
        ("fashion_mnist", "fashion_mnist", 60000, 10000),
    ],
)
def test_the_shipped_scenarios_read_their_real_data(name, data_set, train, test):
    if not local_folder(DATA_SETS[data_set]):
        pytest.skip("the data set is not on this machine; see DPVGER_DATA_DIR in docs/reference/data-sets.md")
    stream = load_stream(load_scenario(find_scenario(name)), find_scenario(name))
    assert (len(stream.arrivals.records), len(stream.test)) == (train, test)


def test_a_row_arrives_once_its_follow_up_has_passed_however_early_its_outcome_was_known(tmp_path):
    """The round column holds when the outcome became known, which is sooner for a death."""
    table = [
        (n, n % 2, n, f"2021-{1 + n // 100:02}-15", f"2021-{min(1 + n // 100 + 3 * (1 - n % 2), 12):02}-15")
        for n in range(1200)
    ]
    write(tmp_path, table, header="x,y,who,admitted,known")
    data = {
        "round_column": "known",
        "patient": "who",
        "follow_up": {"index": "admitted", "period": "3 months"},
    }
    stream = load(tmp_path, data, rounds=MONTHS)[1]
    dealt = stream.arrivals
    assert (dealt.rounds == dealt.records.values[:, 0] // 100 + 4).all()
    assert set(dealt.rounds.tolist()) == set(range(4, 13))
    assert "dropped 300 rows: known falls in no round, or its follow-up outlasts the last" in stream.notes[0]


def test_with_an_order_the_sorting_of_a_file_changes_no_patients_row(tmp_path):
    table, found = [(n, n % 2, n // 3, n % 3 // 2) for n in range(600)], []
    for given in (table, table[::-1]):
        write(tmp_path, given, header="x,y,who,visit")
        stream = load(tmp_path, {"patient": "who", "order": "visit"})[1]
        rows = np.concatenate([first_rows(stream.arrivals, site) for site in (0, 1)])
        found.append(
            [set(it[:, 0].tolist()) for it in (stream.arrivals.records.values[rows], stream.test.values)]
        )
    assert found[0] == found[1]
    assert {x % 3 for x in set.union(*found[0])} == {0, 1}
