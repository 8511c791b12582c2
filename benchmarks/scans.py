"""Medical images: accuracy by encoder, the speed of public models, and large scans through a site.

python -m benchmarks.scans accuracy [--runs 5] [--only SETTING]...
python -m benchmarks.scans speed
python -m benchmarks.scans large [--count 20000]
"""

import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.measure import measure
from benchmarks.results import record
from benchmarks.trials import Setting, Trial
from dpvger import Study
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders.backbone import Frozen
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.images import synthetic_scans
from dpvger.federation import credentials
from server.operate.new_server import create_study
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
    "fashion": Setting("fashion_mnist", 0.89, ONE),
    "fashion-frozen": Setting("fashion_mnist", 0.89, ONE | {"encoder": "frozen"}),
}


def remembering():
    """Encodes each image once for all runs. A vector depends on its own image alone."""
    known, encode = {}, Frozen.encode

    def remembered(encoder, values, device):
        keys = [image.tobytes() for image in values]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip((keys[row] for row in new), encode(encoder, values[new], device), strict=True))
        return torch.stack([known[key] for key in keys])

    return mock.patch.object(Frozen, "encode", remembered)


def accuracy(runs: int = 5, only: list[str] | None = None) -> None:
    """On the test set, and then on a fifth of the training images, which that run does not learn from."""
    for name in only or SETTINGS:
        setting, parts, figures = SETTINGS[name], [], []
        with remembering():
            for trial in (Trial(setting), Trial(setting, validation=True)):
                found = [trial.run(seed) for seed in range(runs)]
                values, error = [each[setting.figure] for each in found], np.mean([it["ece"] for it in found])
                figures += [np.mean(values), error]
                parts.append(
                    f"{np.mean(values):.4f} ({min(values):.4f} to {max(values):.4f}), ECE {error:.3f}"
                )
        record("scans", name, *figures)
        console.show(f"{name}: test {parts[0]}; validation {parts[1]}. Target {setting.target or 'none'}.")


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
    console.run(accuracy, speed, site, large)
