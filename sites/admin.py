"""`dpvger site COMMAND`, also run as `python -m sites.admin`."""

import json
import shlex
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpvger.base import console
from dpvger.base.console import PrevalenceOption, ReasonsOption, ThresholdOption, show
from dpvger.errors import Failure, InputError
from sites.client import run

if TYPE_CHECKING:
    from sites.service.config import SiteConfig

SiteYaml = Annotated[Path, typer.Argument(metavar="SITE.yaml", help="The site's own file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", help="Go ahead.")]


def config_of(path: Path) -> "SiteConfig":
    from sites.service.config import load_config

    return load_config(path)


def init(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder, for all that the site holds.")],
    name: Annotated[str, typer.Option(help="The site's name in the study.")],
    epsilon: Annotated[float, typer.Option(help="The budget's epsilon; 1 is common.")],
    delta: Annotated[float, typer.Option(help="The budget's delta; 1e-6 is common.")],
    invitation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The server's invitation.json.")
    ] = None,
    study: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of the invitation's study.")
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="In place of its address.")] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of its certificate.")
    ] = None,
    proxy: Annotated[
        str | None, typer.Option(metavar="URL", help="An HTTP proxy to connect through.")
    ] = None,
    retention: Annotated[int, typer.Option(help="Rounds to keep a record, with that of its arrival.")] = 1,
    release_every: Annotated[
        int | None, typer.Option(help="Rounds between two releases.  [default: 1, 1, 2, 4, 8, 12...]")
    ] = None,
    generator: Annotated[str, typer.Option(help="gaussian or dp-gan.")] = "gaussian",
    plain: Annotated[
        bool, typer.Option("--plain", help="Keep no share, and stay out of any secure sum.")
    ] = False,
    inherit: Annotated[
        Path | None,
        typer.Option(
            metavar="SITE.yaml", help="Skip the patients of this earlier study, which takes no more."
        ),
    ] = None,
) -> None:
    """Sets up a site. Its private keys are made here, and stay here."""
    from dpvger.federation.credentials import fingerprint
    from sites.operate import new_site
    from sites.operate.participants import joins

    earlier = config_of(inherit) if inherit else None
    with ExitStack() as stack:
        if invitation:
            given = stack.enter_context(new_site.unpacked(invitation))
            server, study, certificate = server or given[0], study or given[1], certificate or given[2]
        if not (server and study and certificate):
            raise InputError("--invitation: is missing. Ask the server's operator for invitation.json.")
        choices: dict[str, object] = {
            "name": name,
            "server": server,
            "privacy": {"epsilon": epsilon, "delta": delta},
        }
        keeping = {"retention": retention, "generator": generator}
        keeping |= {} if release_every is None else {"release_every": release_every}
        keeping |= ({"aggregation": "plain"} if plain else {}) | ({"proxy": proxy} if proxy else {})
        config = config_of(new_site.create_site(folder, study, certificate, choices | keeping, earlier))
    show(f"Wrote {config.path}. Send {new_site.write_keys(config)} to the server's operator.")
    show("Compare these with that operator's, by phone:")
    show(f"  the site's key            {fingerprint(folder / new_site.PUBLIC_KEY)}")
    show(f"  the server's certificate  {fingerprint(config.file(config.settings.certificate))}")
    if inherit:
        show(f"It skips the patients of {inherit}. Close that site once its releases are confirmed.")
    if config.setup(1).keeps_shares:
        show("The site will keep noisy totals of deleted records. `aggregation: plain` refuses that.")
    if joins(config):
        show("Once every site is admitted, run `dpvger site approve` during one call with them all.")


def cohort(site: SiteYaml) -> None:
    """Lists the sites that this one shares the secure sum with, and writes its own public keys."""
    from sites.operate.new_site import write_keys
    from sites.operate.participants import own_participants

    config = config_of(site)
    _show_participants(members := own_participants(config), members)
    show(f"This site's keys are in {write_keys(config)}.")


def approve(
    site: SiteYaml,
    keys: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SUM.pub]...", help="Keys to add.  [default: all that the server lists]"),
    ] = None,
    fingerprint: Annotated[str | None, typer.Option(help="The participants', as others read it out.")] = None,
) -> None:
    """Approves other sites for the secure sum. Each must be a real party: the site relies on its noise.

    It shows the participants, and asks for the fingerprint. Without one, it approves nothing.
    """
    from sites.operate import participants

    config = config_of(site)
    wanted = participants.with_keys(config, keys) if keys else participants.from_server(config)
    _show_participants(wanted, participants.own_participants(config))
    if fingerprint is None:
        show("Hear from each of these sites, not through the server's operator, that it sees the same.")
        if not sys.stdin.isatty():
            show("Nothing is approved yet. Give what they read out as --fingerprint.")
            return
        fingerprint = typer.prompt("The fingerprint that they read out")
    participants.approve(config, wanted, str(fingerprint))
    show("Approved. A running client takes it up by itself.")


def revoke(site: SiteYaml, name: Annotated[str, typer.Argument(help="The other site.")]) -> None:
    """Takes a site that has left, or whose key was stolen, off this site's list of participants."""
    from sites.operate import participants

    config = config_of(site)
    participants.revoke(config, name)
    _show_participants(members := participants.own_participants(config), members)


def _show_participants(members: dict[str, str], before: dict[str, str]) -> None:
    from dpvger.secagg.keys import fingerprint

    rows = [
        (site, key, "new" if site not in before else "CHANGED" if key != before[site] else "")
        for site, key in sorted(members.items())
    ]
    console.show_table(
        ["site", "key", ""], [*rows, *((it, "", "DROPPED") for it in before if it not in members)]
    )
    show(f"\nThe participants' fingerprint is {fingerprint(members)}")


def doctor(
    site: SiteYaml,
    sample: Annotated[
        Path | None, typer.Argument(metavar="[EXPORT]", help="A sample, left as it is.")
    ] = None,
) -> None:
    """Tries all that could fail later: disk, certificate, connection, study, encoder, export and fit.

    It spends no budget, sends nothing of the sample, and is safe while the client runs.
    """
    from sites.operate.doctor import FAILED, findings
    from sites.service.worker import Worker

    config, failed = config_of(site), []
    with closing(Worker(config.settings.generator.kind, config.settings.proxy)) as worker:
        for each in findings(config, worker, sample):
            show(f"{each.check:<12} {each.result:<10} {each.text}")
            failed += [each.check] * (each.result == FAILED)
    if failed:
        raise Failure(f"these checks failed: {', '.join(failed)}.")


def rotate_key(site: SiteYaml) -> None:
    """Replaces the key that the site signs with. Releases wait, if need be, until the server admits it."""
    from dpvger.federation.credentials import fingerprint
    from sites.operate import new_site

    config = config_of(site)
    show(f"Wrote a new key, whose fingerprint is {fingerprint(new_site.rotate_key(config))}")
    keys = new_site.write_keys(config)
    show(f"Send {keys} to the server's operator, who compares that by phone and runs:")
    show(f"  dpvger server admit SERVER.yaml {shlex.quote(keys.name)} --replace")


def status(
    site: SiteYaml,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is any alert.")] = False,
) -> None:
    """Shows the alerts, what is held, due, released and deleted, and the budget spent."""
    from sites.operate.status import status, status_lines

    found = status(config_of(site))
    show(json.dumps(found, indent=1) if as_json else "\n".join(status_lines(found)))
    if check and found["alerts"]:
        raise typer.Exit(1)


def acknowledge(
    site: SiteYaml, code: Annotated[str | None, typer.Argument(help="Only the alerts of this code.")] = None
) -> None:
    """Ends the alerts on lost records, rejected files and doubtful exports. The log keeps them."""
    from sites.operate.status import acknowledge

    alerts = acknowledge(config_of(site), code)
    show("\n".join(f"Acknowledged: {alert.text}" for alert in alerts) or "There is nothing to acknowledge.")


def take_back(
    site: SiteYaml, export: Annotated[str, typer.Argument(help="The export's name, as the status shows it.")]
) -> None:
    """Deletes an export that is not yet released, so that a corrected one can follow."""
    from sites.operate import maintenance

    records = maintenance.take_back(config_of(site), export)
    show(f"Took back {records} records. No release will use them, and their ids are as free as before.")


def log(site: SiteYaml, as_json: AsJson = False) -> None:
    """Shows the append-only log of arrivals, releases and deletions. It holds no patient's value."""
    from sites.core.ledger import Ledger

    with Ledger(config_of(site).folder) as ledger:
        events = [asdict(event) for event in ledger.events()]
    if as_json:
        show(json.dumps(events, indent=1))
    else:
        console.show_table(
            ["time", "event", "round", "records", "note", "subject"], [list(e.values()) for e in events]
        )


def erase(
    site: SiteYaml,
    identifier: Annotated[str, typer.Argument(metavar="ID", help="The id, or - to read it from the input.")],
) -> None:
    """Erases one patient's stored records, and skips that patient in every later export.

    It fails if anything that may hold the patient could not be searched.
    """
    from sites.core.ledger import Fate
    from sites.operate import maintenance

    config = config_of(site)
    done = maintenance.erase(config, sys.stdin.readline() if identifier == "-" else identifier)
    show(f"Stored records erased: {done.records}. Later exports will be taken in without this id.")
    for round, fate in done.released.items():
        if fate is None:
            show("An earlier study used this id. Erase it there too: this study has none of its records.")
        elif fate in (Fate.WITHDRAWN, Fate.LOST):
            show(f"One record of this id was in the batch of round {round}, which is {fate}.")
        else:
            show(
                f"One record of this id is in the release of round {round}. Only withdrawing that removes it."
            )
            if config.study.aggregation:
                show("In a secure sum, that means withdrawing the whole sum, once it is opened.")
    if done.forgotten:
        show("The ledger may have lost releases, so it cannot tell whether one of them used this id.")
    elif done.repeated:
        show("This id was given before.")
    elif not done.records and not done.released and not done.unsearched:
        show("NO MATCH: no stored or released record has this id. If one should, check its spelling.")
    if done.heir:
        raise Failure(
            f"The erasure is INCOMPLETE: the study in {done.heir} has taken over. Run this there too."
        )
    if done.unsearched:
        raise Failure(
            f"The erasure is INCOMPLETE. Not searched, in the site's folder: {', '.join(done.unsearched)}. "
            "Let the client take in the inbox, delete what remains in those places, and run this again."
        )


def predict(
    site: SiteYaml,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="Records, spelt like the exports.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Where to write.")],
    keep: Annotated[list[str] | None, typer.Option("--id", metavar="COLUMN", help="Copy it too.")] = None,
    threshold: ThresholdOption = None,
    reasons: ReasonsOption = 0,
    prevalence: PrevalenceOption = None,
    own_prevalence: Annotated[
        bool, typer.Option("--own-prevalence", help="Follow the prevalence in this site's plain releases.")
    ] = False,
    at: console.AtOption = None,
) -> None:
    """Predicts with the latest model: a row per input row. The file that it writes is yours to delete."""
    from dpvger.learning.predictions import following, with_threshold, write_predictions
    from sites.operate import maintenance

    config = config_of(site)
    model = with_threshold(maintenance.own_model(config), threshold)
    site_name = config.settings.name if own_prevalence else None
    model = following(
        model, prevalence, site_name, maintenance.plain_receipts(config) if own_prevalence else ()
    )
    rows, notes = write_predictions(model, source, out, keep or (), reasons, at)
    for note in notes:
        console.say(note)
    show(f"Wrote {out} (rows: {rows}).")


def score(
    site: SiteYaml,
    source: Annotated[
        Path | None, typer.Argument(metavar="[INPUT]", help="Labelled records.  [default: those held]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Scores the latest model on labelled records. The scores are exact, and stay here."""
    from dpvger.data.notes import notes_on
    from dpvger.data.reading import read_records
    from dpvger.models.outcome_scores import outcome_scores
    from dpvger.models.scores import scores
    from sites.operate import maintenance

    config = config_of(site)
    model = maintenance.own_model(config)
    if source:
        records = (reading := read_records(source, config.study.without_ids(), "test")).records
        for note in notes_on(reading, str(source)):
            console.say(note)
        if not len(records):
            raise InputError(f"{source}: gives no usable record. Check it against the study.")
    elif not len(records := maintenance.held_records(config)):
        raise InputError(f"{config.folder}: holds no records just now. Add a labelled file to the command.")
    records = records.take(records.labels < len(model.study.labels))
    if (outcome := model.study.data.outcome) and records.outcomes is not None:
        found = outcome_scores(outcome, model.forecast(records.values).value, records.outcomes)
        names: list[str] = [
            it for it in ("c_index", "brier", "r2", "rmse", "calibration_slope") if it in found
        ]
    else:
        found = scores(model.predict_values(records.values), records.labels)
        names = ["accuracy", "balanced_accuracy", "auc", "ece"]
    if as_json:
        show(json.dumps(found, indent=1))
        return
    which = "records" if source else "held records"
    show(f"On {found['records']} {which}. These scores are not private: keep them at the site.")
    console.show_table(names, [["-" if found[name] is None else f"{found[name]:.3f}" for name in names]])


def backup(site: SiteYaml, out: Annotated[Path, typer.Argument(metavar="FILE", help="The copy.")]) -> None:
    """Copies the ledger, and no record. It is safe while the client runs."""
    from sites.operate import maintenance

    maintenance.back_up(config_of(site), out)
    show(f"Copied the ledger to {out}.")


def resume(site: SiteYaml, yes: Yes = False) -> None:
    """Lets a site release again after its ledger was lost or rolled back.

    Prefer restoring a ledger that holds every release. Without one, the site cannot know which patients the
    lost releases used: one who returns pays the budget again. Releases and records of closed rounds that
    have not left the site never will.
    """
    from sites.operate import maintenance

    config = config_of(site)
    if not yes:
        raise InputError("A patient of a lost release who returns would pay twice. Add --yes to accept that.")
    show(f"The site releases again from round {maintenance.resume(config)}.")


def close(
    site: SiteYaml,
    yes: Yes = False,
    abandon: Annotated[bool, typer.Option("--abandon", help="Even if the server lacks releases.")] = False,
) -> None:
    """Closes the site for good: sends its share, and deletes its records, inbox and id hashes."""
    from sites.operate import maintenance

    config = config_of(site)
    if not yes:
        raise InputError(
            f"{config.folder}: closing cannot be undone, and forgets who was used. For a second study, "
            "first run `dpvger site init --inherit`. Add --yes to go ahead."
        )
    if not abandon:
        maintenance.send_shares(config)
    if not abandon and (rounds := maintenance.undelivered(config)):
        raise InputError(
            f"{config.folder}: the server has not confirmed {len(rounds)} of its releases, the last of round "
            f"{rounds[-1]}. Let the client deliver them, which it cannot in a fitting window, and repeat "
            "this. With --abandon they never leave."
        )
    maintenance.close(config)
    show("The site is closed. Destroy the backups of its ledger too: they still hold the id hashes.")


COMMANDS = (
    *(init, cohort, approve, revoke, doctor, run, status),
    *(acknowledge, log, take_back, erase, predict, score, backup, rotate_key, resume, close),
)

if __name__ == "__main__":
    console.run(*COMMANDS, about="Sets up, runs and looks after a site.")
