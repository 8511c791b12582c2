import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import dpvger
from dpvger.base.devices import CPU
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.variational import train_network
from dpvger.models.classifiers import Layer
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import load_stream
from server.simulate.trial import final_scores


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def overlapping(per_label, random):
    """Two unit Gaussians at -1 and 1, for which the true log odds are 2x."""
    targets = torch.arange(2).repeat_interleave(per_label)
    return torch.randn(2 * per_label, 1, generator=random) + 2 * targets[:, None] - 1, targets


def test_the_divergence_is_that_of_two_gaussians():
    layer = Layer(5, 3, seeded())
    posterior = Normal(layer.mean, (layer.log_variance / 2).exp())
    expected = kl_divergence(posterior, Normal(0, layer.prior_variance**0.5)).sum()
    torch.testing.assert_close(layer.divergence(), expected)


@torch.no_grad()
def test_sampled_activations_match_sampled_weights():
    layer, random, row = Layer(3, 2, seeded()), seeded(1), torch.tensor([1.0, -2, 3])
    local = layer(row.expand(4000, 3), random)
    whole = torch.stack([torch.cat([row, torch.ones(1)]) @ layer.draw(random) for _ in range(4000)])
    torch.testing.assert_close(torch.std_mean(local, 0), torch.std_mean(whole, 0), atol=0.08, rtol=0)


def test_training_finds_the_true_probabilities_and_follows_its_seed():
    def probabilities(seed):
        network = train_network(overlapping, (1, 2), 10_000, ClassifierSettings(), seed, CPU)
        return network.probabilities(points, torch.zeros(2), draws=200)[:, 1]

    points = torch.linspace(-1.5, 1.5, 7)[:, None]
    found = probabilities(0)
    torch.testing.assert_close(found, (2 * points[:, 0]).sigmoid(), atol=0.05, rtol=0)
    assert torch.equal(found, probabilities(0))


@pytest.mark.slow
def test_the_default_recipe_reads_digits():
    """Measured at 0.98, with a standard deviation near 0.001."""
    path = find_scenario("three_hospitals")
    scenario = load_scenario(path, ["rounds=1", "sites=1", "privacy.delta=1e-8"])
    assert final_scores(scenario, load_stream(scenario, path))["accuracy"] > 0.96


def test_a_table_with_many_labels_is_learned_in_the_default_steps():
    random = np.random.default_rng(0)
    means, labels = random.normal(size=(40, 10)), random.integers(40, size=20_000)
    rows = means[labels] + random.normal(0, 0.5, (20_000, 10))
    columns = {f"x{index}": {"min": -6, "max": 6} for index in range(10)}
    study = dpvger.Study(name="many", encoder="table", data={"labels": range(40), "columns": columns})
    release = dpvger.fit_release(study, rows, labels, dpvger.Budget(epsilon=20, delta=1e-6))
    assert dpvger.train([release]).predict(rows).probabilities[np.arange(20_000), labels].mean() > 0.9
