"""A frozen public image model, then a fixed projection. Needs the `pretrained` extra.

Only JSON and safetensors files are fetched or loaded: a model can bring neither code nor a pickle.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpvger.base import stopping
from dpvger.base.data_folder import VARIABLE, own_folder
from dpvger.base.devices import full_precision, on_spare_threads
from dpvger.base.files import Array
from dpvger.base.offline import forbid_calls_home
from dpvger.encoders.base import Encoder
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import PretrainedSettings
from dpvger.studies.study import Study

BATCH = 16
FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json"]
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class _Loaded:
    features: Callable[[Tensor], Tensor]
    projection: Tensor


class Pretrained(Encoder):
    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, PretrainedSettings)
        self._settings = study.encoder
        self.dimension = study.encoder.dimension

    def encode(self, values: Array, device: torch.device) -> Tensor:
        # Loads even for no records. Otherwise a missing model would fail just the fits that have some.
        with full_precision(device), on_spare_threads():
            _load(self._settings, torch.empty(0, device=device).device)
            return super().encode(values, device)

    def _encode(self, chunk: Tensor) -> Tensor:
        loaded = _load(self._settings, chunk.device)
        features = torch.cat([loaded.features(batch) for batch in chunk.split(BATCH)])
        return functional.normalize(features @ loaded.projection, dim=1)


def model_folder(settings: PretrainedSettings) -> Path:
    """A folder as given, or under DPVGER_DATA_DIR; else the hub's copy, downloaded on first use."""
    if not find_spec("transformers"):
        raise InputError(f"encoder: {settings.kind} needs an extra. Run: pip install 'dpvger[pretrained]'")
    given, own = Path(settings.model).expanduser(), own_folder()
    for folder in (given, *([own / settings.model, own / given.name] if own else [])):
        if (folder / "config.json").is_file():
            return folder
    forbid_calls_home()
    from huggingface_hub import snapshot_download

    for cached in (True, False):
        try:
            options: Any = {"revision": settings.revision, "allow_patterns": FILES}
            folder = Path(str(snapshot_download(settings.model, local_files_only=cached, **options)))
        except Exception:  # The hub's client raises errors of three libraries, with no common base.
            continue
        if any(folder.glob("*.safetensors")) or not cached:
            return folder
    raise InputError(
        f"encoder.model: {settings.model!r} is not a model's folder, and could not be downloaded from the "
        f"Hugging Face hub. Check the name; or put its config.json, preprocessor_config.json and "
        f"model.safetensors in ${VARIABLE}/{given.name}."
    )


@lru_cache(maxsize=2)
def _load(settings: PretrainedSettings, device: torch.device) -> _Loaded:
    folder = model_folder(settings)
    with blaming(folder, settings.side):
        features = _extractor(runner(network_in(folder).to(device), folder, settings.side, device))
        width = probed_width(features, device)
    return _Loaded(features, _projection(width, settings.dimension).to(device))


@contextmanager
def blaming(folder: Path, side: int) -> Iterator[None]:
    """A model from elsewhere can fail in any way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"encoder.model: {folder} cannot encode images {side} pixels a side ({cause:.200}). "
            "Choose an image model with safetensors weights, such as facebook/dinov2-small."
        ) from None


def probed_width(features: Callable[[Tensor], Tensor], device: torch.device) -> int:
    """Refuses a model in which one record could change the vectors of others, as random masking does."""
    probes = torch.arange(128.0, device=device).sin().abs().view(2, 1, 8, 8)
    together, alone = features(probes)[1], features(probes[1:])[0]
    if not (together - alone).norm() < 1e-3:
        raise ValueError("its features are random, or depend on the other images of a batch")
    return len(alone)


def network_in(folder: Path) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, local_files_only=True, output_loading_info=True
    )
    if any("pooler" not in key for key in report["missing_keys"]):
        raise ValueError("some weights are missing, and would be random")
    return getattr(network, "vision_model", network).float().eval()


def runner(network: Any, folder: Path, side: int, device: torch.device) -> Callable[[Tensor], Any]:
    """Runs the network on images of any size, scaled as it expects."""
    file = folder / "preprocessor_config.json"
    stated = {**_IMAGENET, **(json.loads(file.read_bytes()) if file.is_file() else {})}
    mean, spread = (torch.tensor(stated[key], device=device).view(-1, 1, 1) for key in _IMAGENET)
    options = dict.fromkeys(
        {"interpolate_pos_encoding"} & set(inspect.signature(network.forward).parameters), True
    )

    @torch.no_grad()
    def run(images: Tensor) -> Any:
        stopping.check()
        images = functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
        return network(pixel_values=(images.expand(-1, 3, -1, -1) - mean) / spread, **options)

    return run


def _extractor(run: Callable[[Tensor], Any]) -> Callable[[Tensor], Tensor]:
    def features(images: Tensor) -> Tensor:
        hidden = run(images).last_hidden_state
        pooled = [hidden.mean((2, 3))] if hidden.ndim == 4 else [hidden[:, 0], hidden[:, 1:].mean(1)]
        return torch.cat([functional.normalize(part, dim=1) for part in pooled], 1)

    return features


def _projection(width: int, dimension: int) -> Tensor:
    """Orthonormal, and the same everywhere: NumPy promises never to change RandomState's stream."""
    size = max(width, dimension)
    basis, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((size, dimension)))
    return torch.from_numpy(basis * np.sign(triangle.diagonal()))[:width].float()
