"""Privacy bugs, each planted in the real code by a function of pytest's `monkeypatch`."""

# ruff: noqa: F403
from tests.sites.audit.planted.account import *
from tests.sites.audit.planted.mechanisms import *
from tests.sites.audit.planted.noise import *
from tests.sites.audit.planted.patients import *
from tests.sites.audit.planted.sizes import *
from tests.sites.audit.planted.tables import *
from tests.sites.audit.planted.tools import *
