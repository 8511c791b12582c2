"""A site's real process, on a clock that it reads from a file: rig_site SITE.yaml CLOCK.json [TAP]

With TAP, the body of every request that it sends is appended to that file, before encryption.
"""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dpvger.base import stopping
from sites.service.client_process import run_site
from sites.service.config import load_config
from sites.service.link import Fleet
from sites.service.watermarks import Clock


class Dial:
    """Both readings come from one look at the file: `wall` is always asked first."""

    def __init__(self, path):
        self._path = path
        self.wall()

    def wall(self):
        self._shown = json.loads(self._path.read_bytes())
        return self._shown["wall"]

    def steady(self):
        return self._shown["steady"]


def tap_into(path):
    send = Fleet._send

    def tapped(self, context):
        with suppress(OSError), path.open("ab") as file:
            file.write(context.request.content)
        return send(self, context)

    Fleet._send = tapped


if __name__ == "__main__":
    site, clock, *tap = map(Path, sys.argv[1:])
    if tap:
        tap_into(*tap)
    dial = Dial(clock)
    stopping.listen()
    with suppress(KeyboardInterrupt):
        run_site(replace(load_config(site), clock=Clock(dial.wall, dial.steady)))
