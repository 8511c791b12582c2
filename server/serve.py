"""`dpvger server run SERVER.yaml`, also run as `python -m server.serve`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console

ServerYaml = Annotated[Path, typer.Argument(metavar="SERVER.yaml", help="The server's file.")]


def run(server: ServerYaml) -> None:
    """Runs the server until it is stopped: collects releases, trains the model and sends it to the sites."""
    from server.service.config import load_config

    with suppress(KeyboardInterrupt):
        config = load_config(server)

        from server.operate.status import serving_metrics
        from server.service.server_process import run_server

        with serving_metrics(config):
            run_server(config)


if __name__ == "__main__":
    console.run(run)
