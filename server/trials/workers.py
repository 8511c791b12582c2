"""Runs independent trials, one by one or side by side on a private Ray. All of them run on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import torch

from dpvger.base import stopping
from dpvger.base.console import say
from dpvger.errors import Failure, InputError
from server.simulate.backend import private_ray

T = TypeVar("T")


class Workers:
    """Without `ray`, trials run in this process."""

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
                yield waiting.pop(done), _result(self._ray, done)


def _on_one_thread(function: Callable[..., T], *arguments: Any) -> T:
    torch.set_num_threads(1)
    return function(*arguments)


def _result(ray: ModuleType, reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, InputError):
            raise cause from None
        raise Failure(f"A trial failed on Ray ({type(cause).__name__}). Try --backend local.") from None


@contextmanager
def workers_on(backend: str) -> Iterator[Workers]:
    if backend == "local":
        yield Workers()
        return
    with private_ray(gpus=0) as ray:
        yield Workers(ray)
