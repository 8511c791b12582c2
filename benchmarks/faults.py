"""Injects faults into a deployment of real processes, and checks its promises after each.

python -m benchmarks.faults [--faults 120] [--seed 0] [--small-disks] [--secure-sum]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.results import record
from tests.support.faults import run
from tests.support.kills import kill_before_each_write


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disks", action="store_true", help="Fill real file systems; needs root.")
    parser.add_argument("--secure-sum", action="store_true", help="Also kills it before each of its writes.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kills = kill_before_each_write(Path(folder, "kills")) if options.secure_sum else None
        if kills:
            print(f"{kills:4d}  kills, one before each write")
        faults, totals = run(
            Path(folder), options.faults, options.seed, options.small_disks, options.secure_sum
        )
    record("faults", "sum" if options.secure_sum else "plain", faults.total(), kills, totals["records"])
    for kind, count in sorted(faults.items()):
        print(f"{count:4d}  {kind}")
    print(
        f"{faults.total():4d}  faults; {totals['releases']} releases of {totals['records']} patients arrived"
    )
    print("No release was lost or changed, no record was used twice, and none was kept overdue.")


if __name__ == "__main__":
    main()
