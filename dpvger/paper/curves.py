"""The curves of the figure, and every setting behind them. Tune them on the validation split only."""

from dataclasses import dataclass, field
from typing import Any, Literal

TASKS = (("0", "1"), ("2", "3"), ("4", "5"), ("6", "7"), ("8", "9"))
PUBLIC_SHARE = 0.01
JITTER = 1.5


@dataclass(frozen=True)
class Curve:
    title: str
    method: Literal["dp-vger", "vger", "coreset", "joint", "vcl", "fine-tuning"]
    colour: str
    dashes: str = "-"
    encoder: str = "pixels"
    generator: dict[str, Any] = field(default_factory=lambda: {"kind": "dp-gan"})
    budget: tuple[float, float] | None = None
    public: bool = False
    jitter: float = JITTER
    steps: int = 400
    weight: float = 1


_UNCLIPPED_GAN = {
    "critic_hidden": [128],
    "hidden": [128],
    "latent": 32,
    "critic_learning_rate": 0.002,
    "steps": 2400,
}
_GAUSSIAN: dict[str, Any] = {"generator": {"kind": "gaussian"}, "budget": (1, 1e-8), "jitter": 0}
_PUBLIC: dict[str, Any] = {"public": True, "jitter": 2}

CURVES = {
    "vger": Curve("VGER, no privacy", "vger", "#000000", generator=_UNCLIPPED_GAN),
    "dp_public_1": Curve("DP-VGER, 1% public, (1, 1e-8)", "dp-vger", "#56b4e9", budget=(1, 1e-8), **_PUBLIC),
    "dp_public_2": Curve("DP-VGER, 1% public, (2, 1e-8)", "dp-vger", "#0072b2", budget=(2, 1e-8), **_PUBLIC),
    "dp_no_public_5": Curve("DP-VGER, no public data, (5, 1e-4)", "dp-vger", "#cc79a7", budget=(5, 1e-4)),
    "coreset": Curve("The public 1% alone", "coreset", "#e69f00", public=True, jitter=3, weight=100),
    "vcl": Curve("VCL, one head", "vcl", "#d55e00"),
    "gaussian_1": Curve(
        "Ours: gaussian on gradients, (1, 1e-8)", "dp-vger", "#009e73", encoder="gradients", **_GAUSSIAN
    ),
    "gaussian_dct_1": Curve(
        "Ours: gaussian on dct, (1, 1e-8)", "dp-vger", "#009e73", "--", encoder="dct", **_GAUSSIAN
    ),
    "fine_tuning": Curve("Plain fine-tuning", "fine-tuning", "#888888", ":"),
    "joint": Curve("Joint training, all records kept", "joint", "#888888", "--"),
}
