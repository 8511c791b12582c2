"""DP-FedAvg on a scenario's batches: DP-SGD by Opacus at each site, and Flower's weighted average.

A batch is trained on in the round in which this product would release it, with its site's whole budget, and
is then gone. In three things the baseline is let off: batch sizes count as public, a site that is offline
takes part all the same, and noise comes from a seeded generator. It also gets a number's mean and deviation,
or the baseline hazard of a time to an event, for free.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial, reduce
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from opacus import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.models.model import Prediction
from dpvger.models.outcome_scores import outcome_scores
from dpvger.models.scores import scores
from dpvger.privacy.accounting import COUNT_SHARE, training_multiplier
from dpvger.privacy.budget import Budget
from dpvger.secagg.masks import noise_part
from dpvger.studies.records import Records
from dpvger.studies.study import Study
from server.compare.regressions import Targets
from server.core.results import Json
from server.scenarios.arrivals import Arrivals, HashedSplit, first_rows
from server.scenarios.scenario import Scenario, summing_sites, with_sum
from server.scenarios.sources import Stream
from server.service.link.in_process import federated_average
from server.simulate.trial import NO_RELEASE

State = dict[str, Tensor]


@dataclass(frozen=True)
class Hyperparameters:
    """What is tuned.

    Vectors are stretched to a length of about `scale`, and gradients are clipped to `clip` times that.
    The `learning_rate` is about how far a logit can move in an average round. `steps` are per batch, shared
    evenly among `exchanges` of weights with the server. Later rounds slow down by the power `decay` of the
    records seen. `mask` drops the logits of labels that a batch does not declare, or holds them at zero.
    """

    learning_rate: float = 100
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
class Batch:
    """`labels` are those declared, and `rows` index the arrivals. `variance` is its noise over one site's."""

    site: str
    budget: Budget
    round: int
    labels: tuple[str, ...]
    rows: Array
    variance: float = 1


def batches_of(scenario: Scenario, arrivals: Arrivals, in_sums: bool = False) -> list[Batch]:
    """By round, then by site."""
    batches, timetable, every = [], scenario.timetable, tuple(scenario.data.labels)
    for index, site in enumerate(scenario.sites):
        rows = first_rows(arrivals, index)
        rounds, budget = arrivals.rounds[rows], scenario.policy(site).privacy
        for first, last, _ in scenario.windows(site):
            own = rows[(first <= rounds) & (rounds <= last)]
            batches.append(Batch(site.name, budget, last, timetable.declared(first, last, every), own))
    if not any(batch.labels for batch in batches):
        raise InputError(NO_RELEASE)
    batches.sort(key=lambda batch: batch.round)
    return summed(batches, with_sum(scenario)) if in_sums else batches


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


def encoded(batches: Sequence[Batch], vectors: Tensor, targets: Tensor, study: Study) -> list[EncodedBatch]:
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


def targets_of(study: Study, records: Records) -> tuple[Tensor, Targets | None]:
    if records.outcomes is None:
        return torch.tensor(records.labels), None
    task = Targets(study, records.outcomes)
    return torch.tensor(task.targets).float(), task


def truth_of(records: Records) -> Array:
    return records.labels if records.outcomes is None else records.outcomes


def scores_of(study: Study, predicted: Prediction | Array, truth: Array) -> Json:
    if isinstance(predicted, Prediction):
        return scores(predicted, truth)
    assert study.data.outcome is not None
    return outcome_scores(study.data.outcome, predicted, truth, detail=False)


def noise_multiplier(budget: Budget, settings: Hyperparameters) -> float:
    """DP-SGD gets the whole budget, so the share that a noisy count would take is added back."""
    whole = Budget.model_construct(
        epsilon=budget.epsilon / (1 - COUNT_SHARE), delta=budget.delta / (1 - COUNT_SHARE)
    )
    return training_multiplier(whole, settings.sample_rate, settings.steps)


class FedAvg:
    """The global model. One network stands in turn for each site's copy.

    Without `opacus`, the same steps are taken directly, in a fraction of the time. That serves the tuning.
    An outcome that is no class has a `task`.
    """

    def __init__(
        self,
        study: Study,
        settings: Hyperparameters,
        seed: int,
        opacus: bool = True,
        task: Targets | None = None,
    ) -> None:
        encoder, self._task = encoder_of(study), task
        self._labels, self._knobs, self._scale = study.labels, settings, settings.scale / encoder.bound
        self._random = torch.Generator().manual_seed(seed)
        self._network = _network((encoder.dimension, *settings.hidden, len(study.labels)), self._random)
        self._clip = settings.clip * settings.scale
        self._seen = torch.zeros(len(study.labels), dtype=torch.bool)
        wrapped = partial(
            GradSampleModuleFastGradientClipping, max_grad_norm=self._clip, loss_reduction="sum"
        )
        self._module = wrapped(self._network) if opacus else None

    def rounds(self, batches: Sequence[EncodedBatch]) -> Iterator[int]:
        """Trains on the batches, which come by round, and yields each round as it ends."""
        settings = self._knobs
        rounds = [list(group) for _, group in groupby(batches, lambda batch: batch.round)]
        sizes = np.array([sum(len(batch.targets) for batch in group) for group in rounds])
        for group, size, seen in zip(rounds, sizes, sizes.cumsum(), strict=True):
            # A small round has noisy gradients and little to teach, so it moves the weights less.
            pace = (
                settings.learning_rate * size / sizes.mean() * min(1, sizes.mean() / seen) ** settings.decay
            )
            rate = float(pace * (1 - settings.momentum) / (self._clip * settings.scale * settings.steps))
            for steps in np.array_split(range(settings.steps), min(settings.exchanges, settings.steps)):
                start = self.state()
                replies = [self._reply(batch, start, rate, len(steps)) for batch in group]
                self._network.load_state_dict(federated_average(replies).to_torch_state_dict())
            for batch in group:
                self._seen |= batch.declared
            yield group[0].round

    def fit(self, batches: Sequence[EncodedBatch]) -> Self:
        for _ in self.rounds(batches):
            stopping.check()
        return self

    @torch.no_grad()
    def predict_vectors(self, vectors: Tensor) -> Prediction:
        logits = self._network(vectors * self._scale).double().nan_to_num(0, 1e30, -1e30)
        if self._seen.any():
            logits[:, ~self._seen] = -math.inf
        return Prediction(self._labels, logits.softmax(1).numpy())

    @torch.no_grad()
    def predicted(self, vectors: Tensor) -> Prediction | Array:
        if not self._task:
            return self.predict_vectors(vectors)
        return self._task.values(self._network(vectors * self._scale)[:, 0].double().nan_to_num().numpy())

    def state(self) -> State:
        return {name: tensor.clone() for name, tensor in self._network.state_dict().items()}

    def _reply(self, batch: EncodedBatch, start: State, rate: float, steps: int) -> RecordDict:
        self._network.load_state_dict(start)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            self._descend(batch, rate, steps)
        state = self.state()
        if self._knobs.mask != "none":
            # The outputs of absent labels got nothing but noise.
            for name in list(state)[-2:]:
                state[name][~batch.declared] = start[name][~batch.declared]
        size = MetricRecord({"num-examples": len(batch.targets)})
        return RecordDict({"arrays": ArrayRecord(state), "metrics": size})

    def _descend(self, batch: EncodedBatch, rate: float, steps: int) -> None:
        settings, size = self._knobs, len(batch.targets)
        multiplier = noise_multiplier(batch.budget, settings) * math.sqrt(batch.variance)
        optimiser = torch.optim.SGD(
            self._network.parameters(), rate / (size * settings.sample_rate), settings.momentum
        )
        kind = self._task and (nn.MSELoss if self._task.numbers else nn.PoissonNLLLoss)
        loss = (kind or nn.CrossEntropyLoss)(reduction="sum")
        if self._module:
            optimiser = DPOptimizerFastGradientClipping(
                optimiser,
                noise_multiplier=multiplier,
                max_grad_norm=self._clip,
                expected_batch_size=None,
                loss_reduction="sum",
                generator=self._random,
            )
            loss = DPLossFastGradientClipping(self._module, optimiser, loss, "sum")
        for _ in range(steps):
            rows = (torch.rand(size, generator=self._random) < settings.sample_rate).nonzero()[:, 0]
            values = [batch.vectors.index_select(0, rows).mul_(self._scale)]
            for layer in [self._module] if self._module else self._network:
                values.append(layer(values[-1]))
            logits, targets = values[-1], batch.targets[rows]
            if settings.mask != "none":
                logits = logits.masked_fill(~batch.declared, -1e9 if settings.mask == "drop" else 0)
            if self._task:
                logits, targets = (logits[:, 0] + targets[:, 1].log()).clamp(-30, 30), targets[:, 0]
            if self._module:
                optimiser.zero_grad()
                loss(logits, targets).backward()
            else:
                self._set_gradients(
                    values[::2], torch.autograd.grad(loss(logits, targets), values[1::2]), multiplier
                )
            optimiser.step()

    @torch.no_grad()
    def _set_gradients(self, inputs: Sequence[Tensor], slopes: Sequence[Tensor], multiplier: float) -> None:
        """A row's gradient in a layer is the outer product of its slope and its input, or 1 for the bias."""
        pairs = list(zip(inputs, slopes, strict=True))
        squares = [(given.square().sum(1) + 1) * slope.square().sum(1) for given, slope in pairs]
        factors = (self._clip / (reduce(torch.add, squares).sqrt() + 1e-6)).clamp(max=1)
        sums = (it for given, slope in pairs for it in ((slope.T * factors) @ given, factors @ slope))
        for weights, total in zip(self._network.parameters(), sums, strict=True):
            weights.grad = total + torch.normal(
                0, multiplier * self._clip, total.shape, generator=self._random
            )


def _network(sizes: Sequence[int], random: torch.Generator) -> nn.Sequential:
    """The last layer starts at zero, so that no label is favoured by chance."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        linear = nn.Linear(inputs, outputs)
        nn.init.zeros_(linear.bias)
        nn.init.normal_(linear.weight, std=math.sqrt(2 / inputs) * (depth < len(sizes)), generator=random)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


# Tuning, on a validation split of the training records. The search is not charged to the budget.

VALIDATION_SHARE = 0.2
FEW_RECORDS = 20_000
LEAST_GAIN = 0.001
PASSES = 2
SCANNED_RATES = (3, 30, 300)
LADDERS: dict[str, Sequence[Any]] = {
    "learning_rate": (0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000),
    "scale": (1, 3, 8, 24),
    "clip": (0.01, 0.1, 0.4, 1),
    "decay": (0, 0.5, 1),
    "exchanges": (1, 4, 16),
    "momentum": (0, 0.7),
    "sample_rate": (0.06, 0.25, 1),
    "steps": (4, 16, 64, 128),
}


@dataclass(frozen=True)
class ValidationSplit:
    """The scenario's batches less the validation records, and those records. No test record is here."""

    study: Study
    batches: list[EncodedBatch]
    vectors: Tensor
    truth: Array
    task: Targets | None = None

    def score(self, settings: Hyperparameters, metric: str) -> float:
        """With few records the noise sways a score, and a run is cheap, so three are averaged."""
        few = sum(len(batch.targets) for batch in self.batches) < FEW_RECORDS
        models = (FedAvg(self.study, settings, seed, False, self.task) for seed in range(3 if few else 1))
        predicted = (model.fit(self.batches).predicted(self.vectors) for model in models)
        return fmean(scores_of(self.study, each, self.truth)[metric] or 0 for each in predicted)


def validation_rows(scenario: Scenario, records: Records) -> Array:
    """A mask. All rows of one id fall on the same side."""
    return HashedSplit(records, scenario.seed).draw("validation") < VALIDATION_SHARE


def split_of(scenario: Scenario, stream: Stream, in_sums: bool = False) -> ValidationSplit:
    records, batches = stream.arrivals.records, batches_of(scenario, stream.arrivals, in_sums)
    held_out = validation_rows(scenario, records)
    rows = np.concatenate([batch.rows[held_out[batch.rows]] for batch in batches])
    rest = [replace(batch, rows=batch.rows[~held_out[batch.rows]]) for batch in batches]
    vectors = encoder_of(stream.study).encode(records.values, CPU)
    targets, task = targets_of(stream.study, records)
    training = encoded(rest, vectors, targets, stream.study)
    return ValidationSplit(stream.study, training, vectors[rows], truth_of(records)[rows], task)


class Search:
    """Climbs one hyperparameter's ladder at a time. `tried` holds the score of every setting that was run."""

    def __init__(self, score: Callable[[Hyperparameters], float]) -> None:
        self._score = score
        self.tried: dict[Hyperparameters, float] = {}

    def score(self, settings: Hyperparameters) -> float:
        if settings not in self.tried:
            self.tried[settings] = self._score(settings)
        return self.tried[settings]

    def climb(self, best: Hyperparameters, name: str) -> Hyperparameters:
        """Walks down the ladder, or else up, for as long as each rung gains."""
        ladder = LADDERS[name]
        start = ladder.index(getattr(best, name))
        for rungs in (ladder[:start][::-1], ladder[start + 1 :]):
            found = best
            for rung in rungs:
                if self.score(candidate := replace(found, **{name: rung})) < self.score(found) + LEAST_GAIN:
                    break
                found = candidate
            if found != best:
                return found
        return best

    def best(self, starts: Sequence[Hyperparameters]) -> Hyperparameters:
        """The score can have two peaks in `learning_rate`, so the climb begins with a scan of it."""
        best = max(
            (
                replace(each, learning_rate=learning_rate)
                for each in starts
                for learning_rate in SCANNED_RATES
            ),
            key=self.score,
        )
        for _ in range(PASSES):
            for name in LADDERS:
                best = self.climb(best, name)
        return best


def tune(
    split: ValidationSplit, masked: bool, hidden: tuple[int, ...], metric: str
) -> tuple[Hyperparameters, Json]:
    """The best settings and the search's record. A linear model is tuned, then `hidden` layers are tried."""
    search = Search(lambda settings: split.score(settings, metric))
    best = search.best(
        [Hyperparameters(mask="drop"), Hyperparameters(mask="zero")] if masked else [Hyperparameters()]
    )
    best = max(best, search.climb(replace(best, hidden=hidden), "learning_rate"), key=search.score)
    tried = [{**asdict(settings), metric: score} for settings, score in search.tried.items()]
    return best, {"chosen": asdict(best), "validation_records": len(split.truth), "tried": tried}
