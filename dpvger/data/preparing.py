"""From a publisher's files to one CSV table, for the named data sets that are not published as one."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from dpvger.data import limits

ADULT_HEADER = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,income"
)
HOURS = 6


def adult(files: list[Path]) -> Iterator[str]:
    """Adds a header, and drops spaces, the test file's title and the full stops after its labels."""
    yield ADULT_HEADER
    lines = files[0].read_text("ascii").splitlines()
    yield from (line.replace(" ", "").rstrip(".") for line in lines if "," in line)


def sepsis(files: list[Path]) -> Iterator[str]:
    """A row for each patient who is not septic in the first hours, with each variable's last value in them.

    A hospital's archive has a file for each patient, a line for each hour, and the hour and the label last.
    """
    for hospital, file in zip("AB", files, strict=True):
        limits.check_archive(file)
        with zipfile.ZipFile(file) as archive:
            names = sorted(name for name in limits.members_of(archive) if name.endswith(".psv"))
            for name in names:
                header, *hours = (line.split("|") for line in archive.read(name).decode().splitlines())
                if (hospital, name) == ("A", names[0]):
                    yield ",".join(["patient", "hospital", *header[:-2], "sepsis"])
                *variables, _, labels = zip(*hours, strict=True)
                if "1" not in labels[:HOURS]:
                    known = ([cell for cell in each[:HOURS] if cell != "NaN"] for each in variables)
                    cells = (f"{float(each[-1]):g}" if each else "" for each in known)
                    yield ",".join([Path(name).stem, hospital, *cells, str(int("1" in labels))])
