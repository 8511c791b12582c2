import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from server.service.reaper import reaper
from tests.support.commands import ROOT, alive, wait_until

OWNER = """
import os, subprocess, sys, time
from server.service.reaper import reaper

with reaper() as (scratch, mark):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], env=os.environ | mark)
    print(child.pid, scratch, flush=True)
    time.sleep(120)
"""


@pytest.mark.parametrize("owner_dies_first", [False, True])
def test_a_reaper_inside_another_leaves_no_process_or_folder(owner_dies_first):
    with reaper() as (_, mark):
        owner = subprocess.Popen(
            [sys.executable, "-c", OWNER], cwd=ROOT, env=os.environ | mark, stdout=subprocess.PIPE, text=True
        )
        with owner.stdout:
            pid, scratch = owner.stdout.readline().strip().split(" ", 1)
        child = psutil.Process(int(pid))
        (watcher,) = set(psutil.Process(owner.pid).children()) - {child}
        watcher.suspend()  # The outer reaper gets there first.
        if owner_dies_first:
            owner.kill()
            owner.wait()
    owner.wait()
    outlived = alive([child])
    with suppress(psutil.NoSuchProcess):
        watcher.resume()
    assert not outlived
    wait_until(lambda: not Path(scratch).exists(), 30)
