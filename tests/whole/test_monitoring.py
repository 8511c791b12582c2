"""The metrics of a site and a server, and what Prometheus makes of them under the rules in deploy/."""

import json
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dpvger import InputError
from dpvger.base.disk import exclusive
from server.operate.status import ServerAlert, serving_metrics
from sites.operate import maintenance, status
from sites.service.config import CLIENT_LOCK, SiteAlert
from tests.server.service.test_status import one_turn, running, server  # noqa: F401
from tests.sites.service.test_keeper import edit
from tests.support.commands import ROOT, wait_until
from tests.support.rig import free_address, rows
from tests.support.summing import approve_all

RULES = ROOT / "deploy/prometheus"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


@pytest.fixture
def ward(ward_with):
    return ward_with(metrics="site.prom")


def written(ward, client_runs=True):
    with exclusive(ward.folder / (CLIENT_LOCK if client_runs else "other.lock"), ""):
        settings = ward.config.settings.model_copy(update={"metrics": "site.prom"})
        with mock.patch.object(status, "load_config", ward.load):
            status.write_metrics(ward.config.path, settings)
    return (ward.folder / "site.prom").read_text("utf-8")


def at(config, address):
    return replace(config, settings=config.settings.model_copy(update={"metrics": address}))


def scraped(config):
    with serving_metrics(at(config, address := free_address())):
        return httpx.get(f"http://{address}/metrics", trust_env=False).raise_for_status().text


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(text, name, **labels):
    [found] = [it.value for it in samples(text) if it.name == name and labels.items() <= it.labels.items()]
    return found


def firing(tmp_path, party, text, fresh=True):
    """The rules that fire once these metrics have stood for 20 minutes, by promtool's own evaluation."""
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    series = [
        {
            "series": f"{it.name}{{{','.join(f'{k}={json.dumps(v)}' for k, v in it.labels.items())}}}",
            "values": f"0+{60 * fresh}x20" if "written" in it.name else f"{it.value:f}+0x20",
        }
        for it in samples(text)
    ]
    question = {"expr": 'ALERTS{alertstate="firing"}', "eval_time": "20m", "exp_samples": []}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [question]}
    (path := tmp_path / "case.yml").write_text(
        json.dumps({"rule_files": [str(RULES / f"{party}.rules.yml")], "tests": [case]})
    )
    ran = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    found = set(re.findall(r'alertname="Dpvger(\w+)"', ran.stdout + ran.stderr))
    assert bool(found) == bool(ran.returncode), ran.stderr
    return found


def test_the_gauges_follow_the_status_and_the_reference_lists_every_code(ward, server):  # noqa: F811
    ward.pass_round(1, rows(range(10)))
    ward.take_in(rows(range(10, 14)))
    ward.take_in("no,table\n")
    text = written(ward)
    records = {state: value(text, "dpvger_site_records", state=state) for state in ("held", "released")}
    assert records == {"held": 4, "released": 10}
    assert value(text, "dpvger_site_alerts", code="file-rejected", site="north") == 1
    assert value(text, "dpvger_site_release_due_timestamp_seconds") == ward.config.calendar.end(2)
    assert (ward.folder / "site.prom").stat().st_mode & 0o777 == 0o644
    one_turn(server, ward)
    at_the_server = scraped(server)
    assert value(at_the_server, "dpvger_server_site_releases", site="north", study="wards") == 1
    assert value(at_the_server, "dpvger_server_site_last_heard_timestamp_seconds") > 0
    page = (ROOT / "docs/reference/monitoring.md").read_text("utf-8")
    assert [code for code in (*SiteAlert, *ServerAlert) if f"`{code}`" not in page] == []


@pytest.mark.slow
def test_the_gauges_follow_a_secure_sum_and_the_reference_lists_every_one(dpvger, study):
    approve_all(dpvger)
    study.pass_rounds(1, 2)
    study.turn(away=["south"])
    text = written(study.wards[1]) + scraped(study.config)
    assert [value(text, f"dpvger_site_{name}") for name in ("cohort_size", "shares_waiting")] == [3, 1]
    assert [value(text, "dpvger_server_sums", state=state) for state in ("opened", "waiting")] == [0, 1]
    assert [value(text, "dpvger_server_site_shares_missing", site=it) for it in ("north", "south")] == [0, 1]
    study.turn()
    assert value(written(study.wards[1]), "dpvger_site_shares_waiting") == 0
    assert value(scraped(study.config), "dpvger_server_sums", state="opened") == 1
    page = (ROOT / "docs/reference/monitoring.md").read_text("utf-8")
    assert [it for it in re.findall(r"# TYPE dpvger_[a-z]+_(\w+)", text) if f"`{it}`" not in page] == []


def test_the_client_keeps_the_file_fresh_and_says_in_the_last_that_it_has_stopped(ward, monkeypatch):
    def stopped():
        return value(path.read_text(), "dpvger_site_alerts", code="not-running")

    monkeypatch.setattr(status, "SECONDS", 0.02)
    ward.tick()
    with status.exporting(ward.folder), exclusive(ward.folder / CLIENT_LOCK, "", 2):
        wait_until((path := ward.folder / "site.prom").exists)
        wait_until(lambda: not stopped())
    wait_until(stopped)


def test_a_metrics_file_cannot_replace_another_and_a_busy_port_is_refused(ward_with, server):  # noqa: F811
    with pytest.raises(InputError, match=r"metrics: .*\.prom"):
        ward_with("south", metrics="ledger.sqlite")
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        pytest.raises(InputError, match="metrics: cannot use"),
    ):
        serving_metrics(at(server, f"127.0.0.1:{busy.getsockname()[1]}")).__enter__()


@needs_promtool
def test_the_sites_rules_fire_on_its_real_metrics_and_only_on_trouble(ward, tmp_path):
    ward.take_in(rows(range(10)))
    assert firing(tmp_path, "site", written(ward)) == set()
    assert firing(tmp_path, "site", written(ward), fresh=False) == {"SiteStopped"}
    assert firing(tmp_path, "site", written(ward, client_runs=False)) == {"SiteFailing"}
    assert firing(tmp_path, "site", "") == {"SiteMetricsMissing"}
    ward.take_in("no,table\n")
    assert firing(tmp_path, "site", written(ward)) == {"SiteNeedsAttention"}
    maintenance.close(ward.config)
    assert firing(tmp_path, "site", written(ward, client_runs=False), fresh=False) == set()
    edit(ward.folder / "study.yaml", "labels:", "labels: ]")
    assert firing(tmp_path, "site", written(ward)) == {"SiteUnreadable"}


@needs_promtool
def test_the_servers_rules_fire_on_its_real_metrics_and_only_on_trouble(ward, server, tmp_path):  # noqa: F811
    ward.tick()
    with running(server):
        assert firing(tmp_path, "server", scraped(server)) == {"ServerNeedsAttention"}
        one_turn(server, ward)
        assert firing(tmp_path, "server", scraped(server)) == set()
    assert firing(tmp_path, "server", "") == {"ServerDown"}
