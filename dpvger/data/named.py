"""The data sets that a scenario can name, and how they are found or downloaded.

Every use verifies their checksums. docs/reference/data-sets.md has their credits and licences.
"""

import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dpvger.base.console import progress, say
from dpvger.base.machine import VARIABLE, own_folder
from dpvger.data import limits
from dpvger.data.cells import Request, each
from dpvger.data.tables.delimited import read_delimited
from dpvger.errors import InputError
from dpvger.studies.schema import Schema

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
_ZALANDO = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
_FASHION_FILES = tuple(File(name, _ZALANDO + name, sha256) for name, sha256 in _FASHION.items())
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


def _heart(site: str) -> File:
    name = f"processed.{site}.data"
    url = f"{_UCI}/ml/machine-learning-databases/heart-disease/{name}"
    return File(f"heart_disease/{name}", url, _HEART[site], aliases=(name,))


DATA_SETS = {
    "mnist": DataSet((_MNIST,), _TEN, Path(__file__).parent / "embedded"),
    "fashion_mnist": DataSet(_FASHION_FILES, _TEN, Path("/usr/share/datasets/fashion-mnist")),
    "pneumoniamnist": DataSet((_PNEUMONIA,), ("0", "1")),
    "bloodmnist": DataSet((_BLOOD,), _TEN[:8]),
    "stroke_trial": DataSet((_STROKE,), test_every=5),
    "diabetes": DataSet((_DIABETES,)),
    "sepsis": DataSet((_SEPSIS,)),
    "adult": DataSet((_adult("adult_train.csv", "adult.data"),)),
    "adult_test": DataSet((_adult("adult_test.csv", "adult.test"),)),
    **{f"heart_disease/{site}": DataSet((_heart(site),)) for site in _HEART},
}


TIMEOUT_SECONDS = 20
CONNECTIONS = 8
RETRIES = 2


def _cache() -> Path:
    import pooch

    return Path(pooch.os_cache("dpvger"))


def _folders(data_set: DataSet) -> Iterator[Path]:
    yield from filter(None, (own_folder(), data_set.installed))
    yield _cache()


def _copy_in(folder: Path, file: File) -> Path | None:
    stems = [name.removesuffix(".gz") for name in (file.name, *file.aliases)]
    paths = (folder / (stem + suffix) for stem in stems for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def local_folder(data_set: DataSet) -> Path | None:
    """The first place that has all the files. Never downloads."""
    whole = (it for it in _folders(data_set) if all(_copy_in(it, file) for file in data_set.files))
    return next(whole, None)


def fetch(data_set: DataSet) -> Path:
    """The data set's one file, or the folder of its several."""
    folder = local_folder(data_set)
    if folder is None:
        own = own_folder()
        folder = own if own and (not own.exists() or os.access(own, os.W_OK)) else _cache()
    paths = []
    for file in data_set.files:
        path = _copy_in(folder, file)
        if path and not _matches(path, file):
            raise InputError(
                f"{path}: does not match the data set's checksum. Remove it to download a fresh copy; "
                "or, to use it as it is, give its path as `data.source`."
            )
        paths.append(path or _download(file, folder / file.name))
    return paths[0] if len(paths) == 1 else folder


def _matches(path: Path, file: File) -> bool:
    return checksum(path, file) == file.sha256 or (bool(file.md5) and checksum(path, file, "md5") == file.md5)


def checksum(path: Path, file: File, algorithm: str = "sha256") -> str:
    """Empty for a file that cannot be read."""
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        if file.columns:
            request = Request(Schema.model_construct(labels={}), labelled=False, extra=file.columns)
            for chunk in read_delimited(path, request):
                for row in zip(*(each(it, str, object) for it in chunk.cells.values()), strict=True):
                    digest.update(",".join(row).encode() + b"\n")
        else:
            as_it_is = file.name.endswith(".npz") and not limits.first_bytes(path).startswith(limits.GZIP)
            opened = path.open("rb") if as_it_is else limits.open_unpacked(path)
            with limits.decoding(path, "the data set"), opened as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
                    limits.check_size(path, stream.tell())
    except InputError:
        return ""
    return digest.hexdigest()


def _download(file: File, target: Path) -> Path:
    zipped = file.url.endswith(".zip")
    places = " or ".join(filter(None, (file.page, file.url)))
    by_hand = (
        f"On any machine, get {target.name} from {places}{' (unzip it)' if zipped else ''} and save it as "
        f"{target}, or as {file.name} in a folder that {VARIABLE} names."
    )
    if file.parts:
        by_hand = f"On any machine, get {' and '.join(file.parts)} from {places} into {target.parent}."
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".download-") as scratch:
            fresh = Path(scratch) / "download"
            if file.prepare:
                parts = [_part(file.url, name, target.parent, Path(scratch)) for name in file.parts]
                fresh.write_bytes("".join(f"{line}\n" for line in file.prepare(parts)).encode())
                for part in (it for it in parts if it.suffix == ".part"):
                    shutil.rmtree(part)
            elif zipped:
                limits.check_archive(packed := _get(file.url, Path(scratch) / "zip"))
                with zipfile.ZipFile(packed) as archive, fresh.open("wb") as out:
                    for member in [it for it in archive.namelist() if Path(it).name == target.name][:1]:
                        shutil.copyfileobj(archive.open(member), out)
            else:
                _get(file.url, fresh)
            if not _matches(fresh, file):
                raise InputError("what came does not match the data set's checksum, and was discarded")
            return fresh.replace(target)
    except Exception as error:  # A server, or a proxy in its place, can answer anything.
        cause = error if isinstance(error, InputError) else getattr(error, "strerror", None)
        cause = cause or type(error).__name__
        raise InputError(
            f"{target.name}: is not here and could not be downloaded ({cause}). {by_hand}"
        ) from None


def _part(url: str, name: str, folder: Path, scratch: Path) -> Path:
    """The copy that was put into `folder` by hand, or else a download in `scratch`."""
    import pooch

    if (folder / name).exists():
        return folder / name
    if not name.endswith("/"):
        return _get(url + name, scratch / name)
    listing = _get(url + name, scratch / "listing").read_text("ascii", "replace")
    files = dict.fromkeys(re.findall(r'href="(\w+\.psv)"', listing))
    # Thousands of small files: those that have come are kept until all have, so that a second try resumes.
    kept = folder / f"{name.rstrip('/')}.part"
    kept.mkdir(exist_ok=True)
    store = pooch.create(kept, url + name, registry=files, retry_if_failed=RETRIES)
    pooch.get_logger().setLevel("WARNING")
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        fetching = partial(store.fetch, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS))
        for done, _ in enumerate(pool.map(fetching, files), start=1):
            progress(f"{done:,} of {len(files):,} files")
    return kept


def _get(url: str, path: Path) -> Path:
    import pooch

    say(f"Downloading {url}")
    pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, str(path), None)
    return path
