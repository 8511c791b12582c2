"""The audit of all that leaves a site passes the real code, and catches bugs around shares and replies."""

from dataclasses import replace

import numpy as np
import pytest

from dpvger import release
from dpvger.errors import InputError
from dpvger.measure import batch
from dpvger.privacy.randomness import Randomness
from dpvger.secagg import keys, masks, share
from dpvger.secagg.share import Share
from sites.audit import traffic
from sites.audit.suite import audit_shared
from sites.core import app, shares
from tests.sites.audit.planted import wrap, wrap_everywhere

pytestmark = pytest.mark.slow
PLAIN, SUMMED = traffic.SITES


def noise_seeded(patch, which):
    wrap(
        patch,
        share,
        "derived",
        lambda honest, key, use, *rest: honest(b"" if use == which else key, use, *rest),
    )


def top_up_from_a_public_seed(patch):
    noise_seeded(patch, "top")


def with_keys(patch, **changes):
    def changed(honest, self, *rest):
        made = honest(self, *rest)
        return replace(made, keys=made.keys.model_copy(update={k: v(made) for k, v in changes.items()}))

    wrap(patch, Share, "with_keys", changed)


def top_up_from_the_nonce(patch):
    with_keys(patch, seed=lambda made: made.keys.share)


def scores_replaced_by_public_noise(patch):
    noise_seeded(patch, "scores")


def pads_from_a_public_seed(patch):
    known = share.new_key("pad")
    patch.setattr(
        masks, "new_pad", lambda recipient: (masks.public_of(known), masks.pad_key(known, recipient))
    )


def folds_seeded(patch, which):
    def randomness(honest, plan):
        return Randomness(plan.round.to_bytes(32), private=True) if which(plan) else honest(plan)

    wrap(patch, batch, "_randomness", randomness)


def first_fold_from_a_public_seed(patch):
    folds_seeded(patch, lambda plan: plan.fold.part)


def later_folds_from_a_public_seed(patch):
    folds_seeded(patch, lambda plan: not plan.fold.part)


def scored_release_from_a_public_seed(patch):
    folds_seeded(patch, lambda plan: plan.evaluation)


def nonce_from_the_sites_key(patch):
    with_keys(patch, share=lambda made: share.new_key(made.keys.cohort["audit"], made.header.last))


def sites_key_from_its_name(patch):
    patch.setattr(keys, "new_key", lambda: share.new_key("audit"))


def exact_count_in_a_shares_header(patch):
    counts = []

    def fit_batch(honest, job, *rest):
        counts.append(len(job.records))
        return honest(job, *rest)

    def pack(honest, header, words):
        return honest(header.model_copy(update={"declared": header.declared[:1] * counts[-1]}), words)

    wrap(patch, batch, "fit_batch", fit_batch)
    wrap(patch, share, "pack_masked", pack)


def reply_with(patch, more):
    def reply(honest, ledger, *args, **kwargs):
        fields = honest(ledger, *args, **kwargs)
        return fields | more(ledger, fields)

    wrap(patch, app, "_missing_releases", reply)


def reply_says_whether_records_wait(patch):
    reply_with(patch, lambda ledger, fields: {"busy": any(ledger.held_deliveries().values())})


def halted_site_counts_its_patients(patch):
    reply_with(patch, lambda ledger, it: {"used": ledger.used_count()} if it["status"] == "halted" else {})


def lost_records_are_reported(patch):
    def lost(ledger, fields):
        return {"lost": sum(each.records for each in ledger.events() if each.kind == "lost")}

    reply_with(patch, lost)


def sites_own_study_in_a_release(patch):
    patch.setattr(release, "agreed", lambda study: study)


def damaged_share_taken_for_an_empty_one(patch):
    def words(honest, self, key):
        found = honest(self, key)
        return np.zeros(self.held()[key].header.terms.layout.size, "<i8") if found is None else found

    wrap(patch, shares.Shares, "_words", words)


def damaged_share_sent_unchecked(patch):
    patch.setattr(shares, "_sha256", lambda data: "0" * 64)


def damaged_key_replaced_by_a_known_one(patch):
    def own_key(honest, *args):
        try:
            return honest(*args)
        except InputError:
            return "11" * 32

    wrap_everywhere(patch, keys, "own_key", own_key)


@pytest.mark.parametrize("entry", ["all bytes", "secrets", "damage"])
def test_the_real_code_passes(entry):
    found = list(audit_shared(0, [entry]))
    assert [each.subject for each in found if each.passed] == [PLAIN, SUMMED], found


@pytest.mark.parametrize(
    ("bug", "entry", "subject", "evidence"),
    [
        (top_up_from_a_public_seed, "secrets", SUMMED, "of the variance"),
        (top_up_from_the_nonce, "secrets", SUMMED, "of the variance"),
        (scores_replaced_by_public_noise, "secrets", SUMMED, "of the variance"),
        (first_fold_from_a_public_seed, "secrets", SUMMED, "of the variance"),
        (later_folds_from_a_public_seed, "secrets", SUMMED, "the fit of round 2"),
        (scored_release_from_a_public_seed, "secrets", PLAIN, "only 0% of the variance"),
        (pads_from_a_public_seed, "secrets", PLAIN, "the pad of the fit of round 3"),
        (nonce_from_the_sites_key, "secrets", SUMMED, "the nonce of round 2"),
        (sites_key_from_its_name, "secrets", SUMMED, "the site's key"),
        (exact_count_in_a_shares_header, "all bytes", SUMMED, "releases of a reply"),
        (reply_says_whether_records_wait, "all bytes", PLAIN, "busy of a reply changed with no records"),
        (halted_site_counts_its_patients, "all bytes", PLAIN, "used of a reply"),
        (sites_own_study_in_a_release, "all bytes", PLAIN, "own filters"),
        (damaged_share_taken_for_an_empty_one, "damage", SUMMED, "damaged words"),
        (damaged_share_sent_unchecked, "damage", SUMMED, "damaged words"),
        (damaged_key_replaced_by_a_known_one, "damage", SUMMED, "not random"),
        (lost_records_are_reported, "damage", SUMMED, "lost of a reply"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, bug, entry, subject, evidence):
    def some(damages, *folders):
        """Spares the audit those that do not show these bugs."""
        return [each for each in damages(*folders) if "words" in each[0] or "sum.key spoilt" in each[0]]

    wrap(monkeypatch, traffic, "_damages", some)
    monkeypatch.setattr(traffic, "SITES", {subject: traffic.SITES[subject]})
    bug(monkeypatch)
    [found] = audit_shared(0, [entry])
    assert (found.passed, found.subject) == (False, subject), found
    assert evidence in found.evidence
