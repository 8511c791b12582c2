"""The audit of the secure sum and of private scores passes the real code, and catches planted faults."""

import math
from dataclasses import replace

import numpy as np
import pytest

from dpvger.measure import batch, gaussian, histograms, job
from dpvger.privacy import accounting
from dpvger.secagg import masks, member, share
from dpvger.studies.evaluation import Evaluation
from sites.audit import lies, records, sums
from sites.audit.cases import all_cases, fold_cases
from sites.audit.suite import audit_case, audit_shared
from sites.core import app, ledger, shares, site
from tests.sites.audit.planted import repeating_keys, wrap, wrap_everywhere

pytestmark = pytest.mark.slow
PLAIN = all_cases()
CASES = {case.name: case for case in (*PLAIN, *fold_cases(PLAIN))}
SCORED, FOLD = "gaussian, scores of two labels", "gaussian, vectors, summed, far centre, tiny clip"
TRIALS = 200


@pytest.fixture(autouse=True)
def _repeatable_and_short(monkeypatch):
    repeating_keys(monkeypatch)
    monkeypatch.setattr(records, "SIZES", (256,))


def only(patch, sum=0, model="an ordinary model"):
    """Spares the audit the sums and models that do not show the fault."""
    patch.setattr(sums, "SUMS", sums.SUMS[sum : sum + 1])
    patch.setattr(records, "MODELS", {model: records.MODELS[model]})


def findings(entry, case):
    return audit_case(replace(CASES[case]), 0, [entry]) if case else audit_shared(TRIALS, [entry])


def noise_divided_by_too_many(patch):
    for module in (share, site):
        patch.setattr(module, "noise_part", lambda members, *absent: 1 / members)


def noise_of_the_cohort_on_a_smaller_roster(patch):
    only(patch, sum=1)
    patch.setattr(share, "noise_part", lambda members, *absent: 0)


def joint_statistics_without_their_part_of_the_noise(patch):
    def measure_joint(honest, term, rows, curator):
        curator._part = 0
        return honest(term, rows, curator)

    only(patch, sum=4)
    wrap(patch, batch._Term, "measure_joint", measure_joint)


def one_mask_for_every_sum(patch):
    def pair_keys(honest, own, index, others, context, crossed):
        others = {at: masks.KeyPair(it.site, it.site) for at, it in others.items()}
        return honest(masks.KeyPair(own.site, own.site), index, others, "")

    only(patch)
    wrap(patch, masks, "pair_keys", pair_keys)


def no_masks(patch):
    only(patch)
    wrap(patch, share, "masked", lambda honest, words, keys: honest(words, keys if len(keys) == 1 else []))


def ring_that_colluders_can_cut(patch):
    wrap(patch, masks, "neighbours", lambda honest, index, members, colluders: honest(index, members, 1))


def roster_left_out_of_the_mask(patch):
    wrap(patch, masks, "pair_keys", lambda honest, *args: honest(*args[:3], ""))


def secrets_not_crossed(patch):
    wrap(patch, masks, "pair_keys", lambda honest, *args: honest(*args, False))


def one_key_for_both_passes(patch):
    wrap(patch, masks, "derived", lambda honest, *args: honest(*args)[:32] * 2)


def losses_left_out_of_the_noise(patch):
    only(patch, sum=5)
    for module in (share, site):
        patch.setattr(module, "noise_part", lambda members, *absent: 1 / (members - 1))


def no_removable_noise(patch):
    only(patch, sum=5)
    wrap(patch, share, "_noise", lambda honest, statistics, part, seed: honest(statistics, 0, seed))


def only_lie(patch, name):
    patch.setattr(lies, "CHECKS", {name: lies.CHECKS[name]})


def any_number_of_losses(patch):
    only_lie(patch, "false losses")
    wrap(
        patch,
        share.Remainder,
        "answer",
        lambda honest, it, *a: honest(it.model_copy(update={"losses": 9}), *a),
    )


def given_keys_forgotten(patch):
    only_lie(patch, "false losses")
    wrap(
        patch,
        share.Remainder,
        "without",
        lambda honest, it, lost: honest(it.model_copy(update={"lost": ()}), lost),
    )


def given_keys_kept_in_one_file_only(patch):
    only_lie(patch, "false losses")
    patch.setattr(ledger.Ledger, "answers", lambda self: {})


def second_pass_not_bound_to_the_survivors(patch):
    only_lie(patch, "false losses")
    wrap(
        patch,
        share,
        "derived",
        lambda honest, key, use, context: honest(key, use, context * (use != "second pass")),
    )


def revocation_ignored(patch):
    only_lie(patch, "false losses")
    patch.setattr(share, "_keys_digest", lambda roster, participants: "0" * 64)


def whole_dose_stored(patch):
    only_lie(patch, "restored folder")
    for module in (member, site):
        patch.setattr(module, "MOST_STORED", 1)


def one_pad_for_the_whole_share(patch):
    only_lie(patch, "copied shares")
    wrap(
        patch,
        share.Share,
        "padded",
        lambda honest, it, words, key: (it, words) if it.header.seals else honest(it, words, key),
    )


def pads_sealed_to_the_site_itself(patch):
    only_lie(patch, "copied shares")
    wrap(patch, shares.Shares, "member", lambda honest, self: replace(honest(self), seal=None))


def second_answer_for_a_round(patch):
    """The share is masked anew for each roster, and is never destroyed."""
    answers = []

    def receive(honest, self, message, *rest):
        answers.extend(each.data for each in honest(self, message, *rest)[1])
        return honest(self, message.model_copy(update={"rosters": ()}), *rest)

    def reply(honest, *args, **kwargs):
        answers.clear()
        return {**honest(*args, **kwargs), "releases": list(answers)}

    wrap(patch, member.Member, "receive", receive)
    wrap(patch, app, "_missing_releases", reply)


def hinted_clip_not_applied(patch):
    patch.setattr(gaussian.Sum, "exact", lambda self, vectors: vectors.double().sum(0))


def scores_left_out_of_the_budget(patch):
    wrap_everywhere(patch, accounting, "split_mu", lambda honest, *a: replace(honest(*a), generator=a[0]))
    patch.setattr(batch, "_check_cost", lambda *_: None)  # Which would stop the fit first.


def subgroups_not_charged(patch):
    patch.setattr(Evaluation, "sensitivity", lambda self, labels: math.sqrt(1 if labels == 2 else 3))


def bins_cut_at_the_batchs_quantiles(patch):
    def ranks(honest, *args):
        chances = honest(*args)
        return chances.argsort(0).argsort(0) / len(chances)

    wrap(patch, histograms, "_probabilities", ranks)


def a_model_can_fail_the_fit(patch):
    only(patch, model="a model that overflows")

    def probabilities(honest, *args):
        return np.asarray_chkfinite(honest(*args))

    wrap(patch, histograms, "_probabilities", probabilities)


def slow_models_accepted(patch):
    only(patch)
    patch.setattr(records, "SLOW", records.SLOW[:1])
    patch.setattr(job, "_is_slow", lambda sizes: False)


@pytest.mark.parametrize(
    ("entry", "case"),
    [
        *((entry, None) for entry in ("mask keys", "sums", "lies", "histories")),
        *((entry, FOLD) for entry in ("replay", "receipt")),
        ("scores", SCORED),
    ],
)
def test_the_real_code_passes(entry, case):
    found = list(findings(entry, case))
    assert found
    assert [each for each in found if not each.passed] == []


@pytest.mark.parametrize(
    ("fault", "entry", "case", "check", "evidence"),
    [
        (noise_divided_by_too_many, "sums", None, "noise scale", "0."),
        (noise_of_the_cohort_on_a_smaller_roster, "sums", None, "noise scale", "0."),
        (joint_statistics_without_their_part_of_the_noise, "sums", None, "noise scale", "moments 0."),
        (one_mask_for_every_sum, "sums", None, "masks", "two shares together"),
        (no_masks, "sums", None, "masks", "a masked share"),
        (ring_that_colluders_can_cut, "mask keys", None, "mask keys", "can part the others"),
        (roster_left_out_of_the_mask, "mask keys", None, "mask keys", "the roster"),
        (secrets_not_crossed, "mask keys", None, "mask keys", "site's key with the other share's"),
        (one_key_for_both_passes, "mask keys", None, "mask keys", "share a key"),
        (losses_left_out_of_the_noise, "sums", None, "noise scale", "0."),
        (no_removable_noise, "sums", None, "noise scale", "0."),
        (any_number_of_losses, "lies", None, "false losses", "too many"),
        (given_keys_forgotten, "lies", None, "false losses", "whose key was given"),
        (given_keys_kept_in_one_file_only, "lies", None, "false losses", "shares.sqlite restored"),
        (second_pass_not_bound_to_the_survivors, "lies", None, "false losses", "ignores the survivors"),
        (revocation_ignored, "lies", None, "false losses", "revoked"),
        (whole_dose_stored, "lies", None, "restored folder", "differ by 0.00"),
        (one_pad_for_the_whole_share, "lies", None, "copied shares", "show its sums"),
        (pads_sealed_to_the_site_itself, "lies", None, "copied shares", "show its sums"),
        (second_answer_for_a_round, "lies", None, "lying server", "second answer"),
        (hinted_clip_not_applied, "replay", FOLD, "replay", "times its sensitivity"),
        (scores_left_out_of_the_budget, "receipt", SCORED, "receipt", "costs"),
        (subgroups_not_charged, "scores", SCORED, "hostile models", "times its sensitivity"),
        (bins_cut_at_the_batchs_quantiles, "scores", SCORED, "hostile models", "times its sensitivity"),
        (a_model_can_fail_the_fit, "scores", SCORED, "", "ValueError"),
        (slow_models_accepted, "scores", SCORED, "slow models", "times the work"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(monkeypatch, fault, entry, case, check, evidence):
    fault(monkeypatch)
    found = next(each for each in findings(entry, case) if not each.passed)
    assert check in found.check
    assert evidence in found.evidence
    assert "Error" not in found.evidence.replace(evidence, "")
