"""The critics' sums, against autograd on one example at a time."""

import math

import pytest
import torch
from torch.nn import functional

from dpvger.base.devices import full_precision
from dpvger.measure.dp_gan import standard
from dpvger.measure.dp_gan.network import CriticBatch, Groups, cluster, group_sensitivity
from dpvger.measure.dp_gan.wasserstein import WassersteinCritic
from dpvger.studies.schema import ImageShape

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

CPU = torch.device("cpu")
SIZE = 30
CRITICS = {
    "wasserstein": lambda random: WassersteinCritic([SIZE, 9], 10.0, random),
    "deep wasserstein": lambda random: WassersteinCritic([SIZE, 9, 1, 7, 5], 10.0, random),
    "dense": lambda random: standard.StandardCritic(standard.dense([SIZE, 9, 4]), random),
    "convolutional": lambda random: standard.StandardCritic(
        standard.convolutional(ImageShape(height=5, width=6), [3, 4]), random
    ),
}


@pytest.fixture(params=CRITICS)
def critic(request):
    random = torch.Generator().manual_seed(0)
    made = CRITICS[request.param](random)
    made.weights += 0.1 * torch.randn(len(made.weights), generator=random)
    return made


@pytest.fixture
def batch():
    random = torch.Generator().manual_seed(1)
    real = torch.randn(12, SIZE, generator=random) * torch.logspace(-1, 1, 12)[:, None]
    return CriticBatch(real, torch.randn(5, SIZE, generator=random), torch.rand(12, 2, generator=random))


def wasserstein_example(critic, real, fake, blend):
    matrices = [each.double().requires_grad_() for each in critic.matrices]
    biases = [each.double().requires_grad_() for each in critic.biases]

    def score(vector):
        for matrix, bias in zip(matrices[:-1], biases, strict=True):
            vector = functional.leaky_relu(matrix @ vector + bias, 0.2)
        return (matrices[-1] @ vector)[0]

    mix = ((1 - blend) * real + blend * fake).double().requires_grad_()
    (slope,) = torch.autograd.grad(score(mix), mix, create_graph=True)
    loss = score(fake.double()) - score(real.double()) + 10 * (slope.norm() - 1) ** 2
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, matrices + biases)])


def standard_example(critic, vector, truth):
    loss = functional.binary_cross_entropy_with_logits(critic.layers(vector[None]), torch.tensor([[truth]]))
    return torch.cat(
        [each.flatten() for each in torch.autograd.grad(loss, critic.layers.parameters())]
    ).double()


def one_at_a_time(critic, batch):
    if isinstance(critic, WassersteinCritic):
        return [
            wasserstein_example(critic, real, batch.fakes[int(pick * len(batch.fakes))], blend)
            for real, (pick, blend) in zip(batch.real, batch.coins.tolist(), strict=True)
        ]
    return [standard_example(critic, each, 1.0) for each in batch.real] + [
        standard_example(critic, each, 0.0) for each in batch.fakes
    ]


def clipped(gradient, sizes, groups):
    owner = torch.tensor(groups.of_block).repeat_interleave(torch.tensor(sizes))
    result = gradient.clone()
    for group, (bound, weight) in enumerate(zip(groups.bounds, groups.weights, strict=True)):
        result[owner == group] *= weight / max(gradient[owner == group].norm(), bound)
    return result


def assert_near(found, expected):
    assert (found - expected).norm() <= 1e-3 * expected.norm()


def test_the_plain_sum_equals_the_loop(critic, batch):
    assert_near(critic.gradient(batch, None), sum(one_at_a_time(critic, batch)))


def test_each_examples_norms_equal_the_loops(critic, batch):
    for found, gradient in zip(critic.squares(batch), one_at_a_time(critic, batch), strict=False):
        assert_near(found.sqrt(), torch.stack([each.norm() for each in gradient.split(critic.block_sizes)]))


@pytest.mark.parametrize("most", [1, 2, 5])
def test_the_clipped_sum_equals_the_loop(critic, batch, most):
    groups = Groups.clustered(critic.squares(batch), critic.block_sizes, most)
    over = groups.norms(critic.squares(batch)) > groups.bounds
    assert over.any()
    assert not over.all()
    expected = sum(clipped(each, critic.block_sizes, groups) for each in one_at_a_time(critic, batch))
    assert_near(critic.gradient(batch, groups), expected)


@pytest.mark.parametrize("value", [0.0, 1e-30, 3.0, 1e6, 1e18, 1e30, 3e38, math.inf, math.nan])
def test_no_record_moves_the_sum_by_more_than_the_sensitivity(critic, batch, value):
    groups = Groups.clustered(critic.squares(batch), critic.block_sizes, 5)
    before = critic.gradient(CriticBatch(batch.real[1:], batch.fakes, batch.coins[1:]), groups)
    batch.real[0] = value
    moved = (critic.gradient(batch, groups) - before).norm()
    assert moved <= (group_sensitivity(groups.weights) if math.isfinite(value) else 0) + 1e-5


@pytest.mark.parametrize("gap", [0, 1e-4, 1e-2, 1])
def test_terms_that_nearly_cancel_stay_within_the_bound(gap):
    random = torch.Generator().manual_seed(0)
    critic = WassersteinCritic([SIZE, 9], 0.0, random)
    groups = Groups.single(3, 1e-3, CPU)
    for fake in torch.randn(20, 1, SIZE, generator=random) * 1e3:
        real = fake + gap * torch.randn(SIZE, generator=random)
        assert critic.gradient(CriticBatch(real, fake, torch.ones(1, 2)), groups).norm() <= 1 + 1e-5


def test_a_nearly_flat_critic_stays_within_the_bound():
    random = torch.Generator().manual_seed(0)
    critic = WassersteinCritic([SIZE, 2], 10.0, random)
    critic.matrices[1][0] = torch.tensor([1.0, -1.0])
    for vector in torch.randn(20, 1, SIZE, generator=random):
        critic.matrices[0][1] = critic.matrices[0][0] + 1e-5 * torch.randn(SIZE, generator=random)
        assert (
            critic.gradient(CriticBatch(vector, -vector, torch.ones(1, 2)), Groups.single(3, 1, CPU)).norm()
            <= 1
        )


def test_an_empty_batch_has_only_the_terms_of_its_fakes(critic, batch):
    empty = CriticBatch(batch.real[:0], batch.fakes, batch.coins[:0])
    groups = Groups.single(len(critic.block_sizes), 1.0, CPU)
    terms = [clipped(each, critic.block_sizes, groups) for each in one_at_a_time(critic, empty)]
    assert_near(critic.gradient(empty, groups), sum(terms, torch.zeros(len(critic.weights))))


def test_half_precision_in_the_host_program_does_not_reach_the_norms(critic, batch):
    expected = critic.squares(batch)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), full_precision(CPU), torch.enable_grad():
        assert torch.equal(critic.squares(batch), expected)


def test_weights_with_like_bounds_merge_and_biases_stay_apart():
    bounds = [1.0, 50.0, 1.1, 8.0, 55.0, 1.0]
    assert cluster(bounds, 4) == [[0, 2], [1, 4], [3], [5]]
    assert cluster(bounds, 2) == [[0, 1, 2, 3, 4], [5]]
    assert len(cluster(bounds, 9)) == 6


def test_equal_groups_cost_the_square_root_of_their_number():
    groups = Groups.clustered(torch.ones(3, 4).double(), [10] * 4, 5)
    assert group_sensitivity(groups.weights) == 2


@pytest.mark.parametrize("name", ["wasserstein", "dense"])
def test_no_tensor_is_as_large_as_batch_times_parameters(name):
    random = torch.Generator().manual_seed(0)
    critic, vectors = CRITICS[name](random), torch.randn(200, SIZE, generator=random)
    with torch.profiler.profile(profile_memory=True) as profile:
        critic.gradient(
            CriticBatch(vectors, vectors.flip(0), torch.ones(200, 2)),
            Groups.single(len(critic.block_sizes), 1, CPU),
        )
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 4 * len(vectors) * len(critic.weights) / 5
