"""What a command settles about its machine, before NumPy or PyTorch is loaded. A library call never does."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

SPARE_THREADS = "DPVGER_SPARE_THREADS"  # For `devices.on_spare_threads`, in this process and its children.


def refuse_other_platforms() -> None:
    """Locks, signals, file modes and forked fits all need POSIX."""
    if sys.platform not in ("linux", "darwin"):
        sys.exit(
            f"Error: dpvger runs on Linux, and not on this platform ({sys.platform}). "
            "On Windows, use WSL 2 or a Linux virtual machine."
        )


def keep_threads_from_fighting() -> None:
    """One thread, here and in every child, unless the user has chosen a number.

    Most tensors here are small. Threads that spin while they wait for one another gain little on an idle
    machine, and take many times as long once another job holds a core.
    """
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = "1"
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        os.environ[SPARE_THREADS] = str(min(os.cpu_count() or 1, 8))


def collect_garbage_seldom() -> None:
    """Libraries make a million lasting objects. Going through them slows imports, and the exit by as much."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def forbid_core_dumps() -> None:
    """A dump would be a copy of the records. Children inherit both settings.

    Linux ignores a limit of 0 where dumps are piped to a handler, as under systemd, and takes 1 to forbid
    those too. Where it cannot be raised to 1, or dumps go to a socket, the filter leaves out all memory.
    """
    import resource

    limit = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] and sys.platform == "linux" else 0
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")


NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def forbid_calls_home() -> None:
    """Applies to this process and to every process that it starts."""
    os.environ.update(NO_CALLS_HOME)


VARIABLE = "DPVGER_DATA_DIR"


def own_folder() -> Path | None:
    return Path(given).expanduser() if (given := os.environ.get(VARIABLE)) else None
