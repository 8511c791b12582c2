"""Continual learning from differentially private generators.

The names in `__all__` are the public API, which later releases keep working. Everything else in `dpvger`,
`sites` and `server` is internal. Names load on first use, so that commands start without PyTorch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Budget": "dpvger.privacy.budget",
    "InputError": "dpvger.errors",
    "Learner": "dpvger.paper.learner",
    "Model": "dpvger.learning.model",
    "Prediction": "dpvger.learning.model",
    "Release": "dpvger.release",
    "Study": "dpvger.studies.study",
    "fit_release": "dpvger.api",
    "load_learner": "dpvger.paper.learner",
    "load_model": "dpvger.learning.model",
    "load_release": "dpvger.release",
    "replay": "dpvger.api",
    "train": "dpvger.api",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dpvger' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
