"""The container of releases, models and stored records: one safetensors file with a checked JSON header.

Its metadata holds `format` (a version), `kind`, `digest` (of the study's schema and encoder), `header`
(JSON) and `sha256`, which covers everything else and so detects damage. It is no signature.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from dpvger.errors import InputError

Array = NDArray[Any]
MAX_BYTES = 256 << 20  # Of a release or a model.
MAX_HEADER_BYTES = 16 << 20
MODEL_FORMAT = 3
MODEL_FILE = "model.safetensors"
_hashed = b"", hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Contents:
    format: int
    digest: str
    header: Any
    arrays: dict[str, Array]


def pack(kind: str, version: int, digest: str, header: Any, arrays: Mapping[str, Array]) -> bytes:
    """Equal arguments give equal bytes."""
    table, body = _split(safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()}))
    text = json.dumps(header, allow_nan=False, separators=(",", ":"))
    table["__metadata__"] = {"format": str(version), "kind": kind, "digest": digest, "header": text}
    table["__metadata__"]["sha256"] = _checksum(table, body)
    front = _canonical(table)
    front += b" " * (-len(front) % 8)
    return b"".join([len(front).to_bytes(8, "little"), front, body])


def unpack(data: bytes, kind: str, newest: int, source: str) -> Contents:
    """Opens bytes from anywhere. `newest` is the latest format of `kind` that the caller reads."""
    try:
        table, body = _split(data)
        metadata = table["__metadata__"]
        found, version = metadata["kind"], int(metadata["format"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{source}: is not a dpvger {kind}, or is damaged. Get a fresh copy.") from None
    if found != kind:
        raise InputError(f"{source}: is a {found!r:.40} file, not a {kind}. Check the path.")
    if not 1 <= version <= newest:
        raise InputError(f"{source}: has format {version}; this dpvger reads up to {newest}. Upgrade dpvger.")
    try:
        if metadata.pop("sha256") != _checksum(table, body):
            raise ValueError
        header = json.loads(metadata["header"])
        return Contents(version, metadata["digest"], header, safetensors.numpy.load(data))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SafetensorError):
        raise InputError(
            f"{source}: is damaged: its checksum or layout is wrong. Get a fresh copy."
        ) from None


def kind_of(data: bytes) -> str | None:
    """What the bytes say they are. `unpack` has the checks."""
    try:
        return str(_split(data)[0]["__metadata__"]["kind"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def sha256_of(data: bytes) -> str:
    """For bytes that may leave a site, as it keeps the latest. A share is hashed at each step of its way."""
    global _hashed
    if (found := _hashed)[0] != data:
        found = _hashed = data, hashlib.sha256(data).hexdigest()
    return found[1]


def check_arrays(arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], limit: float) -> None:
    """Raises ValueError unless `arrays` has just these names and shapes, and no value beyond +-`limit`."""
    if {name: array.shape for name, array in arrays.items()} != dict(shapes):
        raise ValueError("its arrays do not have the names and shapes that the study implies")
    for array in arrays.values():
        if array.dtype.kind not in "fi":
            raise ValueError("it holds an array that is not of real numbers")
        if array.size and not -limit <= float(array.min()) <= float(array.max()) <= limit:
            raise ValueError("it holds values that are not finite, or absurdly large")


def _split(data: bytes) -> tuple[Any, memoryview]:
    size = int.from_bytes(data[:8], "little")
    if size > min(MAX_HEADER_BYTES, len(data) - 8):
        raise ValueError("no header")
    return json.loads(data[8 : 8 + size]), memoryview(data)[8 + size :]


def _canonical(table: Any) -> bytes:
    # safetensors writes metadata in a random order, which would make equal releases differ.
    return json.dumps(table, sort_keys=True, separators=(",", ":")).encode()


def _checksum(table: Any, body: memoryview) -> str:
    digest = hashlib.sha256(_canonical(table))
    digest.update(body)
    return digest.hexdigest()
