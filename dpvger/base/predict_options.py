"""The options that `dpvger predict` and `dpvger site predict` share."""

from typing import Annotated

import typer

ThresholdOption = Annotated[
    str | None,
    typer.Option(
        metavar="[LABEL=]P", help="Predict this label, or the study's positive one, from this probability."
    ),
]
PrevalenceOption = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL=SHARE", help="How common a label is here. Repeat it for more labels."),
]
ReasonsOption = Annotated[
    int,
    typer.Option(min=0, metavar="N", help="List up to N columns that pushed each row up, and N down."),
]
