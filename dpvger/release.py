"""A release: one site's generators for one batch, with noisy counts and a privacy receipt."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dpvger.base import files
from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.files import MAX_BYTES, Array
from dpvger.base.settings import Name, Settings
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.privacy.budget import Budget, Measurement, Mechanism
from dpvger.studies.evaluation import Binning, Evaluation
from dpvger.studies.spelling import name_key
from dpvger.studies.study import Study

FORMAT = 3  # A release without joint statistics is written as format 2.
JOINT = "joint"
MAX_COUNT = 10**10
MAX_ROUND = 10**9
MAX_MEMBERS = 1000


@dataclass(frozen=True)
class Generator:
    """One label's generator. `form` holds the public or noisy facts needed to rebuild it from `arrays`."""

    count: int
    arrays: dict[str, Array]
    form: dict[str, str | int | float] = field(default_factory=dict)
    mechanisms: tuple[Mechanism, ...] = ()

    @property
    def measurements(self) -> dict[str, Measurement]:
        """The statistics that it holds as they were measured, by the names of their mechanisms."""
        values = {**self.form, **self.arrays, "count": self.count, "pilot count": self.form.get("pilot")}
        values.pop("centre", None)  # It is kept as a shrunken mean.
        return {
            each.name: Measurement(np.asarray(values[each.name]), each.sigma)
            for each in self.mechanisms
            if isinstance(values.get(each.name), int | float | np.ndarray)
        }


class Entry(Settings):
    count: int = Field(ge=-MAX_COUNT, le=MAX_COUNT)
    form: dict[str, int | float | str]
    mechanisms: tuple[Mechanism, ...] = Field(min_length=1, max_length=64)

    @property
    def measurements(self) -> dict[str, Measurement]:
        """Those that a header holds, such as the `count`."""
        return Generator(self.count, {}, self.form, self.mechanisms).measurements


class Contribution(Settings):
    """A site's rounds in a release, its `part` of a release's variance, and the hash of what it sent."""

    first: int = Field(ge=1, le=MAX_ROUND)
    last: int = Field(ge=1, le=MAX_ROUND)
    part: float = Field(gt=0, le=1)
    sha256: str = Field(max_length=64)


class SumReceipt(Settings):
    """`round` is the one at whose end the sum was due. The guarantee is against `colluders` sites."""

    round: int = Field(ge=1, le=MAX_ROUND)
    colluders: int = Field(ge=1)
    members: dict[Name, Contribution] = Field(min_length=1, max_length=MAX_MEMBERS)
    lost: tuple[Name, ...] = Field(default=(), exclude_if=lambda given: not given)  # The rest of its roster.


class ScoreReceipt(Settings):
    """What the histograms of a release hold: the scores of one model, on the records of `sites`.

    Each label's mechanisms end with `mechanism`, which noised that label's histograms.
    """

    evaluation: Evaluation
    binning: Binning
    mechanism: Mechanism
    sites: tuple[Name, ...] = Field(min_length=1, max_length=MAX_MEMBERS)


class Header(Settings):
    """Configured or noisy values only. Labels partition a batch, so each label may spend the whole budget.

    `study` holds the agreed terms alone: see `agreed`.
    `public_data` says that the fit also saw records that count as published, and did not protect them.
    `outside_code` names the plug-ins that saw the records: the guarantee holds only if they kept its rules.
    The total of a secure sum has a `sum`, its name under `site`, and mechanisms with all members' noise.
    A release that the server opened from one site's `share` has that share's rounds and hash.
    `joint` is the entry of the statistics of all labels' records. Each label's mechanisms include its own.
    A release that is `held_out` validates the model, and trains none.
    """

    study: Study
    site: Name
    round: int = Field(ge=1, le=MAX_ROUND)
    generator: str = Field(max_length=40)
    private: bool
    epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    unit: Literal["record", "patient"]
    public_data: bool = False
    outside_code: tuple[Annotated[str, Field(max_length=300)], ...] = Field(default=(), max_length=2)
    sum: SumReceipt | None = None
    share: Contribution | None = Field(default=None, exclude_if=lambda given: given is None)
    scores: ScoreReceipt | None = None
    held_out: bool = Field(default=False, exclude_if=lambda given: not given)
    labels: dict[str, Entry]
    joint: Entry | None = Field(default=None, exclude_if=lambda given: given is None)


@dataclass(frozen=True, repr=False)
class Release:
    """Immutable. `header` says whose it is and what it cost; `data` is the file's bytes.

    `scores` holds each label's noisy histograms of private scores, if it has any. `own_study` is the one that
    `fit_release` was given. It is not in the bytes. `joint` holds a table's statistics of all labels.
    """

    header: Header
    generators: dict[str, Generator]
    data: bytes
    scores: dict[str, Array] = field(default_factory=dict)
    own_study: Study | None = None
    joint: Generator | None = None

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def contributions(self) -> dict[str, Contribution]:
        """By site. A plain release has one."""
        header = self.header
        if header.sum:
            return header.sum.members
        whole = Contribution(first=header.round, last=header.round, part=1, sha256=self.sha256)
        return {header.site: header.share or whole}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the release to the file `path`, atomically."""
        write_atomically(Path(path), self.data)

    def __repr__(self) -> str:
        return f"Release(site={self.header.site!r}, round={self.header.round})"


def agreed(study: Study) -> Study:
    """Rebuilt from its terms, so that nothing else leaves a site: no filter, code or spelling."""
    return _study_of(json.dumps(study.terms()))


@lru_cache(maxsize=8)
def _study_of(text: str) -> Study:
    terms = json.loads(text)
    meaning, labels = terms.pop("data"), dict(terms.pop("labels"))
    columns = {name: _column(*each) for name, each in meaning["columns"].items()}
    data: dict[str, Any] = {"labels": labels, "columns": columns}
    if meaning["image"]:
        data["image"] = dict(zip(("height", "width", "channels"), meaning["image"], strict=True))
    taken = set(map(name_key, meaning["columns"]))

    def free(role: str) -> str:
        return next(name for number in count() if (name := f"{role}{number or ''}") not in taken)

    if meaning["unit"] == "patient":
        data["patient"] = free("patient")
    if outcome := meaning.get("outcome"):
        names = {"time": free("time"), "event": free("event")}
        data["outcome"] = outcome | (names if outcome["kind"] == "survival" else {"column": free("outcome")})
    return Study.model_validate({**terms, "data": data})


def _column(*terms: Any) -> dict[str, Any]:
    if isinstance(terms[0], str):
        other = len(terms) > 1 and terms[-1] == "other"
        return {"values": terms[: len(terms) - other], "other": other}
    rest = {"scale" if isinstance(each, str) else "bins": each for each in terms[3:]}
    return {"min": terms[0], "max": terms[1], "typical": terms[2], **rest}


def study_for(headers: Iterable[Header], own: Study | None) -> Study:
    """What these releases are read by: the reader's `own` study, with any labels that they have appended."""
    widest = max((each.study for each in headers), key=lambda study: len(study.labels))
    if own is None or not (appended := list(widest.data.labels.items())[len(own.labels) :]):
        return own or widest
    data = own.data.model_copy(update={"labels": {**own.data.labels, **dict(appended)}})
    return own.model_copy(update={"data": data, "threshold": own.cutoff})


def pack_release(
    study: Study,
    budget: Budget,
    generators: Mapping[str, Generator],
    cells: Mapping[str, Array],
    source: str,
    joint: Generator | None = None,
    **receipt: Any,
) -> bytes:
    """Every release is made here. `cells` are each label's scores, and `receipt` the rest of the `Header`."""
    labels = {label: _entry(each) for label, each in generators.items()}
    fields = {"study": agreed(study), **budget.model_dump(), "unit": study.data.unit, "labels": labels}
    header = validated(Header, {**receipt, **fields, JOINT: joint and _entry(joint)}, source)
    arrays = {f"{JOINT}/{name}": array for name, array in joint.arrays.items()} if joint else {}
    for index, (label, generator) in enumerate(generators.items()):
        arrays |= {f"{index}/{name}": array for name, array in generator.arrays.items()}
        if cells:
            arrays[f"scores/{index}"] = cells[label].astype("<f4")
    version = 3 if joint or header.held_out or header.share else 2
    return files.pack("release", version, study.digest, header.model_dump(mode="json"), arrays)


def _entry(generator: Generator) -> dict[str, Any]:
    return {"count": generator.count, "form": generator.form, "mechanisms": generator.mechanisms}


def parse_release(data: bytes, source: str) -> Release:
    """Checks the container and the header. `Replay.add` checks the generators against a study."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: is over the limit of {MAX_BYTES >> 20} MiB. Use a smaller encoder.")
    contents = files.unpack(data, "release", FORMAT, source)
    header = validated(Header, contents.header, source)
    if contents.digest != header.study.digest or not set(header.labels) <= set(header.study.labels):
        raise InputError(f"{source}: does not agree with the study that it names. Get a fresh copy.")
    entries = {str(index): entry for index, entry in enumerate(header.labels.values())}
    entries |= {JOINT: header.joint} if header.joint else {}
    found = {key: Generator(it.count, {}, dict(it.form), it.mechanisms) for key, it in entries.items()}
    scores = _take_scores(header, contents.arrays, source)
    for key, array in contents.arrays.items():
        index, _, name = key.partition("/")
        if index not in found:
            raise InputError(f"{source}: holds an array of no label. Get a fresh copy.")
        found[index].arrays[name] = array
    joint = found.pop(JOINT, None)
    return Release(header, dict(zip(header.labels, found.values(), strict=True)), data, scores, joint=joint)


def _take_scores(header: Header, arrays: dict[str, Array], source: str) -> dict[str, Array]:
    if not (receipt := header.scores):
        return {}
    try:
        receipt.evaluation.check_suits(header.study.data)
        shape = receipt.evaluation.shape(header.study.data, receipt.binning.labels)
        scores = {label: arrays.pop(f"scores/{index}") for index, label in enumerate(header.labels)}
        files.check_arrays(scores, dict.fromkeys(scores, shape), MAX_COUNT)
        senders = header.sum.members if header.sum else [header.site]
        if not (1e-9 < receipt.mechanism.sigma < 1e12 and set(receipt.sites) <= set(senders)):
            raise ValueError
    except (KeyError, ValueError):
        raise InputError(f"{source}: its scores do not agree with its receipt. Get a fresh copy.") from None
    return scores


def load_release(path: str | os.PathLike[str]) -> Release:
    """Opens a release.

    Args:
        path: Its file.

    Raises:
        InputError: It is damaged, oversized, of a later format, or names an encoder that is not allowed.
    """
    return parse_release(read_limited(Path(path), MAX_BYTES), str(path))
