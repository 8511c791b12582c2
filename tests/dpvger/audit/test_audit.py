"""The audit passes the real code and catches planted bugs. Keys come from a counter, so runs repeat."""

import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import stats

from dpvger.audit import processes, suite
from dpvger.audit.canary import mu_lower_bound
from dpvger.audit.cases import DATA, all_cases
from dpvger.audit.encoding import check_pretrained
from dpvger.audit.finding import Finding
from dpvger.audit.suite import audit_case, audit_encoders
from dpvger.base.devices import CPU
from dpvger.errors import InputError
from dpvger.generators.kinds import KINDS
from dpvger.privacy.budget import Mechanism
from dpvger.studies.encoder_settings import EncoderSettings
from tests.dpvger.audit import planted
from tests.support.commands import run_here

CASES = {case.name: case for case in all_cases()}
TABLE, IMAGES = "gaussian, table", "gaussian, pixels"
GAN, GROUPS, OPACUS = "dp-gan, table", "dp-gan, public data, pixels", "dp-gan, standard loss, dct"
TOO_FAR, BYTES = "times its sensitivity", "released bytes changed"


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    planted.repeating_keys(monkeypatch)


def test_the_command_passes_the_real_code(monkeypatch, capsys):
    monkeypatch.setattr("dpvger.audit.cases.all_cases", lambda device: [CASES[TABLE], CASES[GAN]])
    assert run_here("dpvger.audit", "--generator", "gaussian", "--trials", 500) == 0
    screen = capsys.readouterr().out
    for expected in (TABLE, "replay", "canary", "noise scale", "own row alone", "two processes", "no proof"):
        assert expected in screen
    assert "FAILED" not in screen
    assert GAN not in screen
    assert float(screen.split("at most")[-1].split()[0]) < 1e-10


@pytest.mark.parametrize("name", [name for name in CASES if name != TABLE])
def test_the_other_cases_pass_a_short_audit(name):
    case = CASES[name]
    findings = list(audit_case(replace(case, counts=case.counts[-1:]), trials=20))
    assert len(findings) >= 2
    assert [each for each in findings if not each.passed] == []


def test_the_encoders_pass():
    assert [each.passed for each in audit_encoders(all_cases())] == [True] * len(DATA)


def test_the_replay_meets_every_form_of_a_fit(monkeypatch):
    def fit(honest, vectors, task, curator):
        if (
            200
            < curator.count(Mechanism(name="size", sensitivity=1, noise_multiplier=1e9), len(vectors))
            < 400
        ):
            curator.release(Mechanism(name="rare", sensitivity=1, noise_multiplier=1e9), vectors.sum(0))
        return honest(vectors, task, curator)

    planted.wrap_fits(monkeypatch, fit)
    assert "the input of 'rare' moved" in next(audit_case(replace(CASES[TABLE]), 0)).evidence


def test_every_generator_and_every_encoder_that_needs_no_download_is_audited():
    encoders = {each.model_fields["kind"].default for each in get_args(get_args(EncoderSettings)[0])}
    for kind in KINDS:
        audited = {case.encoder for case in CASES.values() if case.generator["kind"] == kind}
        assert audited == encoders - {"pretrained"}


@pytest.mark.parametrize(
    ("bug", "case", "check", "evidence", "trials"),
    [
        (planted.no_clipping, TABLE, "replay", TOO_FAR, 0),
        (planted.no_clipping, GAN, "replay", TOO_FAR, 0),
        (planted.no_clipping, OPACUS, "replay", TOO_FAR, 0),
        (planted.halved_noise, TABLE, "noise scale", "count 0.", 100),
        (planted.halved_noise, TABLE, "canary", "guesses right", 500),
        (planted.halved_noise, GAN, "noise scale", "critic 0.", 10),
        (planted.uniform_noise, TABLE, "noise shape", "0.00% of draws", 100),
        (planted.exact_count, TABLE, "replay", "", 0),
        (planted.exact_count, GAN, "replay", BYTES, 0),
        (planted.form_chosen_by_the_exact_count, TABLE, "replay", "a crowd", 0),
        (planted.exact_divisor, TABLE, "replay", BYTES, 0),
        (planted.exact_batch_size_as_divisor, GAN, "replay", "", 0),
        (planted.exact_mean_for_centring, IMAGES, "replay", TOO_FAR, 0),
        (planted.unsplit_budget, TABLE, "receipt", "costs", 0),
        (planted.unsplit_budget_that_the_account_misses, TABLE, "canary", "guesses right", 500),
        (planted.noise_reused_across_labels, TABLE, "independence", "labels", 100),
        (planted.noise_reused_across_releases, TABLE, "independence", "releases", 100),
        (planted.noise_reused_across_entries, TABLE, "independence", "entries", 150),
        (planted.one_entry_without_noise, GAN, "noise scale", "critic 0.9", 10),
        (planted.float32_noise_without_rounding, TABLE, "grid", "count", 10),
        (planted.float32_noise_without_rounding, TABLE, "count from low bits", "guesses right", 200),
        (planted.patient_counted_twice, TABLE, "replay", "a patient with rows of a and a", 0),
        (planted.patient_counted_once_for_each_label, TABLE, "replay", "two labels", 0),
        (planted.absent_label_left_out, TABLE, "replay", "another label", 0),
        (planted.clip_groups_charged_separately, GROUPS, "replay", "outside its sample", 0),
        (planted.clip_groups_charged_as_one_group, GROUPS, "replay", TOO_FAR, 0),
        (planted.penalty_outside_the_clip, GAN, "replay", TOO_FAR, 0),
        (planted.fakes_paired_by_position, GAN, "replay", TOO_FAR, 0),
        (planted.steps_from_the_exact_count, "dp-gan, own schedule, table", "replay", "its settings", 0),
        (planted.sampling_above_the_stated_rate, GAN, "sampling", "overall", 20),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_planted_bug_is_caught(monkeypatch, bug, case, check, evidence, trials):
    bug(monkeypatch)
    case = replace(CASES[case])  # A copy forgets what it learnt about the real code.
    if check != "replay":  # Spares the work of the checks that come before.
        monkeypatch.setattr(suite, "check_replay", lambda case: Finding("", "", True, ""))
        case = replace(case, noise_at=None) if check in ("canary", "count from low bits") else case
    found = next(each for each in audit_case(case, trials) if each.check == check)
    assert not found.passed
    assert evidence in found.evidence
    assert "Error" not in found.evidence  # A bug that only crashes shows nothing about the audit.


def test_a_record_that_makes_the_fit_fail_is_caught(monkeypatch):
    planted.a_record_that_fails_the_fit(monkeypatch)
    found = next(audit_case(replace(CASES[TABLE]), 0))
    assert not found.passed
    assert "FloatingPointError" in found.evidence


def test_an_encoder_that_looks_at_other_rows_is_caught(monkeypatch):
    planted.encoder_centred_on_its_batch(monkeypatch)
    findings = list(audit_encoders(all_cases()))
    assert [(each.subject, each.passed) for each in findings] == [(encoder, False) for encoder in DATA]
    assert all("other rows moved" in each.evidence for each in findings)


@pytest.mark.parametrize(("family", "passes"), [("ViT", True), ("ViTMAE", False)])
def test_a_pretrained_model_that_masks_at_random_is_caught(tmp_path, family, passes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(patch_size=56, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        getattr(transformers, f"{family}Model")(config).save_pretrained(tmp_path)
        try:
            accepted = check_pretrained(str(tmp_path), CPU).passed
        except InputError:  # An encoder that refuses the model is as good.
            accepted = False
    assert accepted == passes


def test_keys_that_repeat_across_processes_make_the_command_fail(monkeypatch, capsys):
    program = (
        "import itertools, os; from dpvger.audit.processes import write_noise; numbers = itertools.count(); "
        "os.urandom = lambda size: next(numbers).to_bytes(size); write_noise()"
    )
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr("dpvger.audit.cases.all_cases", lambda device: [])
    assert run_here("dpvger.audit") == 1
    screen = capsys.readouterr().out
    assert "z across processes" in screen
    assert "1 of 1 checks FAILED" in screen


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--generator", "gausian"], "Did you mean 'gaussian'?"),
        (["--pretrained", ""], "name on the hub"),
        (["--trials", "20"], "500"),
        (["--device", "abacus"], "Use auto, cpu"),
    ],
)
def test_bad_options_are_refused(capsys, arguments, remedy):
    assert run_here("dpvger.audit", *arguments) == 2
    assert remedy in capsys.readouterr().err


def test_the_bound_on_mu_holds_at_its_level_and_closes_in():
    """For the best test between two normal distributions that are 2 apart."""
    errors = np.random.default_rng(0).binomial(300, stats.norm.cdf(-1), (2000, 2))
    assert np.mean([mu_lower_bound(each, 300, level=0.05) > 2 for each in errors]) < 0.05
    assert 1.99 < mu_lower_bound([round(stats.norm.cdf(-1) * 10**7)] * 2, 10**7) < 2
    assert mu_lower_bound([0, 300], 300) == 0
