"""What a list of mechanisms costs."""

import warnings
from collections.abc import Sequence

from dpvger.privacy.budget import Mechanism
from dpvger.privacy.calibration import composed_mu, gaussian_epsilon


def spent_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on the epsilon of one label's mechanisms; exact if none of them samples."""
    unsampled = gaussian_epsilon(composed_mu(mechanisms), delta)
    if all(each.sample_rate == 1 for each in mechanisms):
        return unsampled
    return min(unsampled, _opacus_epsilon(mechanisms, delta))


def _opacus_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    from opacus.accountants import RDPAccountant  # Takes seconds to import; `gaussian` never needs it.

    accountant = RDPAccountant()
    accountant.history = [(each.noise_multiplier, each.sample_rate, each.steps) for each in mechanisms]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta))
