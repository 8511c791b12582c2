"""The folder from which named data sets and pretrained models are read, in place of a download."""

import os
from pathlib import Path

VARIABLE = "DPVGER_DATA_DIR"


def own_folder() -> Path | None:
    return Path(given).expanduser() if (given := os.environ.get(VARIABLE)) else None
