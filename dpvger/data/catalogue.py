"""The data sets that a scenario can name. docs/reference/data-sets.md has their credits and licences."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

ADULT_HEADER = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,income"
)
HOURS = 6


def _adult_lines(files: list[Path]) -> Iterator[str]:
    """Adds a header, and drops spaces, the test file's title and the full stops after its labels."""
    yield ADULT_HEADER
    lines = files[0].read_text("ascii").splitlines()
    yield from (line.replace(" ", "").rstrip(".") for line in lines if "," in line)


def _sepsis_lines(folders: list[Path]) -> Iterator[str]:
    """A row for each patient who is not septic in the first hours, with each variable's last value in them.

    A hospital's folder has a file for each patient, a line for each hour, and the hour and the label last.
    """
    files = [
        (name, file) for name, it in zip("AB", folders, strict=True) for file in sorted(it.glob("p*.psv"))
    ]
    for number, (hospital, file) in enumerate(files):
        header, *hours = (line.split("|") for line in file.read_text("ascii").splitlines())
        if not number:
            yield ",".join(["patient", "hospital", *header[:-2], "sepsis"])
        *variables, _, labels = zip(*hours, strict=True)
        if "1" not in labels[:HOURS]:
            known = ([cell for cell in each[:HOURS] if cell != "NaN"] for each in variables)
            cells = (f"{float(each[-1]):g}" if each else "" for each in known)
            yield ",".join([file.stem, hospital, *cells, str(int("1" in labels))])


@dataclass(frozen=True)
class File:
    """`sha256` covers the unpacked bytes, so a copy may be gzipped or not.

    With `columns`, it covers just those columns' cells, for a table whose copies differ in spelling.
    `aliases` are other names of such copies. A `url` that ends in .zip holds the file under its `name`.
    `md5` is the publisher's checksum, where that is of other bytes than `sha256`. Either will do.
    `page` is the publisher's lasting address, for a person to start from if `url` has moved.
    With `prepare`, the file's lines are made from the publisher's `parts`, which lie under `url`. A part
    that ends in a slash is a folder of .psv files.
    """

    name: str
    url: str
    sha256: str
    aliases: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    page: str = ""
    md5: str = ""
    parts: tuple[str, ...] = ()
    prepare: Callable[[list[Path]], Iterable[str]] | None = None


@dataclass(frozen=True)
class DataSet:
    """`installed` is where a package puts the files. `test_every` fixes a published table's test split."""

    files: tuple[File, ...]
    labels: tuple[str, ...] | None = None
    installed: Path | None = None
    test_every: int | None = None


_TEN = tuple("0123456789")
_UCI = "https://archive.ics.uci.edu"
_FASHION = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_HEART = {
    "cleveland": "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
    "hungarian": "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
    "switzerland": "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314",
    "va": "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
}

_MNIST = File("mnist.npz", "", "39b9b1ffaa0ba4d8995a616551f0966941fe02a3fe79ba4a9db7373db16d53ad")
_PNEUMONIA = File(
    "pneumoniamnist.npz",
    "https://zenodo.org/records/10519652/files/pneumoniamnist.npz?download=1",
    "e1792d3f03751cb101e99f19a63b3c1941436c988665f47853417b05be250cd8",
    page="https://doi.org/10.5281/zenodo.10519652",
)
_BLOOD = File(
    "bloodmnist.npz",
    "https://zenodo.org/records/10519652/files/bloodmnist.npz?download=1",
    "9de63d75f5b7940292966b8e711abf30168df176cbb7130d90803ad3ebd0741e",
    aliases=("blood.npz",),
    page=_PNEUMONIA.page,
    md5="7053d0359d879ad8a5505303e11de1dc",
)
_STROKE = File(
    "IST_corrected.csv",
    "https://datashare.ed.ac.uk/bitstream/handle/10283/124/IST_corrected.csv",
    "43ef78aaa888cefdf9f41f7521ebb016ee1b7f7ad63691cdd40a85ada9dd7b95",
    aliases=("IST.csv",),
    columns=(
        *("AGE", "RSBP", "RDELAY", "RCONSC", "SEX", "RATRIAL", "RVISINF", "STYPE", "COUNTRY", "OCCODE"),
        *(f"RDEF{number}" for number in range(1, 9)),
    ),
    page="https://doi.org/10.7488/ds/104",
)
_DIABETES = File(
    "diabetic_data.csv",
    f"{_UCI}/static/public/296/diabetes+130-us+hospitals+for+years+1999-2008.zip",
    "0689e7ec031237dc63031b938805c48377748761a3b26acab621567afa24df97",
    page="https://doi.org/10.24432/C5230J",
)
_SEPSIS = File(
    "sepsis.csv",
    "https://physionet.org/files/challenge-2019/1.0.0/training/",
    "f7b9c7cdeb5cd4193345dd5e31855878c19dd4850aaf41a4204e6275d7783bf1",
    page="https://physionet.org/content/challenge-2019/1.0.0/",
    parts=("training_setA/", "training_setB/"),
    prepare=_sepsis_lines,
)
_ADULT = {
    "adult_train.csv": "3b8a6abd697a6623ef2ccbffc3e2802e167e7fdaa853003d3bd557b0ce7f5d2a",
    "adult_test.csv": "eb6e9f02496bed4137b1a069b8af64b90eb534ba46143948667034dddef9abd9",
}


def _adult(name: str, part: str) -> File:
    url, page = f"{_UCI}/ml/machine-learning-databases/adult/", "https://doi.org/10.24432/C5XW20"
    return File(name, url, _ADULT[name], page=page, parts=(part,), prepare=_adult_lines)


def _fashion(name: str) -> File:
    url = f"https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/{name}"
    return File(name, url, _FASHION[name])


def _heart(site: str) -> File:
    name = f"processed.{site}.data"
    url = f"{_UCI}/ml/machine-learning-databases/heart-disease/{name}"
    return File(f"heart_disease/{name}", url, _HEART[site], aliases=(name,))


DATA_SETS = {
    "mnist": DataSet((_MNIST,), _TEN, Path(__file__).parent / "embedded"),
    "fashion_mnist": DataSet(tuple(map(_fashion, _FASHION)), _TEN, Path("/usr/share/datasets/fashion-mnist")),
    "pneumoniamnist": DataSet((_PNEUMONIA,), ("0", "1")),
    "bloodmnist": DataSet((_BLOOD,), _TEN[:8]),
    "stroke_trial": DataSet((_STROKE,), test_every=5),
    "diabetes": DataSet((_DIABETES,)),
    "sepsis": DataSet((_SEPSIS,)),
    "adult": DataSet((_adult("adult_train.csv", "adult.data"),)),
    "adult_test": DataSet((_adult("adult_test.csv", "adult.test"),)),
    **{f"heart_disease/{site}": DataSet((_heart(site),)) for site in _HEART},
}
