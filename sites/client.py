"""`dpvger site run SITE.yaml`, also run as `python -m sites.client`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError


def run(site: Annotated[Path, typer.Argument(metavar="SITE.yaml", help="The site's own file.")]) -> None:
    """Runs a site until it is stopped: takes in the inbox, releases, deletes, and keeps the latest model."""
    from sites.operate.status import exporting
    from sites.service.client_process import run_site
    from sites.service.config import load_config
    from sites.service.expiry import delete_only, schedule_in_ledger

    with suppress(KeyboardInterrupt), exporting(site):
        try:
            run_site(load_config(site))
        except InputError as error:
            if not (schedule := schedule_in_ledger(site)):
                raise
            delete_only(schedule, error)


if __name__ == "__main__":
    console.run(run)
