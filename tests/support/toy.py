"""A tiny, easy study: 8x8 images in which the label is the quarter that is lit."""

import numpy as np
import yaml

from dpvger import Budget, Study
from dpvger.studies.records import Records

LABELS = ["0", "1", "2", "3"]
STUDY = Study(name="toy", data={"labels": LABELS, "image": {"height": 8, "width": 8}}, encoder="pixels")
BUDGET = Budget(epsilon=4, delta=1e-6)
QUICK = {"hidden": [16], "steps": 60}


def images(count, seed=0, labels=(0, 1, 2, 3)):
    random = np.random.default_rng(seed)
    chosen = random.choice(labels, count)
    pictures = random.integers(0, 60, (count, 8, 8), dtype=np.uint8)
    for picture, label in zip(pictures, chosen, strict=True):
        picture[label // 2 * 4 :, label % 2 * 4 :][:4, :4] += 180
    return pictures, chosen


def records(count, seed=0, labels=(0, 1, 2, 3), ids=None):
    pictures, chosen = images(count, seed, labels)
    return Records(pictures[..., None], chosen, None if ids is None else np.array(ids, str))


def scenario(folder, **changes):
    """Writes toy.npz and toy.yaml, and returns the path of the latter."""
    (train, train_labels), (test, test_labels) = images(4000), images(400, seed=1)
    arrays = {"train_labels": train_labels, "test_images": test, "test_labels": test_labels}
    np.savez(folder / "toy.npz", train_images=train, **arrays)
    settings = {
        "name": "toy",
        "data": {"source": "toy.npz", "labels": [0, 1, 2, 3]},
        "encoder": "pixels",
        "privacy": BUDGET.model_dump(),
        "rounds": [{"labels": [0, 1]}, {"labels": [2]}, {"labels": [3]}],
        "sites": [
            {"name": "north", "share": 0.5},
            {"name": "harbour", "share": 0.3, "retention": 2, "release_every": 2},
            {"name": "valley", "share": 0.2, "offline": [2]},
        ],
        "classifier": QUICK,
    }
    (folder / "toy.yaml").write_text(yaml.safe_dump({**settings, **changes}, sort_keys=False))
    return folder / "toy.yaml"
