"""Writes samples of today's formats: python -m tests.formats.make FOLDER

Run it once for each new format version, into a new folder. Samples that exist are never made again.
"""

import io
import shutil
import sys
from contextlib import chdir, closing, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import yaml

import dpvger
from dpvger.data.reference import write_reference
from server.core.index import Index
from server.service.host import RealHost
from server.simulate.consortium import Consortium
from server.simulate.disks import commit
from sites.core.ledger import RECEIPTS_FILE
from sites.core.store import DISK
from sites.operate.maintenance import erase
from sites.operate.participants import introduce
from sites.service.config import load_config
from sites.service.worker import Worker
from tests.support import scored, toy
from tests.support.commands import run_here
from tests.support.consortium import VECTORS, Ring
from tests.support.summing import NAMES, STUDY, Study
from tests.support.tallies import release_of, study_of

TABLE = {"labels": toy.LABELS, "columns": {"x": {"min": 0, "max": 255}, "y": {"values": [0, 1]}}}
CURVES = {**TABLE, "columns": {**TABLE["columns"], "x": {"min": 1, "max": 255, "scale": "log"}}}
TINY = {"hidden": [8], "steps": 100}


def releases_and_models(folder):
    images, labels = toy.images(2000)
    rows = np.stack([images[:, 0, 0], labels // 2], axis=1)
    cases = {name: (name, toy.STUDY.data, images, "gaussian") for name in ("pixels", "dct")}
    cases["gradients"] = ("gradients", toy.STUDY.data, images[:150], "gaussian")
    cases["colour"] = ("colour", toy.STUDY.data, images, "gaussian")
    cases["table"] = ("table", TABLE, rows, "gaussian")
    cases["curves"] = ("curves", CURVES, rows, "gaussian")
    cases["dp-gan"] = ("table", TABLE, rows, {"kind": "dp-gan", "steps": 20})
    for name, (encoder, data, records, generator) in cases.items():
        study = dpvger.Study(name="sample", data=data, encoder=encoder)
        given = (study, records, labels[: len(records)], toy.BUDGET)
        release = dpvger.fit_release(*given, generator=generator, declared=["0", "3"])
        model = dpvger.train([release], classifier=None if encoder in ("curves", "colour") else TINY)
        (folder / name).mkdir(parents=True)
        release.save(folder / name / "release.safetensors")
        model.save(folder / name / "model.safetensors")
        vectors, replayed = dpvger.replay([release], 4000)
        np.savez_compressed(
            folder / name / "expected.npz",
            records=records[:20],
            probabilities=model.predict(records[:20]).probabilities,
            mean=vectors[replayed == "0"].mean(0),
            deviation=vectors[replayed == "0"].std(0),
        )


def private_scores(folder):
    """A model that states its log odds, and a release that scores it by subgroup."""
    folder.mkdir()
    first = scored.release(scored.records(3000), evaluation=None)
    replace(dpvger.train([first]), log_odds=(-0.8, 1.1)).save(folder / "model.safetensors")
    model = (folder / "model.safetensors").read_bytes()
    scored.release(scored.records(20_000, 1), model, scored.GROUPED, round=2).save(
        folder / "release.safetensors"
    )


def tallies(folder):
    """A release that took its own steps, one at the probe of the model that followed, and that model."""
    folder.mkdir(parents=True)
    first = tallied(0)
    (model := dpvger.train([first])).save(folder / "model.safetensors")
    for release in first, tallied(1, model.probe):
        release.save(folder / f"site-{release.header.round:04d}.safetensors")


def tallied(seed, probe=()):
    batch = scored.records(8000, seed)
    columns = {**scored.COLUMNS, "lab": {"min": 0.5, "max": 12, "scale": "log"}}
    batch.values[::5, 1] = np.nan
    return release_of(study_of(columns), batch.values.T, batch.labels, round=seed + 1, probe=probe)


OUTCOMES = {
    "survival": {"kind": "survival", "time": "days", "event": "died", "horizon": 100, "group": "sex"},
    "number": {"kind": "number", "column": "stay", "min": 0, "max": 10},
}


def outcomes(folder):
    """Women have twice the hazard, 0.02 a day, and stay 2 days longer than the men's 4."""
    random, columns = np.random.default_rng(0), {"age": {"min": 0, "max": 100}, "sex": {"values": ["M", "F"]}}
    women = random.random(20_000) < 0.5
    rows = {"age": random.uniform(0, 100, len(women)), "sex": np.where(women, "F", "M")}
    times = random.exponential(100 / (1 + women))
    given = {"survival": (times, np.ones(len(women))), "number": random.normal(4 + 2 * women)}
    for name, outcome in OUTCOMES.items():
        study = dpvger.Study(name="sample", data={"outcome": outcome, "columns": columns}, encoder="curves")
        (folder / name).mkdir(parents=True)
        release = dpvger.fit_release(study, rows, given[name], toy.BUDGET)
        release.save(folder / name / "release.safetensors")
        dpvger.train([release]).save(folder / name / "model.safetensors")


def reference(folder):
    """A file of reference images, and a release and a model of its study."""
    folder.mkdir(parents=True)
    (images, labels), path = toy.images(2100), folder / "study.yaml"
    np.savez(folder / "public.npz", images=images[2000:])
    data = toy.STUDY.data.model_dump(mode="json", include={"labels", "image"})
    encoder = {"kind": "reference", "images": "public.npz", "features": "colour"}
    path.write_text(yaml.safe_dump({"data": data, "encoder": encoder}))
    with redirect_stdout(io.StringIO()) as printed:
        write_reference(path, 2000, 1, 1.0)
    study = dpvger.Study(name="sample", data=data, **yaml.safe_load(printed.getvalue().splitlines()[-1]))
    release = dpvger.fit_release(study, images[:2000], labels[:2000], toy.BUDGET)
    release.save(folder / "release.safetensors")
    (model := dpvger.train([release])).save(folder / "model.safetensors")
    expected = {
        "vectors": dpvger.encode(study, images[:20]),
        "probabilities": model.predict(images[:20]).probabilities,
    }
    np.savez_compressed(folder / "expected.npz", records=images[:20], **expected)
    for spent in path, folder / "public.npz":
        spent.unlink()


def folded(folder):
    """A plain site has sent rounds 1 to 4, of 100 records each, and holds round 5 in a share."""
    ring = Ring(folder, "a", colluders=None)
    for round in range(1, 6):
        ring.fold(round, 100)
        ring.turn()
    ring.close()


def second_pass(folder):
    """Of four sites with 300 records each, `a` and `b` have taken their noise out."""
    ring = Ring(folder / "sum", losses=1, study=VECTORS)
    ring.turn()
    ring.fold(1, 300)
    ring.hear_offers()
    ring.exchange.advance_sums()
    ring.exchange.settle(0)
    ring.turn(offline="cd")
    ring.close()


def receipts(folder):
    """What the server tells a site of the share that held its rounds 3 and 4."""
    with TemporaryDirectory() as scratch:
        ring = Ring(Path(scratch), "a", colluders=None, study=VECTORS)
        for round in range(1, 5):
            ring.fold(round, 100)
            ring.turn()
        ring.exchange.offer_model(dpvger.train(list(Index(ring.library.shelf).load())).to_bytes())
        ring.exchange.settle(0)
        shutil.copy(ring.sites["a"].folder / RECEIPTS_FILE, folder)


def changes(folder):
    """A cluster's step that was killed before it had written one file and removed another."""
    (folder / "gone").write_bytes(b"old")
    with mock.patch("server.simulate.disks._apply", side_effect=SystemExit), suppress(SystemExit):
        commit(folder, {"new": b"bytes", "gone": None}, DISK)


def interrupted_run(folder):
    """Stopped before round 2, while one site still holds records that it has not released."""
    folder.mkdir()
    path = toy.scenario(folder)
    arrays = {name: array[:400] for name, array in np.load(folder / "toy.npz").items()}
    np.savez_compressed(folder / "toy.npz", **arrays)
    pass_round = Consortium.pass_round

    def only_round_1(self, round):
        pass_round(self, round) if round == 1 else sys.exit(1)

    with mock.patch.object(Consortium, "pass_round", only_round_1):
        run_here("server.simulate", path, "--backend=local", "--out", folder / "run")


def deployment(folder):
    """One sum is opened. For the next, only north has masked. Round 5 is in a share at every site."""
    folder.mkdir(parents=True)
    table = "--column age=0:100 --column sex=F,M --colluders 1 --every 2 --period 1h"
    lines = [
        f"server study study.yaml {STUDY} {table}",
        "server init hub --study study.yaml --host 127.0.0.1",
    ]
    for name in NAMES:
        lines += [
            f"site init {name} --name {name} --invitation hub/invitation.json --epsilon 100 --delta 1e-6"
        ]
        lines += [f"server admit hub {name}/{name}.keys.json"]
    with chdir(folder):
        assert not any(run_here("dpvger", *line.split()) for line in lines)
    for path in folder.glob("*/site.yaml"):
        path.write_text(path.read_text() + "settle: 0 s\npoll: 0.05 s\n")
    introduce([load_config(folder / name) for name in NAMES])
    with closing(Worker("gaussian")) as worker:
        study = Study(folder, worker)
        study.pass_rounds(1, 2)
        study.turn()
        study.turn()
        host = RealHost(study.config)
        host.catch_up()
        study.exchange.offer_model(host.trainer.data, host.reference())
        study.exchange.settle(0)
        study.pass_rounds(3, 4)
        study.turn(away=["south", "west"])
        study.pass_rounds(5)
        erase(study.wards[0].config, "p600")
        for ward in study.wards:
            ward.stop()
    for pattern in "*.lock", "site.key", "server.key", "*.crt", "report.html", "results.json", "health":
        for path in folder.rglob(pattern):
            path.unlink()
    (folder / "study.yaml").unlink()


if __name__ == "__main__":
    releases_and_models(Path(sys.argv[1], "generators"))
    private_scores(Path(sys.argv[1], "scores"))
    tallies(Path(sys.argv[1], "tallies"))
    outcomes(Path(sys.argv[1], "outcomes"))
    reference(Path(sys.argv[1], "reference"))
    folded(Path(sys.argv[1], "folded"))
    second_pass(Path(sys.argv[1], "steps"))
    receipts(Path(sys.argv[1], "steps"))
    changes(Path(sys.argv[1], "steps"))
    deployment(Path(sys.argv[1], "deployment").absolute())
    interrupted_run(Path(sys.argv[1], "simulation"))
