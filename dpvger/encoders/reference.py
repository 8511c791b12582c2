"""Colour and a backbone, centred and whitened by a small file that is made from public images."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpvger.base import files
from dpvger.base.devices import CPU, full_precision, on_spare_threads
from dpvger.base.files import Array
from dpvger.encoders import backbone, colour
from dpvger.encoders.base import Encoder, chunks_of
from dpvger.encoders.images import resized
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import MAX_ATTACHMENT, ReferenceSettings
from dpvger.studies.schema import ImageShape
from dpvger.studies.study import Study

FORMAT = 1
FEWEST_IMAGES, MOST_IMAGES = 60, 2000
IMAGES_A_DIMENSION = 6  # Further components are mostly those of the images at hand.
GROWTH, FEWEST_DIMENSIONS, MOST_DIMENSIONS = 1.5, 8, 128
COMPONENTS, WHITENING = 128, 0.35  # Of each kind of feature, before the kinds are joined.


class Reference(Encoder):
    """Unit vectors: the leading principal components of the features of public images, whitened."""

    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, ReferenceSettings)
        self._settings, self._shape = study.encoder, study.data.image_shape
        self.dimension = study.encoder.dimension

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        """The file's `centre` and `whitening`, and the public images' `vectors`."""
        name = self._settings.file_name
        contents = files.unpack(self._settings.attachment(), "reference", FORMAT, name)
        sizes = {key: contents.arrays.get(key, np.zeros(0)).size for key in ("centre", "vectors")}
        width, count, size = sizes["centre"], max(sizes["vectors"] // self.dimension, 2), self.dimension
        try:
            if contents.header != _made_for(self._settings, self._shape):
                raise ValueError("it was made for another `data.image`, or other keys of `encoder`")
            shapes = {"centre": (width,), "whitening": (width, size), "vectors": (count, size)}
            files.check_arrays(contents.arrays, shapes, 1e12)
        except ValueError as error:
            raise InputError(f"{name}: cannot be used: {error}. Run `dpvger data reference` again.") from None
        return {key: torch.from_numpy(array).float() for key, array in contents.arrays.items()}

    @property
    def examples(self) -> Tensor:
        return self.constants["vectors"].double()

    def encode(self, values: Array, device: torch.device) -> Tensor:
        # All loads even for no records. Otherwise a missing file would fail just the fits that have some.
        centre, whitening = (self.constants[key].to(device) for key in ("centre", "whitening"))
        with full_precision(device), on_spare_threads():
            vectors = torch.empty(len(values), self.dimension, device=device)
            for rows, kinds in features_of(self._settings, self._shape, values, vectors.device):
                vectors[rows] = self._encode((torch.cat(kinds, 1) - centre) @ whitening)
        return vectors

    def _encode(self, chunk: Tensor) -> Tensor:
        return functional.normalize(chunk, dim=1)


def _made_for(settings: ReferenceSettings, shape: ImageShape) -> dict[str, Any]:
    keys = {"features", "dimension"} | (
        set() if settings.features == "colour" else {"sha256", "side", "blocks"}
    )
    return {"image": shape.model_dump(), **settings.model_dump(include=keys)}


def features_of(
    settings: ReferenceSettings, shape: ImageShape, values: Array, device: torch.device
) -> Iterator[tuple[slice, list[Tensor]]]:
    """Each kind's, for a batch at a time. An image shrinks before it joins the backbone's batch."""
    views = colour.views_of(shape) if settings.features != "backbone" else []
    model, side = settings.features != "colour" and backbone.read_out(settings, shape, device), settings.side
    for rows in backbone.slices("Encoding images", len(values), backbone.batch_of(side)):
        colours, small = [], []
        for _, chunk in chunks_of(values[rows], device):
            colours.append([colour.features_of(resized(chunk, it, it), bands) for it, bands, _ in views])
            small += [resized(chunk, side, side)] if model else []
        kinds = [torch.cat([torch.cat(each, 1) for each in colours])] if views else []
        yield rows, kinds + ([model(torch.cat(small))] if model else [])


def dimension_for(size: float, labels: int, images: int) -> int:
    """`size` is the number of records, over the deviation of the noise in a sum. Further components drown."""
    wanted = max(round(GROWTH * math.sqrt(size)), FEWEST_DIMENSIONS, 2 * labels)
    return min(wanted, MOST_DIMENSIONS, images // IMAGES_A_DIMENSION)


def reference_file(settings: ReferenceSettings, shape: ImageShape, values: Array) -> bytes:
    """From public images. Raises ValueError if they cannot give `settings.dimension` components."""
    with full_precision(CPU), on_spare_threads():
        batches = (kinds for _, kinds in features_of(settings, shape, values, CPU))
        kinds = [torch.cat(each).double() for each in zip(*batches, strict=True)]
    centre = (rows := torch.cat(kinds, 1)).mean(0)
    most = max(COMPONENTS, settings.dimension)
    joining = torch.block_diag(*(_whitening(each, most, WHITENING) for each in kinds))
    whitening = joining @ _whitening(rows @ joining, settings.dimension, 0.5)
    if (found := whitening.shape[1]) < settings.dimension:
        raise ValueError(f"vary in only {found} of the {settings.dimension} directions that are wanted")
    vectors = functional.normalize((rows - centre) @ whitening, dim=1)
    arrays = {"centre": centre, "whitening": whitening, "vectors": vectors}
    stored = {key: each.float().numpy() for key, each in arrays.items()}
    if len(data := files.pack("reference", FORMAT, "", _made_for(settings, shape), stored)) > MAX_ATTACHMENT:
        raise ValueError(f"give a file of over {MAX_ATTACHMENT >> 20} MiB in {found} dimensions")
    return data


def _whitening(rows: Tensor, most: int, power: float) -> Tensor:
    """Onto leading principal components, each divided by a power of its variance. The variances sum to 1."""
    _, lengths, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    kept = min(most, int((lengths > 1e-6 * rows.norm()).sum()))
    variances = lengths[:kept] ** 2 / len(rows)
    whitening: Tensor = axes[:kept].T * variances**-power / (variances ** (1 - 2 * power)).sum().sqrt()
    return whitening
