"""Compares each export with the cohort that the server has published, and with the model that the site holds.

A finding is an alert for the site's own operator. It never leaves the site, and never holds back an export.
The server picks what is compared against, so each threshold is wide, and drawn in secret for each export.
"""

import json
import logging
import math
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dpvger.base.disk import read_limited
from dpvger.base.files import MODEL_FILE, Array
from dpvger.errors import Failure, InputError
from dpvger.federation.protocol import REFERENCE_BYTES
from dpvger.measure.job import MAX_MODEL_BYTES, held_model
from dpvger.studies.records import Records
from dpvger.studies.schema import Column
from dpvger.studies.study import Study
from sites.core.app import REFERENCE_FILE
from sites.core.site import Site
from sites.core.store import RecordFile
from sites.service.worker import compare_request

if TYPE_CHECKING:
    from sites.service.worker import Job, Worker

# The ranges that thresholds are drawn from: a shift of the mean in the export's own standard deviations, a
# ratio of means, and the model's AUC. Each applies beyond the published interval and three standard errors.
SHIFT, RATIO, AUC = (1.5, 2.0), (2.5, 3.5), (0.40, 0.47)
RESOLUTION = 0.02  # Of a column's range. A published mean without an interval is no finer.
LEAST_ROWS, LEAST_VALUES = 20, 5
MOST_VALUES, MOST_ROWS, SECONDS = 1 << 19, 5000, 300
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Running:
    export: RecordFile
    job: "Job"
    deadline: float


class Comparer:
    """Works through the stored exports in a child process, once the site has a model. Each gets one try."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._running: _Running | None = None

    def cancel(self) -> None:
        if self._running:
            self._running.job.cancel()
            self._running = None

    def drop_stale(self) -> None:
        """A child must not keep records that were deleted, erased or taken back."""
        with suppress(FileNotFoundError):
            if self._running and self._running.export.path.stat().st_size == self._running.export.size:
                return
        self.cancel()

    def step(self, site: Site) -> None:
        ledger, exports = site.ledger, site.store.record_files()
        done = set(ledger.fact("compared") or ())
        if running := self._running:
            findings = b"[]"
            with suppress(InputError, Failure):
                if (result := running.job.result()) is None and time.monotonic() < running.deadline:
                    return
                findings = result or findings
            self.cancel()
            export, note = running.export, "; ".join(json.loads(findings))
            with ledger.transaction():
                ledger.set_fact(
                    "compared", [it.delivery for it in exports if it.delivery in {*done, export.delivery}]
                )
                if note:
                    ledger.log(
                        "unusual", export.round, ledger.held_deliveries()[export.delivery], note, export.name
                    )
                    log.warning("Export %s is unlike the study's: %s.", export.name, note)
        elif (site.folder / MODEL_FILE).exists():
            for export in [each for each in exports if each.delivery not in done][:1]:
                request = compare_request(site.folder, site.setup.study, _sample(site, export))
                self._running = _Running(export, self._worker.start(request), time.monotonic() + SECONDS)


def _sample(site: Site, export: RecordFile) -> Records:
    records = site.read([export])
    most = min(MOST_ROWS, max(MOST_VALUES // math.prod(records.values.shape[1:]), 50))
    return records.take(np.random.default_rng().permutation(len(records))[:most])


def differences(folder: Path, study: Study, records: Records) -> list[str]:
    """Runs in the child. They quote column names and rounded means, and no text of the server's."""
    found: list[str] = []
    for check in (_unlike_cohort, _unlike_model) if len(records) >= LEAST_ROWS else ():
        with suppress(Exception):  # The server's files may be missing, or hostile.
            found += check(folder, study, records)
    return found


def _unlike_cohort(folder: Path, study: Study, records: Records) -> Iterator[str]:
    published = json.loads(read_limited(folder / REFERENCE_FILE, REFERENCE_BYTES))
    for (name, column), cells in zip(study.data.columns.items(), records.values.T, strict=True):
        key, scale = ("geometric_mean", np.log) if column.scale else ("mean", np.asarray)
        means = [published[it]["columns"][name].get(key) if it in published else None for it in study.labels]
        known = [index for index, each in enumerate(means) if each]
        rows = np.isin(records.labels, known) & ~np.isnan(cells)
        if column.categories or rows.sum() < LEAST_ROWS or len(np.unique(cells[rows])) < LEAST_VALUES:
            continue
        # The published means, for this export's own mix of labels.
        mix = np.bincount(records.labels[rows], minlength=len(study.labels))[known] / rows.sum()
        ends = scale(np.array([[means[at][end] for end in ("low", "value", "high")] for at in known], float))
        rough = ends[:, 1:2] + RESOLUTION * np.ptp(scale(column.bounds)) * np.array([-1, 0, 1])
        low, usual, high = mix @ np.where(np.isnan(ends), rough, ends)
        values = scale(cells[rows].astype(float).clip(column.min, column.max))
        if _is_far(values, low, high, column):
            here, there = (np.exp if column.scale else np.asarray)([values.mean(), usual])
            yield f"{name} is about {_rounded(here)} here, and {_rounded(there)} in the published cohort"


def _is_far(values: Array, low: float, high: float, column: Column) -> bool:
    mean, spread, draw = values.mean(), values.std(), random.SystemRandom().uniform
    slack = 3 * spread / math.sqrt(len(values))
    shifted = max(low - mean, mean - high) - slack > draw(*SHIFT) * spread
    multiplied = not column.scale and column.bounds[0] >= 0 and mean - slack > draw(*RATIO) * high > 0
    return bool(shifted or multiplied)


def _rounded(value: Any) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _unlike_model(folder: Path, study: Study, records: Records) -> Iterator[str]:
    """Labels that were swapped, or a column that was reversed, make a model rank worse than chance."""
    import torch

    from dpvger.models.model import parse_model
    from dpvger.models.scores import auc

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A hostile model's subnormal weights would make it slow.
    if held := held_model(read_limited(folder / MODEL_FILE, MAX_MODEL_BYTES), study):
        probabilities, areas = (
            parse_model(held.data, "the model").predict_values(records.values).probabilities,
            {},
        )
        for label in held.binning.known:
            own = records.labels == study.labels.index(label)
            if (area := auc(probabilities[:, study.labels.index(label)], own)) is not None:
                error = math.sqrt((len(own) + 1) / (12 * own.sum() * (~own).sum()))
                areas[area + 3 * error] = area
        if areas and min(areas) < random.SystemRandom().uniform(*AUC):
            yield f"the model ranks its records worse than chance (AUC {areas[min(areas)]:.2f})"
