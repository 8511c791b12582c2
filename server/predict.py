"""python -m server.predict RUN_DIR INPUT --out FILE.csv"""

from pathlib import Path
from typing import Annotated

import typer

from dpvger import console


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder, or a model file.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="The records.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Where to write.")],
) -> None:
    """Writes a row per input row, in order: prediction, p_<label> for each label, and uncertainty."""
    import numpy as np
    import pandas as pd

    from dpvger.learning.model import load_model

    with np.load(source) as file:
        result = load_model(run).predict(file["test_images" if "test_images" in file else "images"])
    table = pd.DataFrame(result.probabilities, columns=[f"p_{label}" for label in result.labels])
    table.insert(0, "prediction", result.predictions)
    table.assign(uncertainty=result.uncertainty).to_csv(out, index=False)


if __name__ == "__main__":
    console.run(predict)
