import math
from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
import torch

import dpvger
from dpvger import Budget, InputError, Study
from dpvger.data.reading import as_records
from dpvger.estimate import dp_gan
from dpvger.measure.batch import fit_batch
from dpvger.measure.dp_gan.fitting import schedule
from dpvger.measure.dp_gan.network import GeneratorNetwork
from dpvger.measure.job import FitJob, Plan
from dpvger.measure.kinds import Task
from dpvger.measure.settings import DpGanSettings
from dpvger.privacy import accounting
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.release import Generator, parse_release

CPU = torch.device("cpu")
BUDGET = Budget(epsilon=5, delta=1e-4)
SMALL = {"kind": "dp-gan", "steps": 7, "warm_steps": 4}
FORMS = [{}, {"loss": "standard"}, {"loss": "standard", "critic": "convolutional"}]
TABLE = Study(
    name="table",
    encoder="table",
    data={"labels": [0, 1], "columns": {"a": {"min": -6, "max": 6}, "b": {"min": -6, "max": 6}}},
)


def pictures(encoder="pixels"):
    return Study(
        name="pictures", encoder=encoder, data={"labels": [0, 1, 2], "image": {"height": 8, "width": 8}}
    )


def noise_pictures(size):
    return np.random.default_rng(0).integers(0, 256, (size, 8, 8), np.uint8)


def release_of(study, values, labels, generator, public=None, site="north"):
    """Seeded, so that no test depends on luck."""
    plan = Plan(
        study=study,
        site=site,
        round=1,
        labels=study.labels,
        budget=BUDGET,
        generator=generator,
        reproducible=True,
    )
    job = FitJob(plan, as_records(study.data, values, labels).records, public)
    return parse_release(fit_batch(job, CPU), "test")


def independent_epsilon(mechanisms, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for each in mechanisms:
        event = dp_accounting.GaussianDpEvent(each.noise_multiplier)
        if each.sample_rate < 1:
            event = dp_accounting.PoissonSampledDpEvent(each.sample_rate, event)
        accountant.compose(event, each.steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("with_public", [False, True])
def test_labels_of_0_1_and_20_records_give_a_valid_release(form, with_public):
    study = pictures()
    public = as_records(study.data, noise_pictures(4), [1, 2, 2, 2]).records if with_public else None
    release = release_of(study, noise_pictures(21), [1] + [2] * 20, SMALL | form, public)
    vectors, labels = dpvger.replay([release], 5)
    assert labels.tolist() == ["0"] * 5 + ["1"] * 5 + ["2"] * 5
    assert ((vectors >= 0) & (vectors <= 1)).all()
    for generator in release.generators.values():
        assert {name: array.shape for name, array in generator.arrays.items()} == {
            "weight0": (64, 16), "bias0": (64,), "weight1": (64, 64), "bias1": (64,)
        }  # fmt: skip
        assert [each.name for each in generator.mechanisms] == ["count", "critic"]


@pytest.mark.parametrize("encoder", ["gradients", "dct"])
def test_any_encoder_gives_a_valid_release(encoder):
    release = dpvger.fit_release(pictures(encoder), noise_pictures(9), [0, 1, 2] * 3, BUDGET, generator=SMALL)
    assert np.isfinite(dpvger.replay([release], 5)[0]).all()


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_rows_that_are_not_finite_leave_the_generator_finite(form):
    vectors = torch.full((6, 64), 0.5)
    vectors[0, 3], vectors[1], vectors[2, 0], vectors[3] = math.nan, math.inf, -math.inf, 1e30
    task = Task(pictures(), DpGanSettings(**SMALL | form), BUDGET, 0, public=vectors[[0, 1, 4]])
    generator = dp_gan.fit(vectors, task, Curator(Randomness.seeded(0)))
    assert all(np.isfinite(array).all() for array in generator.arrays.values())


def test_a_gan_that_diverged_still_gives_a_valid_release():
    network = GeneratorNetwork.fresh([3, 4, 2], "linear", 1.0, torch.Generator())
    network.arrays["weight0"][0], network.arrays["weight1"][0] = math.nan, math.inf
    dp_gan.check(network.released(5), TABLE)


class Watching(Curator):
    """Samples nobody, or the first record, and keeps the exact sums."""

    def __init__(self, rows):
        super().__init__(Randomness.seeded(0))
        self.rows, self.sums = rows, []

    def sample(self, mechanism, size):
        super().sample(mechanism, size)
        return torch.arange(self.rows)

    def release(self, mechanism, exact):
        self.sums.append(exact.clone())
        return super().release(mechanism, exact)


def watched_fit(rows):
    curator, public = Watching(rows), torch.linspace(0, 1, 640).view(10, 64)
    settings = DpGanSettings(**SMALL, critic_hidden=(64,) * 6, batch_size=8, clip_groups=5)
    dp_gan.fit(torch.full((400, 64), 1e4), Task(pictures(), settings, BUDGET, 0, public), curator)
    return curator


def test_a_step_that_samples_nobody_is_still_noised_and_charged():
    curator = watched_fit(0)
    assert len(curator.sums) == 1 + 7 == 1 + curator.mechanisms[1].steps
    assert not any(each.any() for each in curator.sums[1:])


def test_the_receipt_charges_all_groups_as_one_mechanism():
    curator = watched_fit(1)
    _, critic = curator.mechanisms
    moved = max(float(each.norm()) for each in curator.sums[1:])
    assert 1.2 < moved <= critic.sensitivity
    assert critic.sample_rate < 1
    measured = critic.model_copy(update={"noise_multiplier": critic.sigma / moved})
    assert independent_epsilon([curator.mechanisms[0], measured], BUDGET.delta) <= BUDGET.epsilon


@pytest.mark.parametrize(
    ("epsilon", "delta", "count", "least"),
    [
        (1, 1e-8, 6000, 0.9),
        (5, 1e-4, 1200, 0.9),
        (1, 1e-6, -40, 0.9),
        (0.05, 1e-6, 900, 0.8),
        (2, 1e-12, 700, 0.8),
    ],
)
def test_dp_accounting_confirms_that_the_budget_is_kept_and_used(epsilon, delta, count, least):
    budget = Budget(epsilon=epsilon, delta=delta)
    steps, _, rate = schedule(count, budget, DpGanSettings())
    multiplier = accounting.training_multiplier(budget, rate, steps)
    critic = Mechanism(
        name="critic", sensitivity=1, noise_multiplier=multiplier, sample_rate=rate, steps=steps
    )
    mechanisms = [accounting.count_mechanism(budget), critic]
    assert accounting.spent_epsilon(mechanisms, delta) <= epsilon
    assert least * epsilon < independent_epsilon(mechanisms, delta) <= epsilon


@pytest.mark.parametrize("epsilon", [0.001, 1000])
@pytest.mark.parametrize("delta", [1e-15, 0.01])
def test_calibration_holds_at_the_ends_of_every_range(epsilon, delta):
    budget = Budget(epsilon=epsilon, delta=delta)
    multiplier = accounting.training_multiplier(budget, 0.5, 20)
    critic = Mechanism(name="critic", sensitivity=1, noise_multiplier=multiplier, sample_rate=0.5, steps=20)
    assert accounting.spent_epsilon([accounting.count_mechanism(budget), critic], delta) <= epsilon


def test_accounting_falls_back_when_the_prv_accountant_fails(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError

    monkeypatch.setattr("opacus.accountants.PRVAccountant.get_epsilon", fail)
    critic = Mechanism(name="critic", sensitivity=1, noise_multiplier=2.345, sample_rate=0.05, steps=300)
    truth = independent_epsilon([critic], 1e-6)
    assert truth < accounting.spent_epsilon([critic], 1e-6) < 1.2 * truth


def test_the_seed_does_not_fix_the_noise():
    first, second = (
        dpvger.fit_release(TABLE, np.zeros((2, 2)), [0, 1], BUDGET, generator=SMALL) for _ in "ab"
    )
    assert not np.array_equal(first.generators["0"].arrays["bias1"], second.generators["0"].arrays["bias1"])


@pytest.mark.parametrize("loss", ["wasserstein", "standard"])
def test_a_gan_learns_a_table_and_mixes_with_a_gaussian_site(loss):
    labels = np.arange(2000) % 2
    rows = np.random.default_rng(0).normal(size=(2000, 2)) + np.outer(labels * 2 - 1, [3, -2])
    gan = release_of(TABLE, rows, labels, {"kind": "dp-gan", "loss": loss, "steps": 150})
    vectors, names = dpvger.replay([gan], 500)
    assert ((vectors @ [3, -2] > 0) == (names == "1")).mean() > 0.9
    model = dpvger.train([gan, release_of(TABLE, rows, labels, "gaussian", site="south")])
    assert (model.predict(rows).predictions == labels.astype(str)).mean() > 0.9


def constant(value, count):
    arrays = {"weight0": np.zeros((2, 1), np.float32), "bias0": np.full(2, value, np.float32)}
    return Generator(count, arrays, {"output": "linear"}, (accounting.count_mechanism(BUDGET),))


def test_gans_share_samples_by_count_and_a_count_within_its_noise_gets_none():
    pool = dp_gan.pool(TABLE)
    for value, count in enumerate([30_000, 10_000, 9, -30]):
        pool.add("0", constant(value, count))
    values = pool.samplers(CPU)["0"](4000, torch.Generator().manual_seed(0))[:, 0]
    assert values.unique().tolist() == [0, 1]
    assert float(values.mean()) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "change",
    [
        {"form": {"output": "exp"}},
        {"arrays": {}},
        {"arrays": {"weight0": np.zeros(2), "bias0": np.zeros(2)}},
        {"arrays": {"weight0": np.zeros((3, 1)), "bias0": np.zeros(3)}},
        {"arrays": {"weight0": np.zeros((2, 5000)), "bias0": np.zeros(2)}},
        {"arrays": {"weight0": np.zeros((2, 1)), "bias0": np.full(2, np.nan)}},
        {"arrays": {"weight0": np.zeros((2, 1)), "bias0": np.zeros(2), "critic": np.zeros(2)}},
    ],
)
def test_a_malformed_generator_is_refused(change):
    dp_gan.check(constant(0, 1), TABLE)
    with pytest.raises(ValueError, match=r"GAN|arrays|values"):
        dp_gan.check(replace(constant(0, 1), **change), TABLE)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"critic": "convolutional"}, "loss: standard"),
        ({"critic": "convolutional", "loss": "standard"}, "encoder: pixels"),
        ({"step": 3}, "Did you mean 'steps'"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_a_remedy(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        dpvger.fit_release(TABLE, np.zeros((1, 2)), [0], BUDGET, generator={"kind": "dp-gan", **settings})


def test_noise_reaches_beyond_what_one_uniform_draw_can_give(monkeypatch):
    draws = iter([1e-7] * 5 + [0.5, 1.0])
    monkeypatch.setattr(Randomness, "uniform", lambda self, size: torch.full((size,), next(draws)).double())
    assert float(Randomness.seeded(0).normal(1)) == pytest.approx(math.sqrt(2 * 101 * math.log(2)))
