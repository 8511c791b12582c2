"""Privacy bugs, each planted in the real code by a function of pytest's `monkeypatch`."""

# ruff: noqa: F403
from tests.dpvger.audit.planted.account import *
from tests.dpvger.audit.planted.mechanisms import *
from tests.dpvger.audit.planted.noise import *
from tests.dpvger.audit.planted.patients import *
from tests.dpvger.audit.planted.sizes import *
from tests.dpvger.audit.planted.tools import *
