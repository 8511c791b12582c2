"""Keeps the model file in step with the library, and a real server's earlier models.

PyTorch loads only once a model is opened or trained, as the status lists the models without it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import dpvger
from dpvger.base.console import working
from dpvger.base.disk import remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import MODEL_FILE
from dpvger.errors import InputError
from dpvger.learning.settings import ClassifierSettings
from server.core.index import Withdrawn

if TYPE_CHECKING:
    import torch

    from dpvger.models.model import Model
    from server.core.library import Library


class History:
    """`models/` holds the last model of each of the newest rounds, up to `limit` of them.

    While it has a `chosen` one, the sites get that. It is a copy, and so outlasts its round's own file.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._limit = folder / "models", limit
        self.chosen = self.folder / "chosen.safetensors"

    def paths(self) -> dict[int, Path]:
        names = ((re.fullmatch(r"round-(\d+)", it.stem), it) for it in self.folder.glob("*.safetensors"))
        return dict(sorted((int(name[1]), path) for name, path in names if name))

    def keep(self, model: "Model", data: bytes) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"round-{round_of(model):04d}.safetensors", data)
        for path in list(self.paths().values())[: -self._limit]:
            path.unlink()

    def choose(self, round: int, withdrawn: Withdrawn) -> None:
        """The caller keeps withdrawals from being written meanwhile."""
        if not (path := (paths := self.paths()).get(round)):
            listed = ", ".join(map(str, paths)) or "none"
            raise InputError(f"--round {round}: the server keeps no model of that round. It has: {listed}.")
        data = path.read_bytes()
        if any(withdrawn.covers(*each) for each in opened(data, path).releases):
            raise InputError(f"--round {round}: that model saw a withdrawn release. Choose an earlier one.")
        write_atomically(self.chosen, data)

    def served(self) -> bytes | None:
        try:
            return self.chosen.read_bytes()
        except FileNotFoundError:
            return None

    def purge(self, library: "Library", warn: Callable[[str], None]) -> None:
        """Leaves only the models that can be shown to rest on releases which the library still holds."""
        remove_partial_files(self.folder)
        for path in self.folder.glob("*.safetensors"):
            with suppress(InputError):
                if dpvger.load_model(path).releases.items() <= library.replay.releases.items():
                    continue
            path.unlink(missing_ok=True)
            sync_folder(self.folder)
            if path == self.chosen:
                warn("The chosen model saw a withdrawn release, and is deleted. The sites get the newest.")


def opened(data: bytes, path: Path) -> "Model":
    from dpvger.models.model import parse_model

    return parse_model(data, str(path))


def round_of(model: "Model") -> int:
    return max(round for _, round in model.releases)


class Trainer:
    """`model` is the newest, or None while the library is empty. `data` holds the one for the sites."""

    def __init__(
        self,
        folder: Path,
        settings: ClassifierSettings,
        seed: int,
        device: "torch.device",
        warn: Callable[[str], None],
        half_life: float | None = None,
        history: History | None = None,
    ) -> None:
        self._warn, self._half_life, self._history = warn, half_life, history
        self._path, self._settings, self._seed, self._device = folder / MODEL_FILE, settings, seed, device
        self.model: Model | None = None
        self.data = self._newest = self._kept = b""
        self._purged = Withdrawn()
        if self._path.exists():
            try:
                self.model = dpvger.load_model(self._path, str(device))
                self.data = self._newest = self._path.read_bytes()
            except InputError as error:
                warn(f"{error} A new model is trained from the releases.")

    def update(self, library: "Library") -> None:
        history = self._history
        if history and library.withdrawn != self._purged:
            history.purge(library, self._warn)
            self._purged = library.withdrawn
        self._train(library)
        if history and self.model and self._newest != self._kept:
            history.keep(self.model, self._newest)
            self._kept = self._newest
        chosen = history.served() if history else None
        if history and chosen and chosen != self.data:
            opened(chosen, history.chosen)  # Else the sites would be blamed for refusing it.
        self.data = chosen or self._newest

    def _train(self, library: "Library") -> None:
        """Trains afresh, never from the last model, so that a withdrawn release leaves no trace."""
        from dpvger.learning.training import train_model, usual_log_odds
        from dpvger.measure.job import held_model

        replay, model = library.replay, self.model
        wanted = replay.releases, replay.study, self._half_life
        if not replay.labels:
            self._path.unlink(missing_ok=True)
            self.model, self._newest = None, b""
        elif not model or (model.releases, model.study, model.half_life) != wanted:
            with working(f"Training the classifier by replay (releases: {len(replay.releases)})"):
                replay = library.favouring_recent(self._half_life)
                model = train_model(replay, self._settings, self._seed, self._device)
                if library.evaluation:
                    model = replace(model, log_odds=usual_log_odds(model, replay))
            data = model.to_bytes()
            if model.log_odds and not held_model(data, model.study):
                self._warn("The model is too large for sites to score. Make `classifier.hidden` smaller.")
            write_atomically(self._path, data)
            self.model, self._newest = model, data
