"""One hospital. Records arrive, wait, feed one release, and are deleted when retention ends."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from dpvger.base.disk import sync_folder
from dpvger.base.files import MODEL_FILE
from dpvger.base.settings import Name, Settings, problem_at
from dpvger.errors import InputError
from dpvger.federation.study_file import check_unchanged
from dpvger.measure.job import MAX_MODEL_BYTES, FitJob, HeldModel, Plan, held_model, probe_in
from dpvger.measure.settings import GaussianSettings, GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.release import MAX_ROUND, parse_release
from dpvger.secagg.keys import KEY_FILE
from dpvger.secagg.masks import noise_part, public_of
from dpvger.secagg.messages import Fold
from dpvger.secagg.share import MOST_STORED
from dpvger.studies.calendar import Aggregation, Moment, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import Records, joined
from dpvger.studies.study import Study
from sites.core.ids import ERASED_FILE
from sites.core.ledger import SHARES_FILE, Ledger
from sites.core.shares import Shares
from sites.core.store import DISK, Disk, RecordFile, Store, as_ids, without


class Keeping(Settings):
    """`retention` is in rounds, counting the one in which a record arrives.

    Without `release_every`, each round is a batch, and batches may gather in a share. `aggregation: plain`
    refuses shares, and so keeps a site out of the study's secure sum.
    `evaluation: false` refuses the study's private scores.
    """

    name: Name
    retention: int = Field(default=1, ge=1)
    release_every: int | None = Field(default=None, ge=1)
    aggregation: Literal["plain"] | None = None
    evaluation: bool = Field(default=True, exclude_if=bool)

    @model_validator(mode="after")
    def _releases_before_expiry(self) -> Self:
        if self.batch_rounds > self.retention:
            raise problem_at(
                "release_every",
                f"{self.name} releases every {self.release_every} rounds but keeps records for "
                f"{self.retention}. Raise retention or release sooner.",
            )
        return self

    @property
    def batch_rounds(self) -> int:
        return self.release_every or 1

    def last_round(self, arrival: int) -> int:
        """The round at whose end the records of the round of `arrival` are deleted."""
        return arrival + self.retention - 1

    def expired(self, now: Moment) -> int:
        """The newest round whose records are due for deletion."""
        return now.ended - self.last_round(0)


class Policy(Keeping):
    privacy: Budget
    generator: GeneratorSettings = GaussianSettings()

    @property
    def joins_sums(self) -> bool:
        """Whether the site takes part in the secure sum, if the study has one."""
        return self.generator.summable and self.aggregation is None

    @property
    def folds(self) -> bool:
        """Whether, in a study with no sum, its rounds gather in shares on the default schedule."""
        return self.joins_sums and self.release_every is None


Own = TypeVar("Own", bound=Policy)


class Fit(Protocol):
    """A fit that runs somewhere: in place, in a child process, or on another node."""

    def result(self) -> bytes | None:
        """The release, or None while it is still running. Never waits."""

    def cancel(self) -> None:
        """Destroys the work unseen."""


@dataclass(frozen=True)
class Setup:
    """`first_round` counts only for a new ledger. `reproducible` exists for simulations alone.

    A real site has a `calendar` among its terms, and may know that its folder was `used_before`.
    """

    study: Study
    policy: Policy
    timetable: Timetable
    first_round: int = 1
    public: Records | None = None
    seed: int = 0
    reproducible: bool = False
    calendar: dict[str, Any] = field(default_factory=dict)
    used_before: bool = False
    aggregation: Aggregation | None = None
    evaluation: Evaluation | None = None

    def terms(self) -> dict[str, Any]:
        return {**self.study.terms(), **self.calendar}

    def facts(self) -> dict[str, Any]:
        """Those of a new ledger."""
        own = {"site": self.policy.name, "first round": self.first_round, "growing": True}
        return own | {"study": self.terms(), "ids": id_rule(self.study)}

    @property
    def joins_sums(self) -> bool:
        return bool(self.aggregation and self.policy.joins_sums)

    @property
    def keeps_shares(self) -> bool:
        return self.joins_sums or (self.policy.folds and self.timetable.grows)

    def next_departure(self, round: int) -> int | None:
        """The round at whose end the records that arrive in `round` are due to leave, if the study lasts."""
        closes = self.timetable.next_release(round - 1, self.policy.release_every)
        every = self.aggregation.every if self.aggregation else None
        return closes and (self.timetable.next_due(closes, every) if self.keeps_shares else closes)


@dataclass(frozen=True)
class _Attempt:
    round: int
    record_files: list[RecordFile]
    erased: set[bytes]
    used: list[bytes]
    records: int
    left_out: dict[str, int]
    plan: Plan
    share: str | None  # The one that a fold extends.
    recipient: str  # The key that a fold's pad is sealed to.
    held: HeldModel | None
    fit: Fit


class Site:
    """The caller holds the folder exclusively."""

    def __init__(
        self, folder: Path, setup: Setup, start_fit: Callable[[FitJob], Fit], disk: Disk = DISK
    ) -> None:
        self.folder, self.setup, self._disk = folder, setup, disk
        self._start_fit = start_fit
        self._attempt: _Attempt | None = None
        self.store = disk.open(folder)
        facts = setup.facts()
        traces = [name for name in (MODEL_FILE, SHARES_FILE) if disk.has(folder / name)]
        if setup.used_before or self.store.record_files() or traces:
            facts["halted"] = "the folder was in use before, but its ledger is gone"
        self.shares: Shares | None = None
        large = setup.keeps_shares and not setup.study.data.columns  # A table's shares are small.
        self.ledger = Ledger(folder, facts, large, disk)
        try:
            check_identity(self.ledger, setup.policy.name, setup.study, setup.terms())
            self._adopt_terms()
            self.ledger.bar(())
            self.setup = setup = replace(setup, policy=as_begun(setup.policy, self.ledger))
            if (setup.keeps_shares or self.ledger.summing) and not self.ledger.fact("closed"):
                if bool(self.ledger.fact("alone")) == setup.joins_sums:
                    self.ledger.set_fact("alone", not setup.joins_sums)
                self.shares = Shares(self.ledger, setup.seed if setup.reproducible else None)
                self.shares.reconcile()
                self.shares.follow(setup.policy.evaluation)
        except BaseException:
            self.close()
            raise

    def _adopt_terms(self) -> None:
        """An ended study that is extended goes on from the current round, and skips those between."""
        ledger, known = self.ledger, self.ledger.fact("study")
        if known != self.setup.terms():
            with ledger.transaction():
                if (last := last_round(known)) is not None and ledger.closed_round() >= last:
                    ledger.set_fact("first round", max(self.setup.first_round, ledger.closed_round() + 1))
                ledger.set_fact("study", self.setup.terms())

    def close(self) -> None:
        self._abandon()
        self._close_shares()
        self.ledger.close()

    def _close_shares(self) -> None:
        if self.shares:
            self.shares.close()
            self.shares = None

    def destroy_secrets(self, round: int) -> None:
        """Closes the site for good. It may be repeated, and only `close` may follow."""
        self._abandon()
        self._close_shares()
        destroy_secrets(self.folder, self.ledger, round)

    def leave(self) -> None:
        leave(self.ledger, self.setup.policy)

    def deliver(self, name: str, records: Records, round: int, note: str = "") -> str:
        """Stores records that arrive in `round`, or in the first open one. Returns the delivery's id.

        A repeated `name` is ignored.
        """
        delivery = hashlib.sha256(name.encode()).hexdigest()[:32]
        if self.ledger.knows_delivery(delivery) or any(
            p.delivery == delivery for p in self.store.record_files()
        ):
            return delivery
        round = max(round, self.ledger.closed_round() + 1)
        if records.ids is not None:
            ids = records.ids.tolist()
            erased = self.ledger.hashed(self.ledger.erased_among(ids))
            records = without(replace(records, ids=as_ids(self.ledger.hashed(ids))), set(erased))
        self.store.write(round, delivery, records, self.setup.study.digest, self.ledger.key_mark)
        self.ledger.note_arrival(delivery, round, len(records), note)
        return delivery

    def advance(self, now: Moment) -> bool:
        """Deletes what is overdue, then commits what is due. False while a fit is still running.

        It never waits for a fit, so a stuck one cannot hold up deletion. Call it again and again.
        """
        self.store.expire(self.setup.policy.expired(now))
        if self.shares:
            self.shares.reconcile()
        while True:
            round = self.due(now.closed)
            record_files = self._waiting(round) if round else []
            basis, attempt = (round, record_files, self.ledger.erased()), self._attempt
            if attempt and (attempt.round, attempt.record_files, attempt.erased) != basis:
                self._abandon()
            self._reconcile(now)
            if round is None:
                self._send_shares(now)
                return True
            self._attempt = self._attempt or self._start(round, record_files)
            if not self._commit_if_done(self._attempt):
                return False

    def due(self, closed: int) -> int | None:
        """The round of the next release, if its intake is among those `closed`."""
        round = next_release(self.ledger, self.setup.timetable, self.setup.policy)
        return round if round and round <= closed else None

    def _send_shares(self, now: Moment) -> None:
        """By the calendar, whatever the shares hold."""
        if not self.shares or self.ledger.fact("halted"):
            return
        shares, summing = self.shares, self.setup.aggregation
        due = self.setup.timetable.latest_due(min(now.ended, now.closed), summing.every if summing else None)
        if summing and self.setup.joins_sums:
            shares.send_alone(lambda share: not share.header.terms.colluders)  # From before the sum began.
            shares.step(lambda member: (member.at_sum(due, shares.participants, summing.tolerated), None))
        elif self.setup.keeps_shares:
            shares.send_alone(lambda share: share.header.first <= due)
        else:  # One that is offered may be on a roster, where it keeps all of its noise.
            shares.send_alone(lambda share: not share.offered)

    def _as_fold(self, plan: Plan) -> tuple[Plan, str | None, str]:
        """With the share to extend, and the key for its pad: the server's, or until that is known the site's.

        A share has its part of the noise from its first fold on. A batch that can get no pad, or that is a
        plain site's whole period, is a plain release.
        """
        if not (self.shares and self.setup.keeps_shares):
            return plan, None, ""
        member, summing, closed = self.shares.member(), self.setup.aggregation, self.ledger.closed_round()
        try:
            recipient = member.seal or public_of(self.shares.own_key())
        except InputError:
            return plan, None, ""
        key = None
        if closed != self.setup.timetable.trained:  # A share either trains the model or validates it.
            key = self.shares.step(lambda member: member.extending(closed, plan.budget, plan.labels))
        if key:
            fold = Fold(part=0, layout=member.shares[key].header.terms.layout)
        elif not summing and self.setup.next_departure(plan.round) == plan.round:
            return plan, None, ""
        else:
            # A damaged file of keys must not cost the batch. Offering the share reports it.
            part = MOST_STORED
            with suppress(InputError):
                if summing:
                    sites = len(self.shares.participants().approved)
                    part = min(part, noise_part(sites, summing.colluders, summing.tolerated(sites)))
            fold = Fold(part=part, hints=member.clipping)
        return plan.model_copy(update={"fold": fold}), key, recipient

    def _probe(self) -> tuple[float, ...]:
        """A table's score is of all labels, and a share may go on. So it waits until all rounds have all."""
        study, rounds = self.setup.study, self.setup.timetable.labels[self.ledger.closed_round() :]
        whole = all(each is None or set(each) >= set(study.labels) for each in rounds)
        if study.encoder.pooled or (study.data.columns and whole):
            with suppress(OSError):
                return probe_in(self._disk.read(self.folder / MODEL_FILE, MAX_MODEL_BYTES + 1), study)
        return ()

    def _held_model(self, share: str | None) -> HeldModel | None:
        """The model to score. A batch is new to it, as no release has used these records."""
        if not (self.setup.evaluation and self.setup.policy.evaluation):
            return None
        if share and self.shares:
            return self.shares.model_of(share)
        with suppress(OSError):
            return held_model(
                self._disk.read(self.folder / MODEL_FILE, MAX_MODEL_BYTES + 1), self.setup.study
            )
        return None

    def _waiting(self, round: int) -> list[RecordFile]:
        closed = self.ledger.closed_round()
        return [
            record_file for record_file in self.store.record_files() if closed < record_file.round <= round
        ]

    def _reconcile(self, now: Moment) -> None:
        """Brings the log up to date with the store, which a crash can leave one step ahead."""
        held = self.ledger.held_deliveries()
        present = {record_file.delivery: record_file for record_file in self.store.record_files()}
        for delivery in sorted(present.keys() - held.keys()):
            self.ledger.note_arrival(delivery, present[delivery].round, len(self.read([present[delivery]])))
        self.ledger.note_deletions(present, now.ended)

    def read(self, record_files: list[RecordFile]) -> Records:
        parts = []
        for record_file in record_files:
            try:
                parts.append(self.store.read(record_file, self.setup.study.digest, self.ledger.key_mark))
            except InputError:
                self.ledger.log(
                    "unreadable", record_file.round, 0, "a stored delivery is damaged and is left out"
                )
        return joined(self.setup.study.data, parts)

    def _start(self, round: int, record_files: list[RecordFile]) -> _Attempt:
        """What the server has sent is read before the records: else it would tell how long they took."""
        setup = self.setup
        labels = setup.timetable.declared(self.ledger.closed_round() + 1, round, setup.study.labels)
        plan = Plan(
            study=setup.study,
            site=setup.policy.name,
            round=round,
            labels=labels,
            budget=setup.policy.privacy,
            generator=setup.policy.generator,
            seed=setup.seed,
            reproducible=setup.reproducible,
            # Sites that refuse scores must agree with the others on whether a new share has room for them.
            evaluation=setup.evaluation if self._disk.has(self.folder / MODEL_FILE) else None,
            probe=self._probe(),
        )
        plan, share, recipient = self._as_fold(plan)
        held = self._held_model(share) if share or plan.evaluation else None
        waiting = self.read(record_files)
        fresh = self._fresh(waiting.first_per_id())
        # A row of another label reaches no generator, so its id stays free for a later round.
        records = fresh.take(np.isin(fresh.labels, [setup.study.labels.index(label) for label in labels]))
        used = [] if records.ids is None else records.ids.tolist()
        fit = self._start_fit(FitJob(plan, records, setup.public, held))
        left_out = {
            "of ids that an earlier record has": len(waiting) - len(fresh),
            "of labels not in this round": len(fresh) - len(records),
        }
        erased = self.ledger.erased()
        return _Attempt(
            round, record_files, erased, used, len(records), left_out, plan, share, recipient, held, fit
        )

    def _fresh(self, records: Records) -> Records:
        """Leaves out every id that an earlier release used, or that was erased."""
        if records.ids is None:
            return records
        return without(records, {*self.ledger.used_among(records.ids.tolist()), *self.ledger.erased()})

    def _commit_if_done(self, attempt: _Attempt) -> bool:
        try:
            data = attempt.fit.result()
            if data is None:
                return False
            if attempt.plan.fold and self.shares:
                colluders = self.setup.aggregation.colluders if self.setup.aggregation else 0
                batch = (data, attempt.used, attempt.records, attempt.held)
                self.shares.fold(attempt.share, attempt.plan, colluders, attempt.recipient, *batch)
            else:
                self.ledger.commit(parse_release(data, "the new release"), attempt.used, attempt.records)
            for cause, count in attempt.left_out.items():
                if count:
                    self.ledger.log("left out", attempt.round, count, cause)
        except BaseException:
            self._abandon()
            raise
        self._attempt = None
        return True

    def _abandon(self) -> None:
        if self._attempt:
            attempt, self._attempt = self._attempt, None
            attempt.fit.cancel()


def as_begun(policy: Own, ledger: Ledger) -> Own:
    """A site that began by releasing every round keeps that calendar."""
    return (
        policy if ledger.fact("growing") else policy.model_copy(update={"release_every": policy.batch_rounds})
    )


def leave(ledger: Ledger, policy: Keeping) -> None:
    """Each share leaves as a plain release. The caller holds the folder."""
    if ledger.summing and not ledger.fact("closed"):
        with Shares(ledger) as shares:
            shares.follow(policy.evaluation)
            shares.send_alone(lambda share: True)


def next_release(ledger: Ledger, timetable: Timetable, policy: Policy) -> int | None:
    """None if the site is halted, or has handed its ids to another study."""
    stopped = ledger.fact("halted") or ledger.fact("heir")
    return None if stopped else timetable.next_release(ledger.closed_round(), policy.release_every)


def last_round(terms: dict[str, Any]) -> int | None:
    rounds = terms.get("rounds")
    return len(rounds) if isinstance(rounds, list) else rounds


def destroy_secrets(folder: Path, ledger: Ledger | None, round: int) -> None:
    """Removes all that could tell who was a patient: records, id hashes, shares and their keys."""
    Store(folder).expire(MAX_ROUND)
    if ledger:
        ledger.note_deletions((), round)
        ledger.shut(round)
    for path in (*folder.glob(f"{SHARES_FILE}*"), folder / KEY_FILE, folder / ERASED_FILE):
        path.unlink(missing_ok=True)
    sync_folder(folder)


def check_identity(ledger: Ledger, name: str, study: Study, terms: dict[str, Any]) -> None:
    """Refuses a ledger that was begun by another site, or for another study."""
    if (owner := ledger.fact("site")) != name:
        raise InputError(f"{ledger.path}: belongs to the site {owner!r}. Use that name, or a new folder.")
    check_unchanged(ledger.fact("study"), terms, ledger.path)
    check_id_rule(ledger, study)


def check_id_rule(ledger: Ledger, study: Study) -> None:
    if ledger.fact("ids") != id_rule(study):
        raise InputError(
            f"{ledger.path}: was filled under another data.patient, data.id or data.id_pattern, so "
            "returning patients would pass for new ones. Restore those keys as they were."
        )


def id_rule(study: Study) -> list[str | None]:
    return [study.data.identifier, study.data.id_pattern]
