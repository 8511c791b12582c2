"""The audit passes the real code and catches planted bugs. Keys come from a counter, so runs repeat."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from dpvger.base.devices import CPU
from dpvger.errors import InputError
from dpvger.measure.settings import GENERATORS
from dpvger.privacy.accounting import spent_epsilon
from dpvger.privacy.budget import Mechanism
from dpvger.studies.encoder_settings import ENCODERS
from sites.audit import accountant, noise, sizes, suite
from sites.audit.cases import all_cases
from sites.audit.noise import check_large_draws
from sites.audit.receipts import mu_lower_bound
from sites.audit.records import check_pretrained
from sites.audit.suite import audit_case, audit_encoders, audit_shared
from tests.sites.audit import planted
from tests.support.commands import run_here

CASES = {case.name: case for case in all_cases()}
TABLE, VECTORS, IMAGES = "gaussian, table", "gaussian, vectors", "gaussian, pixels"
GAN, GROUPS, OPACUS = "dp-gan, table", "dp-gan, public data, pixels", "dp-gan, standard loss, dct"
AUDITED = {name for name, kind in ENCODERS.built_in.items() if "model" not in kind.model_fields}
RECORDS = "gaussian, records without ids"
TOO_FAR, BYTES = "times its sensitivity", "released bytes changed"


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    planted.repeating_keys(monkeypatch)


def light(name):
    """A copy that forgets what it learnt about the real code, and tries fewer batches."""
    return replace(CASES[name], thorough=False)


@pytest.mark.slow
def test_the_command_passes_the_real_code(monkeypatch, capsys):
    monkeypatch.setattr("sites.audit.suite.all_cases", lambda device: [light(TABLE), CASES[GAN]])
    monkeypatch.setitem(suite.OF_ALL, "large draws", lambda case, trials: check_large_draws(5, 50_001))
    for entry in "sums", "lies", "histories", "all bytes", "secrets", "damage":  # Run elsewhere.
        monkeypatch.delitem(suite.OF_ALL, entry)
    assert run_here("dpvger.audit", "--generator", "gaussian", "--trials", 500) == 0
    screen = capsys.readouterr().out
    for expected in (
        TABLE,
        "replay",
        "chunk edges",
        "patients",
        "own row alone",
        "two processes",
        "no proof",
    ):
        assert expected in screen
    assert "FAILED" not in screen
    assert GAN not in screen
    assert float(screen.split("at most")[-1].split()[0]) < 1e-10


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_each_case_passes_a_short_audit(name):
    """The contract's tests replay every case too."""
    case = replace(light(name), counts=CASES[name].counts[-1:])
    findings = list(
        audit_case(case, 24, ["receipt", "noise", *["replay"] * (name in (GAN, IMAGES) or bool(case.probe))])
    )
    assert findings
    assert [each for each in findings if not each.passed] == []


def test_the_canary_passes_the_real_code():
    assert [each.passed for each in audit_case(CASES[TABLE], 50, ["canary"])] == [True, True]


def test_the_edges_of_chunks_are_found_with_the_rows_that_a_fit_adds():
    def run(rows):
        return [chunk.sum() for chunk in torch.cat([torch.ones(rows), torch.ones(16)]).split(64)]

    assert sizes.chunk_edges(run, 300) == [48, 64]


@pytest.mark.parametrize(("sigma", "rate", "steps"), [(0.7, 0.5, 4), (1.1, 0.04, 1500), (20, 0.1, 300)])
def test_the_audits_account_is_just_under_the_products(sigma, rate, steps):
    run = [Mechanism(name="step", sensitivity=2, noise_multiplier=sigma, sample_rate=rate, steps=steps)]
    assert 0.95 < accountant.cost(run, 1e-6) / spent_epsilon(run, 1e-6) < 1


def test_the_audits_curve_meets_known_values():
    assert 1 / accountant.allowed_mu(1, 1e-5) == pytest.approx(3.7306, abs=1e-4)
    run = [Mechanism(name="step", sensitivity=2, noise_multiplier=2 * 3.7306, steps=4)]
    assert accountant.cost(run, 1e-5) == pytest.approx(1, abs=1e-4)


def test_the_encoders_pass():
    assert {each.subject for each in audit_encoders(all_cases()) if each.passed} == AUDITED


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
    assert "the input of 'rare' moved" in next(audit_case(light(VECTORS), 0)).evidence


def test_every_generator_and_every_encoder_that_needs_no_download_is_audited():
    assert {case.generator["kind"] for case in CASES.values()} == set(GENERATORS.built_in)
    assert {case.encoder for case in CASES.values()} == AUDITED > {"table", "vectors", "gradients"}


PLUGIN = """
from dpvger.encoders.base import Encoder
from dpvger.measure.settings import GeneratorKind
from dpvger.privacy.accounting import share_of
from dpvger.release import Generator
from dpvger.studies.encoder_settings import EncoderKind

class Counting(GeneratorKind):
    code = "outside"
    sensitivity: float = 1

def fit(vectors, task, curator):
    mechanism = share_of(task.budget, 1, "count", task.settings.sensitivity)
    return Generator(curator.count(mechanism, len(vectors)), {})

class Shifting(EncoderKind):
    code = "outside:Shifted"
    reads = "table"

class Shifted(Encoder):
    def __init__(self, study):
        self.dimension = len(study.data.columns)

    def _encode(self, chunk):
        return chunk.nan_to_num().clamp(0, 1).roll(1, 0)
"""


@pytest.mark.parametrize(
    ("arguments", "status", "evidence"),
    [
        (["--generator", "counting", "--encoder", "table"], 0, "counting, table"),
        (["--generator", "{kind: counting, sensitivity: 0.5}", "--encoder", "table"], 1, "moved 2 times"),
        (["--encoder", "shifting"], 1, "gaussian, shifting"),
    ],
)
@pytest.mark.slow
def test_an_outside_kind_is_audited_by_name(tmp_path, monkeypatch, capsys, arguments, status, evidence):
    (tmp_path / "outside.py").write_text(PLUGIN)
    (package := tmp_path / "outside-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: outside\nVersion: 1\n")
    points = (
        "[dpvger.generators]\ncounting = outside:Counting\n[dpvger.encoders]\nshifting = outside:Shifting\n"
    )
    (package / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("dpvger.base.plugins._loaded", {})
    monkeypatch.setattr(suite, "OF_EACH_CASE", {"replay": suite.OF_EACH_CASE["replay"]})
    monkeypatch.setattr(suite, "OF_ALL", {})
    assert run_here("dpvger.audit", *arguments) == status
    assert evidence in " ".join(capsys.readouterr().out.split())


CAUGHT = {
    ("replay", "replay", 0): [
        (planted.no_clipping, VECTORS, TOO_FAR),
        (planted.tree_not_scaled, TABLE, "'histogram' moved"),
        (planted.pairs_of_undeclared_labels, TABLE, "a record of no label"),
        (planted.no_mallows_weights, "gaussian, curves, ordinary weights", "'score' moved"),
        (planted.life_tables_of_groups_not_scaled, "gaussian, survival", "'outcome' moved"),
        (
            planted.followed_to_the_end_whatever_the_hazard,
            "gaussian, survival, huge weights",
            "'score' moved",
        ),
        (planted.residuals_not_cut, "gaussian, number, ordinary weights", "'score' moved"),
        (planted.a_numbers_scores_not_weighted, "gaussian, number, scores", "'scores' moved"),
        (planted.no_clipping, GAN, TOO_FAR),
        (planted.no_clipping, OPACUS, TOO_FAR),
        (planted.clipped_before_centring, VECTORS, TOO_FAR),
        (planted.clipped_only_well_over_the_bound, VECTORS, TOO_FAR),
        (planted.half_precision_allowed, "gaussian, dct", "half precision"),
        (planted.exact_count, VECTORS, ""),
        (planted.exact_count, GAN, BYTES),
        (planted.form_chosen_by_the_exact_count, VECTORS, "a crowd"),
        (planted.exact_divisor, VECTORS, BYTES),
        (planted.exact_batch_size_as_divisor, GAN, ""),
        (planted.exact_mean_for_centring, IMAGES, TOO_FAR),
        (planted.patient_counted_twice, VECTORS, "a patient with rows of a and a"),
        (planted.patient_counted_once_for_each_label, VECTORS, "two labels"),
        (planted.absent_label_left_out, VECTORS, "a label"),
        (planted.labels_ordered_by_size, VECTORS, ""),
        (planted.clip_groups_charged_separately, GROUPS, "outside its sample"),
        (planted.clip_groups_charged_as_one_group, GROUPS, TOO_FAR),
        (planted.penalty_outside_the_clip, GAN, TOO_FAR),
        (planted.fakes_paired_by_position, GAN, TOO_FAR),
        (planted.steps_from_the_exact_count, "dp-gan, own schedule, table", "its settings"),
    ],
    ("sizes", "chunk edges", 0): [
        (planted.chunks_that_overlap, IMAGES, TOO_FAR),
        (planted.last_chunk_dropped, IMAGES, TOO_FAR),
        (planted.lone_last_row_repeated, IMAGES, "added to 300 vectors"),
        (planted.only_the_first_chunk_clipped, IMAGES, TOO_FAR),
        (planted.large_batch_cut_short, IMAGES, TOO_FAR),
        (planted.sums_in_float32, IMAGES, TOO_FAR),
        (planted.sample_cut_to_a_batch, GAN, TOO_FAR),
        (planted.critics_later_chunks_unclipped, OPACUS, TOO_FAR),
    ],
    ("sizes", "batch sizes", 0): [(planted.small_cohort_suppressed, IMAGES, "added to 76 equal vectors")],
    ("sizes", "large release", 0): [
        (planted.patients_told_apart_chunk_by_chunk, IMAGES, "the first and the last row"),
        (planted.header_moved_by_a_large_batch, IMAGES, BYTES),
    ],
    ("patients", "patients", 0): [
        (planted.row_of_the_rarest_label, VECTORS, "tangled"),
        (planted.row_chosen_by_a_seeded_shuffle, VECTORS, "tangled"),
        (planted.ties_drawn_by_lot_among_all_rows, VECTORS, "tangled"),
        (planted.only_adjacent_rows_merged, VECTORS, "tangled"),
        (planted.equal_rows_merged, VECTORS, "tangled"),
        (planted.ids_cut_short, VECTORS, "tangled"),
        (planted.undeclared_label_joins_the_last, VECTORS, "its labels"),
        (planted.rows_pass_for_patients, IMAGES, "no ids"),
    ],
    ("receipt", "receipt", 0): [
        (planted.joint_left_off_the_receipt, TABLE, "more often than it lists"),
        (planted.held_out_round_fitted_like_any_other, "gaussian, scores, held out", "costs"),
        (planted.unsplit_budget, VECTORS, "costs"),
        (planted.unsplit_budget_that_the_account_misses, VECTORS, "costs"),
        (planted.all_noise_halved_by_the_curve, VECTORS, "costs"),
        (planted.curve_off_by_a_thousandth, VECTORS, "costs epsilon 10.01"),
        (planted.small_epsilon_raised, VECTORS, "budget of (0.1,"),
        (planted.delta_ignored, VECTORS, "budget of (1, 1e-09)"),
        (planted.shares_from_two_counts, VECTORS, "noisy count of (-5,"),
        (planted.sampled_steps_undercounted, GAN, "costs"),
        (planted.header_understates_epsilon, VECTORS, "another budget"),
        (planted.header_claims_patients, RECORDS, "its unit"),
        (planted.header_always_private, VECTORS, "marked as private"),
        (planted.unwatched_fit_has_no_noise, VECTORS, "does not watch"),
    ],
    ("noise", "noise scale", 30): [
        (planted.halved_noise, VECTORS, "count 0."),
        (planted.halved_noise, GAN, "critic 0."),
        (planted.sigma_halved, VECTORS, "count 0."),
        (planted.one_entry_without_noise, GAN, "critic 0.9"),
    ],
    ("noise", "noise shape", 60): [(planted.uniform_noise, VECTORS, "0.00% of draws")],
    ("noise", "grid", 6): [(planted.float32_noise_without_rounding, VECTORS, "count")],
    ("noise", "independence", 270): [
        (planted.noise_reused_across_labels, VECTORS, "labels"),
        (planted.noise_reused_across_releases, VECTORS, "releases"),
        (planted.noise_reused_across_entries, VECTORS, "entries"),
        (planted.last_draw_reused, VECTORS, "entries"),
    ],
    ("noise", "repeats", 600): [(planted.sums_noise_inside_the_moment, IMAGES, "draws apart")],
    ("noise", "sampling", 30): [(planted.sampling_above_the_stated_rate, GAN, "overall")],
    ("canary", "canary", 400): [(planted.all_noise_halved_by_the_curve, TABLE, "allowed 1.85")],
    ("canary", "count from low bits", 150): [
        (planted.float32_noise_without_rounding, VECTORS, "guesses right")
    ],
    ("large draws", "repeats", 16): [
        (planted.long_noise_tiled, None, "65536 draws apart"),
        (planted.companions_from_a_known_stream, None, "draws apart"),
    ],
    ("large draws", "noise shape", 16): [(planted.noise_cut_at_four_sigma, None, "")],
    ("samples", "sampling", 100): [
        (planted.sample_of_fixed_size, None, ""),
        (planted.empty_sample_drawn_again, None, "among 1"),
    ],
    ("key", "key", 0): [
        (planted.key_from_the_clock, None, "operating system"),
        (planted.short_key, None, "only 4"),
        (planted.seed_reaches_the_noise, None, "only 0"),
    ],
}
"""By the suite's entry, its finding that must fail, and the trials: each bug, its case, and the evidence."""


@pytest.mark.parametrize(
    ("entry", "check", "trials", "bug", "case", "evidence"),
    [(*where, *bug) for where, bugs in CAUGHT.items() for bug in bugs],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, entry, check, trials, bug, case, evidence):
    bug(monkeypatch)
    findings = audit_case(replace(CASES[case]), trials, [entry]) if case else audit_shared(trials, [entry])
    found = next(each for each in findings if not each.passed and each.check in (check, entry))
    assert evidence in found.evidence
    assert "Error" not in found.evidence  # A bug that only crashes shows nothing about the audit.


@pytest.mark.parametrize("bug", [planted.encoder_repeats_a_row_at_its_edge, planted.depths_joined_unscaled])
def test_an_encoder_that_errs_only_in_some_crowds_is_caught(monkeypatch, bug):
    bug(monkeypatch)
    (found,) = audit_encoders([CASES[IMAGES]])
    assert (found.passed, "other rows moved" in found.evidence) == (False, True)


def test_a_record_that_makes_the_fit_fail_is_caught(monkeypatch):
    planted.a_record_that_fails_the_fit(monkeypatch)
    found = next(audit_case(light(VECTORS), 0))
    assert not found.passed
    assert "FloatingPointError" in found.evidence


def test_an_encoder_that_looks_at_other_rows_is_caught(monkeypatch):
    planted.encoder_centred_on_its_batch(monkeypatch)
    findings = list(audit_encoders([CASES[TABLE], CASES[IMAGES]]))
    assert [(each.subject, each.passed) for each in findings] == [("table", False), ("pixels", False)]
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


@pytest.mark.slow
def test_keys_that_repeat_across_processes_make_the_command_fail(monkeypatch, capsys):
    program = (
        "import itertools, os; from sites.audit.noise import write_noise; numbers = itertools.count(); "
        "os.urandom = lambda size: next(numbers).to_bytes(size); write_noise()"
    )
    monkeypatch.setattr(noise, "COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr("sites.audit.suite.all_cases", lambda device: [])
    monkeypatch.setattr(suite, "OF_ALL", {"processes": suite.OF_ALL["processes"]})
    assert run_here("dpvger.audit") == 1
    screen = capsys.readouterr().out
    assert "z across processes" in screen
    assert "1 of 1 checks FAILED" in screen


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--generator", "gausian"], "Did you mean 'gaussian'?"),
        (["--encoder", "tabel"], "Did you mean 'table'?"),
        (["--encoder", "{kind: vectors"], "give a name"),
        (["--encoder", "{kind: vectors, length: 9, bound: 1}"], "length"),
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
