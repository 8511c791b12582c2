"""Where the sites' fits run. Folders and ledgers always stay with this process; only fits travel."""

from dataclasses import dataclass
from typing import Protocol

from dpvger.base.devices import CPU, pick_device
from dpvger.errors import InputError
from dpvger.fitting.batch import fit_batch
from dpvger.fitting.job import FitJob
from server.scenarios.scenario import Resources
from sites.core.site import Fit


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
