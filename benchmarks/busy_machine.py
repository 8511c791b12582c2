"""The default threads against OMP_NUM_THREADS=1, while another job holds every core: busy_machine [BACKEND]

Both runs go at once, so that they meet the same load.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.results import record


def seconds(backend: str, threads: dict[str, str]) -> float:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "dpvger", "simulate", "three_hospitals", f"--backend={backend}"]
        began = time.monotonic()
        subprocess.run(
            [*command, f"--out={folder}/run"], env=environment | threads, check=True, capture_output=True
        )
        return time.monotonic() - began


def main(backend: str = "local") -> None:
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for _ in range(os.cpu_count()):
            job = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(job.kill)
        default, one = pool.map(seconds, [backend] * 2, [{}, {"OMP_NUM_THREADS": "1"}])
    record("ratios", backend, default / one)
    print(f"{backend}: {default:.0f} s by default, {one:.0f} s on one thread: a ratio of {default / one:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
