"""Starts a private Ray on loopback, or joins a cluster. Ray is imported through this module alone."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from site import getsitepackages, getuserbase
from types import ModuleType
from typing import Any
from unittest import mock

import dpvger
from dpvger.base import stopping
from dpvger.base.console import working
from dpvger.base.machine import SPARE_THREADS
from dpvger.errors import InputError
from server.service.janitor import janitor

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_SETTINGS = {
    # Without this, Ray aims a socket at a public address to find its own, and listens beyond loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}


@contextmanager
def private_ray(gpus: int) -> Iterator[ModuleType]:
    """A Ray of our own, which talks to nothing but loopback and leaves nothing behind."""
    os.environ.update(_SETTINGS)
    import ray

    with janitor() as (scratch, mark):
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
