"""At the site: a noisy count, then DP-SGD on the critic. The generator only ever sees the critic."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.special import ndtr

from dpvger.base.devices import full_precision
from dpvger.measure.dp_gan import groups as clipping
from dpvger.measure.dp_gan.critic import CriticBatch
from dpvger.measure.dp_gan.groups import Groups
from dpvger.measure.dp_gan.training import PLAIN_BATCH, Gan, Phase
from dpvger.measure.kinds import Task
from dpvger.measure.settings import DpGanSettings
from dpvger.privacy.accounting import count_mechanism, training_multiplier
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.calibration import gaussian_mu
from dpvger.privacy.curator import Curator
from dpvger.release import Generator
from dpvger.studies.study import Study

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
