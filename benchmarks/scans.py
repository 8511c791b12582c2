"""Medical images: accuracy by encoder, the speed of public models, and large scans through a site.

python -m benchmarks.scans accuracy [--runs 5] [--only SETTING]...
python -m benchmarks.scans reference [--runs 5]
python -m benchmarks.scans noise [--runs 5]
python -m benchmarks.scans speed
python -m benchmarks.scans large [--count 20000]
"""

import io
import math
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import measure
from benchmarks.results import record
from benchmarks.trials import Setting, Trial
from dpvger import Study
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.base.machine import own_folder
from dpvger.data.reading import read_records, read_unlabelled
from dpvger.data.reference import write_reference
from dpvger.encoders import reference as whitened
from dpvger.encoders.base import Encoder
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.images import synthetic_scans
from dpvger.federation import credentials
from dpvger.models.model import Prediction
from dpvger.models.scores import brier, scores
from dpvger.privacy.accounting import gaussian_mu
from dpvger.studies.encoder_settings import EncoderKind, ReferenceSettings
from dpvger.studies.schema import ImageShape
from server.operate.new_server import create_study
from server.scenarios.sources import Stream
from sites.core.ledger import Ledger
from sites.service.worker import Worker
from tests.support.rig import STUDY
from tests.support.ward import Ward

ONE = {"rounds": 1, "sites": 1}
SUM = {"rounds": 12, "sites": 20, "aggregation": {"kind": "secure", "colluders": 1, "every": 12}}
SETTINGS = {
    "blood": Setting("blood_cells", 0.88, ONE),
    "blood-gradients": Setting("blood_cells", 0, ONE | {"encoder": "gradients"}),
    "blood-frozen": Setting("blood_cells", 0, ONE | {"encoder": "frozen"}),
    "blood-scenario": Setting("blood_cells", 0),
    "blood-sum": Setting("blood_cells", 0.87, SUM),
    "x-rays-frozen": Setting("pneumonia", 0.96, ONE | {"encoder": "frozen"}, "auc"),
    "x-rays-gradients": Setting("pneumonia", 0, ONE, "auc"),
    "x-rays-colour": Setting("pneumonia", 0, ONE | {"encoder": "colour"}, "auc"),
}
SCHEDULE = {"rounds": 24, "sites": 20, "aggregation": {"kind": "secure", "colluders": 1}}
PLAIN = {"rounds": 4, "sites": 3}
REFERENCE = {  # The encoder or the features that are whitened on public images, the sites, and the target.
    "both": ({"features": "both"}, ONE, 0.92),
    "colour": ({"features": "colour"}, ONE, 0),
    "frozen": ("frozen", ONE, 0),
    "none": ("colour", ONE, 0),
    "both-sum": ({"features": "both"}, SCHEDULE, 0.89),
    "frozen-sum": ("frozen", SCHEDULE, 0),
    "none-sum": ("colour", SCHEDULE, 0),
    "frozen-plain": ("frozen", PLAIN, 0),
    "none-plain": ("colour", PLAIN, 0),
}
VECTORS: defaultdict[EncoderKind, dict[int, Tensor]] = defaultdict(dict)
DESCENT = {"steps": (30, 100), "rate times steps": (15, 50, 150, 500), "clip": (0.03, 0.1, 0.5)}
BIAS = 0.2
Part = tuple[Tensor, Tensor]
"""Vectors and their labels."""
NOISY = {  # The scenario, the encoder, the number of records, and the share of labels that are not shuffled.
    "x-rays-none": ("pneumonia", "colour", 600, 0),
    "x-rays-weak": ("pneumonia", "colour", 600, 0.4),
    "x-rays": ("pneumonia", "colour", 600, 1),
    "x-rays-gradients-none": ("pneumonia", "gradients", 3000, 0),
    "blood-none": ("blood_cells", "colour", 1000, 0),
    "blood-weak": ("blood_cells", "colour", 1000, 0.4),
    "blood": ("blood_cells", "colour", 1000, 1),
}


@contextmanager
def remembering(encoder: EncoderKind) -> Iterator[None]:
    """Encodes each image once for all runs. A vector depends on its own image alone."""
    kind, known = resolve_name(encoder.code), VECTORS[encoder]
    encode = kind.encode

    def remembered(self: Encoder, values: Array, device: torch.device) -> Tensor:
        keys = [hash(image.tobytes()) for image in values]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip((keys[row] for row in new), encode(self, values[new], device), strict=True))
        return torch.stack([known[key] for key in keys]) if keys else encode(self, values, device)

    with mock.patch.object(kind, "encode", remembered):
        yield


def accuracy(runs: int = 5, only: list[str] | None = None) -> None:
    """On the test set, and then on a fifth of the training images, which that run does not learn from."""
    for name in only or SETTINGS:
        setting, parts, figures = SETTINGS[name], [], []
        trials = Trial(setting), Trial(setting, validation=True)
        with remembering(trials[0].scenario.encoder):
            for trial in trials:
                found = [trial.run(seed) for seed in range(runs)]
                values, error = [each[setting.figure] for each in found], np.mean([it["ece"] for it in found])
                figures += [np.mean(values), error]
                parts.append(
                    f"{np.mean(values):.4f} ({min(values):.4f} to {max(values):.4f}), ECE {error:.3f}"
                )
        record("scans", name, *figures)
        console.show(f"{name}: test {parts[0]}; validation {parts[1]}. Target {setting.target or 'none'}.")


def pinned(folder: Path, features: str, releases: int) -> dict:
    """The encoder that `dpvger data reference` prints, for every second image of the validation part."""
    keys = {
        "data": blood_data(folder) | {"source": None},
        "encoder": {"kind": "reference", "images": "public", "features": features},
    }
    (path := folder / "study.yaml").write_text(yaml.safe_dump(keys))
    with redirect_stdout(io.StringIO()) as said:
        write_reference(path, 4200, releases, 1.0)
    return yaml.safe_load(said.getvalue().splitlines()[-1])


def blood_data(folder: Path) -> dict:
    return {"source": str(folder), "labels": sorted(each.name for each in (folder / "train").iterdir())}


def descent(vectors: Tensor, labels: Tensor, steps: int, rate: float, clip: float) -> Tensor:
    """Logistic regression by private full-batch descent with momentum, at (1, 1e-6), with its bias last."""
    inputs, targets = functional.pad(vectors, (0, 1), value=BIAS), functional.one_hot(labels)
    weights, speed = torch.zeros(2, inputs.shape[1], targets.shape[1])
    sigma, lengths = math.sqrt(steps) / gaussian_mu(1, 1e-6), inputs.norm(dim=1, keepdim=True)
    for _ in range(steps):
        errors = (inputs @ weights).softmax(1) - targets
        errors /= (errors.norm(dim=1, keepdim=True) * lengths).clamp(min=clip)
        speed = 0.9 * speed + (inputs.T @ errors + sigma * torch.randn_like(weights)) / len(inputs)
        weights = weights - rate * speed
    return weights


def tuned_descent(labels: tuple[str, ...], train: Part, tuning: Part, test: Part, runs: int) -> list[float]:
    """Its accuracy and ECE. It has all records in one place, and its tuning is not charged to its budget."""

    def scored(part: Part, runs: int, *keys: float) -> list[float]:
        inputs, found = functional.pad(part[0], (0, 1), value=BIAS), []
        for _ in range(runs):
            prediction = Prediction(labels, (inputs @ descent(*train, *keys)).softmax(1).numpy())
            found.append(itemgetter("accuracy", "ece")(scores(prediction, part[1].numpy())))
        return np.mean(found, 0).tolist()

    grid = [(steps, total / steps, clip) for steps, total, clip in product(*DESCENT.values())]
    best = max(grid, key=lambda keys: scored(tuning, 1, *keys)[0])
    console.say(f"Descent: {best[0]} steps at a rate of {best[1]:.3g}, clipped to {best[2]}.")
    return scored(test, runs, *best)


def descents(stream: Stream, folder: Path, runs: int) -> None:
    """On the features, each kind centred and scaled by the public images; then on the whitened vectors.

    The vectors of `frozen` are centred on the public images.
    """
    study, encoder = stream.study, encoder_of(stream.study)
    parts = stream.arrivals.records, read_records(folder / "validation", study.data).records, stream.test
    images = read_unlabelled(folder / "public", study.data).records.values

    def kinds(values: Array) -> list[Tensor]:
        if study.encoder.kind == "frozen":
            return [encoder.encode(values, CPU)]
        [(_, found)] = whitened.features_of(study.encoder, study.data.image_shape, values, CPU)
        return found

    def features(values: Array) -> Tensor:
        pairs = zip(kinds(values), public, strict=True)
        return functional.normalize(torch.cat([(a - b.mean(0)) / b.var(0).sum().sqrt() for a, b in pairs], 1))

    public, ways = (
        kinds(images),
        {"descent": features, "descent-whitened": partial(encoder.encode, device=CPU)},
    )
    for key, encode in ({"descent-frozen": features} if study.encoder.kind == "frozen" else ways).items():
        given = ((encode(each.values), torch.tensor(each.labels).long()) for each in parts)
        show(key, *tuned_descent(study.labels, *given, runs))


def show(key: str, accuracy: float, error: float, target: float = 0) -> None:
    record("reference", key, accuracy, error)
    console.show(f"{key}: {accuracy:.4f}, ECE {error:.3f}. Target {target or 'none'}.")


def remembering_features() -> AbstractContextManager:
    """So that the backbone sees each image once, whatever the dimension. All come in one batch."""
    known, features_of = {}, whitened.features_of

    def remembered(
        settings: ReferenceSettings, shape: ImageShape, values: Array, device: torch.device
    ) -> Iterator[tuple]:
        keys = [(settings.features, hash(image.tobytes())) for image in values]
        new = [row for row, key in enumerate(keys) if key not in known]
        for rows, kinds in features_of(settings, shape, values[new], device):
            known.update(zip((keys[row] for row in new[rows]), zip(*kinds, strict=True), strict=True))
        if keys:
            yield slice(None), [*map(torch.stack, zip(*(known[key] for key in keys), strict=True))]

    return mock.patch.object(whitened, "features_of", remembered)


def reference(runs: int = 5) -> None:
    """Blood cells of 128 x 128, with and without 300 public images, beside private gradient descent."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, remembering_features():
        shutil.unpack_archive(own_folder() / "blood_128.zip", folder := Path(name))
        (public := folder / "public").mkdir()
        for file in sorted((folder / "validation").glob("*/*"))[::2]:
            shutil.copy(file, public)
        few = {}
        for key, (kind, sites, target) in REFERENCE.items():
            named = isinstance(kind, str)
            encoder = (
                {"encoder": kind} if named else pinned(folder, **kind, releases=1 if sites is ONE else 4)
            )
            trial = Trial(Setting("blood_cells", target, {"data": blood_data(folder), **encoder, **sites}))
            with remembering(trial.scenario.encoder):
                found = [trial.run(seed) for seed in range(runs)]
                show(key, *(np.mean([each[it] for each in found]) for it in ("accuracy", "ece")), target)
                if key in ("both", "frozen"):
                    descents(trial.stream, folder, runs)
                    few[trial.stream.study.encoder.kind] = (
                        trial.stream.study,
                        trial.stream.test.values[:320].copy(),
                    )
    for kind, (study, images) in few.items():
        encoder_of(study).encode(images[:1], CPU)
        start = time.process_time()
        encoder_of(study).encode(images, CPU)
        record("reference-speed", kind, taken := (time.process_time() - start) / 0.32)
        console.show(f"Encoding by {kind}: {taken:.1f} ms of CPU an image. Target 12.")


def noise(runs: int = 5) -> None:
    """The Brier score over the prevalence's, on held-out training images, for few or shuffled labels."""
    for key, (scenario, encoder, count, kept) in NOISY.items():
        trial, ratios = Trial(Setting(scenario, 0, ONE | {"encoder": encoder}), validation=True), []
        whole = trial.stream
        for seed in range(runs):
            random = np.random.default_rng(seed)
            few = whole.arrivals.take(random.permutation(len(whole.arrivals.records)) < count)
            train, test = (
                replace(
                    it,
                    labels=np.where(random.random(len(it)) < kept, it.labels, random.permutation(it.labels)),
                )
                for it in (few.records, whole.test)
            )
            trial.stream = replace(whole, arrivals=replace(few, records=train), test=test)
            guess = np.tile(np.bincount(test.labels) / len(test), (len(test), 1))
            ratios.append(trial.run(seed)["brier"] / brier(guess, test.labels))
        record("noise", key, np.mean(ratios), max(ratios))
        console.show(
            f"{key}: {np.mean(ratios):.3f} times the prevalence's Brier score; at worst {max(ratios):.3f}."
        )


def speed(count: int = 256) -> None:
    """CPU time an image, once the model is loaded."""
    torch.set_num_threads(1)
    images, times = (255 * synthetic_scans(count, 112, 1).permute(0, 2, 3, 1)).byte().numpy(), []
    data = {"labels": [0, 1], "image": {"height": 112, "width": 112, "channels": 1}}
    for keys in ({"kind": "pretrained", "side": 112}, {"kind": "frozen"}, {"kind": "colour"}):
        encoder = encoder_of(Study(name="speed", data=data, encoder=keys))
        encoder.encode(images[:8], CPU)
        start = time.process_time()
        encoder.encode(images, CPU)
        times.append((time.process_time() - start) / count)
        console.show(f"{keys['kind']}: {1000 * times[-1]:.2f} ms, {times[0] / times[-1]:.1f} times as fast.")
    record("encoders", "112", *(1000 * each for each in times))


def site(folder: Path, count: int) -> None:
    """One round of a real site's scheduler and child processes. The scans are copies of eight."""
    data = {"labels": ["a", "b"], "id": "file", "image": {"height": 80, "width": 80, "channels": 1}}
    create_study(folder / "study.yaml", STUDY | {"encoder": "frozen", "data": data, "rounds": 1})
    credentials.write_certificate(folder / "server.crt", folder / "server.key", ["127.0.0.1"])
    scans = [Image.fromarray((255 * each[0]).byte().numpy()) for each in synthetic_scans(8, 256, 1)]
    for number in range(count):
        (path := folder / "export" / "ab"[number % 2] / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        if number < len(scans):
            scans[number].resize((1024, 1024)).save(path)
        else:
            shutil.copy(path.with_stem(str(number % len(scans))), path)
    with closing(Worker("gaussian")) as worker:
        ward = Ward.create(folder, worker, "north", fitting_window="30 minutes")
        export = (folder / "export").rename(ward.folder / "inbox" / "export")
        while ward.tick() and export.exists():
            time.sleep(1)
        ward.close_intake(1)
        while ward.tick() and not ward.receipts():
            time.sleep(1)
        assert ward.ask(Ledger.used_count) == count
        ward.stop()


def large(count: int = 20000) -> None:
    """Scans of 1,024 x 1,024, from a site's inbox to its release, and then a quarter as many."""
    costs = []
    for size in (count, count // 4):
        with tempfile.TemporaryDirectory() as folder:
            cost = measure([sys.executable, "-m", "benchmarks.scans", "site", folder, size])
        console.show(f"{size:,} scans: {cost.seconds:.0f} seconds, {cost.gigabytes:.2f} GB in all processes.")
        costs.append(cost)
    whole, quarter = costs
    record("large", "scans", whole.seconds, whole.seconds / quarter.seconds, whole.gigabytes)


if __name__ == "__main__":
    console.run(accuracy, reference, noise, speed, site, large)
