"""The first blocks of a pinned public model, reduced to the directions in which synthetic scans vary most."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpvger.base.console import progress_bar
from dpvger.base.devices import full_precision, on_spare_threads
from dpvger.base.files import Array
from dpvger.encoders import pretrained
from dpvger.encoders.base import Encoder, chunks_of, image_of
from dpvger.encoders.posture import resized
from dpvger.encoders.synthetic import synthetic_scans
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import FrozenSettings
from dpvger.studies.schema import ImageShape
from dpvger.studies.study import Study

BATCH, BATCH_PIXELS = 32, 1 << 19
SCANS, LARGEST_SCAN = 384, 112
WHITENING, FLOOR = 0.35, 0.1
_BLOCK = re.compile(r".*?\b(layers?|blocks)\.\d+")


class Frozen(Encoder):
    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, FrozenSettings)
        self._settings, self._shape = study.encoder, image_of(study)
        self.dimension = study.encoder.dimension

    def encode(self, values: Array, device: torch.device) -> Tensor:
        """Each image shrinks before it joins a batch, so large scans fill batches in little memory."""
        side = self._settings.side
        with full_precision(device), on_spare_threads():
            vectors = torch.empty(len(values), self.dimension, device=device)
            # Loads even for no records. Otherwise a missing model would fail just the fits that have some.
            _load(self._settings, self._shape, vectors.device)
            for rows in progress_bar("images encoded", len(values), _batch(side)):
                small = [resized(chunk, side, side) for _, chunk in chunks_of(values[rows], device)]
                vectors[rows] = self._encode(torch.cat(small))
        return vectors

    def _encode(self, chunk: Tensor) -> Tensor:
        features, centre, reduction = _load(self._settings, self._shape, chunk.device)
        return functional.normalize((features(chunk) - centre) @ reduction, dim=1)


def _batch(side: int) -> int:
    return min(BATCH, math.ceil(BATCH_PIXELS / side**2))


@lru_cache(maxsize=2)
def _load(
    settings: FrozenSettings, shape: ImageShape, device: torch.device
) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    folder = pretrained.model_folder(settings)
    with pretrained.blaming(folder, settings.side):
        _check_files(folder, settings)
        features = _extractor(folder, settings, device)
        width = pretrained.probed_width(features, device)
    if width < settings.dimension:
        raise InputError(
            f"encoder.dimension: is more than the {width} features that the model gives. Lower it."
        )
    side = min(shape.height, shape.width, settings.side, LARGEST_SCAN)
    scans = synthetic_scans(SCANS, side, shape.channels).to(device)
    parts = progress_bar("synthetic scans encoded", SCANS, _batch(settings.side))
    rows = torch.cat([features(scans[part]) for part in parts])
    return features, rows.mean(0), _reduction(rows.cpu().double(), settings.dimension).to(rows)


def _check_files(folder: Path, settings: FrozenSettings) -> None:
    digest = hashlib.sha256()
    for file in sorted(file for pattern in pretrained.FILES for file in folder.glob(pattern)):
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    if settings.sha256 is None:
        raise InputError(
            f"encoder.sha256: is missing, so parties could hold different weights. If you trust the files in "
            f"{folder}, add `sha256: {digest.hexdigest()}`."
        )
    if settings.sha256 != digest.hexdigest():
        raise InputError(
            f"encoder.sha256: the model's files in {folder} have the checksum {digest.hexdigest()}, and the "
            f"study pins {settings.sha256}. Replace them with the study's, at its `revision`."
        )


class _Reached(Exception):
    """Ends a pass through a model at the last block that is wanted, and carries its output."""


def _stop(_block: Any, _inputs: Any, output: Any) -> None:
    raise _Reached(output[0] if isinstance(output, tuple) else output)


def _extractor(folder: Path, settings: FrozenSettings, device: torch.device) -> Callable[[Tensor], Tensor]:
    network = _fused(pretrained.network_in(folder)).to(device, memory_format=torch.channels_last)
    names = list(dict.fromkeys(it[0] for name, _ in network.named_modules() if (it := _BLOCK.match(name))))
    if len(names) < settings.blocks:
        raise InputError(f"encoder.blocks: is {settings.blocks}, but {folder} has {len(names)}. Lower it.")
    network.get_submodule(names[settings.blocks - 1]).register_forward_hook(_stop)
    run = pretrained.runner(network, folder, settings.side, device)

    def features(images: Tensor) -> Tensor:
        try:
            run(images)
        except _Reached as reached:
            return functional.normalize(_pooled(reached.args[0], settings.grid).flatten(1), dim=1)
        raise ValueError("it skips some of its blocks")

    return features


def _fused(network: Any) -> Any:
    """Folds each batch normalisation into its convolution, and spares a copy after it."""
    for part in list(network.modules()):
        if hasattr(part, "convolution") and isinstance(getattr(part, "normalization", None), nn.BatchNorm2d):
            part.convolution = nn.utils.fuse_conv_bn_eval(part.convolution, part.normalization)
            part.normalization = nn.Identity()
            if isinstance(getattr(part, "activation", None), nn.ReLU):
                part.activation = nn.ReLU(inplace=True)
    return network


def _pooled(hidden: Tensor, grid: int) -> Tensor:
    """A convolution gives maps. A transformer gives a square of patches, after a few other tokens."""
    if hidden.ndim == 4:
        means = functional.adaptive_avg_pool2d(hidden, grid)
        return means / (means.abs() + 1e-3).sqrt()
    side = math.isqrt(hidden.shape[1])
    patches = functional.layer_norm(hidden[:, -(side**2) :], hidden.shape[2:])
    return functional.adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)), grid)


def _reduction(rows: Tensor, dimension: int) -> Tensor:
    """Onto the principal components of these rows, partly whitened.

    Machines differ in the signs and order of eigenvectors. The last rotation makes the result unique.
    """
    rows = rows - rows.mean(0)
    values, mixes = (each[..., -dimension:] for each in torch.linalg.eigh(rows @ rows.T))
    gains = (values / values.mean() + FLOOR) ** -WHITENING / (values + 1e-9 * values[-1]).abs().sqrt()
    left, _, right = torch.linalg.svd(mixes[:dimension].T)
    reduction: Tensor = rows.T @ (mixes * gains) @ left @ right
    return reduction
