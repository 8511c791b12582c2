"""Names outside ASCII, where the locale knows none."""

import json
import subprocess

import pytest

from tests.support.commands import environment, line

SITE, STUDY = "Zürich 東", "Étude"


@pytest.mark.slow
def test_names_reach_files_and_output_whole_under_the_c_locale(tmp_path):
    def run(*arguments):
        ascii_only = environment(LC_ALL="C", PYTHONUTF8="0")
        done = subprocess.run(line("dpvger", *arguments), cwd=tmp_path, env=ascii_only, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    keys = ["--label", "issue", "--labels", "guéri,décédé", "--patient", "n°", "--column", "âge=0:100"]
    run("server", "study", "é.yaml", "--name", STUDY, "--start", "2030-01-01", "--period", "1 day", *keys)
    run("server", "init", "hub", "--study", "é.yaml", "--host", "localhost")
    site = ["--study", "é.yaml", "--server", "localhost:1", "--certificate", "hub/server.crt"]
    run("site", "init", SITE, "--name", SITE, *site, "--epsilon", 1, "--delta", 1e-6)
    assert f"Admitted {SITE}," in run("server", "admit", "hub", SITE, f"{SITE}/site.pub")
    found = json.loads(run("server", "status", "hub", "--json"))
    assert (found["study"], list(found["sites"])) == (STUDY, [SITE])
    assert "décédé" in (tmp_path / SITE / "study.yaml").read_text("utf-8")
