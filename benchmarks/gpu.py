"""Runs every path that can use a GPU, on made-up records and MNIST, and compares it with the CPU.

    make gpu-check
    python -m benchmarks.gpu [WORD]    only the paths whose name has WORD

The tests run the same paths, at their small size, on a stand-in for a GPU.
"""

import hashlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import torch

import dpvger
from dpvger.base.devices import CPU, full_precision, pick_device, usable_gpus
from dpvger.base.files import Array
from dpvger.base.machine import keep_threads_from_fighting
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.pool import Replay
from dpvger.learning.predictions import reasons_for
from dpvger.learning.training import usual_log_odds
from dpvger.measure.batch import fit_batch
from dpvger.measure.dp_gan.fitting import Gan
from dpvger.measure.dp_gan.network import CriticBatch, Groups
from dpvger.measure.job import FitJob, Plan, held_model
from dpvger.measure.settings import DpGanSettings
from dpvger.models.model import parse_model
from dpvger.paper import experiment
from dpvger.paper.curves import CURVES
from dpvger.release import parse_release
from dpvger.secagg.messages import Fold
from dpvger.secagg.share import parse_term
from dpvger.studies import encoder_settings
from dpvger.studies.encoder_settings import ENCODERS
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import Records
from dpvger.studies.schema import ImageShape
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from server.simulate.backend import backend_for
from server.simulate.simulation import simulate
from sites.audit.cases import all_cases
from sites.audit.suite import audit_case
from sites.service.worker import Worker, fit_request, perform

# How far results may lie apart, relative to their length: by rounding, and by a GPU's other random numbers.
ROUNDED, DRAWN = 2e-3, 0.08
BUDGET = dpvger.Budget(epsilon=4, delta=1e-6)
CRITICS = {
    "wasserstein": {"kind": "dp-gan"},
    "standard": {"kind": "dp-gan", "loss": "standard"},
    "convolutional": {"kind": "dp-gan", "loss": "standard", "critic": "convolutional"},
}
OUTCOMES = {
    "survival": {"time": "days", "event": "died", "horizon": 10},
    "number": {"column": "days", "min": 0, "max": 10},
}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@dataclass(frozen=True)
class Inputs:
    """Small ones keep all work in this process, where a stand-in can see it."""

    folder: Path
    large: bool

    def size(self, small: int, large: int) -> int:
        return large if self.large else small


class Stopwatch:
    """It stands still while inputs are made, which would else be charged to the device that runs first."""

    paused = 0.0

    @classmethod
    def read(cls) -> float:
        return time.perf_counter() - cls.paused


def prepared(make: Callable) -> Callable:
    @cache
    def untimed(*arguments: object) -> object:
        start, made = Stopwatch.read(), make(*arguments)
        Stopwatch.paused += Stopwatch.read() - start
        return made

    return untimed


@prepared
def study_of(inputs: Inputs, kind: str) -> dpvger.Study:
    side, encoder = inputs.size(8, 28 if kind in ("pixels", "gradients", "dct") else 96), {"kind": kind}
    data = {"image": {"height": side, "width": side, "channels": 3 if kind == "colour" else 1}}
    if ENCODERS[kind].reads == "table":
        numbers = {f"x{index}": {"min": -4, "max": 5} for index in range(inputs.size(2, 20))}
        data = {"columns": numbers | ({} if kind == "vectors" else {"ward": {"values": ["a", "b", "c"]}})}
        encoder |= {"length": len(numbers), "bound": 8} if kind == "vectors" else {}
    elif "model" in ENCODERS[kind].model_fields:
        encoder |= backbone(inputs, kind)
    if kind == "reference":
        from dpvger.encoders.reference import reference_file

        settings, shape = ENCODERS[kind](**encoder | {"dimension": 8}), ImageShape(**data["image"])
        public = np.random.default_rng(2).integers(0, 256, (60, side, side, 1), np.uint8)
        encoder |= {
            "dimension": 8,
            "checksum": encoder_settings.attach(reference_file(settings, shape, public)),
        }
    return dpvger.Study(name="check", data={"labels": [0, 1], **data}, encoder=encoder)


def backbone(inputs: Inputs, kind: str) -> dict:
    """Random weights, so that nothing is downloaded. Large ones have the shapes of the default models."""
    import transformers

    transformers.logging.disable_progress_bar()

    folder = Path(mkdtemp(dir=inputs.folder))
    keys = {"model": str(folder)} | ({} if inputs.large else {"side": 16, "dimension": 8})
    if kind != "pretrained":
        config = transformers.ResNetConfig(**{} if inputs.large else {"hidden_sizes": [8], "depths": [1]})
        keys |= {} if inputs.large else {"blocks": 1}
    else:
        sizes = {"hidden_size": 384, "num_attention_heads": 6} if inputs.large else TINY
        config = transformers.Dinov2Config(**sizes)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    files = (folder / "config.json").read_bytes() + (folder / "model.safetensors").read_bytes()
    return keys | {"sha256": hashlib.sha256(files).hexdigest()}


@prepared
def records_of(inputs: Inputs, kind: str, seed: int = 0) -> Records:
    """The second label has higher numbers, or the lower half of its image lit in place of the upper."""
    data, random = study_of(inputs, kind).data, np.random.default_rng(seed)
    large = {"pretrained": 64, "frozen": 512, "reference": 512, "colour": 1000}.get(kind, 20_000)
    labels = random.integers(0, 2, inputs.size(min(large // 16, 400), large))
    if image := data.image:
        values = random.integers(0, 90, (len(labels), image.height, image.width, image.channels), np.uint8)
        values[(np.arange(image.height) >= image.height // 2) == labels[:, None]] += 160
        return Records(values, labels)
    values = random.normal(labels[:, None] * 1.5, size=(len(labels), len(data.columns))).astype(np.float32)
    if "ward" in data.columns:
        values[:, -1] = random.integers(0, 3, len(labels))
    return Records(values, labels)


def job_of(inputs: Inputs, kind: str, generator: str | dict = "gaussian", **keys: object) -> FitJob:
    """Its noise is seeded, and is drawn on the CPU, so it is the same on each device."""
    study, given = study_of(inputs, kind), {"site": "north", "round": 1, "reproducible": True}
    plan = Plan(study=study, labels=study.labels, budget=BUDGET, generator=generator, **given, **keys)
    return FitJob(plan, records_of(inputs, kind))


@prepared
def release_of(inputs: Inputs, kind: str) -> dpvger.Release:
    return parse_release(fit_batch(job_of(inputs, kind), CPU), "the release")


@prepared
def model_of(inputs: Inputs, kind: str, classifier: str | None = None) -> bytes:
    keys = {"kind": classifier} | ({"steps": 10} if classifier == "network" else {})
    return dpvger.train([release_of(inputs, kind)], classifier=keys).to_bytes()


def arrays_in(data: bytes) -> list[Array]:
    release = parse_release(data, "the release")
    return [each.arrays[name] for each in release.generators.values() for name in sorted(each.arrays)]


# Each path gives arrays, to be compared one by one.


def encoding(kind: str, inputs: Inputs, device: torch.device) -> list[Array]:
    encode, values = encoder_of(study_of(inputs, kind)).encode, records_of(inputs, kind).values
    return [torch.cat([encode(values, device), encode(values[:0], device)]).cpu().numpy()]


def release(kind: str, inputs: Inputs, device: torch.device) -> list[Array]:
    return arrays_in(fit_batch(job_of(inputs, kind), device))


def fold(kind: str, scored: bool, inputs: Inputs, device: torch.device) -> list[Array]:
    """With next to no noise, which would hide a difference."""
    job = job_of(inputs, kind, fold=Fold(part=0), evaluation=Evaluation(share=0.1) if scored else None)
    held = held_model(model_of(inputs, kind), job.plan.study) if scored else None
    term = parse_term(fit_batch(replace(job, held=held), device))
    return [term.words[place].astype(np.int64).cumsum() for *_, place in term.layout.places()]


def no_records(inputs: Inputs, device: torch.device) -> list[Array]:
    """Only the noisy counts are the same on each device."""
    generators = ["gaussian", *({**keys, "steps": 2} for keys in CRITICS.values())]
    jobs = [job_of(inputs, "pixels", each) for each in generators]
    fits = [fit_batch(replace(job, records=job.records.take(slice(0))), device) for job in jobs]
    return [np.array([it.count for each in fits for it in parse_release(each, "it").generators.values()])]


def clipped_gradient(critic: str, inputs: Inputs, device: torch.device) -> list[Array]:
    """The guarantee of `dp-gan` rests on these norms and this sum."""
    study, values = study_of(inputs, "pixels"), records_of(inputs, "pixels").values[:2048]
    with full_precision(device):
        own = Gan(study, DpGanSettings(**CRITICS[critic]), 0, device).critic
        random, vectors = torch.Generator().manual_seed(0), encoder_of(study).encode(values, device)
        own.weights.copy_(torch.randn(len(own.weights), generator=random) / 10)
        coins = torch.rand(len(values), 2, generator=random).to(device)
        batch, groups = (
            CriticBatch(vectors, 1 - vectors / 2, coins),
            Groups.single(len(own.block_sizes), 1, device),
        )
        return [each.detach().cpu().numpy() for each in (own.squares(batch), own.gradient(batch, groups))]


def gan(critic: str, public: bool, inputs: Inputs, device: torch.device) -> list[Array]:
    """A classifier that learns from the GANs alone must be as right on each device."""
    steps = inputs.size(12, 150)
    job = job_of(inputs, "pixels", CRITICS[critic] | {"steps": steps, "warm_steps": steps})
    test = records_of(inputs, "pixels", 1)
    data = fit_batch(replace(job, public=test.take(slice(100)) if public else None), device)
    model = dpvger.train(
        [parse_release(data, "it")], classifier={"hidden": [], "steps": 10}, device=str(device)
    )
    return [np.mean(model.predict_values(test.values).choices == test.labels)]


def training(kind: str, classifier: str, inputs: Inputs, device: torch.device) -> list[Array]:
    keys = {"kind": classifier} | ({"steps": inputs.size(40, 400)} if classifier == "network" else {})
    model = dpvger.train([release_of(inputs, kind)], classifier=keys, device=str(device))
    replay = Replay(model.study)
    replay.add(release_of(inputs, kind))
    usual_log_odds(model, replay)
    stored = parse_model(model.to_bytes(), "the model")
    return [stored.predict_values(records_of(inputs, kind, 1).values[:2000]).probabilities]


def prediction(kind: str, classifier: str, inputs: Inputs, device: torch.device) -> list[Array]:
    model = parse_model(model_of(inputs, kind, classifier), "the model", device)
    values = records_of(inputs, kind, 1).values
    found = model.predict_values(values)
    arrays = [found.probabilities]
    if model.study.data.columns:
        reasons_for(model, values[:100], found.take(slice(100)), 2)
        arrays.append(np.nan_to_num(model.ends(values, found.choices)))
    return arrays


def forecast(kind: str, inputs: Inputs, device: torch.device) -> list[Array]:
    """From a release to the predictions of a study whose outcome is not a label."""
    job, rows = job_of(inputs, "curves"), records_of(inputs, "curves").values
    data = {"columns": job.plan.study.data.columns, "outcome": {"kind": kind, **OUTCOMES[kind]}}
    study = dpvger.Study(name="check", data=data, encoder="curves")
    outcomes = np.c_[(5 + rows[:, 0]).clip(1, 9), rows[:, 1] > 0][:, : 2 if kind == "survival" else 1]
    records = Records(rows, np.zeros(len(rows), np.int64), outcomes=outcomes.astype(np.float32))
    job = FitJob(job.plan.model_copy(update={"study": study, "labels": study.labels}), records)
    model = dpvger.train([parse_release(fit_batch(job, device), "the release")], device=str(device))
    return list(vars(model.forecast(rows)).values())


def learner(inputs: Inputs, device: torch.device) -> list[Array]:
    records, file = records_of(inputs, "dct"), inputs.folder / "learner.safetensors"
    own = dpvger.Learner(study_of(inputs, "dct"), BUDGET, classifier={"steps": 10}, device=str(device))
    own.learn(torch.tensor(records.values, device=device), torch.tensor(records.labels, device=device))
    own.save(file)
    return [np.mean(dpvger.load_learner(file, str(device)).predict(records.values).choices == records.labels)]


@prepared
def mnist(inputs: Inputs) -> experiment.Split:
    return experiment.split_mnist(quick=not inputs.large)


def paper(name: str, inputs: Inputs, device: torch.device) -> list[Array]:
    """Two tasks, so that the first is replayed. The small size has too few steps to learn anything."""
    steps = inputs.size(1, 90)
    brief = {"steps": 2 * steps, "warm_steps": steps}
    curve = replace(CURVES[name], steps=steps, generator=CURVES[name].generator | brief)
    found = np.array(list(islice(experiment.accuracies(curve, mnist(inputs), 0, device), 2)))
    return [found if inputs.large else np.isfinite(found)]


def audit(inputs: Inputs, device: torch.device) -> list[Array]:
    """A case of each generator, without the checks of the noise, which is drawn on the CPU."""
    cases = {case.generator["kind"]: case for case in all_cases(device) if case.evaluation}.values()
    checks = ("receipt", "replay", "scores")[: inputs.size(1, 3)]
    if failed := [each for case in cases for each in audit_case(case, 0, checks) if not each.passed]:
        raise AssertionError(failed)
    return []


def site(inputs: Inputs, device: torch.device) -> list[Array]:
    """A real site fits in a forked child, where CUDA starts only if the parent has left it alone."""
    request = fit_request(job_of(inputs, "gradients"), str(device))
    if not inputs.large:
        return arrays_in(perform(request))
    with closing(Worker("gaussian")) as worker:
        job = worker.start(request)
        while (data := job.result()) is None:
            time.sleep(0.05)
    return arrays_in(data)


def simulation(kind: str, inputs: Inputs, device: torch.device) -> list[Array]:
    """Large, it runs on Ray, where the sites share the GPU. Its server trains on the GPU both times."""
    folder, records = Path(mkdtemp(dir=inputs.folder)), records_of(inputs, kind)
    keys = {"name": "check", "encoder": kind, "privacy": BUDGET.model_dump(), "rounds": 2, "sites": 3}
    keys["resources"] = {"gpus": 0 if device == CPU else 0.5}
    if kind == "pixels":
        np.savez(folder / "rows.npz", images=records.values, labels=records.labels)
        keys |= {"data": {"source": "rows.npz", "labels": [0, 1]}, "rounds": 1, "sites": inputs.size(1, 2)}
        keys["generator"] = {"kind": "dp-gan", "steps": inputs.size(12, 90)}
        keys["classifier"] = {"hidden": [], "steps": 10}
    else:
        rows = np.c_[records.values[:, 0], records.labels]
        np.savetxt(folder / "rows.csv", rows, "%g", ",", header="x,y", comments="")
        columns = {"x": {"min": -4, "max": 5}}
        keys["data"] = {"source": "rows.csv", "label": "y", "labels": [0, 1], "columns": columns}
        keys |= {"evaluation": {"share": 0.1}, "aggregation": {"kind": "secure", "colluders": 1}}
    (path := folder / "check.yaml").write_text(json.dumps(keys))
    scenario = load_scenario(path)
    backend = backend_for(scenario, "ray" if inputs.large else "local")
    results = simulate(scenario, load_stream(scenario, path), folder / "run", backend, reproducible=True)
    return [np.array(results["final"]["accuracy"])]


Run = Callable[[Inputs, torch.device], list[Array]]
MODELS = [
    ("gradients", "subspaces"),
    ("gradients", "network"),
    ("curves", "regression"),
    ("table", "network"),
]
PATHS: dict[str, tuple[Run, float]] = {
    **{f"encoding: {kind}": (partial(encoding, kind), ROUNDED) for kind in ENCODERS.built_in},
    **{f"release: {kind}": (partial(release, kind), ROUNDED) for kind in ("gradients", "pixels", "vectors")},
    "fold into a share: gradients": (partial(fold, "gradients", False), ROUNDED),
    **{f"fold with private scores: {it}": (partial(fold, it, True), ROUNDED) for it in ("dct", "curves")},
    "releases of no records": (no_records, 0),
    **{f"clipped gradient: {it}": (partial(clipped_gradient, it), ROUNDED) for it in CRITICS},
    **{f"dp-gan: {it}": (partial(gan, it, False), DRAWN) for it in CRITICS},
    **{
        f"dp-gan with public data: {it}": (partial(gan, it, True), DRAWN)
        for it in ("wasserstein", "standard")
    },
    **{f"training: {b} on {a}": (partial(training, a, b), DRAWN) for a, b in MODELS},
    **{f"prediction: {b} on {a}": (partial(prediction, a, b), ROUNDED) for a, b in MODELS},
    **{f"outcome: {kind}": (partial(forecast, kind), ROUNDED) for kind in OUTCOMES},
    "Learner": (learner, DRAWN),
    **{
        f"paper: {it}": (partial(paper, it), DRAWN)
        for it in ("vger", "dp_public_2", "joint", "vcl", "fine_tuning")
    },
    "audit": (audit, 0),
    "a site's worker": (site, ROUNDED),
    "simulation: dp-gan": (partial(simulation, "pixels"), DRAWN),
    "simulation: a table's secure sum": (partial(simulation, "curves"), ROUNDED),
}


def distance(found: list[Array], expected: list[Array]) -> float:
    """The largest of any pair, relative to the expected array's length. It is NaN if any number is."""
    pairs = zip(found, expected, strict=True)
    return float(
        np.max([np.linalg.norm(a * 1.0 - b) / (np.linalg.norm(b) or 1) for a, b in pairs], initial=0)
    )


def check(name: str, inputs: Inputs, gpu: torch.device) -> tuple[bool, str]:
    """Whether the path agrees with the CPU, and its row of the table."""
    (run, allowed), results, seconds = PATHS[name], [], []
    try:
        if inputs.large:  # Imports and the loading of kernels are not timed.
            run(replace(inputs, large=False), gpu)
        for device in CPU, gpu:
            start = Stopwatch.read()
            results.append(run(inputs, device))  # Arrays are on the CPU, so the GPU has finished.
            seconds.append(Stopwatch.read() - start)
        apart = distance(results[1], results[0])
    except Exception:
        traceback.print_exc()
        return False, f"| {name} | | | | | FAILED |"
    cells = [name, *(f"{it:.2f}" for it in seconds), f"{seconds[0] / seconds[1]:.1f}", f"{apart:.1e}"]
    return apart <= allowed, f"| {' | '.join(cells)} | {'ok' if apart <= allowed else f'OVER {allowed}'} |"


def main(word: str = "", large: bool = True) -> None:
    if not usable_gpus():
        sys.exit(
            f"No GPU: PyTorch {torch.__version__} can use none here, so nothing was checked. This needs an "
            "NVIDIA GPU, its driver, and a build of PyTorch for CUDA (not TORCH=cpu)."
        )
    if not (names := [name for name in PATHS if word in name]):
        sys.exit(f"No path has {word!r} in its name. They are: {'; '.join(PATHS)}.")
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CPU threads: {torch.get_num_threads()}"
    )
    print("\n| Path | CPU, s | GPU, s | Speed-up | Difference | |\n|---|---|---|---|---|---|")
    start, failed = time.perf_counter(), []
    with TemporaryDirectory() as folder:
        for name in names:
            agrees, row = check(name, Inputs(Path(folder), large), pick_device("cuda"))
            failed += [] if agrees else [name]
            print(row, flush=True)
    print(
        f"\n{len(names) - len(failed)} of {len(names)} paths agree, in {time.perf_counter() - start:.0f} s."
    )
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    keep_threads_from_fighting()  # As the commands do.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    main(*sys.argv[1:2])
