"""Continual learning from differentially private generators.

The names in `__all__`, here and in `dpvger.plugin`, are the public API, which later releases keep working.
Everything else in `dpvger`, `sites` and `server` is internal. Names load on first use, so that commands
start without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpvger.api import encode, fit_release, replay, synthesize, train
    from dpvger.base.plugins import allow_plugins
    from dpvger.errors import InputError
    from dpvger.models.model import Forecast, Model, Prediction, load_model
    from dpvger.paper.learner import Learner, load_learner
    from dpvger.privacy.budget import Budget
    from dpvger.release import Release, load_release
    from dpvger.studies.study import Study

__version__ = "0.1.0"

_HOMES = {
    "api": ("encode", "fit_release", "replay", "synthesize", "train"),
    "base.plugins": ("allow_plugins",),
    "errors": ("InputError",),
    "models.model": ("Forecast", "Model", "Prediction", "load_model"),
    "paper.learner": ("Learner", "load_learner"),
    "privacy.budget": ("Budget",),
    "release": ("Release", "load_release"),
    "studies.study": ("Study",),
}

__all__ = [
    "Budget",
    "Forecast",
    "InputError",
    "Learner",
    "Model",
    "Prediction",
    "Release",
    "Study",
    "allow_plugins",
    "encode",
    "fit_release",
    "load_learner",
    "load_model",
    "load_release",
    "replay",
    "synthesize",
    "train",
]


if not TYPE_CHECKING:  # Else a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"dpvger.{home}"), name)
        raise AttributeError(f"module 'dpvger' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
