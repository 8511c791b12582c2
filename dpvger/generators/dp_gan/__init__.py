"""The paper's generator: a GAN per label whose critic is trained by DP-SGD. See docs/method.md."""

from dpvger.generators.dp_gan.fitting import fit
from dpvger.generators.dp_gan.pooling import GanPool as pool
from dpvger.generators.dp_gan.pooling import check

__all__ = ["check", "fit", "pool"]
