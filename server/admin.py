"""`dpvger server COMMAND`, also run as `python -m server.admin`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dpvger.base import console
from dpvger.base.console import show
from dpvger.errors import InputError
from server.serve import ServerYaml, run

if TYPE_CHECKING:
    from server.service.config import ServerConfig

SiteName = Annotated[str, typer.Argument(metavar="NAME", help="The site's name, as in its own file.")]
Hosts = Annotated[list[str], typer.Option("--host", help="A name or address that sites dial. Repeat it.")]
Yes = Annotated[bool, typer.Option("--yes", help="Go ahead.")]
Text = str | None


def _config(path: Path) -> "ServerConfig":
    from server.service.config import load_config

    return load_config(path)


def study(
    out: Annotated[Path, typer.Argument(metavar="FILE", help="The study file to write.")],
    start: Annotated[str, typer.Option(help="When round 1 begins, as in 2027-01-01. UTC unless it says.")],
    period: Annotated[str, typer.Option(help="The length of a round, from '10 seconds' to '3 months'.")],
    rounds: Annotated[int | None, typer.Option(min=1, help="How many.  [default: no end]")] = None,
    like: Annotated[Path | None, typer.Option(metavar="RUN_DIR", help="Start from a run's study.")] = None,
    name: Annotated[Text, typer.Option(help="The study's name.")] = None,
    labels: Annotated[Text, typer.Option(metavar="A,B,...", help="The labels.")] = None,
    positive: Annotated[
        Text,
        typer.Option(metavar="LABEL", help="The label that scores are about.  [default: the second of two]"),
    ] = None,
    label: Annotated[Text, typer.Option(metavar="COLUMN", help="The column that holds the label.")] = None,
    patient: Annotated[Text, typer.Option(metavar="COLUMN", help="Patients' ids, to protect those.")] = None,
    record: Annotated[Text, typer.Option("--id", metavar="COLUMN", help="Or else records' ids.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME=MIN:MAX|A,B", help="A table's column. Repeat it.")
    ] = None,
    image: Annotated[Text, typer.Option(metavar="HxW[x3]", help="The size of an image.")] = None,
    encoder: Annotated[Text, typer.Option(help="[default: curves, or gradients for images]")] = None,
    colluders: Annotated[
        int | None, typer.Option(help="Use a secure sum, safe if so many sites help the server.")
    ] = None,
    every: Annotated[
        int | None, typer.Option(help="Rounds to a secure sum.  [default: 1, 1, 2, 4, 8, 12...]")
    ] = None,
    losses: Annotated[
        int | None, typer.Option(help="Members that a sum may lose at no cost.  [default: 1 from six sites]")
    ] = None,
    evaluation_share: Annotated[
        float | None, typer.Option(help="Spend this share of each budget on private scores; 0.1 is common.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any other key, such as data.outcome. Repeat it."),
    ] = None,
) -> None:
    """Writes the study that all parties share. Everything in it is public."""
    from dpvger.base.yaml_file import apply_override
    from server.operate import new_server

    keys: dict[str, Any] = new_server.study_of_run(like) if like else {"data": {}}
    data = {
        "labels": labels and [each.strip() for each in labels.split(",")],
        "label": label,
        "patient": patient,
        "id": record,
        "columns": new_server.columns_of(column or ()),
        "image": image and new_server.image_of(image),
    }
    keys["data"] |= {key: value for key, value in data.items() if value}
    usual = keys.get("encoder") or ("gradients" if image else "curves")
    keys |= {"encoder": encoder or usual, "start": start, "period": period, "rounds": rounds}
    summing = {"colluders": colluders, "every": every, "losses": losses}
    if given := {key: it for key, it in summing.items() if it is not None}:
        keys["aggregation"] = {"kind": "secure", **keys.get("aggregation", {}), **given}
    if evaluation_share is not None:
        keys["evaluation"] = {**keys.get("evaluation", {}), "share": evaluation_share}
    keys |= {"positive": positive} if positive else {}
    for change in changes or ():
        apply_override(keys, change)
    made = new_server.create_study(out, {**keys, **({"name": name} if name else {})})
    show(f"Wrote {out}. Round 1 begins at {made.start.isoformat()}, and lasts {made.period}.")
    if made.outcome:
        show(f"Sensitivity and odds ratios will be about {made.outcome}. To change that, set `positive`.")


def init(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder, for all that the server holds.")],
    study: Annotated[Path, typer.Option(metavar="FILE", help="The study.yaml that all parties share.")],
    hosts: Hosts,
    port: Annotated[int, typer.Option(help="The one port that sites need.")] = 9092,
    validation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Public records to score on.")
    ] = None,
) -> None:
    """Sets up a server, with a certificate of its own."""
    from dpvger.federation.credentials import fingerprint
    from server.operate.new_server import create_server, write_invitation

    local = set(hosts) <= {"localhost", "127.0.0.1"}
    choices = {"listen": f"{'127.0.0.1' if local else '0.0.0.0'}:{port}"}
    if validation and not validation.exists():
        raise InputError(f"--validation {validation}: does not exist. Check the path.")
    choices |= {"validation": str(validation.absolute())} if validation else {}
    path = create_server(folder, study, hosts, choices)
    show(f"Wrote {path}. Send {write_invitation(_config(path), f'{hosts[0]}:{port}')} to each site.")
    show(f"The certificate's fingerprint is {fingerprint(folder / 'server.crt')}")


def invite(
    server: ServerYaml, address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="What sites dial.")]
) -> None:
    """Writes invitation.json afresh, with today's study and certificate, for a site that joins later."""
    from server.operate.new_server import write_invitation

    show(f"Send {write_invitation(_config(server), address)} to the site.")


def certificate(server: ServerYaml, hosts: Hosts) -> None:
    """Makes a new certificate and key, beside the old ones, which stay in use until you swap them."""
    from dpvger.federation import credentials
    from server.operate.new_server import check_hosts

    config = _config(server)
    check_hosts(hosts)
    public, private = (
        config.file(Path(f"{p}.new")) for p in (config.settings.certificate, config.settings.key)
    )
    if private.exists():
        raise InputError(f"{private}: exists, and sites may already trust it. Swap it in, or delete it.")
    credentials.write_certificate(public, private, hosts)
    show(f"Wrote {public} and {private}. The fingerprint is {credentials.fingerprint(public)}")
    show("Once each site has appended it to its certificate, drop .new from both, and restart the server.")


def admit(
    server: ServerYaml,
    keys: Annotated[
        list[Path],
        typer.Argument(metavar="NAME.keys.json...", help="The sites' files, or one NAME and its site.pub."),
    ],
    replace: Annotated[bool, typer.Option("--replace", help="Change the key of a known site.")] = False,
) -> None:
    """Lists sites' keys. A running server takes them up by itself."""
    from dpvger.federation.credentials import fingerprint
    from server.operate import upkeep

    config = _config(server)
    if len(keys) == 2 and not (keys[0].is_file() or keys[0].suffix == ".json"):
        upkeep.admit(config, str(keys[0]), keys[1], replace)
        sites: Iterable[str] = [str(keys[0])]
    else:
        sites = (upkeep.admit_keys(config, path, replace) for path in keys)
    for site in sites:
        show(f"Admitted {site}, whose key has the fingerprint {fingerprint(config.key_path(site))}")


def give_up(server: ServerYaml, yes: Yes = False) -> None:
    """Withdraws the secure sums that the server has lost, and whose shares the sites no longer keep."""
    from server.operate import upkeep

    config = _config(server)
    if not yes:
        raise InputError(
            "A newer backup of releases/ would bring those sums back. Add --yes to give them up."
        )
    gone = upkeep.give_up_gone(config)
    show(
        "\n".join(f"Withdrew the lost rounds of {site}: {rounds}" for site, rounds in gone.items())
        or "None is lost."
    )


def withdraw(
    server: ServerYaml,
    site: SiteName,
    rounds: Annotated[
        list[int] | None, typer.Option("--round", help="Drop only this round's release. Repeat it.")
    ] = None,
    yes: Yes = False,
    sums: Annotated[bool, typer.Option("--sums", help="Also the whole secure sums that hold them.")] = False,
) -> None:
    """Drops a site with all its releases, or single releases, and retrains the model without them.

    NAME may also be that of a secure sum, as the status shows it.
    """
    from server.core.trainer import History
    from server.operate import upkeep

    config = _config(server)
    if not yes:
        raise InputError("The server never takes a withdrawn release again. Add --yes to go ahead.")
    chosen = History(config.folder, config.settings.keep_models).chosen
    was_chosen, dropped = chosen.exists(), upkeep.withdraw(config, site, rounds or (), sums)
    console.say("Retraining. If you stop this command, the server still does it.")
    upkeep.retrain(config)
    show(f"Releases of {site} withdrawn: {len(dropped)}. The server's model is now made without them.")
    if was_chosen and not chosen.exists():
        show("The earlier model that you chose for the sites had seen them, and is deleted.")
    show("Each admitted site gets its model when it next connects; the status shows which have it.")


def status(
    server: ServerYaml,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is any alert.")] = False,
) -> None:
    """Shows the alerts, and each site: when it last answered, whether it has the model, and its releases."""
    from server.operate.status import read_status

    found = read_status(_config(server))
    if as_json:
        show(json.dumps(found.json(), indent=1))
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
    from server.operate import upkeep

    if newest == (round is not None):
        raise InputError("Give either --round or --newest.")
    upkeep.choose_model(_config(server), round)
    which = "the newest model" if newest else f"the model of round {round}, until you choose --newest"
    show(f"The sites get {which}. The status shows which have it.")


COMMANDS = (study, init, invite, certificate, admit, run, withdraw, give_up, model, status)

if __name__ == "__main__":
    console.run(*COMMANDS, about="Sets up, runs and looks after a server.")
