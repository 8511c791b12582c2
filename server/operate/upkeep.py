"""What the server's operator can do to its folder, while the server runs or not."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from pydantic import TypeAdapter, ValidationError

from dpvger.base import stopping
from dpvger.base.disk import exclusive, is_held
from dpvger.base.settings import Name
from dpvger.errors import InputError, suggest
from dpvger.federation import credentials
from dpvger.federation.setup import KEYS_SUFFIX, SiteKeys, check_owner
from dpvger.release import Contribution, Release
from server.core.index import SUM_NAME, Index, Withdrawn
from server.core.trainer import History
from server.operate.status import status
from server.service.config import ADMIN_LOCK, LOCK, ServerConfig, State


@contextmanager
def _tombstones(config: ServerConfig) -> Iterator[Withdrawn]:
    check_owner(config.folder)
    config.releases.mkdir(exist_ok=True)
    with exclusive(config.folder / ADMIN_LOCK, f"{config.folder}: another command is at work. Wait.", 60):
        yield Withdrawn.load(config.releases)


def admit_keys(config: ServerConfig, path: Path, replace: bool = False) -> str:
    """Admits the site whose keys file this is, and returns its name."""
    keys = SiteKeys.load(path)
    if keys.study != config.study.name:
        raise InputError(
            f"{path}: is for the study {keys.study!r}. Send {keys.site} this study's invitation."
        )
    admit(config, keys.site, path, replace, credentials.parse_public_key(keys.signing.encode(), path))
    keys.save(config.key_path(keys.site).with_name(f"{keys.site}{KEYS_SUFFIX}"))
    return keys.site


def admit(
    config: ServerConfig,
    site: str,
    key_file: Path,
    replace: bool = False,
    key: EllipticCurvePublicKey | None = None,
) -> None:
    """`key` is that of `key_file`. A withdrawn site may come back, without its withdrawn releases."""
    try:
        TypeAdapter(Name).validate_python(site)
    except ValidationError as error:
        raise InputError(f"NAME: {error.errors()[0]['ctx']['error']}") from None
    if SUM_NAME.fullmatch(site):
        raise InputError(f"NAME: {site!r} has the form of a secure sum's name. Choose another name.")
    key, path = key or credentials.load_public_key(key_file), config.key_path(site)
    with _tombstones(config) as withdrawn:
        admitted = config.admitted(lambda warning: None)
        if (owner := admitted.get(credentials.on_the_wire(key))) not in (None, site):
            raise InputError(
                f"{key_file}: is already the key of {owner}. Each site makes its own. If that name was a "
                f"mistake, delete {config.key_path(str(owner))} and admit the site again."
            )
        if twin := next(
            (n for n in admitted.values() if n != site and n.casefold() == site.casefold()), None
        ):
            raise InputError(f"NAME: {site!r} differs from {twin!r} in case only. Choose another name.")
        if path.exists() and owner is None and not replace:
            raise InputError(f"{path}: {site} already has another key. Add --replace to change it.")
        path.parent.mkdir(exist_ok=True)
        credentials.write_public_key(path, key)
        if site in withdrawn.sites:
            others = tuple(each for each in withdrawn.sites if each != site)
            withdrawn.model_copy(update={"sites": others}).save(config.releases)


def withdraw(config: ServerConfig, site: str, rounds: Sequence[int], sums: bool = False) -> list[int]:
    """Writes the tombstones, of the whole site if `rounds` is empty. Returns the rounds that they cover.

    A share takes its whole sum with it, which `sums` must allow. `site` may also be the name of a sum.
    """
    with _tombstones(config) as withdrawn:
        index = Index(config.releases)
        members = {each.name: each.contributions for each in index.releases if each.header}
        members |= {name: each.contributions for name, each in index.pending.items()}
        if site not in (names := [*status(config)["sites"], *members]):
            remedy = suggest(site, names) if names else "No site is admitted yet."
            raise InputError(f"{config.folder}: knows no site {site!r}. {remedy}")
        releases = {name: dict(each) for name, each in withdrawn.releases.items()}
        found, lost = dict[int, str](), {site}
        if site not in members:
            shares = {name: each[site] for name, each in members.items() if site in each}
            folded = [own for each in _readable(index, site) if (own := each.header.share)]
            found = _releases(index, site, rounds, [*shares.values(), *folded])
            releases[site] = releases.get(site, {}) | found
            lost = {name for name, each in shares.items() if each.last in found}
            if lost and not sums:
                raise InputError(
                    f"{site} cannot be taken out of a secure sum. Whole sums would go, with the records of "
                    f"every member: {', '.join(sorted(lost))}. Add --sums to accept that."
                )
        gone = [each for name in lost for each in members[name].items()]
        for name, each in gone:
            releases.setdefault(name, {})[each.last] = each.sha256
        barred = {*withdrawn.sites, *lost, *([] if rounds else [site])}
        Withdrawn(sites=tuple(sorted(barred)), releases=releases).save(config.releases)
        if not rounds:
            config.key_path(site).unlink(missing_ok=True)
    return sorted(found or {each.last for _, each in gone})


def give_up_gone(config: ServerConfig) -> dict[str, list[int]]:
    """Withdraws the shares that neither the server nor their sites keep, and the sums that wait for them."""
    gone = {site: own["gone"] for site, own in State.load(config.folder).sites.items() if own.get("gone")}
    for name, each in Index(config.releases).pending.items():
        if any(each.roster.round in gone.get(site, ()) for site in each.missing):
            withdraw(config, name, ())
    with _tombstones(config) as withdrawn:
        releases = {
            site: dict.fromkeys(rounds, "") | withdrawn.releases.get(site, {})
            for site, rounds in gone.items()
        }
        withdrawn.model_copy(update={"releases": withdrawn.releases | releases}).save(config.releases)
    return gone


def _readable(index: Index, site: str) -> Iterator[Release]:
    for entry in index.releases:
        if entry.name == site:
            with suppress(InputError):
                yield index.shelf.release(entry.file)


def _releases(index: Index, site: str, rounds: Sequence[int], shares: list[Contribution]) -> dict[int, str]:
    """The SHA-256 of the site's releases and shares of those rounds, or of all. A damaged one has none."""
    known = index.withdrawn.releases.get(site, {}) | {each.last: each.sha256 for each in shares}
    held = {each.round: each.file for each in index.entries if each.name == site}
    wanted = {next((e.last for e in shares if e.first <= round <= e.last), round) for round in rounds}
    for round in wanted - held.keys() - known.keys():
        listed = ", ".join(map(str, sorted({*held, *(each.last for each in shares)}))) or "none"
        raise InputError(f"--round {round}: the server holds no such release of {site}. It has: {listed}.")
    for round in (wanted or held.keys()) - known.keys():
        known[round] = ""
        with suppress(InputError, KeyError):
            known[round] = index.shelf.release(held[round]).contributions[site].sha256
    return {round: known[round] for round in wanted or known}


def choose_model(config: ServerConfig, round: int | None) -> None:
    """For the sites: that round's, or the newest."""
    history = History(config.folder, config.settings.keep_models)
    with _tombstones(config) as withdrawn:
        if round is None:
            history.chosen.unlink(missing_ok=True)
        else:
            history.choose(round, withdrawn)


def retrain(config: ServerConfig) -> None:
    """Returns once the model and the results are free of all that is withdrawn. A running server does it."""
    while State.load(config.folder).withdrawn != Withdrawn.load(config.releases):
        if not is_held(config.folder / LOCK):
            from server.service.server_process import holding

            with holding(config) as host:
                host.catch_up()
        time.sleep(0.1)
        stopping.check()
