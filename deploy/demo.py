"""The people of the demo federation, in the current folder: demo.py set-up HOST SECONDS, then demo.py feed

`set-up` writes a folder for the server and for each site, with the commands that their operators would use.
Any further options go to `dpvger server study`.
`feed` gives each site its part of two more MNIST digits in each round, and prints the model's accuracy.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dpvger
from dpvger.federation.study_file import load_study
from dpvger.studies.calendar import written

MNIST = Path(dpvger.__file__).parent / "data/embedded/mnist.npz"
SITES = ("north", "harbour", "valley")
ROUNDS = 5


def run(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "dpvger", *map(str, arguments)], check=True)


def set_up(host: str, seconds: str, *options: str) -> None:
    if Path("hub/server.yaml").exists():  # Podman starts it again for each service that depends on it.
        return
    with tempfile.TemporaryDirectory() as scratch:
        study, start = f"{scratch}/study.yaml", written(time.time() + int(seconds))
        calendar = ["--start", start, "--period", f"{seconds} seconds", "--rounds", ROUNDS]
        data = ["--image", "28x28", "--labels", ",".join("0123456789"), "--id", "ids"]
        run("server", "study", study, "--name", "digits", *calendar, *data, *options)
        run("server", "init", "hub", "--study", study, "--host", host, "--validation", MNIST)
    for site in SITES:
        server = ["--study", "hub/study.yaml", "--certificate", "hub/server.crt", "--server", f"{host}:9092"]
        run("site", "init", site, "--name", site, *server, "--epsilon", 1, "--delta", 1e-6)
        run("server", "admit", "hub", site, f"{site}/site.pub")


def feed() -> None:
    calendar = load_study(Path("hub/study.yaml")).calendar()
    with np.load(MNIST) as mnist:
        images, labels = mnist["train_images"], mnist["train_labels"].ravel()
    for round in range(1, ROUNDS + 1):
        time.sleep(max(0, calendar.end(round - 1) - time.time()))
        for index, site in enumerate(SITES):
            ids = np.flatnonzero(labels // 2 == round - 1)[index :: len(SITES)]
            with (unfinished := Path(site, "inbox", f"{round}.part")).open("wb") as file:
                np.savez(file, images=images[ids], labels=labels[ids], ids=ids)
            unfinished.rename(unfinished.with_suffix(".npz"))
        print(f"Round {round}: each site got images of {2 * round - 2} and {2 * round - 1}.", flush=True)
    while time.time() < calendar.end(ROUNDS) + 600:
        time.sleep(1)
        results = json.loads(Path("hub/results.json").read_bytes())
        if sum(ROUNDS in site["releases"] for site in results["sites"].values()) == len(SITES):
            print(f"All has arrived, and the model's accuracy is {results['final']['accuracy']:.1%}.")
            return
    sys.exit("Some releases did not arrive. See the output of the server and of the sites.")


if __name__ == "__main__":
    {"set-up": set_up, "feed": feed}[sys.argv[1]](*sys.argv[2:])
