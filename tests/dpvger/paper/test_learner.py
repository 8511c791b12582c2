import gc
import re
import weakref

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import dpvger
from dpvger import Budget, InputError, Learner
from dpvger.learning.settings import ClassifierSettings
from dpvger.measure.settings import DpGanSettings
from dpvger.models.classifiers import Network
from dpvger.paper import baselines
from dpvger.paper.learner import Rehearsal
from tests.support import toy
from tests.support.commands import ROOT

SAMPLE = ROOT / "tests" / "formats" / "1" / "learner.safetensors"
TASKS = [(0, 1), (2, 3)]
TEST_IMAGES, TEST_LABELS = toy.images(200, seed=9)
TINY_GAN = {"kind": "dp-gan", "steps": 3, "warm_steps": 150}


def accuracy(model, labels=(0, 1, 2, 3)):
    rows = np.isin(TEST_LABELS, labels)
    return (model.predict(TEST_IMAGES[rows]).predictions == TEST_LABELS[rows].astype(str)).mean()


def learner(**options):
    return Learner(toy.STUDY, toy.BUDGET, classifier=toy.QUICK, **options)


def teach(pupil, task, **options):
    return pupil.learn(*toy.images(3000, labels=task), declared=task, **options)


def test_it_goes_on_after_loading_and_remembers_the_earlier_task(tmp_path):
    first = learner(jitter=0.5)
    release = teach(first, TASKS[0])
    first.save(tmp_path / "learner")
    second = dpvger.load_learner(tmp_path / "learner")
    assert np.array_equal(second.predict(TEST_IMAGES).probabilities, first.predict(TEST_IMAGES).probabilities)
    teach(second, TASKS[1])
    assert second.releases[0].data == release.data
    assert [each.header.round for each in second.releases] == [1, 2]
    assert accuracy(second) > 0.9


def test_its_model_is_marked_as_not_private_and_its_releases_give_a_private_one():
    pupil = learner()
    teach(pupil, TASKS[0])
    assert not pupil.model.private
    assert dpvger.train(pupil.releases, classifier=toy.QUICK).private


def test_the_releases_of_a_loaded_learner_keep_the_studys_spellings(tmp_path):
    data = {"labels": ["a", "b"], "columns": {"sex": {"values": {"female": ["F"], "male": ["M"]}}}}
    pupil = Learner(dpvger.Study(name="s", data=data, encoder="table"), toy.BUDGET, classifier=toy.QUICK)
    pupil.learn({"sex": ["F", "M"] * 1000}, ["a", "b"] * 1000)
    pupil.save(tmp_path / "learner")
    model = dpvger.train(dpvger.load_learner(tmp_path / "learner").releases)
    assert model.predict({"sex": ["F", "M"]}).predictions.tolist() == ["a", "b"]


def test_the_current_task_is_learnt_from_its_real_records():
    pupil = Learner(toy.STUDY, Budget(epsilon=1, delta=1e-6), generator=TINY_GAN, classifier=toy.QUICK)
    teach(pupil, TASKS[0])  # Three steps with no public data leave the GANs useless.
    assert accuracy(pupil, TASKS[0]) > 0.9


def test_public_data_reaches_the_gans():
    release = teach(learner(generator=TINY_GAN), TASKS[0], public=toy.images(40, seed=3))
    vectors, names = dpvger.replay([release], 100)
    left, right = (vectors.reshape(-1, 8, 8)[:, :4, side : side + 4].mean((1, 2)) for side in (0, 4))
    assert ((left > right + 0.2) == (names == "0")).mean() > 0.9


def test_it_holds_no_record_afterwards(tmp_path):
    pupil, (images, labels) = learner(), toy.images(1237, labels=TASKS[0])
    pupil.learn(images, labels, declared=TASKS[0])
    pupil.save(tmp_path / "learner")
    assert images[0].tobytes() not in (tmp_path / "learner").read_bytes()
    watch, sizes = weakref.ref(images), {1237, *np.bincount(labels).tolist()}
    del images, labels
    assert watch() is None
    seen, waiting = set(), [pupil]
    while waiting:
        item = waiting.pop()
        if isinstance(item, np.ndarray | torch.Tensor):
            assert not sizes & set(item.shape)
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            waiting += gc.get_referents(item)


def test_an_interrupted_task_leaves_it_as_it_was(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    pupil = learner()
    teach(pupil, TASKS[0])
    before = pupil.releases, pupil.model
    monkeypatch.setattr(Rehearsal, "train", interrupt)
    with pytest.raises(KeyboardInterrupt):
        teach(pupil, TASKS[1])
    assert pupil.releases is before[0]
    assert pupil.model is before[1]


def test_a_label_may_return_and_a_task_may_be_empty():
    pupil = learner()
    teach(pupil, TASKS[0])
    teach(pupil, (1, 2))
    pupil.learn(np.zeros((0, 8, 8), np.uint8), [], declared=[2])
    assert accuracy(pupil, (0, 1, 2)) > 0.9


def test_misuse_is_refused_with_a_remedy(tmp_path):
    pupil = learner()
    with pytest.raises(InputError, match="Call `learn` first"):
        pupil.predict(TEST_IMAGES)
    with pytest.raises(InputError, match="declared: is empty"):
        pupil.learn(TEST_IMAGES, TEST_LABELS, declared=[])
    data = {
        "columns": {"age": {"min": 0, "max": 99}},
        "outcome": {"kind": "number", "column": "days", "min": 0, "max": 9},
    }
    with pytest.raises(InputError, match="a Learner needs labels"):
        dpvger.Learner(dpvger.Study(name="stay", data=data, encoder="curves"), toy.BUDGET)
    with pytest.raises(InputError, match="jitter"):
        learner(jitter=-1)
    pupil.save(tmp_path / "new")
    assert dpvger.load_learner(tmp_path / "new").releases == ()
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-5])
    with pytest.raises(InputError, match="cut: is damaged"):
        dpvger.load_learner(tmp_path / "cut")


def test_a_learner_of_format_1_opens_and_its_gans_sample():
    pupil = dpvger.load_learner(SAMPLE)
    assert accuracy(pupil, TASKS[0]) > 0.9
    assert dpvger.replay(pupil.releases, 3)[0].shape == (6, 64)


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/how-to/one-institution.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "['2' '2' '2']\n"
    settings = (ROOT / "docs/reference/dp-gan.md").read_text()
    assert all(f"| `{key}` |" in settings for key in DpGanSettings.model_fields if key != "kind")


def final_model(baseline, *arguments):
    rehearsal = Rehearsal(toy.STUDY, ClassifierSettings(hidden=[16], steps=60, batch_size=32))
    tasks = [baselines.Task(tuple(map(str, task)), toy.records(2000, labels=task)) for task in TASKS]
    first, last = baseline(rehearsal, tasks, *arguments)
    assert accuracy(first, TASKS[0]) > 0.9
    assert accuracy(last, TASKS[1]) > 0.9
    assert not last.private
    return last


def test_vger_and_joint_training_remember():
    assert accuracy(final_model(baselines.vger, DpGanSettings(steps=150)), TASKS[0]) > 0.9
    assert accuracy(final_model(baselines.joint), TASKS[0]) > 0.9


def test_fine_tuning_forgets_and_vcl_holds_on_to_labels_that_share_no_pixel():
    assert accuracy(final_model(baselines.fine_tuning), TASKS[0]) < 0.7
    assert accuracy(final_model(baselines.vcl), TASKS[0]) > 0.9


def test_vcls_divergence_agrees_with_pytorch():
    random = torch.Generator().manual_seed(0)
    network = Network((3, 2), random)
    (layer,), prior = network.layers, torch.randn(2, 4, 2, generator=random)
    expected = kl_divergence(
        Normal(layer.mean, (layer.log_variance / 2).exp()), Normal(prior[0], (prior[1] / 2).exp())
    )
    assert torch.allclose(baselines.divergence(network, [tuple(prior)]), expected.sum())
