"""Runs each job in a child process of its own, which can be killed and takes its memory with it.

One helper process imports PyTorch once, never holds a record, and forks a child per job. Records reach the
child through a socket, never a file. Each job also has a pipe whose only writer is the site: when that
closes, by a cancellation or by the site's death, the helper kills the child.
The fork server of `multiprocessing` would let a child outlive a killed site, with its records.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.base.logs import describe
from dpvger.base.plugins import allow_plugins, allowed_plugins
from dpvger.data.dates import day_at
from dpvger.errors import Failure, InputError, NoHeader
from dpvger.measure.job import FitJob, HeldModel, Plan
from dpvger.studies.encoder_settings import attach
from dpvger.studies.evaluation import Binning
from dpvger.studies.records import Records
from dpvger.studies.schema import Schema
from dpvger.studies.study import Study


def read_request(path: Path, schema: Schema, arrived: float | None = None) -> bytes:
    """Follow-up is judged as of the time when the file `arrived`, as it knows of no later event."""
    header = {"read": str(path.absolute()), "schema": schema.model_dump(mode="json"), "arrived": arrived}
    return _pack(header, {})


def read_result(data: bytes) -> tuple[Records, Counter[str], list[str]]:
    """The records, the tally of bad rows, and the causes about the whole export."""
    header, parts = _unpack(data)
    return parts["records"], Counter(header["tally"]), header["causes"]


def fit_request(job: FitJob, device: str) -> bytes:
    parts = {"records": job.records} | ({} if job.public is None else {"public": job.public})
    binning = job.held and job.held.binning.model_dump(mode="json")
    header = {"plan": job.plan.model_dump(mode="json"), "device": device, "binning": binning}
    return _pack(header, parts, job.held.data if job.held else b"", job.plan.study.encoder.attachment())


def probe_request(study: Study) -> bytes:
    return _pack({"probe": study.model_dump(mode="json")}, {}, attachment=study.encoder.attachment())


def compare_request(folder: Path, study: Study, records: Records) -> bytes:
    header = {"compare": str(folder.absolute()), "study": study.model_dump(mode="json")}
    return _pack(header, {"records": records})


def perform(request: bytes) -> bytes:
    """Runs in the child."""
    from dpvger.base.devices import pick_device
    from dpvger.data.notes import suspect_causes
    from dpvger.data.reading import read_records
    from dpvger.encoders.choice import encoder_of
    from dpvger.measure.batch import fit_batch
    from sites.service.comparison import differences

    header, parts = _unpack(request)
    if "read" in header:
        schema = Schema.model_validate(header["schema"])
        reading = read_records(Path(header["read"]), schema, today=day_at(header["arrived"]))
        return _pack(
            {"tally": dict(reading.tally), "causes": suspect_causes(reading)}, {"records": reading.records}
        )
    if "compare" in header:
        study = Study.model_validate(header["study"])
        return json.dumps(differences(Path(header["compare"]), study, parts["records"])).encode()
    if "probe" in header:
        study = Study.model_validate(header["probe"])
        encoder_of(study).encode(np.zeros((0, 1), np.float32), pick_device("cpu"))
        return b""
    held = header["binning"] and HeldModel(Binning.model_validate(header["binning"]), header["model"])
    job = FitJob(Plan.model_validate(header["plan"]), parts["records"], parts.get("public"), held)
    return fit_batch(job, pick_device(header["device"]))


def _pack(
    header: dict[str, Any], parts: dict[str, Records], model: bytes = b"", attachment: bytes = b""
) -> bytes:
    arrays: dict[str, Array] = {
        "model": np.frombuffer(model, np.uint8),
        "attachment": np.frombuffer(attachment, np.uint8),
    }
    kinds: dict[str, str | None] = {}
    for name, records in parts.items():
        arrays |= {f"{name}.{field}": array for field, array in records.arrays.items()}
        kinds[name] = None
        if records.ids is not None:
            ids = np.ascontiguousarray(records.ids)
            arrays[f"{name}.ids"], kinds[name] = ids.view(np.uint8), ids.dtype.str
    return files.pack("job", 1, "", {**header, "ids": kinds}, arrays)


def _unpack(data: bytes) -> tuple[dict[str, Any], dict[str, Records]]:
    contents = files.unpack(data, "job", 1, "a job")
    arrays = contents.arrays
    attach(arrays["attachment"].tobytes())
    return contents.header | {"model": arrays["model"].tobytes()}, {
        name: Records(
            arrays[f"{name}.values"],
            arrays[f"{name}.labels"],
            None if kind is None else arrays[f"{name}.ids"].view(kind),
            arrays.get(f"{name}.outcomes"),
            arrays.get(f"{name}.order"),
        )
        for name, kind in contents.header["ids"].items()
    }


_DONE, _REFUSED, _NO_HEADER, _FAILED = b"d", b"r", b"h", b"f"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")


class Crashed(Failure):
    """The child ended without an answer."""


class Job:
    """A `Fit`. The text of an InputError from `result` may quote a file's name; that of a Failure is safe."""

    def __init__(self, channel: socket.socket, lifeline: int, request: bytes) -> None:
        self._lifeline: int | None = lifeline
        self._answer = b""
        self._thread = threading.Thread(target=self._exchange, args=(channel, request), daemon=True)
        self._thread.start()

    def _exchange(self, channel: socket.socket, request: bytes) -> None:
        with channel, suppress(OSError, EOFError):
            _send(channel, request)
            self._answer = _receive(channel)

    def result(self) -> bytes | None:
        if self._thread.is_alive():
            return None
        self.cancel()
        outcome, data = self._answer[:1], self._answer[1:]
        if outcome == _DONE:
            return data
        if outcome in (_REFUSED, _NO_HEADER):
            raise (NoHeader if outcome == _NO_HEADER else InputError)(data.decode())
        if outcome == _FAILED:
            raise Failure(data.decode())
        raise Crashed("its process was killed, perhaps for lack of memory")

    def cancel(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None


class Worker:
    """`kind` is the generator whose code is worth loading beforehand. Weights download through `proxy`."""

    def __init__(self, kind: str, proxy: str | None = None) -> None:
        self._kind = kind
        self._variables = dict.fromkeys(_PROXY_VARIABLES, proxy) if proxy else {}
        self._process, self._control = self._spawn()

    def _spawn(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sites.service.worker", self._kind, *allowed_plugins()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**os.environ, **self._variables, "PYTHONPATH": paths},
                start_new_session=True,
            )
        ours.setblocking(False)
        return process, ours

    def revive(self) -> None:
        """Replaces a helper that has died, and ends the children that it left."""
        if select.select([self._control], [], [], 0)[0]:
            process, control = self._spawn()
            self.close()
            self._process, self._control = process, control

    def start(self, request: bytes) -> Job:
        self.revive()
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()
        try:
            socket.send_fds(self._control, [b"."], [theirs.fileno(), watched])
        except OSError:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(watched)
        return Job(ours, lifeline, request)

    def close(self) -> None:
        # The helper is not yet reaped, so the id of its process group cannot have passed to another.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()


def _send(channel: socket.socket, data: bytes) -> None:
    channel.sendall(len(data).to_bytes(8, "little"))
    channel.sendall(data)


def _receive(channel: socket.socket) -> bytes:
    with channel.makefile("rb") as stream:
        front = stream.read(8)
        data = stream.read(size := int.from_bytes(front, "little"))
    if len(front) < 8 or len(data) < size:
        raise EOFError
    return data


def _help(kind: str, *plugins: str) -> NoReturn:
    allow_plugins(*plugins)
    import_module("dpvger.data.reading")
    import_module("dpvger.measure.batch")
    import_module("dpvger.measure.kinds").kind_of(kind)
    control = socket.socket(fileno=os.dup(0))
    children: dict[int, int] = {}
    while True:
        for ready in select.select([control.fileno(), *children], [], [])[0]:
            if ready in children:
                os.kill(children[ready], signal.SIGKILL)
                os.waitpid(children.pop(ready), 0)
                os.close(ready)
                continue
            descriptors = socket.recv_fds(control, 1, 2)[1]
            if not descriptors:
                os.killpg(os.getpid(), signal.SIGKILL)
            channel, watched = descriptors
            children[watched] = os.fork()
            if not children[watched]:
                control.close()
                _work(socket.socket(fileno=channel))
            os.close(channel)


def _work(channel: socket.socket) -> NoReturn:
    try:
        # A library's warning could quote a record.
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        try:
            answer = _DONE + perform(_receive(channel))
        except InputError as error:
            answer = (_NO_HEADER if isinstance(error, NoHeader) else _REFUSED) + str(error).encode(
                errors="backslashreplace"
            )
        except Exception as error:
            answer = _FAILED + describe(error).encode()
        _send(channel, answer)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _help(*sys.argv[1:])
