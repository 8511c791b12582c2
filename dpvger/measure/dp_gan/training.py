"""The contest between a generator and its critic, whatever the source of the critic's gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpvger.base import stopping
from dpvger.encoders.choice import encoder_of
from dpvger.measure.dp_gan.critic import Critic, CriticBatch
from dpvger.measure.dp_gan.network import GeneratorNetwork
from dpvger.measure.dp_gan.wasserstein import WassersteinCritic
from dpvger.measure.settings import DpGanSettings
from dpvger.studies.study import Study

PLAIN_BATCH = 64
GENERATOR_BATCH = 128
LINEAR_SCALE = 0.5


@dataclass(frozen=True)
class CriticRecipe:
    """What suits one form of critic. `decay` holds down the noise that its weights gather."""

    hidden: tuple[int, ...]
    learning_rate: float
    decay: float
    damping: float


RECIPES = {
    ("wasserstein", "dense"): CriticRecipe((32,), 0.004, 0.5, 3.0),
    ("standard", "dense"): CriticRecipe((32,), 0.01, 0.5, 0.0),
    ("standard", "convolutional"): CriticRecipe((8,), 0.02, 5.0, 0.0),
}


@dataclass(frozen=True)
class Phase:
    """`gradient` takes fakes as the critic sees them. `prepare` does too, once per generator step."""

    steps: int
    batch_size: int
    gradient: Callable[[Tensor], Tensor]
    prepare: Callable[[Tensor], None] = lambda fakes: None
    pace: float = 1.0
    noisy: bool = False


class Gan:
    """Holds no record. `seed` gives the initial weights and the fakes, which need not be secret."""

    def __init__(self, study: Study, settings: DpGanSettings, seed: int, device: torch.device) -> None:
        self.settings = settings
        self._recipe = RECIPES[settings.loss, settings.critic]
        self.random = torch.Generator(device).manual_seed(seed)
        self._gain = _gain(study, device)
        size = encoder_of(study).dimension
        output, scale = (
            ("sigmoid", 1.0) if study.encoder.kind == "pixels" else ("linear", LINEAR_SCALE / self._gain)
        )
        self.generator = GeneratorNetwork.fresh(
            [settings.latent, *settings.hidden, size], output, scale, self.random
        )
        self.critic = _critic(
            study, settings, [size, *(settings.critic_hidden or self._recipe.hidden)], self.random
        )
        self._centre = self.generator.sample(GENERATOR_BATCH, self.random).mean(0)

    def seen(self, vectors: Tensor) -> Tensor:
        """The critic's view. Centring on the fakes' mean is free, and shortens the gradients to clip."""
        return torch.add(self._centre * -self._gain, vectors, alpha=self._gain)

    def plain_batch(self, vectors: Tensor, fakes: Tensor) -> CriticBatch:
        """As many of `vectors` as there are fakes, drawn with no secrecy."""
        rows = torch.randint(len(vectors), (len(fakes),), generator=self.random, device=vectors.device)
        coins = torch.rand(len(fakes), 2, generator=self.random, device=vectors.device)
        return CriticBatch(self.seen(vectors.index_select(0, rows)), fakes, coins)

    def train_plainly(self, vectors: Tensor, steps: int) -> None:
        """With no clipping and no noise: for public data, or for a baseline without privacy."""

        def gradient(fakes: Tensor) -> Tensor:
            return self.critic.gradient(self.plain_batch(vectors, fakes), None) / len(fakes)

        self.train(Phase(steps, PLAIN_BATCH, gradient))

    def train(self, phase: Phase) -> None:
        """Leaves in `generator` an average of its weights, mostly over the last third of the steps."""
        settings, average = self.settings, self.generator.copy()
        weights = [array.requires_grad_() for array in self.generator.arrays.values()]
        optimiser = torch.optim.Adam(weights, settings.learning_rate * phase.pace, (0.5, 0.99), fused=True)
        critic_optimiser = torch.optim.AdamW(
            [self.critic.weights],
            settings.critic_learning_rate or self._recipe.learning_rate,
            (0.5, 0.99),
            weight_decay=self._recipe.decay if phase.noisy else 0,
            fused=True,
        )
        for turn in range(math.ceil(phase.steps / settings.critic_steps)):
            stopping.check()
            with torch.no_grad():
                fakes = self.generator.sample(phase.batch_size, self.random)
            self._centre.lerp_(fakes.mean(0), 0.1)
            fakes = self.seen(fakes)
            phase.prepare(fakes)
            for _ in range(min(settings.critic_steps, phase.steps - turn * settings.critic_steps)):
                self.critic.weights.grad = phase.gradient(fakes)
                critic_optimiser.step()
            self._improve_generator(optimiser, weights, min(phase.batch_size, GENERATOR_BATCH))
            for mean, array in zip(average.arrays.values(), weights, strict=True):
                mean.lerp_(array.detach(), 1 / (1 + turn / 5))
        self.generator = average

    def _improve_generator(self, optimiser: torch.optim.Adam, weights: list[Tensor], size: int) -> None:
        optimiser.zero_grad()
        loss = self.critic.generator_loss(self.seen(self.generator.sample(size, self.random)))
        loss.backward(inputs=weights)
        # Plain Adam gives full steps to weights whose gradient is only the critic's noise, such as those of
        # an image's background. A floor near the typical gradient holds them still.
        assert weights[-2].grad is not None
        typical = float(weights[-2].grad.square().mean().sqrt())
        optimiser.param_groups[0]["eps"] = self._recipe.damping * typical + 1e-12
        optimiser.step()


def _gain(study: Study, device: torch.device) -> float:
    """Brings any encoder's vectors to the scale that the defaults suit, judged on a fixed test picture."""
    image = study.data.image
    if image is None:
        return 1.0
    picture = np.zeros((1, image.height, image.width, image.channels), np.uint8)
    picture[:, image.height // 4 : -image.height // 4, image.width // 4 : -image.width // 4] = 255
    return 14 / max(float(encoder_of(study).encode(picture, device).norm()), 1e-3)


def _critic(study: Study, settings: DpGanSettings, sizes: list[int], random: torch.Generator) -> Critic:
    if settings.loss == "wasserstein":
        return WassersteinCritic(sizes, settings.penalty, random)
    from dpvger.generators.dp_gan import standard  # Imports Opacus, which a server never needs.

    if settings.critic == "dense":
        return standard.StandardCritic(standard.dense(sizes), random)
    assert study.data.image is not None
    layers = standard.convolutional(study.data.image, sizes[1:])
    return standard.StandardCritic(layers, random)
