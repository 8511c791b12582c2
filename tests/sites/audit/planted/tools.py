"""Ways to plant a bug in the real code, with pytest's `monkeypatch`."""

import itertools
import os
import sys
from functools import partial

from dpvger.measure.kinds import fit_of, kind_of
from dpvger.measure.settings import GENERATORS
from dpvger.privacy.curator import Curator


def wrap(patch, owner, name, wrapper):
    """Calls to `owner.name` go to `wrapper`, with the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def wrap_everywhere(patch, home, name, wrapper):
    """Also in each module that imported the function by name."""
    for kind in GENERATORS:
        kind_of(kind)
    original = getattr(home, name)
    for title, module in list(sys.modules.items()):
        if title.startswith(("dpvger.", "sites.")) and vars(module).get(name) is original:
            wrap(patch, module, name, wrapper)


def wrap_fits(patch, wrapper):
    for kind in GENERATORS:
        wrap(patch, sys.modules[fit_of(kind).__module__], "fit", wrapper)


class Middleman:
    """Stands between a fit and its Curator, for bugs in how a fit uses it."""

    def __init__(self, curator):
        self.curator, self.measure = curator, partial(Curator.measure, self)

    def __getattr__(self, name):
        return getattr(self.curator, name)

    @classmethod
    def plant(cls, patch):
        wrap_fits(patch, lambda fit, vectors, task, curator: fit(vectors, task, cls(curator)))


def repeating_keys(patch):
    """Keys come from a counter, so every process draws the same ones."""
    numbers = itertools.count()
    patch.setattr(os, "urandom", lambda size: next(numbers).to_bytes(size))
