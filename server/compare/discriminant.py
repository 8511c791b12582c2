"""Bayes' rule on each label's Gaussian: what the releases give with no network and no training."""

import math

import torch
from torch import Tensor

from dpvger.base.devices import CPU
from dpvger.learning.replay import Replay
from dpvger.models.model import Prediction

SAMPLES = 3000
RIDGE = 0.1


def discriminant(replay: Replay, vectors: Tensor, all_gaussian: bool) -> Prediction:
    """Quadratic, which is linear where labels share a covariance. Priors come from the noisy counts."""
    labels = replay.study.labels
    logits = torch.full((len(vectors), len(labels)), -math.inf, dtype=torch.float64)
    released = {label: (each.mean, each.covariance) for label, each in replay.gaussians().items()}
    for label, (mean, covariance) in (released if all_gaussian else _from_samples(replay)).items():
        density = torch.distributions.MultivariateNormal(mean, covariance, validate_args=False)
        logits[:, labels.index(label)] = density.log_prob(vectors.double()) + math.log(replay.counts[label])
    return Prediction(labels, logits.softmax(1).numpy())


def _from_samples(replay: Replay) -> dict[str, tuple[Tensor, Tensor]]:
    """Other kinds of generator release no moments."""
    samples, targets = replay.sampler(CPU)(SAMPLES, torch.Generator().manual_seed(0))
    ridge = (RIDGE * samples.var(0).mean() + 1e-9) * torch.eye(samples.shape[1])
    groups = {label: samples[targets == index].double() for index, label in enumerate(replay.labels)}
    return {label: (own.mean(0), own.T.cov() + ridge) for label, own in groups.items()}
