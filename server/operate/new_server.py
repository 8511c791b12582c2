"""Writes a study file and a new server's folder."""

import json
import re
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.files import MAX_HEADER_BYTES
from dpvger.base.plugins import allowed_plugins
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.federation import credentials, study_file
from dpvger.federation.setup import HOST, INVITATION, Invitation, new_folder, write_yaml
from dpvger.secagg.keys import sealing_keys
from dpvger.studies.calendar import Aggregation
from dpvger.studies.study import Study
from server.service.config import FILE, ServerConfig, ServerFile

_PATHS = {"study": study_file.FILE, "folder": ".", "certificate": "server.crt", "key": "server.key"}


def study_of_run(run: Path) -> dict[str, Any]:
    """The study of a simulation, as the keys of a study file."""
    path = run / "results.json" if run.is_dir() else run
    try:
        results = json.loads(read_limited(path, MAX_HEADER_BYTES))
        given, summing = results["study"], results.get("aggregation")
        shared = summing and {"aggregation": {key: summing.get(key) for key in Aggregation.model_fields}}
        if scoring := results.get("private_scores"):
            shared = {**(shared or {}), "evaluation": scoring["evaluation"]}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{path}: holds no results. Name the folder of a finished run.") from None
    study = validated(Study, given, str(path))
    if study.encoder.kind == "reference":
        from dpvger.models.model import load_model

        load_model(path.parent)  # It brings the encoder's file.
    return as_keys(study) | (shared or {})


def as_keys(study: Study) -> dict[str, Any]:
    """The encoder's defaults are spelt out, so that an upgrade cannot change them under a study."""
    data = study.data.model_dump(mode="json", exclude_defaults=True)
    if "labels" in data and all(values == [name] for name, values in data["labels"].items()):
        data["labels"] = list(data["labels"])
    keys = {"name": study.name, "data": data, "encoder": study.encoder.model_dump(mode="json")}
    return keys | {key: it for key, it in (("positive", study.positive), ("threshold", study.cutoff)) if it}


def columns_of(options: Sequence[str]) -> dict[str, dict[str, Any]]:
    columns: dict[str, dict[str, Any]] = {}
    for option in options:
        name, column = _column_of(option)
        if columns.setdefault(name, column) is not column:
            raise InputError(f"--column {option}: repeats the column {name!r}. Keep one of the two.")
    return columns


def _column_of(option: str) -> tuple[str, dict[str, Any]]:
    """Reads NAME=MIN:MAX or NAME=A,B."""
    name, _, text = option.partition("=")
    if "," in text and ":" in text:
        raise InputError(
            f"--column {option}: could be a number or categories. Write bounds with a decimal point; list "
            "categories that hold a colon in the study's file."
        )
    if "," in text:
        return name.strip(), {"values": [value.strip() for value in text.split(",")]}
    if text.count(":") == 1:
        return name.strip(), dict(zip(("min", "max"), text.split(":"), strict=True))
    raise InputError(f"--column {option}: write NAME=MIN:MAX for a number, or NAME=A,B for categories.")


def image_of(option: str) -> dict[str, int]:
    if not re.fullmatch(r"\d+x\d+(x\d)?", option.lower()):
        raise InputError(f"--image {option}: write HEIGHTxWIDTH, as in 28x28, or 28x28x3 for colour.")
    return dict(zip(("height", "width", "channels"), map(int, option.lower().split("x")), strict=False))


def create_study(path: Path, keys: dict[str, Any]) -> study_file.StudyFile:
    # A new study gets today's defaults, where a file that leaves one out keeps the first.
    new = validated(Study, {key: keys[key] for key in Study.model_fields if key in keys}, "The options")
    study = validated(study_file.StudyFile, {**keys, "encoder": new.encoder}, "The options")
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"{path}: exists already, or its folder does not. Choose another name.")
    calendar = {"start": study.start.isoformat(), "period": str(study.period), "rounds": keys.get("rounds")}
    settings = {**as_keys(study), **{key: value for key, value in calendar.items() if value}}
    settings |= study.model_dump(
        mode="json", include={"aggregation", "evaluation", "card"}, exclude_none=True
    )
    study.encoder.keep_attachment(path.parent)
    write_yaml(path, settings, "Public, and the same for the server and every site.")
    return study


def check_hosts(hosts: Sequence[str]) -> None:
    for host in hosts:
        if not re.fullmatch(HOST, host):
            raise InputError(
                f"--host {host}: is no host. Give a name or an address, with no port; IPv6 in []."
            )


def write_invitation(config: ServerConfig, address: str) -> Path:
    files = {
        key: b64encode(config.file(getattr(config.settings, key)).read_bytes())
        for key in ("study", "certificate")
    } | {"reference": b64encode(config.study.encoder.attachment())}
    return validated(Invitation, {"server": address, **files}, "The options").save(config.folder / INVITATION)


def create_server(
    folder: Path, study: Path, hosts: Sequence[str], choices: dict[str, Any], allowed: Sequence[Path] = ()
) -> Path:
    """`choices` holds the keys of server.yaml but for its paths. Returns the path of that file."""
    settings = {**choices, **_PATHS} | ({"plugins": allowed_plugins()} if allowed_plugins() else {})
    validated(ServerFile, settings, "The options")
    encoder = study_file.load_study(study).encoder
    check_hosts(hosts)
    new_folder(folder, [study, *allowed])
    write_atomically(folder / study_file.FILE, study.read_bytes(), 0o644)
    encoder.keep_attachment(folder)
    credentials.write_certificate(folder / _PATHS["certificate"], folder / _PATHS["key"], hosts)
    (folder / "keys").mkdir()
    sealing_keys(folder)
    write_yaml(folder / FILE, settings, "The server's own settings. Restart it after a change.")
    return folder / FILE
