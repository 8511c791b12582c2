"""Injects faults into a deployment of real processes, and checks its promises after each.

python -m benchmarks.faults [--faults 120] [--seed 0] [--small-disks]
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.faults import run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disks", action="store_true", help="Fill real file systems; needs root.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        faults, totals = run(Path(folder), options.faults, options.seed, options.small_disks)
    for kind, count in sorted(faults.items()):
        print(f"{count:4d}  {kind}")
    print(
        f"{faults.total():4d}  faults; {totals['releases']} releases of {totals['records']} patients arrived"
    )
    print("No release was lost or changed, no record was used twice, and none was kept overdue.")


if __name__ == "__main__":
    main()
