"""Where the sites' steps and trials run: in this process, or on Ray."""

import logging
import math
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from site import getsitepackages, getuserbase
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar
from unittest import mock

import torch

import dpvger
from dpvger.base import stopping
from dpvger.base.console import say, working
from dpvger.base.devices import CPU, pick_device, usable_gpus
from dpvger.base.machine import SPARE_THREADS
from dpvger.errors import Failure, InputError
from dpvger.measure.settings import DpGanSettings
from dpvger.studies.encoder_settings import BackboneSettings
from server.scenarios.scenario import Resources, Scenario, SiteSettings
from server.service.reaper import reaper
from server.simulate.disks import Copy, commit
from sites.core.store import Disk

T = TypeVar("T")
Wanted = dict[str, Resources]
"""What each site's round reserves, by name. `gpus` is None for any GPU that works."""

RETRIES = 3
MOST_STEPS = 8  # In one task, whose replies of megabytes each come back together.
MOST_ON_A_GPU = 8  # By default, as a fraction schedules but does not cap memory.
_RESUME = "Nothing is spent twice if you run the same command again to resume."
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_SETTINGS = {
    # Without this, Ray aims a socket at a public address to find its own, and listens beyond loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}
# Else glibc hands each share's megabytes back to the system, and a worker takes them again page by page.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


@dataclass(frozen=True)
class Step(Generic[T]):
    """One thing that a site does to its folder: a round, which `fits`, or the answer to a message.

    It may be repeated. That draws fresh noise, which is safe: only what was committed is ever seen.
    """

    folder: Path
    work: Callable[[Path, Disk, torch.device], T]
    fits: bool = False


class Backend(Protocol):
    elsewhere: bool  # Whether this process is free while the steps run.

    def run(self, steps: Sequence[Step[T]], disk: Disk) -> Iterator[T]:
        """Takes one step for each of several sites. A result comes once it is committed, and in order."""


class LocalBackend:
    """One step after another, in this process. A site that is not in `wanted` keeps to the CPU."""

    elsewhere = False

    def __init__(self, wanted: Wanted) -> None:
        self._on_gpus = {site for site, each in wanted.items() if each.gpus != 0}

    def run(self, steps: Sequence[Step[T]], disk: Disk) -> Iterator[T]:
        for step in steps:
            stopping.check()
            device = pick_device() if step.fits and step.folder.name in self._on_gpus else CPU
            yield step.work(step.folder, disk, device)


def is_heavy(scenario: Scenario, site: SiteSettings) -> bool:
    """Whether the site's fits are long enough to gain from a GPU."""
    backbone = isinstance(scenario.encoder, BackboneSettings)
    return backbone or isinstance(scenario.policy(site).generator, DpGanSettings)


def wanted_by(scenario: Scenario) -> Wanted:
    wanted = {}
    for site in scenario.sites:
        given = site.resources or scenario.resources
        light = given.gpus is None and not is_heavy(scenario, site)
        wanted[site.name] = given.model_copy(update={"gpus": 0}) if light else given
    return wanted


def check_gpus(wanted: Wanted, most: float) -> None:
    """Ray would wait for ever for a GPU that is not there."""
    for site, resources in wanted.items():
        if (resources.gpus or 0) > most:
            raise InputError(
                f"resources.gpus: {site} asks for {resources.gpus:g}, but {most:g} GPUs were found. "
                "Lower it, or remove the key to use whatever is there."
            )


def on_worker(version: str, asked: Resources, jobs: list[tuple[Step[Any], Disk | Copy]]) -> list[Any]:
    """Each step's result, with what it changed in a copy. Ray also counts GPUs that do not work."""
    if version != dpvger.__version__:
        raise InputError(
            f"A Ray node has dpvger {dpvger.__version__}, not {version}. Install the same on all."
        )
    torch.set_num_threads(max(1, int(asked.cpus)))
    device = pick_device("auto" if asked.gpus is None else "cuda" if asked.gpus else "cpu")
    results = []
    for step, disk in jobs:
        if isinstance(disk, Copy):
            with closing(disk.opened()) as memory:
                results.append((step.work(step.folder, memory, device), disk.changes(memory)))
        else:
            results.append((step.work(step.folder.absolute(), disk, device), {}))
    return results


class _GpuWorker:
    """An actor, as a process is bound to the first GPU that it touches, and takes seconds to touch it."""

    run = staticmethod(on_worker)


@dataclass
class _Task:
    """Steps of sites that reserve the same, by their places."""

    asked: Resources
    steps: dict[int, Step[Any]]
    losses: int = 0
    worker: Any = None

    @property
    def site(self) -> str:
        return next(iter(self.steps.values())).folder.name


class RayBackend:
    """`ray` is the module, already connected. Workers get `copies` of the sites' folders, or use them."""

    elsewhere = True

    def __init__(self, ray: ModuleType, wanted: Wanted, copies: bool = False) -> None:
        self._ray, self._copies = ray, copies
        nodes = self._nodes()
        check_gpus(wanted, most := max(node.get("GPU", 0) for node in nodes))
        self._wanted = {site: it if most else Resources(cpus=it.cpus, gpus=0) for site, it in wanted.items()}
        on_gpus = [each for each in self._wanted.values() if each.gpus != 0]
        self._gpu = _gpu_worker(on_gpus, nodes) if on_gpus else Resources(gpus=0)
        for site, each in self._wanted.items():
            if not _room(each := self._reserved(each), nodes):
                raise InputError(
                    f"resources.cpus: {site} asks for {each.cpus:g} CPUs and {each.gpus:g} GPUs, which no "
                    f"machine has (the largest has {max(it.get('CPU', 0) for it in nodes):g} CPUs). "
                    "Ask for less."
                )
        self._answering = Resources(cpus=min(1, *(each.cpus for each in wanted.values())), gpus=0)
        self._slots = _room(self._answering, nodes)
        self._task = ray.remote(max_retries=0)(on_worker)
        # It reserves no CPU, or it would hold up the answers to messages between its fits.
        self._actor = ray.remote(num_cpus=0, num_gpus=self._gpu.gpus)(_GpuWorker)
        self._starting, self._idle = dict[Any, Any](), list[Any]()
        for _ in range(min(len(on_gpus), _room(self._gpu, nodes))):
            self._start_gpu_worker()
        for _ in range(min(len(wanted), _room(Resources(gpus=0), nodes))):
            self._task.remote(dpvger.__version__, self._answering, [])  # Its imports pass meanwhile.

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _reserved(self, asked: Resources) -> Resources:
        return asked if asked.gpus == 0 else self._gpu

    def _start_gpu_worker(self) -> None:
        worker = self._actor.remote()
        self._starting[worker.run.remote(dpvger.__version__, self._answering, [])] = worker

    def _replace_gpu_workers(self) -> None:
        """One is lost, and with its node idle ones may be. Each of those would use up a retry."""
        idle, self._idle = self._idle, []
        self._start_gpu_worker()
        for worker in idle:
            try:
                self._ray.get(worker.run.remote(dpvger.__version__, self._answering, []))
                self._idle.append(worker)
            except self._ray.exceptions.RayActorError:
                self._start_gpu_worker()

    def run(self, steps: Sequence[Step[T]], disk: Disk) -> Iterator[T]:
        waiting, running, results = self._tasks(steps), dict[Any, _Task](), dict[int, T]()
        for place in range(len(steps)):
            while place not in results:
                stopping.check()
                self._start(waiting, running, disk)
                done = self._ray.wait([*running, *self._starting], timeout=0.5)[0]
                if not done:
                    self._check_nodes([*running.values(), *waiting])
                elif done[0] in self._starting:
                    self._idle.append(self._starting.pop(done[0]))
                elif (outcomes := self._outcomes(done[0], task := running.pop(done[0]))) is None:
                    waiting.appendleft(task)
                else:
                    self._start(waiting, running, disk)
                    for (at, step), (result, changes) in zip(task.steps.items(), outcomes, strict=True):
                        commit(step.folder, changes, disk)
                        results[at] = result
            yield results.pop(place)

    def _tasks(self, steps: Sequence[Step[Any]]) -> deque[_Task]:
        """They shrink towards the end, so that the workers finish together."""
        tasks = deque[_Task]()
        for asked, alike in groupby(
            enumerate(steps), lambda it: self._wanted[it[1].folder.name] if it[1].fits else self._answering
        ):
            left = list(alike)
            while left:
                size = min(max(len(left) // (2 * self._slots), 1), MOST_STEPS) if asked.gpus == 0 else 1
                tasks.append(_Task(asked, dict(left[:size])))
                del left[:size]
        return tasks

    def _start(self, waiting: deque[_Task], running: dict[Any, _Task], disk: Disk) -> None:
        """Each slot has one task queued behind its own. More would only hold copies in memory."""
        for _ in range(len(waiting)):
            task = waiting.popleft()
            if task.asked.gpus != 0 and self._idle:
                task.worker = self._idle.pop()
                call = task.worker.run
            elif task.asked.gpus == 0 and sum(not it.worker for it in running.values()) < 2 * self._slots:
                call = self._task.options(num_cpus=task.asked.cpus)
            else:
                waiting.append(task)
                continue
            jobs = [(it, Copy.of(it.folder) if self._copies else disk) for it in task.steps.values()]
            running[call.remote(dpvger.__version__, task.asked, jobs)] = task

    def _outcomes(self, reference: Any, task: _Task) -> Any:
        """None if the task was lost with its worker or node, and is to be repeated."""
        try:
            outcomes = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            task.losses += 1
            if isinstance(error, self._ray.exceptions.RayTaskError) or task.losses > RETRIES:
                raise _explained(error, f"The work of {task.site}", _RESUME) from None
            if task.worker:
                task.worker = None
                self._replace_gpu_workers()
            return None
        self._idle += [task.worker] if task.worker else []
        return outcomes

    def _check_nodes(self, tasks: list[_Task]) -> None:
        nodes = self._nodes()
        for task in tasks:
            if not _room(self._reserved(task.asked), nodes):
                raise Failure(f"No Ray node is left that can do the work of {task.site}. {_RESUME}")


def _explained(error: Exception, what: str, remedy: str) -> Exception:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, InputError | Failure) or (isinstance(cause, OSError) and cause.filename):
        return cause
    reason = f"{type(cause).__name__}: {str(cause).strip().splitlines()[-1:]}"
    return Failure(f"{what} failed on Ray ({reason}). {remedy}")


def _room(each: Resources, nodes: list[dict[str, float]]) -> int:
    """How many of these can run at once. A fraction of a GPU does not span two."""

    def on(node: dict[str, float]) -> int:
        by_cpus, gpus = int(node.get("CPU", 0) / each.cpus), node.get("GPU", 0)
        if not each.gpus:
            return by_cpus
        return min(by_cpus, int(gpus * int(1 / each.gpus) if each.gpus < 1 else gpus / each.gpus))

    return sum(map(on, nodes))


def _gpu_worker(asked: list[Resources], nodes: list[dict[str, float]]) -> Resources:
    """All are alike, so each reserves the most that any site asks for, or else an even part of a GPU."""
    cpus, nodes = max(each.cpus for each in asked), [node for node in nodes if node.get("GPU")]
    workers = max(1, min(len(asked), _room(Resources(cpus=cpus), nodes)))
    sharing = min(MOST_ON_A_GPU, math.ceil(workers / sum(node["GPU"] for node in nodes)))
    return Resources(cpus=cpus, gpus=max(each.gpus or math.floor(1000 / sharing) / 1000 for each in asked))


@contextmanager
def private_ray(gpus: int) -> Iterator[ModuleType]:
    """A Ray of our own, which talks to nothing but loopback and leaves nothing behind."""
    os.environ.update(_SETTINGS)
    import ray

    with reaper() as (scratch, mark):
        # Ray asks cloud metadata addresses where it runs, unless it finds this file in HOME.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {**mark, **_as_at_home(), **_KEEP_MEMORY, "HOME": str(scratch), SPARE_THREADS: ""}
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
                try:
                    result = self._ray.get(done)
                except self._ray.exceptions.RayError as error:
                    raise _explained(error, "A trial", "Try --backend local.") from None
                yield waiting.pop(done), result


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
    wanted = wanted_by(scenario)
    if address is None:
        check_gpus(wanted, usable_gpus())
    return nullcontext(LocalBackend(wanted)) if kind == "local" else _on_ray(wanted, address)


@contextmanager
def _on_ray(wanted: Wanted, address: str | None) -> Iterator[Backend]:
    with joined_ray(address) if address else private_ray(usable_gpus()) as ray:
        yield RayBackend(ray, wanted, copies=bool(address))
