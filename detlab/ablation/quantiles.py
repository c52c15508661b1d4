"""How many standard errors an interval must reach, when several arms are compared with the same one."""

from functools import lru_cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaincinv, ndtr, roots_hermitenorm, stdtrit

NORMALS, NORMAL_WEIGHTS = roots_hermitenorm(48)
SCALES, TAIL = 200, 1e-10  # the grid of the estimated standard deviation, and the chance that it leaves out at each end


def bonferroni(freedom: float, comparisons: int, error: float, sides: int = 2) -> float:
    """Return the t quantile that holds for all comparisons together, however they are correlated (Dunn 1961)."""
    return float(stdtrit(freedom, 1 - error / comparisons / sides))


@lru_cache(4096)
def dunnett(freedom: float, comparisons: int, error: float, sides: int = 2) -> float:
    """Return the quantile of the largest of several t statistics that share one arm (Dunnett 1955).

    Given that arm's error and the estimated standard deviation, they are independent, so those two are integrated out.
    """
    most = bonferroni(freedom, comparisons, error, sides)
    if comparisons == 1:
        return most
    lowest, highest = np.log(2 * gammaincinv(freedom / 2, [TAIL, 1 - TAIL]) / freedom) / 2
    logs = np.linspace(lowest, highest, SCALES)
    weights = np.exp(freedom * (logs - np.expm1(2 * logs) / 2))

    def excess_error(quantile: float) -> float:
        reach = np.sqrt(2) * quantile * np.exp(logs)[:, None]
        inside = ndtr(NORMALS + reach) - (ndtr(NORMALS - reach) if sides == 2 else 0)
        return 1 - error - weights @ inside**comparisons @ NORMAL_WEIGHTS / weights.sum() / NORMAL_WEIGHTS.sum()

    return float(brentq(excess_error, 0, 2 * most, xtol=1e-6))
