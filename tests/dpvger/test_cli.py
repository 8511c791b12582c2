import subprocess
import sys

import pytest

from dpvger import __version__
from dpvger.cli import COMMANDS
from tests.support.commands import environment, run_here

DOORS = {
    "server.simulate": "simulate",
    "server.simulate.federation": "federation",
    "server.predict": "predict",
    "server.compare": "compare",
    "server.planner": "plan",
    "server.admin": "server",
    "server.serve": "server run",
    "sites.admin": "site",
    "sites.client": "site run",
    "dpvger.data": "data",
    "dpvger.audit": "audit",
    "dpvger.paper": "paper",
}


@pytest.mark.parametrize(
    ("argument", "status", "says"),
    [("--help", 0, "simulate"), ("--version", 0, __version__), ("simulat", 2, "Did you mean 'simulate'")],
)
def test_help_version_and_a_typing_error_import_nothing_heavy(argument, status, says):
    command = [sys.executable, "-X", "importtime", "-m", "dpvger", argument]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == status
    assert says in run.stdout + run.stderr
    assert "typer" in imported
    assert not imported & {"torch", "ray", "flwr", "numpy"}


def test_the_commands_of_set_up_and_upkeep_import_nothing_heavy():
    modules = "dpvger.data.check, server.operate.upkeep, sites.operate.new_site, sites.operate.status"
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    imported = subprocess.check_output(command, env=environment(), text=True).split()
    assert not {"torch", "scipy", "flwr", "pandas"}.intersection(imported)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_loads(name, capsys):
    assert run_here("dpvger", name, "--help") == 0
    assert f"dpvger {name} [OPTIONS]" in capsys.readouterr().out


@pytest.mark.parametrize(("module", "words"), DOORS.items())
def test_a_module_takes_what_its_sub_command_takes(module, words, capsys):
    helps = []
    for command in ([module], ["dpvger", *words.split()]):
        assert run_here(*command, "--help") == 0
        helps.append(capsys.readouterr().out.partition("[OPTIONS]")[2].split())
    assert helps[0] == helps[1] != []


def test_bad_input_is_one_message_and_status_2(capsys):
    assert run_here("dpvger", "site", "run", "absent.yaml") == 2
    assert capsys.readouterr().err.startswith("Error: absent.yaml")
