"""A public image model as a backbone, with three read-outs. Needs the `pretrained` extra.

Only JSON and safetensors files are fetched or loaded: a model can bring neither code nor a pickle.
"""

import hashlib
import inspect
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from dpvger.base import console, stopping
from dpvger.base.devices import full_precision, on_spare_threads
from dpvger.base.files import Array
from dpvger.base.machine import VARIABLE, forbid_calls_home, own_folder
from dpvger.encoders.base import Encoder, chunks_of
from dpvger.encoders.colour import Colour
from dpvger.encoders.images import resized, synthetic_scans
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import BackboneSettings, BlocksSettings, FrozenSettings
from dpvger.studies.schema import ImageShape
from dpvger.studies.study import Study

FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json"]
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_BLOCK = re.compile(r".*?\b(layers?|blocks)\.\d+")

BATCH = 16  # Images at a time under `pretrained`. The rest are for `frozen`.
FROZEN_BATCH, BATCH_PIXELS = 32, 1 << 19
SCANS, LARGEST_SCAN = 384, 112
WHITENING, FLOOR = 0.35, 0.1
MIDDLE = 0.12  # The deviation of the window on the middle of an image, over its side.

Map = Callable[[Tensor], Tensor]
"""From images to a row for each."""


class Backbone(Encoder):
    """Unit vectors. As `pretrained`, they are the whole model's output, projected on fixed random axes."""

    _most = BATCH

    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, BackboneSettings)
        self._settings, self._shape = study.encoder, study.data.image_shape
        self.dimension = study.encoder.dimension

    def encode(self, values: Array, device: torch.device) -> Tensor:
        with full_precision(device), on_spare_threads():
            device = torch.empty(0, device=device).device  # With its index, as a chunk's has.
            # Loads even for no records. Otherwise a missing model would fail just the fits that have some.
            read_out(self._settings, self._shape, device)
            return self._in_batches(values, device)

    def _in_batches(self, values: Array, device: torch.device) -> Tensor:
        return super().encode(values, device)

    def _encode(self, chunk: Tensor) -> Tensor:
        features = read_out(self._settings, self._shape, chunk.device)
        return functional.normalize(torch.cat([features(each) for each in chunk.split(self._most)]), dim=1)


class Frozen(Backbone):
    """The output of the first blocks, reduced to the directions in which synthetic scans vary most.

    With `features: both`, the vector of `colour` comes first, and is as long.
    """

    _most = FROZEN_BATCH

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        assert isinstance(study.encoder, FrozenSettings)
        self._colour = [Colour(study)] if study.encoder.features == "both" else []
        self.dimension += sum(each.dimension for each in self._colour)

    def _in_batches(self, values: Array, device: torch.device) -> Tensor:
        """Each image shrinks before it joins a batch, so large scans fill batches in little memory."""
        side, vectors = self._settings.side, torch.empty(len(values), self.dimension, device=device)
        for rows in slices("Encoding images", len(values), batch_of(side)):
            small = [resized(chunk, side, side) for _, chunk in chunks_of(values[rows], device)]
            parts = [
                *(each.encode(values[rows], device) for each in self._colour),
                self._encode(torch.cat(small)),
            ]
            vectors[rows] = torch.cat(parts, 1) / math.sqrt(len(parts))
        return vectors


def slices(what: str, total: int, step: int) -> Iterator[slice]:
    """Slices of `total` things, with a bar on a terminal."""
    starts, screen = range(0, total, step), console.err
    for start in track(starts, what, console=screen, transient=True, disable=not screen.is_terminal):
        yield slice(start, start + step)


def batch_of(side: int) -> int:
    return min(FROZEN_BATCH, math.ceil(BATCH_PIXELS / side**2))


@lru_cache(maxsize=2)
def read_out(settings: BackboneSettings, shape: ImageShape, device: torch.device) -> Map:
    if not find_spec("transformers"):
        raise InputError(f"encoder: {settings.kind} needs an extra. Run: pip install 'dpvger[pretrained]'")
    folder = _local_copy(settings) or _hubs_copy(settings)
    try:
        _check_files(folder, settings)
        if isinstance(settings, FrozenSettings):
            return _early_read_out(folder, settings, shape, device)
        if isinstance(settings, BlocksSettings):
            _probed_width(features := _first_blocks(folder, settings, _windowed, device), device)
            return features
        return _final_read_out(folder, settings, device)
    except InputError:
        raise
    except Exception as error:  # A model from elsewhere can fail in any way.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"encoder.model: {folder} cannot encode images {settings.side} pixels a side ({cause:.200}). "
            "Choose an image model with safetensors weights, such as facebook/dinov2-small."
        ) from None


def _local_copy(settings: BackboneSettings) -> Path | None:
    """Another publisher's model may share a name's last part, so that part will do only with a checksum."""
    given, own = Path(settings.model).expanduser(), own_folder()
    places = [given]
    if own:
        places += [own / settings.model, own / given.name] if settings.sha256 else [own / settings.model]
    return next((it for it in map(settings.copy_in, places) if (it / "config.json").is_file()), None)


def _hubs_copy(settings: BackboneSettings) -> Path:
    """From the hub's cache, or else downloaded into it."""
    forbid_calls_home()
    from huggingface_hub import snapshot_download

    for cached in (True, False):
        try:
            options: Any = {"revision": settings.revision, "allow_patterns": FILES}
            folder = Path(str(snapshot_download(settings.model, local_files_only=cached, **options)))
        except Exception as error:  # The hub's client raises errors of three libraries, with no common base.
            cause = type(error).__name__  # Its text might quote a proxy's password.
            continue
        if any(folder.glob("*.safetensors")) or not cached:
            return folder
    place = settings.copy_in(Path(f"${VARIABLE}", settings.model))
    raise InputError(
        f"encoder.model: {settings.model!r} is in no folder here, and could not be downloaded from the "
        f"Hugging Face hub ({cause}). Check the name and any proxy; or put its config.json, "
        f"preprocessor_config.json and model.safetensors in {place}."
    )


def _check_files(folder: Path, settings: BackboneSettings) -> None:
    if not (settings.sha256 or isinstance(settings, BlocksSettings)):
        return
    digest = hashlib.sha256()
    for file in sorted(file for pattern in FILES for file in folder.glob(pattern)):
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


def _network_in(folder: Path) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, local_files_only=True, output_loading_info=True
    )
    if any("pooler" not in key for key in report["missing_keys"]):
        raise ValueError("some weights are missing, and would be random")
    return getattr(network, "vision_model", network).float().eval().requires_grad_(False)


def _runner(network: Any, folder: Path, side: int, device: torch.device) -> Callable[[Tensor], Any]:
    """Runs the network on images of any size, scaled as it expects."""
    file = folder / "preprocessor_config.json"
    stated = {**_IMAGENET, **(json.loads(file.read_bytes()) if file.is_file() else {})}
    mean, spread = (torch.tensor(stated[key], device=device).view(-1, 1, 1) for key in _IMAGENET)
    takes = inspect.signature(network.forward).parameters
    options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}

    @torch.no_grad()
    def run(images: Tensor) -> Any:
        stopping.check()
        images = resized(images, side, side).expand(-1, 3, -1, -1)
        return network(pixel_values=(images - mean) / spread, **options)

    return run


def _probed_width(features: Map, device: torch.device) -> int:
    """Refuses a model in which one record could change the vectors of others, as random masking does."""
    probes = torch.arange(128.0, device=device).sin().abs().view(2, 1, 8, 8)
    together, alone = features(probes)[1], features(probes[1:])[0]
    if not (together - alone).norm() < 1e-3:
        raise ValueError("its features are random, or depend on the other images of a batch")
    return len(alone)


def _final_read_out(folder: Path, settings: BackboneSettings, device: torch.device) -> Map:
    run = _runner(_network_in(folder).to(device), folder, settings.side, device)

    def features(images: Tensor) -> Tensor:
        hidden = run(images).last_hidden_state
        pooled = [hidden.mean((2, 3))] if hidden.ndim == 4 else [hidden[:, 0], hidden[:, 1:].mean(1)]
        return torch.cat([functional.normalize(part, dim=1) for part in pooled], 1)

    # Orthonormal, and the same everywhere: NumPy promises never to change RandomState's stream.
    width, size = _probed_width(features, device), settings.dimension
    basis, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((max(width, size), size)))
    projection = torch.from_numpy(basis * np.sign(triangle.diagonal()))[:width].float().to(device)
    return lambda images: features(images) @ projection


def _early_read_out(folder: Path, settings: FrozenSettings, shape: ImageShape, device: torch.device) -> Map:
    pooled = partial(_on_grid, grid=settings.grid)
    if (
        settings.features == "both"
    ):  # Most grey scans are of a posed body, and most others have no up or down.
        pooled = partial(_windowed, grid=settings.grid if shape.channels == 1 else 0)
    features = _first_blocks(folder, settings, pooled, device)
    if (width := _probed_width(features, device)) < settings.dimension:
        raise InputError(
            f"encoder.dimension: is more than the {width} features that the model gives. Lower it."
        )
    side = min(shape.height, shape.width, settings.side, LARGEST_SCAN)
    scans = synthetic_scans(SCANS, side, shape.channels).to(device)
    parts = slices("Encoding synthetic scans", SCANS, batch_of(settings.side))
    rows = torch.cat([features(scans[part]) for part in parts])
    centre, reduction = rows.mean(0), _reduction(rows.cpu().double(), settings.dimension).to(rows)
    return lambda images: (features(images) - centre) @ reduction


class _Reached(Exception):
    """Ends a pass through a model at the last block that is wanted, and carries its output."""


def _stop(_block: Any, _inputs: Any, output: Any) -> None:
    raise _Reached(output[0] if isinstance(output, tuple) else output)


def _first_blocks(folder: Path, settings: BlocksSettings, pooled: Map, device: torch.device) -> Map:
    network = _fused(_network_in(folder)).to(device, memory_format=torch.channels_last)
    names = list(dict.fromkeys(it[0] for name, _ in network.named_modules() if (it := _BLOCK.match(name))))
    if len(names) < settings.blocks:
        raise InputError(f"encoder.blocks: is {settings.blocks}, but {folder} has {len(names)}. Lower it.")
    network.get_submodule(names[settings.blocks - 1]).register_forward_hook(_stop)
    run = _runner(network, folder, settings.side, device)

    def features(images: Tensor) -> Tensor:
        try:
            run(images)
        except _Reached as reached:
            return functional.normalize(pooled(reached.args[0]).flatten(1), dim=1)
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
    return network.requires_grad_(False)


def _pooled(hidden: Tensor, windows: Tensor) -> Tensor:
    """Square maps, with a value for each pair of `windows`, which are rows of weights along a side.

    A convolution gives maps. A transformer gives a square of patches, after a few other tokens.
    """
    if hidden.ndim == 4:
        means = windows @ hidden @ windows.T
        return means / (means.abs() + 1e-3).sqrt()
    side = int(windows.shape[1])
    patches = functional.layer_norm(hidden[:, -(side**2) :], (int(hidden.shape[2]),))
    return windows @ patches.transpose(1, 2).reshape(-1, int(hidden.shape[2]), side, side) @ windows.T


def _side(hidden: Tensor) -> int:
    return int(hidden.shape[2]) if hidden.ndim == 4 else math.isqrt(int(hidden.shape[1]))


def _on_grid(hidden: Tensor, grid: int) -> Tensor:
    return _pooled(hidden, _cells(_side(hidden), grid).to(hidden))


def _cells(side: int, grid: int) -> Tensor:
    """As adaptive average pooling, which ONNX lacks."""
    places, cells = np.arange(side), np.arange(grid)[:, None]
    inside = (cells * side // grid <= places) & (places * grid < (cells + 1) * side)
    return torch.from_numpy(inside / inside.sum(1, keepdims=True))


def _windowed(hidden: Tensor, grid: int = 0) -> Tensor:
    """The middle, where most scans have their subject; the whole; a transformer's first token; any grid."""
    places = (np.arange(side := _side(hidden)) + 0.5) / side - 0.5
    windows = (np.exp(-((places / width) ** 2) / 2)[None] for width in (MIDDLE, math.inf))
    parts = [_pooled(hidden, torch.from_numpy(each / each.sum()).to(hidden)).flatten(1) for each in windows]
    parts += [hidden[:, 0]] if hidden.ndim == 3 else []
    parts += [_on_grid(hidden, grid).flatten(1)] if grid else []
    return torch.cat([functional.normalize(each, dim=1) for each in parts], 1)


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
