import pytest

from dpvger import InputError
from server.scenarios.scenario import find_scenario, load_scenario, shipped
from tests.support.commands import run_here

CLEAN = """\
name: demo
data: {source: mnist}
encoder: gradients
privacy: {epsilon: 1.0, delta: 1.0e-6}
rounds:
  - labels: [0, 1]
  - labels: [2]
sites:
  - {name: north, share: 0.5}
  - {name: "no", share: 0.5}
"""


def load(tmp_path, data, *overrides):
    path = tmp_path / "demo.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_scenario(path, overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("1.0e-6", "1e-6"),
        CLEAN.replace('"no"', "no"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        f"# Zürich\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("  - ", "\t- ").replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\xa0"),
    ],
)
def test_a_file_reads_as_its_writer_meant(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("encoder:", "encodr:", ["line 3", "encodr", "'encoder'"]),
        ("epsilon", "epsilom", ["line 4", "privacy.epsilom", "'epsilon'"]),
        ("rounds:", "name: again\nrounds:", ["line 5", "name", "line 1"]),
        ("privacy: {epsilon: 1.0, delta: 1.0e-6}\n", "", ["privacy", "missing"]),
        (", delta: 1.0e-6", "", ["privacy.delta", "missing"]),
        ("epsilon: 1.0", "epsilon: 0", ["privacy.epsilon", "Choose"]),
        ("epsilon: 1.0", "epsilon: .inf", ["privacy.epsilon"]),
        ("epsilon: 1.0", "epsilon: nan", ["privacy.epsilon", "finite"]),
        ("1.0e-6", "1", ["privacy.delta", "Choose"]),
        ("share: 0.5}\n  -", "share: 0.7}\n  -", ["sites", "1.2", "share"]),
        ("[2]", "[12]", ["line 7", "rounds.1.labels", "'12'"]),
        ("north", "../up", ["sites.0.name", "folder name"]),
        ("north", "NO", ["sites.1.name", "twice"]),
        ("north,", "north, release_every: 2,", ["sites.0.release_every", "Raise retention"]),
        ("north,", "north, offline: [3],", ["sites.0.offline", "last is 2"]),
        ("gradients", "gradient", ["encoder", "'gradients'"]),
        ("[0, 1]", "[0, 1", ["line", "not valid YAML"]),
        (CLEAN, "a:\n\tb: 1\n  c: 2", ["line 3", "not tabs"]),
        (CLEAN, "", ["no settings"]),
        (CLEAN, "a: &a [*a]", ["aliases"]),
    ],
)
def test_a_bad_scenario_exits_2_before_any_work(tmp_path, capsys, old, new, expected):
    path = tmp_path / "demo.yaml"
    path.write_text(CLEAN.replace(old, new))
    assert run_here("server.simulate", path, "--out", tmp_path / "run", "--backend", "local") == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ["demo.yaml", *expected]), message
    assert not (tmp_path / "run").exists()


def test_a_name_is_the_same_however_its_accents_were_typed(tmp_path):
    assert load(tmp_path, CLEAN.replace("north", "Zu\u0308rich")).sites[0].name == "Z\xfcrich"


def test_set_reaches_nested_keys_and_sites_by_name(tmp_path):
    changes = [
        "privacy.epsilon=2",
        "sites.no.privacy={epsilon: 0.5, delta: 1e-7}",
        "sites.0.retention=3",
        "rounds=4",
    ]
    scenario = load(tmp_path, CLEAN, *changes)
    policies = [scenario.policy(site) for site in scenario.sites]
    assert [(each.privacy.epsilon, each.retention) for each in policies] == [(2, 3), (0.5, 1)]
    assert len(scenario.rounds) == 4


@pytest.mark.parametrize(
    "change",
    [
        "privacy.epsilon=-1",
        "privacy.epsilon",
        "sites.west.share=0.1",
        "colour=red",
        "name.first=a",
        "generator.steps=3",
    ],
)
def test_a_bad_set_is_named(tmp_path, change):
    with pytest.raises(InputError, match=f"--set {change}"):
        load(tmp_path, CLEAN, change)


def test_every_shipped_scenario_loads_by_its_bare_name():
    assert "three_hospitals" in shipped()
    for name in shipped():
        assert load_scenario(find_scenario(name)).name == name
    with pytest.raises(InputError, match="Did you mean 'three_hospitals'"):
        find_scenario("three_hospital")


def test_sites_may_be_plain_names(tmp_path):
    text = CLEAN[: CLEAN.index("sites:")] + "sites: [UK, NO, 007, {name: ITAL, share: 0.1}]\n"
    sites = load(tmp_path, text, "sites.NO.retention=3").sites
    assert [site.name for site in sites] == ["UK", "NO", "007", "ITAL"]
    assert [site.retention for site in sites] == [1, 3, 1, 1]
    with pytest.raises(InputError, match=r"line \d+: sites\.0.*folder name"):
        load(tmp_path, text.replace("UK", "../up"))
