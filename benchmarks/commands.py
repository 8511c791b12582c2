"""CPU seconds of every command and API function, on a small and a large input. All data is made up.

python -m benchmarks.commands PART    one of tables, images, functions, deployment and fixed
python -m benchmarks.commands huge    a million rows, and 600,000 images

A command runs in a process of its own, so its time includes its imports. The manual shows the slowest of
each row's commands.
"""

import os
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Callable
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import pandas as pd
import yaml

import dpvger
from benchmarks.measure import measure
from benchmarks.results import record
from dpvger.base import console
from dpvger.cli import COMMANDS
from dpvger.federation.credentials import write_site_key
from dpvger.secagg.keys import SumKey, fingerprint, write_key
from server.core.index import file_name
from sites.core.ledger import Ledger
from sites.core.store import Store
from sites.operate.participants import with_keys
from sites.service.config import load_config
from tests.support.commands import environment, line
from tests.support.rig import Rig, wait

TABLES = ((2_000, 6), (200_000, 30))
IMAGES = (1_500, 60_000)
PRIVACY = {"epsilon": 1, "delta": 1e-8}
SECONDS = defaultdict(lambda: defaultdict(float))


def table(rows: int, width: int) -> tuple[pd.DataFrame, dict]:
    """Whole numbers, measurements and categories in turn. One cell in fifty is empty."""
    random = np.random.default_rng(0)
    ill = random.random(rows) < 0.3
    cells, columns = {}, {}
    for index in range(width):
        values, name = random.normal(50 + 3 * ill, 15).clip(0, 100), f"x{index}"
        grades = np.array(list("abcdd"))[values.astype(int) // 25]
        kinds = values.round(), values.round(1 + index // 3 % 4), grades
        cells[name] = pd.Series(kinds[index % 3]).mask(random.random(rows) < 0.02).convert_dtypes()
        columns[name] = {"values": list("abcd")} if index % 3 == 2 else {"min": 0, "max": 100}
    ids = [f"P{each}" for each in random.permutation(rows)]
    frame = pd.DataFrame({"patient": ids, **cells, "outcome": np.where(ill, "ill", "well")})
    return frame, {"label": "outcome", "labels": ["well", "ill"], "patient": "patient", "columns": columns}


def pictures(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noise, with a bar whose height gives the label."""
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 128, (count, 28, 28), np.uint8), random.integers(0, 4, count)
    images[np.arange(count), 4 + 6 * labels] += 100
    return images, labels


def write_table(rows: int, width: int, **keys: object) -> None:
    frame, data = table(rows, width)
    frame.to_csv("data.csv", index=False)
    write_scenario(data={**data, "source": "data.csv"}, encoder="curves", **keys)


def write_images(count: int, **keys: object) -> None:
    np.savez("data.npz", **dict(zip(("images", "labels"), pictures(count), strict=True)))
    write_scenario(data={"source": "data.npz", "labels": [0, 1, 2, 3]}, encoder="gradients", **keys)


def write_scenario(**keys: object) -> None:
    usual = {"name": "made_up", "privacy": PRIVACY, "rounds": 2, "sites": 3}
    Path("s.yaml").write_text(yaml.safe_dump(usual | keys, sort_keys=False))


def spent() -> float:
    return sum(os.times()[:4])


def note(row: str, size: int, what: str, seconds: float) -> None:
    SECONDS[row][size] = max(SECONDS[row][size], seconds)
    console.show(f"{seconds:7.2f}  {('small', 'large')[size]}  {what[:90]}")


def run(size: int, script: str) -> None:
    """Each line has a row's name, a colon, and commands with semicolons between them."""
    for row, commands in (each.strip().split(": ") for each in script.strip().splitlines()):
        for words in commands.split("; "):
            command, before = line("dpvger", *shlex.split(words)), spent()
            done = subprocess.run(command, env=environment(), capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"dpvger {words}: failed.\n{done.stderr}")
            note(row, size, words, spent() - before)


def call(size: int, row: str, function: Callable, *arguments: object, **keys: object) -> Any:
    before, result = spent(), function(*arguments, **keys)
    note(row, size, function.__qualname__, spent() - before)
    return result


def tables(size: int) -> None:
    write_table(*TABLES[size])
    script = f"""
        draft: data draft data.csv --label outcome
        check: data check s.yaml
        simulate: simulate s.yaml --backend local --out run
        predict: predict run data.csv --out p.csv
        reasons: predict run data.csv --out p.csv --reasons 3
        explain: explain run; export run --out m.onnx
        synthesize: synthesize run --rows {TABLES[size][0]} --out made.csv
        expect: plan s.yaml --expect 1000
        plan: plan s.yaml --backend local --seeds 1 --epsilon 0.3,1
        compare: compare s.yaml --backend local --seeds 1"""
    run(size, script)


def images(size: int) -> None:
    write_images(IMAGES[size])
    np.savez("public.npz", images=255 - pictures(IMAGES[size] // 20)[0])
    encoder = {"kind": "reference", "images": "public.npz", "features": "colour"}
    Path("r.yaml").write_text(
        yaml.safe_dump(yaml.safe_load(Path("s.yaml").read_text()) | {"encoder": encoder})
    )
    script = """
        images-simulate: simulate s.yaml --backend local --out run
        images-use: data check s.yaml; data reference r.yaml --records 4000
        images-use: predict run data.npz --out p.csv; export run --out m.onnx"""
    run(size, script)


def functions(size: int) -> None:
    (frame, data), time_of, budget = table(*TABLES[size]), partial(call, size), dpvger.Budget(**PRIVACY)
    study = dpvger.Study(name="made_up", data=data, encoder="curves")
    time_of("encode", dpvger.encode, study, frame)
    release = time_of("fit", dpvger.fit_release, study, frame, frame.outcome, budget, patients=frame.patient)
    model = time_of("train", dpvger.train, [release])
    time_of("encode", model.predict, frame)
    time_of("draw", dpvger.replay, [release], len(frame) // 2)
    time_of("draw", dpvger.synthesize, [release], len(frame))
    (given, labels), shape = pictures(IMAGES[size]), {"height": 28, "width": 28}
    study = dpvger.Study(name="made_up", data={"labels": range(4), "image": shape}, encoder="gradients")
    learner = dpvger.Learner(study, budget)
    for task in [0, 1], [2, 3]:
        rows = np.isin(labels, task)
        time_of("learner", learner.learn, given[rows], labels[rows], declared=task)
    time_of("learner", learner.predict, given)
    loaders = dpvger.load_release, dpvger.load_model, dpvger.load_learner
    for each, load in zip((release, model, learner), loaders, strict=True):
        time_of("train", each.save, f"{load.__name__}.safetensors")
        time_of("train", load, f"{load.__name__}.safetensors")


def deployment(size: int) -> None:
    """One real site sends a plain release in each round. The other sites each have one in the library."""
    (frame, data), (rounds, others) = table(*TABLES[size]), ((3, 2), (60, 300))[size]
    frame.to_csv("data.csv", index=False)
    start = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=rounds, minutes=21)
    study = {"data": data, "encoder": "curves", "start": start.isoformat()}
    with Rig(Path.cwd(), aggregation={"kind": "secure", "colluders": 1}, **study) as rig:
        site, config = rig.add_site("north", privacy=PRIVACY, aggregation="plain"), rig.server.config
        config.releases.mkdir(exist_ok=True)
        for name in (f"s{index}" for index in range(others)):
            some = frame.sample(500)
            given = config.study.study, some, some.outcome, dpvger.Budget(**PRIVACY)
            release = dpvger.fit_release(*given, patients=some.patient, site=name)
            release.save(config.releases / file_name(name, 1))
            write_site_key(Path(f"{name}.key"), config.key_path(name))
            key = SumKey(kind="public", study=config.study.name, site=name, key=os.urandom(32).hex())
            write_key(Path(f"{name}.pub"), key)
        site.start()
        for round, rows in enumerate(np.array_split(frame.index, rounds + 1), 1):
            rig.open_round(round)
            site.drop(frame.loc[rows].to_csv(index=False))
            wait(lambda: not (site.folder / "inbox/export.csv").exists(), "the intake")
            if round <= rounds:
                rig.close_intake(round)
                site.says(f"Committed the release of round {round}.")
        rig.server.start()
        rig.server.says(f"(releases: {rounds + others},")
        wait((site.folder / "model.safetensors").exists, "the model")
        run(size, "doctor: site doctor north data.csv")
        for row, party in ("site-run", site), ("server-run", rig.server):
            note(row, size, row, sum(sum(each.cpu_times()[:4]) for each in party.family()))
            party.stop()
    script = f"""
        set-up: server study new.yaml --like server --start 2030-01-01 --period '1 month'
        set-up: server init hub --study new.yaml --host localhost; server invite server localhost:1
        set-up: site init south --name south --epsilon 1 --delta 1e-8 --invitation server/invitation.json
        set-up: server admit server south/south.keys.json; server certificate server --host localhost
        site-model: site predict north data.csv --out p.csv; site score north data.csv
        upkeep: site status north; site log north; site acknowledge north; site erase north P7
        upkeep: site backup north copy.db; site take-back north {Store(site.folder).record_files()[-1].name}
        upkeep: server status server; server model server --newest; server give-up server --yes
        withdraw: server withdraw server s1 --yes"""
    run(size, script)
    keys = sorted(Path().glob("s*.pub"))
    heard = fingerprint(with_keys(load_config(Path("south")), keys))
    with Ledger(site.folder) as ledger:
        ledger.halt("to time its resumption")
    script = f"""
        set-up: site approve south {" ".join(map(str, keys))} --fingerprint {heard}
        set-up: site revoke south s0; site cohort south; site rotate-key south
        upkeep: site resume north --yes; site close north --yes --abandon"""
    run(size, script)


def fixed(size: int) -> None:
    """Commands that bring their own input."""
    script = f"""
        help: --help; {" --help; ".join(COMMANDS)} --help
        audit: audit --encoder curves --trials 500
        paper: paper --quick
        federation: federation"""
    run(size, "" if size else script)


def huge() -> None:
    """One site gets all records in one round, the worst case for memory. The aim: linear, and under 4 GB."""
    writers = {"rows": partial(write_table, width=20), "images": write_images}
    for row, count in ("rows", 1_000_000), ("images", 600_000):
        seconds = []
        for part in count // 4, count:
            with TemporaryDirectory() as folder, chdir(folder):
                writers[row](part, rounds=1, sites=1)
                before = sum(os.times()[2:4])
                gigabytes = measure(line("dpvger", "simulate", "s.yaml", "--backend=local")).gigabytes
                seconds.append(sum(os.times()[2:4]) - before)
        console.show(f"{count:,} {row}: {seconds[1]:.1f} s, a quarter {seconds[0]:.1f} s, {gigabytes:.1f} GB")
        record("large", row, seconds[1], seconds[1] / seconds[0], gigabytes)


def main(part: Literal["tables", "images", "functions", "deployment", "fixed", "huge"]) -> None:
    if part == "huge":
        return huge()
    for size in 0, 1:
        with TemporaryDirectory() as folder, chdir(folder):
            globals()[part](size)
    for row, seconds in SECONDS.items():
        record("commands", row, seconds[0], seconds.get(1))


if __name__ == "__main__":
    console.run(main)
