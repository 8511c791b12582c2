"""Three real sites and a server of a secure sum, in this process."""

import re

from server.core.exchange import Exchange
from server.operate.status import status
from server.service.config import load_config
from server.service.host import RealHost
from server.simulate.consortium import LocalGrid
from tests.support.rig import rows
from tests.support.ward import Ward

NAMES = ("north", "south", "west")
STUDY = "--name wards --start 2130-01-01 --label outcome --labels home,readmitted --patient patient"


def fingerprint(text):
    return re.search(r"fingerprint is (\S+)", text)[1]


def approve_all(dpvger):
    keys = " ".join(f"{name}/sum.pub" for name in NAMES)
    heard = fingerprint(dpvger(f"site approve north {keys}"))
    for name in NAMES:
        dpvger(f"site approve {name} {keys} --fingerprint", heard.upper().replace("-", " "))
    return heard


class Study:
    def __init__(self, folder, worker):
        self.wards = [Ward(folder / name, worker) for name in NAMES]
        self.config, self.warnings = load_config(folder / "hub"), []
        self.grid = LocalGrid({2 + index: ward.folder for index, ward in enumerate(self.wards)})

    def pass_rounds(self, *rounds):
        for round in rounds:
            for ward in self.wards:
                ward.pass_round(round, rows(range(100 * round, 100 * round + 50)))

    def turn(self, away=(), never=()):
        """Of a server that has just started."""
        self.library = RealHost(self.config).library
        self.exchange = Exchange(self.grid, self.library, lambda node: NAMES[node - 2], self.warnings.append)
        self.grid.offline = {2 + NAMES.index(name) for name in never}
        self.exchange.ask_for_releases()
        self.exchange.settle(0)
        self.library.name_rosters(NAMES)
        self.grid.offline |= {2 + NAMES.index(name) for name in away}
        while self.exchange.advance_sums():
            self.exchange.settle(0)

    def sums(self, which="sums"):
        return status(self.config)["aggregation"][which]


def codes(found):
    return {each["code"] for each in found["alert_details"]} - {"not-running"}
