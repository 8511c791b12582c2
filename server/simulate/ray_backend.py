"""Runs fits side by side as Ray tasks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

import dpvger
from dpvger.base.devices import pick_device
from dpvger.errors import Failure, InputError
from dpvger.fitting.batch import fit_batch
from dpvger.fitting.job import FitJob
from server.scenarios.scenario import Resources
from server.simulate.backend import check_gpus
from sites.core.site import Fit

RETRIES = 3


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


_RESUME = "Nothing was spent on it. Run the same command again to resume."


@dataclass(frozen=True)
class _RayFit:
    ray: ModuleType
    reference: Any
    running: dict[Any, str]

    def result(self) -> bytes | None:
        if not self.ray.wait([self.reference], timeout=0)[0]:
            return None
        site = self.running.pop(self.reference)
        try:
            return bytes(self.ray.get(self.reference))
        except self.ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            if isinstance(cause, InputError):
                raise cause from None
            reason = f"{type(cause).__name__}: {str(cause).strip().splitlines()[-1:]}"
            raise Failure(f"The fit of {site} failed on Ray ({reason}). {_RESUME}") from None

    def cancel(self) -> None:
        if self.running.pop(self.reference, None) and self.ray.is_initialized():
            self.ray.cancel(self.reference, force=True)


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
