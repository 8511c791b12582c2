"""`dpvger server run`, which is also `python -m server.serve`, and the commands that watch and steer it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dpvger.base import console
from dpvger.errors import InputError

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


def status(
    server: ServerYaml,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is any alert.")] = False,
) -> None:
    """Shows the alerts, and each site: when it last answered, whether it has the model, and its releases."""
    from server.operate.status import read_status
    from server.service.config import load_config

    found = read_status(load_config(server))
    if as_json:
        console.show(json.dumps(found.json(), indent=1))
    else:
        found.show()
    if check and found.alerts:
        raise typer.Exit(1)


def model(
    server: ServerYaml,
    round: Annotated[int | None, typer.Option(help="Serve this round's model from now on.")] = None,
    newest: Annotated[bool, typer.Option("--newest", help="Serve the newest model again.")] = False,
) -> None:
    """Gives the sites an earlier round's model, or the newest again. The status lists those that are kept."""
    from dpvger.base.disk import exclusive
    from dpvger.federation.setup import check_owner
    from server.core.index import Withdrawn
    from server.core.trainer import History
    from server.service.config import ADMIN_LOCK, load_config

    if newest == (round is not None):
        raise InputError("Give either --round or --newest.")
    config = load_config(server)
    check_owner(config.folder)
    history = History(config.folder, config.settings.keep_models)
    with exclusive(config.folder / ADMIN_LOCK, f"{config.folder}: another command is at work. Wait.", 60):
        if round is None:
            history.chosen.unlink(missing_ok=True)
        else:
            history.choose(round, Withdrawn.load(config.releases))
    which = "the newest model" if newest else f"the model of round {round}, until you choose --newest"
    console.show(f"The sites get {which}. The status shows which have it.")


if __name__ == "__main__":
    console.run(run)
