"""The plug-ins of examples/, really installed into a folder of their own."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from dpvger.base import plugins
from tests.support.commands import ROOT, line

MODULES = ("dpvger_thumbnail", "dpvger_spheres")


def install(folder):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    examples = [ROOT / "examples/encoder", ROOT / "examples/generator"]
    subprocess.run(line("pip", "install", "--quiet", *offline, "--target", folder, *examples), check=True)
    return folder


def forget():
    """As in a new process: nothing from outside is allowed or imported."""
    plugins._loaded.clear()
    for name in MODULES:
        sys.modules.pop(name, None)


def imported():
    return [name for name in MODULES if name in sys.modules]


@contextmanager
def on_path(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        try:
            yield folder
        finally:
            forget()
