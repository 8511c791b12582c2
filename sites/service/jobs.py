"""The work that a real site gives to child processes, as safetensors and JSON: reads, fits and checks."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.measure.held_model import HeldModel
from dpvger.measure.job import FitJob, Plan
from dpvger.studies.evaluation import Binning
from dpvger.studies.records import Records
from dpvger.studies.schema import Schema
from dpvger.studies.study import Study


def read_request(path: Path, schema: Schema) -> bytes:
    return _pack({"read": str(path.absolute()), "schema": schema.model_dump(mode="json")}, {})


def read_result(data: bytes) -> tuple[Records, Counter[str], list[str]]:
    """The records, the tally of bad rows, and the doubts about the whole export."""
    header, parts = _unpack(data)
    return parts["records"], Counter(header["tally"]), header["doubts"]


def fit_request(job: FitJob, device: str) -> bytes:
    parts = {"records": job.records} | ({} if job.public is None else {"public": job.public})
    binning = job.held and job.held.binning.model_dump(mode="json")
    header = {"plan": job.plan.model_dump(mode="json"), "device": device, "binning": binning}
    return _pack(header, parts, job.held.data if job.held else b"")


def probe_request(study: Study) -> bytes:
    return _pack({"probe": study.model_dump(mode="json")}, {})


def compare_request(folder: Path, study: Study, records: Records) -> bytes:
    header = {"compare": str(folder.absolute()), "study": study.model_dump(mode="json")}
    return _pack(header, {"records": records})


def perform(request: bytes) -> bytes:
    """Runs in the child."""
    from dpvger.base.devices import pick_device
    from dpvger.data.reading import read_records, suspect_causes
    from dpvger.encoders.choice import encoder_of
    from dpvger.measure.batch import fit_batch
    from sites.service.comparison import differences

    header, parts = _unpack(request)
    if "read" in header:
        reading = read_records(Path(header["read"]), Schema.model_validate(header["schema"]))
        return _pack(
            {"tally": dict(reading.tally), "doubts": suspect_causes(reading)}, {"records": reading.records}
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


def _pack(header: dict[str, Any], parts: dict[str, Records], model: bytes = b"") -> bytes:
    arrays: dict[str, Array] = {"model": np.frombuffer(model, np.uint8)}
    kinds: dict[str, str | None] = {}
    for name, records in parts.items():
        arrays |= {f"{name}.values": records.values, f"{name}.labels": records.labels}
        kinds[name] = None
        if records.ids is not None:
            ids = np.ascontiguousarray(records.ids)
            arrays[f"{name}.ids"], kinds[name] = ids.view(np.uint8), ids.dtype.str
    return files.pack("job", 1, "", {**header, "ids": kinds}, arrays)


def _unpack(data: bytes) -> tuple[dict[str, Any], dict[str, Records]]:
    contents = files.unpack(data, "job", 1, "a job")
    arrays = contents.arrays
    return contents.header | {"model": arrays["model"].tobytes()}, {
        name: Records(
            arrays[f"{name}.values"],
            arrays[f"{name}.labels"],
            None if kind is None else arrays[f"{name}.ids"].view(kind),
        )
        for name, kind in contents.header["ids"].items()
    }
