"""DP-FedAvg on a scenario's batches: DP-SGD by Opacus at each site, and Flower's weighted average.

A batch is trained on in the round in which this product would release it, with its site's whole budget, and
is then gone. In three things the baseline is let off: batch sizes count as public, a site that is offline
takes part all the same, and noise comes from a seeded generator.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal, Self

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from opacus import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from dpvger.base import stopping
from dpvger.encoders.choice import encoder_of
from dpvger.models.model import Prediction
from dpvger.privacy.accounting import COUNT_SHARE, training_multiplier
from dpvger.privacy.budget import Budget
from dpvger.secagg.masks import noise_part
from dpvger.studies.study import Study
from server.scenarios.batches import Batch
from server.scenarios.gatherings import summing_sites
from server.scenarios.scenario import Scenario
from server.service.link.in_process import federated_average

State = dict[str, Tensor]


@dataclass(frozen=True)
class Knobs:
    """What is tuned.

    Vectors are stretched to a length of about `scale`, and gradients are clipped to `clip` times that.
    `reach` sets the learning rate: it is about how far a logit can move in an average round. `steps` are per
    batch, shared evenly among `exchanges` of weights with the server. Later rounds slow down by the power
    `decay` of the records seen. `mask` drops the logits of labels that a batch does not declare, or holds
    them at zero.
    """

    reach: float = 100
    clip: float = 0.1
    steps: int = 16
    sample_rate: float = 0.25
    exchanges: int = 4
    momentum: float = 0
    decay: float = 0
    scale: float = 8
    hidden: tuple[int, ...] = ()
    mask: Literal["none", "drop", "zero"] = "none"


@dataclass(frozen=True)
class EncodedBatch:
    """One batch, encoded. `declared` marks the labels that it may hold."""

    round: int
    budget: Budget
    vectors: Tensor
    targets: Tensor
    declared: Tensor
    variance: float = 1


def summed(batches: Sequence[Batch], scenario: Scenario) -> list[Batch]:
    """The batches as DP-FedAvg sees them if every step's gradients go through the scenario's secure sum.

    That is DP-SGD on the members' records together, with the noise of all their parts.
    """
    assert scenario.aggregation is not None
    joined, groups = {site.name for site in summing_sites(scenario)}, defaultdict(list)
    for batch in batches:
        groups[batch.round, batch.budget, batch.labels, batch.site in joined or batch.site].append(batch)
    return [
        replace(
            group[0],
            rows=np.concatenate([batch.rows for batch in group]),
            variance=len(group) * noise_part(len(group), scenario.aggregation.colluders),
        )
        for group in groups.values()
    ]


def lessons_of(
    batches: Sequence[Batch], vectors: Tensor, targets: Tensor, study: Study
) -> list[EncodedBatch]:
    return [
        EncodedBatch(
            batch.round,
            batch.budget,
            vectors[batch.rows],
            targets[batch.rows],
            torch.tensor([label in batch.labels for label in study.labels]),
            batch.variance,
        )
        for batch in batches
        if len(batch.rows)
    ]


def noise_multiplier(budget: Budget, knobs: Knobs) -> float:
    """DP-SGD gets the whole budget, so the share that a noisy count would take is added back."""
    whole = Budget.model_construct(
        epsilon=budget.epsilon / (1 - COUNT_SHARE), delta=budget.delta / (1 - COUNT_SHARE)
    )
    return training_multiplier(whole, knobs.sample_rate, knobs.steps)


class FedAvg:
    """The global model. One network stands in turn for each site's copy.

    `ghost` clipping gives the same result as Opacus's default mode, and is far quicker.
    """

    def __init__(self, study: Study, knobs: Knobs, seed: int, ghost: bool = True) -> None:
        encoder = encoder_of(study)
        self._labels, self._knobs, self._scale = study.labels, knobs, knobs.scale / encoder.bound
        self._random = torch.Generator().manual_seed(seed)
        self._network = _network((encoder.dimension, *knobs.hidden, len(study.labels)), self._random)
        self._clip = knobs.clip * knobs.scale
        self._seen = torch.zeros(len(study.labels), dtype=torch.bool)
        self._ghost = ghost
        self._module = (
            GradSampleModuleFastGradientClipping(
                self._network, max_grad_norm=self._clip, loss_reduction="sum"
            )
            if ghost
            else GradSampleModule(self._network, loss_reduction="sum")
        )

    def rounds(self, lessons: Sequence[EncodedBatch]) -> Iterator[int]:
        """Trains on the lessons, which come by round, and yields each round as it ends."""
        knobs = self._knobs
        rounds = [list(group) for _, group in groupby(lessons, lambda lesson: lesson.round)]
        sizes = np.array([sum(len(lesson.targets) for lesson in group) for group in rounds])
        for group, size, seen in zip(rounds, sizes, sizes.cumsum(), strict=True):
            # A small round has noisy gradients and little to teach, so it moves the weights less.
            reach = knobs.reach * size / sizes.mean() * min(1, sizes.mean() / seen) ** knobs.decay
            rate = float(reach * (1 - knobs.momentum) / (self._clip * knobs.scale * knobs.steps))
            for steps in np.array_split(range(knobs.steps), min(knobs.exchanges, knobs.steps)):
                start = self.state()
                replies = [self._reply(lesson, start, rate, len(steps)) for lesson in group]
                self._network.load_state_dict(federated_average(replies).to_torch_state_dict())
            for lesson in group:
                self._seen |= lesson.declared
            yield group[0].round

    def fit(self, lessons: Sequence[EncodedBatch]) -> Self:
        for _ in self.rounds(lessons):
            stopping.check()
        return self

    @torch.no_grad()
    def predict_vectors(self, vectors: Tensor) -> Prediction:
        logits = self._network(vectors * self._scale).double().nan_to_num(0, 1e30, -1e30)
        if self._seen.any():
            logits[:, ~self._seen] = -math.inf
        return Prediction(self._labels, logits.softmax(1).numpy())

    def state(self) -> State:
        return {name: tensor.clone() for name, tensor in self._network.state_dict().items()}

    def _reply(self, lesson: EncodedBatch, start: State, rate: float, steps: int) -> RecordDict:
        self._network.load_state_dict(start)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            self._descend(lesson, rate, steps)
        state = self.state()
        if self._knobs.mask != "none":
            # The outputs of absent labels got nothing but noise.
            for name in list(state)[-2:]:
                state[name][~lesson.declared] = start[name][~lesson.declared]
        size = MetricRecord({"num-examples": len(lesson.targets)})
        return RecordDict({"arrays": ArrayRecord(state), "metrics": size})

    def _descend(self, lesson: EncodedBatch, rate: float, steps: int) -> None:
        knobs, size = self._knobs, len(lesson.targets)
        optimiser = (DPOptimizerFastGradientClipping if self._ghost else DPOptimizer)(
            torch.optim.SGD(self._network.parameters(), rate / (size * knobs.sample_rate), knobs.momentum),
            noise_multiplier=noise_multiplier(lesson.budget, knobs) * math.sqrt(lesson.variance),
            max_grad_norm=self._clip,
            expected_batch_size=None,
            loss_reduction="sum",
            generator=self._random,
        )
        loss = nn.CrossEntropyLoss(reduction="sum")
        if self._ghost:
            loss = DPLossFastGradientClipping(self._module, optimiser, loss, "sum")
        for _ in range(steps):
            rows = (torch.rand(size, generator=self._random) < knobs.sample_rate).nonzero()[:, 0]
            optimiser.zero_grad()
            logits = self._module(lesson.vectors.index_select(0, rows).mul_(self._scale))
            if knobs.mask != "none":
                logits = logits.masked_fill(~lesson.declared, -1e9 if knobs.mask == "drop" else 0)
            loss(logits, lesson.targets[rows]).backward()
            optimiser.step()


def _network(sizes: Sequence[int], random: torch.Generator) -> nn.Sequential:
    """The last layer starts at zero, so that no label is favoured by chance."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        linear = nn.Linear(inputs, outputs)
        nn.init.zeros_(linear.bias)
        nn.init.normal_(linear.weight, std=math.sqrt(2 / inputs) * (depth < len(sizes)), generator=random)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])
