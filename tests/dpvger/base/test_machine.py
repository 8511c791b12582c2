import json
import subprocess
import sys

import pytest

from dpvger.cli import COMMANDS
from tests.support.commands import environment

HOMES = {home.partition(":")[0] for home, _ in COMMANDS.values()} | {"sites.client", "server.serve"}
# These run only as sub-commands of `dpvger`.
MODULES = sorted(HOMES - {"server.predict"})


def python(code, **variables):
    inherited = {
        name: value for name, value in environment().items() if not name.startswith(("OMP_", "DPVGER"))
    }
    return subprocess.run(
        [sys.executable, "-c", code], env=inherited | variables, capture_output=True, text=True
    )


def test_every_command_refuses_windows_before_it_needs_posix_or_starts_threads():
    ran = python(f"""
import json, runpy, sys
import filelock, zoneinfo  # These would believe the false platform.
from dpvger.base import console
sys.modules.update(dict.fromkeys(["fcntl", "resource", "numpy", "torch"]))
sys.platform, said = "win32", []
for module in ["dpvger", *{MODULES}]:
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as leaving:
        said.append(leaving.code)
print(json.dumps(said))
""")
    assert ran.returncode == 0, ran.stderr
    assert ["use WSL 2" in text for text in json.loads(ran.stdout)] == [True] * (1 + len(MODULES))


IN_A_COMMAND = """
import subprocess
from dpvger.base import console
def main(): subprocess.run({!r}, shell=True)
console.run(main)
"""


@pytest.mark.parametrize(("own", "seen"), [({}, "1 spare"), ({"OMP_NUM_THREADS": "3"}, "3")])
def test_a_command_and_its_children_take_one_thread_unless_the_user_chose(own, seen):
    ran = python(IN_A_COMMAND.format("echo $OMP_NUM_THREADS ${DPVGER_SPARE_THREADS:+spare}"), **own)
    assert ran.stdout.strip() == seen


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_child_of_a_command_can_dump_its_memory():
    ran = python(IN_A_COMMAND.format("grep core /proc/self/limits; cat /proc/self/coredump_filter"))
    *_, soft, hard, _, kept = ran.stdout.split()
    assert (int(soft) <= 1, int(hard) <= 1, int(kept, 16)) == (True, True, 0)


@pytest.mark.slow
def test_the_library_leaves_a_programs_threads_alone():
    ran = python("""
import os, torch
torch.set_num_threads(3)
import dpvger, server, sites
from dpvger.base.devices import on_spare_threads
[getattr(dpvger, name) for name in dpvger.__all__]
with on_spare_threads():
    print(torch.get_num_threads(), [name for name in os.environ if name.startswith("OMP_")])
""")
    assert ran.stdout.strip() == "3 []", ran.stderr
