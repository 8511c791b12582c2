"""Finds a named data set on this machine, or downloads it. Every use verifies its checksums."""

import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dpvger.base.console import progress, say
from dpvger.base.data_folder import VARIABLE, own_folder
from dpvger.data import limits
from dpvger.data.catalogue import DataSet, File
from dpvger.data.cells import Request
from dpvger.data.tables.delimited import read_delimited
from dpvger.errors import InputError
from dpvger.studies.schema import Schema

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
            request = Request(Schema.model_construct(), labelled=False, extra=file.columns)
            for chunk in read_delimited(path, request):
                for row in zip(*chunk.cells.values(), strict=True):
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
            else:
                _get(file.url, fresh)
            fresh = _unzipped(fresh, target.name) if zipped else fresh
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


def _unzipped(path: Path, name: str) -> Path:
    limits.check_archive(path)
    with zipfile.ZipFile(path) as archive, path.with_name("member").open("wb") as out:
        for member in [each for each in archive.namelist() if Path(each).name == name][:1]:
            shutil.copyfileobj(archive.open(member), out)
    return path.with_name("member")
