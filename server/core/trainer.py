"""Keeps the model file in step with the library."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from dpvger.base.console import working
from dpvger.base.disk import write_atomically
from dpvger.base.files import MODEL_FILE
from dpvger.errors import InputError
from dpvger.fitting.held_model import held_model
from dpvger.learning.log_odds import usual_log_odds
from dpvger.learning.model import Model, load_model
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from server.core.library import Library


class Trainer:
    """`model` is None while the library is empty; `data` holds its bytes."""

    def __init__(
        self,
        folder: Path,
        settings: ClassifierSettings,
        seed: int,
        device: torch.device,
        warn: Callable[[str], None],
        half_life: float | None = None,
    ) -> None:
        self._warn, self._half_life = warn, half_life
        self._path, self._settings, self._seed, self._device = folder / MODEL_FILE, settings, seed, device
        self.model: Model | None = None
        self.data = b""
        if self._path.exists():
            try:
                self.model = load_model(self._path, str(device))
                self.data = self._path.read_bytes()
            except InputError as error:
                warn(f"{error} A new model is trained from the releases.")

    def update(self, library: Library) -> None:
        """Trains afresh, never from the last model, so that a withdrawn release leaves no trace."""
        replay = library.replay
        if not replay.labels:
            self._path.unlink(missing_ok=True)
            self.model, self.data = None, b""
        elif not self.model or (self.model.releases, self.model.study) != (replay.releases, replay.study):
            with working(f"Training the classifier by replay (releases: {len(replay.releases)})"):
                replay = library.favouring_recent(self._half_life) if self._half_life else replay
                model = train_model(replay, self._settings, self._seed, self._device)
                if library.evaluation:
                    model = replace(model, log_odds=usual_log_odds(model, replay))
            data = model.to_bytes()
            if model.log_odds and not held_model(data, model.study):
                self._warn("The model is too large for sites to score. Make `classifier.hidden` smaller.")
            write_atomically(self._path, data)
            self.model, self.data = model, data
