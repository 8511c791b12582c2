"""Compares the noise of two new processes that fit the same batch, as a site does after a crash.

Run as a program, it writes the noise of such a fit to standard output as float64.
"""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dpvger.audit.cases import Case
from dpvger.audit.curators import record
from dpvger.audit.finding import LEVEL, Finding
from dpvger.audit.noise import agreement, limit
from dpvger.errors import Failure

COMMAND = [sys.executable, "-P", "-m", "dpvger.audit.processes"]


def check_processes() -> Finding:
    """All generators get their key from one place, so one of them stands for all."""
    score, most = agreement([(_noise_of_new_process(), _noise_of_new_process())]), limit(1)
    evidence = f"z across processes {score:.1f}; limit {most:.1f}"
    return Finding("independence", "two processes", score <= most, evidence, LEVEL)


def _noise_of_new_process() -> Tensor:
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]  # This very copy of the code.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run(COMMAND, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if done.returncode:
        raise Failure(f"A fit in a new process failed: {done.stderr.decode(errors='replace')[-500:]}")
    return torch.from_numpy(np.frombuffer(done.stdout, np.float64).copy())


def write_noise() -> None:
    """As in a program that seeds every ordinary generator, which must not reach the noise."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    case = Case("new process", {"kind": "gaussian"}, "pixels")
    fit = case.fit(case.batch())
    for _ in range(20):
        for log in record(fit, count=case.noise_at)[1]:
            sys.stdout.buffer.write(torch.cat([step.noise for step in log.steps]).numpy().tobytes())


if __name__ == "__main__":
    write_noise()
