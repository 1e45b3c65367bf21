"""O'Brien and Fleming's bounds, which hold the error rate of 5% over several looks at growing data."""

from functools import cache
from statistics import NormalDist

import numpy as np

from turnahead.evaluation.statistics import Z

_POINTS = 401
_ERROR_RATE = 0.05


@cache
def compute_boundaries(looks: tuple[int, ...]) -> list[float]:
    """Return the z that an effect must reach at each analysis. `looks` has the cumulative goal counts."""
    if len(looks) < 2:
        return [Z]
    shares = np.array(looks) / looks[-1]
    low, high = Z, 2 * Z
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if _compute_crossing_probability(middle, shares) > _ERROR_RATE else (low, middle)
    return [high / float(np.sqrt(share)) for share in shares]


def _compute_crossing_probability(bound: float, shares: np.ndarray) -> float:
    """Return the probability that a Brownian motion is beyond ±`bound` at any of the times `shares`."""
    width, cdf = 2 * bound / _POINTS, NormalDist().cdf
    density = np.zeros(_POINTS)
    density[_POINTS // 2] = 1  # The middle cell is centred on 0.
    for step in np.diff(shares, prepend=0):
        # The probability of moving by each number of cells.
        edges = (np.arange(-_POINTS, _POINTS) + 0.5) * width / np.sqrt(step)
        density = np.convolve(density, np.diff(list(map(cdf, edges.tolist()))), "valid")
    return float(1 - density.sum())
