"""Where fits and trials run: in this process, or as Ray tasks. Folders and ledgers never travel."""

import logging
import math
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from site import getsitepackages, getuserbase
from types import ModuleType
from typing import Any, Protocol, TypeVar
from unittest import mock

import torch

import dpvger
from dpvger.base import stopping
from dpvger.base.console import say, working
from dpvger.base.devices import CPU, pick_device, usable_gpus
from dpvger.base.machine import SPARE_THREADS
from dpvger.errors import Failure, InputError
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob
from server.scenarios.scenario import Resources, Scenario
from server.service.reaper import reaper
from sites.core.site import Fit

T = TypeVar("T")
RETRIES = 3
_RESUME = "Nothing was spent on it. Run the same command again to resume."
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_SETTINGS = {
    # Without this, Ray aims a socket at a public address to find its own, and listens beyond loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}


class Backend(Protocol):
    @property
    def slots(self) -> int:
        """How many fits are worth having under way at once."""

    def start(self, job: FitJob) -> Fit: ...

    def wait(self) -> None:
        """Returns when a fit has finished, or after a short while."""


@dataclass(frozen=True)
class _Finished:
    data: bytes

    def result(self) -> bytes:
        return self.data

    def cancel(self) -> None:
        """Nothing is running."""


class LocalBackend:
    """One fit after another, in this process. `wanted` holds each site's resources by name."""

    slots = 1

    def __init__(self, wanted: dict[str, Resources]) -> None:
        self._wanted = wanted

    def start(self, job: FitJob) -> Fit:
        return _Finished(fit_batch(job, CPU if self._wanted[job.plan.site].gpus == 0 else pick_device()))

    def wait(self) -> None:
        """Every fit has finished by the time that it is started."""


def check_gpus(wanted: dict[str, Resources], most: float) -> None:
    """Ray would wait for ever for a GPU that is not there."""
    for site, resources in wanted.items():
        if (resources.gpus or 0) > most:
            raise InputError(
                f"resources.gpus: {site} asks for {resources.gpus:g}, but {most:g} GPUs were found. "
                "Lower it, or remove the key to use whatever is there."
            )


def fit_on_worker(job: FitJob, resources: Resources, version: str) -> bytes:
    """A retry draws fresh noise. That is safe: only the one result that is committed is ever seen."""
    if version != dpvger.__version__:
        raise InputError(
            f"A Ray node has dpvger {dpvger.__version__}, not {version}. Install the same on all."
        )
    torch.set_num_threads(max(1, int(resources.cpus)))
    device = "auto" if resources.gpus is None else "cuda" if resources.gpus else "cpu"
    return fit_batch(job, pick_device(device))


def _warm_up() -> None:
    """To find this, a worker imports all that a fit needs. Meanwhile the test records are encoded here."""


class RayBackend:
    """`wanted` holds each site's resources by name. `ray` is the module, already connected."""

    def __init__(
        self, ray: ModuleType, wanted: dict[str, Resources], task: Callable[..., bytes] = fit_on_worker
    ) -> None:
        self._ray, self._wanted = ray, wanted
        self._running: dict[Any, str] = {}
        self._resources = _shared_out(wanted, self._nodes())
        cpus = sum(node.get("CPU", 0) for node in self._nodes())
        self.slots = math.ceil(cpus / min(each.cpus for each in self._resources.values())) + 1
        self._cpu_task = ray.remote(max_retries=RETRIES)(task)
        # A worker is bound to the first GPU that it touches, and frees its memory only by exiting.
        self._gpu_task = ray.remote(max_retries=RETRIES, max_calls=1)(task)
        if not any(each.gpus for each in self._resources.values()):
            for _ in range(min(len(wanted), int(cpus))):
                ray.remote(_warm_up).remote()

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def start(self, job: FitJob) -> Fit:
        resources = self._resources[job.plan.site]
        task = self._gpu_task if resources.gpus else self._cpu_task
        placed = task.options(num_cpus=resources.cpus, num_gpus=resources.gpus)
        # Ray counts GPUs that do not work, too. A site that did not ask for one then fits on the CPU.
        asked = self._wanted[job.plan.site] if resources.gpus else resources
        reference = placed.remote(job, asked, dpvger.__version__)
        self._running[reference] = job.plan.site
        return _RayFit(self._ray, reference, self._running)

    def wait(self) -> None:
        if self._running and not self._ray.wait(list(self._running), timeout=0.5)[0]:
            nodes = self._nodes()
            for site in self._running.values():
                if not any(_fits(self._resources[site], node) for node in nodes):
                    raise Failure(f"No Ray node is left that can run the fit of {site}. {_RESUME}")


@dataclass(frozen=True)
class _RayFit:
    ray: ModuleType
    reference: Any
    running: dict[Any, str]

    def result(self) -> bytes | None:
        if not self.ray.wait([self.reference], timeout=0)[0]:
            return None
        site = self.running.pop(self.reference)
        return bytes(_result(self.ray, self.reference, f"The fit of {site}", _RESUME))

    def cancel(self) -> None:
        if self.running.pop(self.reference, None) and self.ray.is_initialized():
            self.ray.cancel(self.reference, force=True)


def _result(ray: ModuleType, reference: Any, what: str, remedy: str) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, InputError):
            raise cause from None
        reason = f"{type(cause).__name__}: {str(cause).strip().splitlines()[-1:]}"
        raise Failure(f"{what} failed on Ray ({reason}). {remedy}") from None


def _fits(resources: Resources, node: dict[str, float]) -> bool:
    return resources.cpus <= node.get("CPU", 0) and (resources.gpus or 0) <= node.get("GPU", 0)


def _shared_out(wanted: dict[str, Resources], nodes: list[dict[str, float]]) -> dict[str, Resources]:
    """Gives each site that names no `gpus` an even part of one GPU, and refuses what no node can run."""
    check_gpus(wanted, max(node.get("GPU", 0) for node in nodes))
    gpus = sum(node.get("GPU", 0) for node in nodes)
    # At most 8 fits share a GPU, as a fraction schedules but does not cap memory.
    part = math.floor(1000 / min(8, math.ceil(len(wanted) / gpus))) / 1000 if gpus else 0
    given = {
        site: each if each.gpus is not None else each.model_copy(update={"gpus": part})
        for site, each in wanted.items()
    }
    for site, each in given.items():
        if not any(_fits(each, node) for node in nodes):
            most = max(node.get("CPU", 0) for node in nodes)
            raise InputError(
                f"resources.cpus: {site} asks for {each.cpus:g} CPUs and {each.gpus:g} GPUs, which no "
                f"machine has (the largest has {most:g} CPUs). Ask for less."
            )
    return given


@contextmanager
def private_ray(gpus: int) -> Iterator[ModuleType]:
    """A Ray of our own, which talks to nothing but loopback and leaves nothing behind."""
    os.environ.update(_SETTINGS)
    import ray

    with reaper() as (scratch, mark):
        # Ray asks cloud metadata addresses where it runs, unless it finds this file in HOME.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {**mark, **_as_at_home(), "HOME": str(scratch), SPARE_THREADS: ""}
        try:
            with working("Starting Ray"), stopping.shielded(), _environment(inherited):
                with _without_helpers():
                    ray.init(
                        "local", num_gpus=gpus, include_dashboard=False, _temp_dir=str(scratch), **_QUIET
                    )
                stopping.relisten()
            stopping.check()
            yield ray
        finally:
            with stopping.shielded():
                ray.shutdown()


@contextmanager
def joined_ray(address: str) -> Iterator[ModuleType]:
    """Joins a running cluster, whose nodes all have this version of dpvger installed."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise InputError(
            f"--ray-address {address}: nothing answers there. Give the HOST:PORT that `ray start --head` "
            "printed, from a machine of that cluster."
        ) from None
    os.environ.update(_SETTINGS)
    import ray

    try:
        with working(f"Joining Ray at {address}"):
            ray.init(address=address, **_QUIET)
        stopping.relisten()
        yield ray
    finally:
        with stopping.shielded():
            ray.shutdown()


def _without_helpers() -> AbstractContextManager[Any]:
    """Ray has no switch for the processes that serve its dashboard, scale a cluster and forward logs.

    They would take a third of its start. Flower pins Ray's version, and a test lists the processes.
    """
    nothing = mock.Mock()
    helpers = {"start_api_server": nothing, "start_monitor": nothing, "start_log_monitor": nothing}
    return mock.patch.multiple("ray._private.node.Node", **helpers)


def _as_at_home() -> dict[str, str]:
    """What workers must still find although their HOME is another."""
    paths = [str(Path(dpvger.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(
            path for path in paths if path and path not in getsitepackages([sys.prefix])
        ),
        "PYTHONUSERBASE": getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class Workers:
    """Runs independent trials on the CPU. Without `ray`, they run in this process, one by one."""

    def __init__(self, ray: ModuleType | None = None) -> None:
        self._ray = ray

    def share(self, value: Any) -> Any:
        """A stand-in for a large argument of many trials, so that it is stored once."""
        return self._ray.put(value) if self._ray else value

    def run(self, what: str, function: Callable[..., T], trials: Sequence[Sequence[Any]]) -> list[T]:
        """The result of `function` on each trial's arguments, in order."""
        results: dict[int, T] = {}
        say(f"{what}: 0 of {len(trials)} done")
        for index, result in self._finished(function, trials):
            results[index] = result
            say(f"{what}: {len(results)} of {len(trials)} done")
        return [results[index] for index in range(len(trials))]

    def _finished(
        self, function: Callable[..., T], trials: Sequence[Sequence[Any]]
    ) -> Iterator[tuple[int, T]]:
        if self._ray is None:
            yield from enumerate(function(*arguments) for arguments in trials)
            return
        task = self._ray.remote(num_cpus=1)(_on_one_thread)
        waiting = {task.remote(function, *arguments): index for index, arguments in enumerate(trials)}
        while waiting:
            stopping.check()
            for done in self._ray.wait(list(waiting), timeout=0.5)[0]:
                yield waiting.pop(done), _result(self._ray, done, "A trial", "Try --backend local.")


def _on_one_thread(function: Callable[..., T], *arguments: Any) -> T:
    torch.set_num_threads(1)
    return function(*arguments)


@contextmanager
def workers_on(backend: str) -> Iterator[Workers]:
    with nullcontext() if backend == "local" else private_ray(gpus=0) as ray:
        yield Workers(ray)


def backend_for(
    scenario: Scenario, kind: str = "local", address: str | None = None
) -> AbstractContextManager[Backend]:
    """Refuses a missing GPU at once. Nothing starts until the result is entered."""
    wanted = {site.name: site.resources or scenario.resources for site in scenario.sites}
    if address is None:
        check_gpus(wanted, usable_gpus())
    return nullcontext(LocalBackend(wanted)) if kind == "local" else _on_ray(wanted, address)


@contextmanager
def _on_ray(wanted: dict[str, Resources], address: str | None) -> Iterator[Backend]:
    with joined_ray(address) if address else private_ray(usable_gpus()) as ray:
        yield RayBackend(ray, wanted)
