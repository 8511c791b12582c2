"""The paper's generator: a GAN per label, its critic trained by DP-SGD. See docs/explanation/dp-gan.md."""

from dpvger.generators.dp_gan.pooling import GanPool as pool
from dpvger.generators.dp_gan.pooling import check
from dpvger.measure.dp_gan.fitting import fit

__all__ = ["check", "fit", "pool"]
