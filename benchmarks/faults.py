"""Injects faults into deployments, and checks their promises. A run that fails keeps its logs in runs/faults.

python -m benchmarks.faults [--faults 1000] [--seed 0]
    Studies with a secure sum, in this process: the product's sites, apps and files, with no network.
python -m benchmarks.faults --processes [--secure-sum] [--small-disks] --faults 32
    Real processes and TLS, where a fault takes seconds.
"""

import argparse
import io
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import count
from pathlib import Path

from benchmarks.results import record
from tests.support import faults, mishaps
from tests.support.kills import kill_before_each_write


@contextmanager
def scratch(name: str, failed: list[Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        except Exception as error:
            failed.append(kept := Path("runs/faults", name))
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(folder, kept)
            print(f"FAILED: {error!r:.300}. Its folders and faults.log are in {kept}.")


def in_process(options: argparse.Namespace, failed: list[Path]) -> tuple[str, Counter[str], int]:
    """Each study has a seed of its own, so `--seed` starts with the one that failed."""
    injected, patients = Counter(), Counter()
    for seed in count(options.seed):
        if not (left := options.faults - injected.total()):
            break
        with scratch(f"study-{seed}", failed) as folder, mishaps.trial(folder, seed, left) as trial:
            try:
                with redirect_stderr(io.StringIO()):
                    trial.play()
            finally:
                injected += trial.faults
            patients += trial.check()
    print(f"Patients of {seed - options.seed} studies: {dict(patients)}")
    return "in-process", injected, patients["once"]


def with_processes(options: argparse.Namespace, failed: list[Path]) -> tuple[str, Counter[str], int]:
    with scratch(f"processes-{options.seed}", failed) as folder:
        if options.each_write:
            print(f"{kill_before_each_write(folder / 'kills')} kills, one before each write")
        injected, totals = faults.run(
            folder, options.faults, options.seed, options.small_disks, options.secure_sum
        )
        print(f"{totals['releases']} releases of {totals['records']} patients arrived")
        return "sum" if options.secure_sum else "plain", injected, totals["records"]
    sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", action="store_true", help="Uses real processes.")
    parser.add_argument("--small-disks", action="store_true", help="Fills real file systems; needs root.")
    parser.add_argument("--secure-sum", action="store_true", help="Real processes with a secure sum.")
    parser.add_argument("--each-write", action="store_true", help="First kills a sum before each write.")
    options, failed = parser.parse_args(), []
    real = options.processes or options.small_disks or options.secure_sum or options.each_write
    row, injected, patients = (with_processes if real else in_process)(options, failed)
    for kind, times in sorted(injected.items()):
        print(f"{times:4d}  {kind}")
    if failed:
        sys.exit(f"Of {injected.total()} faults, some broke a promise: see {', '.join(map(str, failed))}.")
    record("faults", row, injected.total(), patients)
    print(f"{injected.total():4d}  faults. No patient was counted twice, or lost for any other cause.")


if __name__ == "__main__":
    main()
