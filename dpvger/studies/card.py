"""What only a study's authors can say in its model card."""

from typing import Annotated

from pydantic import Field

from dpvger.base.settings import Settings

Text = Annotated[str | None, Field(max_length=5000)]


class Card(Settings):
    """Plain text for the report. It is in no study's terms or releases, so it can change at any time."""

    objective: Text = None
    use: Text = None
    inequalities: Text = None
    data: Text = None
    setting: Text = None
    participants: Text = None
    preparation: Text = None
    outcome: Text = None
    predictors: Text = None
    sample_size: Text = None
    missing_values: Text = None
    threshold: Text = None
    differences: Text = None
    fairness: Text = None
    updating: Text = None
    interpretation: Text = None
    limits: Text = None
    next_steps: Text = None
    ethics: Text = None
    funding: Text = None
    conflicts: Text = None
    protocol: Text = None
    sharing: Text = None
    code: Text = None
    involvement: Text = None
