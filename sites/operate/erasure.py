"""Removes records before their time: one patient's on request, or a whole export that was a mistake."""

from dataclasses import dataclass

from dpvger.base.disk import remove_partial_files, sync_folder
from dpvger.errors import InputError
from sites.core.ledger import Fate, Ledger
from sites.core.site import check_id_rule
from sites.core.store import RecordFile, Store, without
from sites.operate.officer import as_begun, open_ledger, resumptions
from sites.service.config import SiteConfig
from sites.service.inbox import INBOX, REJECTED, rejected_in
from sites.service.watermarks import Clock, Watermarks


@dataclass(frozen=True)
class Erasure:
    """`released` has the fate of each batch that used the id, by round. Round 0 is an earlier study.

    The ledger may have `forgotten` others.

    `unsearched` holds the places, in the site's folder, that may still hold the id's records.
    """

    records: int
    released: dict[int, Fate | None]
    unsearched: tuple[str, ...] = ()
    forgotten: bool = False
    repeated: bool = False


def erase(config: SiteConfig, identifier: str, clock: Clock) -> Erasure:
    """Removes an id's stored records, and keeps its hash so that no later export brings them back.

    Of the study it needs only the way that ids are read, so any other change to that hides no record.
    """
    spellings, store = _spellings(config, identifier), Store(config.folder)
    with open_ledger(config) as ledger:
        check_id_rule(ledger, config.study)
        round, hashes = _round(config, ledger, clock), ledger.hashed(spellings)
        repeated = ledger.erased() >= set(hashes)
        ledger.bar(hashes)
        remove_partial_files(store.folder)
        erased, unread = 0, [path for _, path in rejected_in(config.folder / REJECTED)]
        for record_file in store.record_files():
            try:
                digest = store.digest_of(record_file)
                records = store.read(record_file, digest, ledger.key_mark)
            except (InputError, OSError):
                unread += [record_file.path] if record_file.path.exists() else []
                continue
            if count := len(records) - len(rest := without(records, set(hashes))):
                store.rewrite(record_file, rest, digest, ledger.key_mark)
                ledger.note_erasure(record_file.delivery, round, count)
                erased += count
        unsearched = sorted(str(path.relative_to(config.folder)) for path in unread)
        unsearched += [f"{INBOX}/"] if any((config.folder / INBOX).glob("*")) else []
        if unsearched:
            ledger.log("erased", round, 0, f"on request; NOT SEARCHED: {', '.join(unsearched)}")
        elif not erased:
            ledger.log("erased", round, 0, "on request")
        fates = ledger.fates()
        released = {round: fates.get(round) for round in sorted(ledger.used_among(hashes).values())}
        forgotten = bool(ledger.fact("halted") or ledger.fact("resumed") or resumptions(config.folder))
        return Erasure(erased, released, tuple(unsearched), forgotten, repeated)


def _spellings(config: SiteConfig, identifier: str) -> set[str]:
    from dpvger.data.cells import ROUNDED_ID, read_ids
    from dpvger.data.images.folders import id_of_file
    from dpvger.studies.spelling import id_key

    schema = config.study.data
    texts = [identifier, id_of_file(identifier.strip(), schema)]
    spellings = {*read_ids(texts, schema).tolist(), id_key(identifier) or ""}
    if not (spellings := spellings - {"", ROUNDED_ID}):
        raise InputError("The id is empty or unusable. Give it as the exports spell it.")
    return spellings


def unreleased(config: SiteConfig, ledger: Ledger) -> dict[str, RecordFile]:
    """The exports that a release may yet use, by name, oldest first."""
    closed = max(ledger.closed_round(), ledger.fact("lacks") or 0)
    found = Store(config.folder).record_files()
    return {each.name: each for each in found if each.round > closed}


def take_back(config: SiteConfig, export: str, clock: Clock) -> int:
    """Deletes an export's records, and returns their number. A running fit starts again without them."""
    name = export.strip().lower()
    with open_ledger(config) as ledger:
        if name not in (waiting := unreleased(config, ledger)):
            raise InputError(
                f"{config.folder}: no export {export!r:.40} waits for a release; one that was released can "
                f"only be withdrawn, at the server. Those that wait: {', '.join(waiting) or 'none'}."
            )
        # The file goes first: the client would take one that the ledger lacks for a new arrival.
        waiting[name].path.unlink(missing_ok=True)
        sync_folder(waiting[name].path.parent)
        round = _round(config, ledger, clock)
        return ledger.note_taking_back(waiting[name].delivery, round, name)


def _round(config: SiteConfig, ledger: Ledger, clock: Clock) -> int:
    return as_begun(config, ledger).calendar.moment(Watermarks(config.folder, clock).now()).ended + 1
