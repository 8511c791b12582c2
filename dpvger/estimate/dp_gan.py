"""The paper's generator at the server: a label's GANs form a mixture, weighted by their noisy counts."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from dpvger.base.files import check_arrays
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.summaries import count_of
from dpvger.measure.dp_gan.fitting import fit
from dpvger.measure.dp_gan.network import MAX_WEIGHT, GeneratorNetwork, layer_shapes
from dpvger.measure.kinds import Sampler
from dpvger.measure.settings import MAX_LAYERS, MAX_WIDTH
from dpvger.release import Generator
from dpvger.studies.study import Study

__all__ = ["GanPool", "check", "fit", "pool"]

MAX_VALUE = 1e4


def check(generator: Generator, study: Study) -> None:
    if generator.form.get("output") not in ("sigmoid", "linear"):
        raise ValueError("its GAN has an output that is unknown to this version of dpvger")
    weights = [generator.arrays.get(f"weight{depth}") for depth in range(len(generator.arrays) // 2)]
    widths = [each.shape[1] if each is not None and each.ndim == 2 else 0 for each in weights]
    if not 1 <= len(widths) <= MAX_LAYERS + 1 or not all(1 <= width <= MAX_WIDTH for width in widths):
        raise ValueError("its GAN has layers that are missing, too many or too wide")
    check_arrays(generator.arrays, layer_shapes([*widths, encoder_of(study).dimension]), MAX_WEIGHT)


class GanPool:
    def __init__(self, study: Study) -> None:
        self._added: defaultdict[str, list[tuple[Generator, float]]] = defaultdict(list)

    def add(self, label: str, generator: Generator, weight: float = 1.0) -> None:
        self._added[label].append((generator, weight))

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        return {
            label: partial(
                _draw, [GeneratorNetwork.of(it, device) for it, _ in own], _weights(own).to(device)
            )
            for label, own in self._added.items()
        }


pool = GanPool


def _weights(added: list[tuple[Generator, float]]) -> Tensor:
    """Each count less twice its noise, since the GAN of an empty batch yields only noise."""
    rows = [(it.count, math.sqrt(count_of(it).noise), weight) for it, weight in added]
    counts, sigmas, weights = torch.tensor(rows, dtype=torch.float64).T
    sure = (counts - 2 * sigmas).clamp(min=0)
    return torch.mul(weights, sure if sure.any() else counts.clamp(min=1))


def _draw(networks: list[GeneratorNetwork], weights: Tensor, size: int, random: torch.Generator) -> Tensor:
    picks = torch.multinomial(weights, size, replacement=True, generator=random)
    sizes = picks.bincount(minlength=len(networks)).tolist()
    vectors = torch.cat([network.sample(own, random) for network, own in zip(networks, sizes, strict=True)])
    # Weights that are each within the limit can still overflow together, and one NaN would ruin a model.
    vectors = vectors.nan_to_num_(0).clamp_(-MAX_VALUE, MAX_VALUE)
    return (
        vectors
        if len(networks) == 1
        else vectors[torch.randperm(size, generator=random, device=picks.device)]
    )
