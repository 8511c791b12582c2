"""At the site: a noisy count, then DP-SGD on the critic. The generator only ever sees the critic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from dpvger.base import stopping
from dpvger.base.devices import full_precision
from dpvger.encoders.choice import encoder_of
from dpvger.measure.dp_gan import network as clipping
from dpvger.measure.dp_gan.network import Critic, CriticBatch, GeneratorNetwork, Groups
from dpvger.measure.dp_gan.wasserstein import WassersteinCritic
from dpvger.measure.kinds import Task
from dpvger.measure.settings import DpGanSettings
from dpvger.privacy.accounting import count_mechanism, gaussian_mu, training_multiplier
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.curator import Curator
from dpvger.release import Generator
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
    from dpvger.measure.dp_gan import standard  # Imports Opacus, which a server never needs.

    if settings.critic == "dense":
        return standard.StandardCritic(standard.dense(sizes), random)
    assert study.data.image is not None
    layers = standard.convolutional(study.data.image, sizes[1:])
    return standard.StandardCritic(layers, random)


PACE_AFTER_WARM_START = 0.15


def fit(vectors: Tensor, task: Task, curator: Curator) -> Generator:
    """A GAN's generator that is DP, within the task's budget, for adding or removing one of `vectors`."""
    settings = task.settings
    assert isinstance(settings, DpGanSettings)
    count = curator.count(count_mechanism(task.budget), len(vectors))
    steps, batch_size, rate = schedule(count, task.budget, settings)
    with full_precision(vectors.device), torch.enable_grad():
        gan = Gan(task.study, settings, task.seed, vectors.device)
        public, pace = _warm_start(gan, task)
        critic = _PrivateCritic(gan, vectors, public, curator)
        mechanism = Mechanism(
            name="critic",
            sensitivity=clipping.group_sensitivity(critic.groups.weights),
            noise_multiplier=training_multiplier(task.budget, rate, steps),
            sample_rate=rate,
            steps=steps,
        )
        gradient = partial(critic.gradient, mechanism)
        gan.train(Phase(steps, batch_size, gradient, critic.adapt, pace, noisy=True))
    return gan.generator.released(count)


def fit_without_privacy(vectors: Tensor, study: Study, settings: DpGanSettings, seed: int) -> Generator:
    """For the VGER baseline. It has no receipt, so no release can hold it."""
    gan = Gan(study, settings, seed, vectors.device)
    gan.train_plainly(vectors, settings.steps or 3000)
    return gan.generator.released(len(vectors))


def schedule(count: int, budget: Budget, settings: DpGanSettings) -> tuple[int, int, float]:
    """Critic steps, expected batch size and sampling rate, from the noisy count.

    The count is rounded to a quarter of an octave, so that labels of like size share one calibration.
    """
    size = round(2 ** (round(4 * math.log2(max(count, 1))) / 4))
    signal = size * gaussian_mu(budget.epsilon, budget.delta)
    steps = settings.steps or min(max(round(18 * math.sqrt(signal)), 60), 1500)
    batch_size = settings.batch_size or min(max(size // 25, 256), 2048)
    # Fewer records than this are lost in the count's noise, and a GAN needs some fakes to learn from.
    size = max(size, 32)
    return steps, min(batch_size, size), min(batch_size / size, 1.0)


def _warm_start(gan: Gan, task: Task) -> tuple[Tensor | None, float]:
    """Trains on the label's public vectors, else on others. Returns those, and the pace to go on at."""
    for vectors, pace in (task.public, PACE_AFTER_WARM_START), (task.public_others, 1.0):
        if vectors is not None and len(usable := vectors[vectors.isfinite().all(1)]):
            gan.train_plainly(usable, gan.settings.warm_steps)
            return usable, pace if gan.settings.warm_steps else 1.0
    return None, 1.0


class _PrivateCritic:
    """The one place where a GAN touches private vectors."""

    def __init__(self, gan: Gan, vectors: Tensor, public: Tensor | None, curator: Curator) -> None:
        self._gan, self._vectors, self._public, self._curator = gan, vectors, public, curator
        sizes = gan.critic.block_sizes
        if public is None:
            self.groups = Groups.single(len(sizes), gan.settings.clip, vectors.device)
        else:
            fakes = gan.seen(gan.generator.sample(PLAIN_BATCH, gan.random))
            squares = gan.critic.squares(gan.plain_batch(public, fakes))
            self.groups = Groups.clustered(squares, sizes, gan.settings.clip_groups)

    def adapt(self, fakes: Tensor) -> None:
        if self._public is not None:
            batch = self._gan.plain_batch(self._public, fakes[:PLAIN_BATCH])
            self.groups = self.groups.adapted(self._gan.critic.squares(batch))

    def gradient(self, mechanism: Mechanism, fakes: Tensor) -> Tensor:
        """Samples, clips, sums, adds noise, and divides by the expected batch size: the number of fakes."""
        rows = self._curator.sample(mechanism, len(self._vectors))
        # Pairing records with fakes by position would let one record shift the terms of all after it.
        coins = ndtr(self._curator.companions(len(rows), 2)).to(fakes.device)
        real = self._gan.seen(self._vectors.index_select(0, rows.to(fakes.device)))
        total = self._gan.critic.gradient(CriticBatch(real, fakes, coins), self.groups)
        return self._curator.release(mechanism, total).to(fakes.dtype).div_(len(fakes))
