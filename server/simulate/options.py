"""The flags that `simulate`, `compare` and `plan` share. Importing this stays quick, for `--help`."""

from enum import StrEnum
from typing import Annotated

import typer


class Metric(StrEnum):
    ACCURACY = "accuracy"
    BALANCED_ACCURACY = "balanced_accuracy"
    AUC = "auc"


class Where(StrEnum):
    RAY = "ray"
    LOCAL = "local"


ScenarioArgument = Annotated[
    str, typer.Argument(help="A YAML file, or a shipped scenario such as three_hospitals.")
]
SeedsOption = Annotated[int, typer.Option(min=1, max=1000, help="Runs, each with its own split and noise.")]
MetricOption = Annotated[
    Metric | None, typer.Option(help="The score to judge by.  [default: auc for two labels, else accuracy]")
]
BackendOption = Annotated[Where, typer.Option(help="Run side by side on Ray, or in this process.")]
ChangesOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in privacy.epsilon=2."),
]
