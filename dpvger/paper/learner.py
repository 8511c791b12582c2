"""The paper's loop at one institution: learn a task, keep its generators, and let its records go."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from dpvger.api import fit_release
from dpvger.base import files
from dpvger.base.devices import CPU, pick_device
from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.settings import Settings, problem_at
from dpvger.base.yaml_file import validated
from dpvger.data.reading import as_records
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.estimate.pool import Draw, Replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import hidden_of
from dpvger.learning.variational import train_network
from dpvger.measure.kinds import Sampler
from dpvger.measure.settings import GeneratorSettings
from dpvger.models.model import Model, Prediction, parse_model
from dpvger.privacy.budget import Budget
from dpvger.release import Release, parse_release
from dpvger.studies.records import Records
from dpvger.studies.study import Study

FORMAT = 1
MAX_BYTES = 8 << 30


class _Setup(Settings):
    study: Study
    budget: Budget
    generator: GeneratorSettings
    classifier: ClassifierSettings
    jitter: float = Field(ge=0, le=100)
    seed: int = Field(ge=0, lt=2**63)

    @model_validator(mode="after")
    def _a_network(self) -> Self:
        if self.study.data.outcome:
            raise problem_at("study", "has `data.outcome`, and a Learner needs labels. Use `dpvger.train`.")
        if self.classifier.kind not in (None, "network"):
            raise problem_at(
                "classifier.kind", "must be network, which alone learns from records. Remove it."
            )
        return self


class Learner:
    """Learns tasks in turn, from each one's real records plus replay of the earlier ones.

    Each of `releases` is (epsilon, delta)-DP. **`model` is not private**, and so neither is a saved learner:
    it is trained on the latest task's real records. For a private classifier, call
    `dpvger.train(learner.releases)`. No record is kept after `learn` returns.
    """

    def __init__(
        self,
        study: Study,
        budget: Budget,
        *,
        generator: str | Mapping[str, Any] = "gaussian",
        classifier: Mapping[str, Any] | None = None,
        jitter: float = 0.0,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        given = {"generator": generator, "classifier": dict(classifier or {}), "jitter": jitter, "seed": seed}
        self._setup = validated(_Setup, {"study": study, "budget": budget, **given}, "Learner")
        self._device = pick_device(device)
        self.releases: tuple[Release, ...] = ()
        self.model: Model | None = None

    def learn(
        self,
        records: Any,
        labels: Any,
        *,
        declared: Sequence[str] | None = None,
        patients: Any = None,
        public: tuple[Any, Any] | None = None,
    ) -> Release:
        """Learns one task, and returns its release. The arguments are those of `fit_release`.

        If this fails or is interrupted, the learner is as it was. A record in two tasks pays twice.
        """
        setup = self._setup
        release = fit_release(
            setup.study,
            records,
            labels,
            setup.budget,
            patients=patients,
            declared=declared,
            generator=setup.generator.model_dump(),
            public=public,
            round=len(self.releases) + 1,
            seed=setup.seed,
            device=str(self._device),
        )
        if not release.generators:
            raise InputError("declared: is empty. Name the task's labels, or leave it out for all of them.")
        model = self._trained(release, as_records(setup.study.data, records, labels, patients).records)
        self.releases, self.model = (*self.releases, release), model
        return release

    def predict(self, records: Any) -> Prediction:
        if self.model is None:
            raise InputError("This learner has had no task yet. Call `learn` first.")
        found = self.model.predict(records)
        assert isinstance(found, Prediction)
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """One file with the settings, every release and the model. It is not private."""
        parts = {f"release{index}": release.data for index, release in enumerate(self.releases)}
        if self.model:
            parts["model"] = self.model.to_bytes()
        arrays = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()}
        header = self._setup.model_dump(mode="json")
        write_atomically(Path(path), files.pack("learner", FORMAT, self._setup.study.digest, header, arrays))

    def _trained(self, release: Release, task: Records) -> Model:
        """A fresh network, so that nothing of an earlier task's records outlives that task in it."""
        setup, replay = self._setup, Replay(self._setup.study)
        for each in self.releases:
            replay.add(each)
        earlier = replay.counts
        replay.add(release)
        rehearsal = Rehearsal(setup.study, setup.classifier, setup.jitter, setup.seed, self._device)
        real = {
            replay.labels.index(label): (vectors, len(vectors) / (len(vectors) + earlier.get(label, 0)))
            for label, vectors in rehearsal.by_label(task, list(release.generators)).items()
        }
        model = rehearsal.train(with_real(replay.sampler(self._device), real), replay.counts)
        return replace(model, releases=dict(replay.releases))


def load_learner(path: str | os.PathLike[str], device: str = "cpu") -> Learner:
    """Opens what `Learner.save` wrote. Raises InputError if it is damaged or of a later format."""
    source = str(path)
    contents = files.unpack(read_limited(Path(path), MAX_BYTES), "learner", FORMAT, source)
    setup = validated(_Setup, contents.header, source)
    options = setup.model_dump(exclude={"study", "budget"})
    learner = Learner(setup.study, setup.budget, **options, device=device)
    parts = {name: array.tobytes() for name, array in contents.arrays.items()}
    names = [f"release{index}" for index in range(len(parts) - 1)]
    if parts and set(parts) != {*names, "model"}:
        raise InputError(f"{source}: lacks its model or one of its releases. Get a fresh copy.")
    learner.releases = tuple(replace(parse_release(parts[it], source), own_study=setup.study) for it in names)
    for release in learner.releases:
        Replay(setup.study).check(release, source)
    learner.model = parse_model(parts["model"], source, pick_device(device)) if parts else None
    return learner


@dataclass(frozen=True)
class Rehearsal:
    """`jitter` is Gaussian noise on the inputs, as a multiple of the vectors' own spread."""

    study: Study
    classifier: ClassifierSettings
    jitter: float = 0.0
    seed: int = 0
    device: torch.device = CPU

    def by_label(self, records: Records, labels: Sequence[str]) -> dict[str, Tensor]:
        """The vectors of each of `labels` that has any."""
        encoder = encoder_of(self.study)
        rows = {label: records.labels == self.study.labels.index(label) for label in labels}
        return {
            label: encoder.encode(records.values[own], self.device)
            for label, own in rows.items()
            if own.any()
        }

    def train(self, draw: Draw, counts: Mapping[str, int], examples: int | None = None) -> Model:
        """`draw` gives the labels of `counts`, in their order. It stands for `examples`, or their total."""
        sizes = (encoder_of(self.study).dimension, *hidden_of(self.study, self.classifier), len(counts))
        draw = _jittered(draw, self.jitter) if self.jitter else draw
        examples = examples or sum(counts.values())
        network = train_network(draw, sizes, examples, self.classifier, self.seed, self.device)
        return Model(self.study, network, dict(counts), private=False, releases={})


def resampler(vectors: Tensor) -> Sampler:
    return lambda size, random: vectors[
        torch.randint(len(vectors), (size,), generator=random, device=random.device)
    ]


def balanced(samplers: Sequence[Sampler]) -> Draw:
    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        targets = torch.arange(len(samplers), device=random.device).repeat_interleave(per_label)
        return torch.cat([sampler(per_label, random) for sampler in samplers]), targets

    return draw


def with_real(replay: Draw, real: Mapping[int, tuple[Tensor, float]]) -> Draw:
    """`real` maps a label's position to its real vectors, and the share of its samples that they replace."""

    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = replay(per_label, random)
        for position, (own, share) in real.items():
            rows = (targets == position).nonzero()[: round(per_label * share), 0]
            vectors[rows] = resampler(own)(len(rows), random)
        return vectors, targets

    return draw


def _jittered(plain: Draw, jitter: float) -> Draw:
    """Besides smoothing the classifier, noise hides the texture by which it could tell real from replayed."""

    def draw(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = plain(per_label, random)
        spread = float(vectors[:: len(vectors) // 2000 + 1].var(0, correction=0).mean().sqrt())
        noise = torch.randn(vectors.shape, generator=random, device=vectors.device)
        return vectors.add_(noise, alpha=jitter * spread), targets

    return draw
