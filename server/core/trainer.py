"""Keeps the model file in step with the library."""

from collections.abc import Callable
from pathlib import Path

import torch

from dpvger.base.console import working
from dpvger.base.disk import write_atomically
from dpvger.base.files import MODEL_FILE
from dpvger.errors import InputError
from dpvger.learning.model import Model, load_model
from dpvger.learning.replay import Replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model


class Trainer:
    """`model` is None while the library is empty; `data` holds its bytes."""

    def __init__(
        self,
        folder: Path,
        settings: ClassifierSettings,
        seed: int,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        self._path, self._settings, self._seed, self._device = folder / MODEL_FILE, settings, seed, device
        self.model: Model | None = None
        self.data = b""
        if self._path.exists():
            try:
                self.model = load_model(self._path, str(device))
                self.data = self._path.read_bytes()
            except InputError as error:
                warn(f"{error} A new model is trained from the releases.")

    def update(self, replay: Replay) -> None:
        """Trains afresh, never from the last model, so that a withdrawn release leaves no trace."""
        if not replay.labels:
            self._path.unlink(missing_ok=True)
            self.model, self.data = None, b""
        elif not self.model or (self.model.releases, self.model.study) != (replay.releases, replay.study):
            with working(f"Training the classifier by replay (releases: {len(replay.releases)})"):
                model = train_model(replay, self._settings, self._seed, self._device)
            data = model.to_bytes()
            write_atomically(self._path, data)
            self.model, self.data = model, data
