"""What an operator does about the secure sum: hands out the site's key, and approves the other sites'."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dpvger.base.yaml_file import validated
from dpvger.errors import InputError, suggest
from dpvger.federation.monitoring import Alert
from dpvger.federation.setup import KEYS_SUFFIX
from dpvger.privacy.accounting import Spent, share_epsilon
from dpvger.release import MAX_MEMBERS
from dpvger.secagg.keys import (
    PARTICIPANTS_FILE,
    SumKey,
    approved,
    fingerprint,
    own_key,
    participants_of,
    read_key,
    save_approved,
    write_key,
)
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import ShareHeader
from dpvger.secagg.share import Participants
from sites.core.ledger import SHARES_FILE, Ledger
from sites.core.shares import Shares
from sites.operate.maintenance import alone
from sites.service.config import CLOSED, SiteAlert, SiteConfig

PUBLIC_FILE = "sum.pub"


def joins(config: SiteConfig) -> bool:
    return bool(config.study.aggregation) and config.settings.joins_sums


def own_participants(config: SiteConfig) -> Participants:
    """Makes the site's key on first use, and writes its public half."""
    folder, study, name = config.folder, config.study.name, config.settings.name
    if not joins(config) or (folder / CLOSED).exists():
        raise InputError(
            f"{config.path}: the site takes no part in a secure sum. That needs `aggregation` in the study, "
            "the generator gaussian, no `aggregation: plain` in this file, and a site that is not closed."
        )
    with alone(config):
        key = own_key(folder, study, name)
        write_key(folder / PUBLIC_FILE, SumKey(kind="public", study=study, site=name, key=public_of(key)))
        return participants_of(folder, name, key)


def with_keys(config: SiteConfig, paths: Sequence[Path]) -> Participants:
    """The participants as they would be with the keys of these files. A known site's key is replaced."""
    return _checked(config, own_participants(config), [(str(path), read_key(path)) for path in paths])


def from_server(config: SiteConfig) -> Participants:
    """The participants that the server's keys would give. Nothing vouches for them but the fingerprint."""
    from sites.service.link import greeting  # Flower is slow to load, and the status needs none of it.

    name, source, own = (
        config.settings.name,
        f"The keys at {config.settings.server}",
        own_participants(config),
    )
    given = greeting(config)[0].get("cohort")
    if not isinstance(given, dict) or name not in given:
        raise InputError(
            f"{source}: lack this site's for the secure sum. Run `dpvger site cohort`, and have the server's "
            f"operator admit {name}{KEYS_SUFFIX}."
        )
    common = {"kind": "public", "study": config.study.name}
    keys = [
        (source, validated(SumKey, {**common, "site": site, "key": key}, source))
        for site, key in given.items()
    ]
    return _checked(config, {name: own[name]}, keys)


def _checked(config: SiteConfig, members: Participants, keys: list[tuple[str, SumKey]]) -> Participants:
    given = {config.settings.name: members[config.settings.name]}
    for path, found in keys:
        if found.kind == "private":
            raise InputError(f"{path}: is a private key. Its site must delete it, and send a new sum.pub.")
        if found.study != config.study.name:
            raise InputError(f"{path}: is for the study {found.study!r}. Ask {found.site} for this study's.")
        if given.setdefault(found.site, found.key) != found.key:
            raise InputError(f"{path}: holds a second key for {found.site}. Find out who made it.")
        for site, key in members.items():
            if site != found.site and (key == found.key or site.casefold() == found.site.casefold()):
                raise InputError(f"{path}: has the key or the name of {site}. Each site needs its own.")
        members[found.site] = found.key
    if len(members) > MAX_MEMBERS:
        raise InputError(
            f"{config.folder / PARTICIPANTS_FILE}: can hold {MAX_MEMBERS:,} sites. Revoke some first."
        )
    return members


def approve(config: SiteConfig, members: Participants, heard: str) -> None:
    """`heard` is the fingerprint that the other sites read out."""
    if "".join(filter(str.isalnum, heard.lower())) != fingerprint(members).replace("-", ""):
        raise InputError(
            "The fingerprint is not that of these sites, so nothing was approved. If it is typed right, the "
            "sites hold different keys: compare them site by site."
        )
    _save(config, members)


def introduce(sites: Sequence[SiteConfig]) -> None:
    """Has sites that one person runs, as in a rehearsal, approve each other."""
    keys = {each.settings.name: own_participants(each)[each.settings.name] for each in sites}
    for each in sites:
        _save(each, keys)


def revoke(config: SiteConfig, site: str) -> None:
    others = {name: key for name, key in own_participants(config).items() if name != config.settings.name}
    if not others.pop(site, None):
        remedy = suggest(site, others) if others else "None is approved."
        raise InputError(f"{config.folder / PARTICIPANTS_FILE}: lists no other site {site!r}. {remedy}")
    _save(config, others)


def _save(config: SiteConfig, members: Participants) -> None:
    with alone(config):
        save_approved(config.folder, {k: v for k, v in members.items() if k != config.settings.name})


def status_of(config: SiteConfig, ledger: Ledger) -> dict[str, Any] | None:
    """For the status of a site that is in the sum, or ever was. `cohort` is None if its file is damaged."""
    if not ((summing := config.study.aggregation) and (joins(config) or ledger.summing)):
        return None
    try:
        size: int | None = 1 + len(approved(config.folder))
    except InputError:
        size = None
    losses = summing.tolerated(size or 1)
    return {**summing.model_dump(), "losses": losses, "cohort": size, "shares": shares_of(config, ledger)}


def shares_of(config: SiteConfig, ledger: Ledger) -> list[dict[str, Any]]:
    """Those on the site's disk, with or without a sum. Both epsilons are at the budget's delta.

    `epsilon` is for someone who reads a share once and can take off its pads. `epsilon_if_restored` is for
    the server, if the whole folder is restored once, and a patient is then used again.
    """
    if not (config.folder / SHARES_FILE).exists():
        return []
    with Shares(ledger) as shares:
        return [_on_disk(each.header) for each in shares.held().values()]


def _on_disk(header: ShareHeader) -> dict[str, Any]:
    spent = Spent(header.terms.layout.budget.epsilon, header.terms.layout.budget.delta)
    costs = {"epsilon": share_epsilon(spent, header.part), "epsilon_if_restored": share_epsilon(spent, 1 / 4)}
    return {"first": header.first, "last": header.last, "padded": bool(header.seals), **costs}


def alerts(config: SiteConfig, found: dict[str, Any] | None) -> Iterator[Alert]:
    if found and found["cohort"] is None:
        text = (
            f"{PARTICIPANTS_FILE} is damaged, so no share is offered; delete it and approve the sites again"
        )
        yield Alert(SiteAlert.COHORT_MISSING, text)
    elif found and found["cohort"] == 1 and joins(config):
        text = "no other site is approved, so this one adds all of the noise; see `dpvger site approve`"
        yield Alert(SiteAlert.COHORT_MISSING, text)


def rows(found: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    """The lines under the budget spent."""
    if found:
        others = "{colluders} other site".format(**found) + "s" * (found["colluders"] > 1)
        yield "", f"against the server and {others} together, if the rest add their noise: a secure sum"
        yield "Approved", f"sites in the sum, this one among them: {found['cohort'] or 'unknown'}"
        yield "", f"a sum may lose {found['losses']} of them and keep its least noise"


def share_rows(shares: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for share in shares:
        text = "of rounds {first} to {last}: epsilon {epsilon:.3g} for whoever reads it once".format(**share)
        yield "Share", text + " and has the key to its pads" * share["padded"]
        yield (
            "",
            "restoring this folder from a copy could cost epsilon {epsilon_if_restored:.3g}".format(**share),
        )
