"""From a publisher's files to one CSV table, for the named data sets that are not published as one."""

from collections.abc import Iterator
from pathlib import Path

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


def sepsis(folders: list[Path]) -> Iterator[str]:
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
