"""Confidence intervals for sums that come in groups. Groups are independent; what lies in one need not be."""

import numpy as np
from jaxtyping import Float
from scipy import special

from k3jax.evaluation.results import Measured

TAIL = 0.025


def mean(sums: Float[np.ndarray, " N"], counts: Float[np.ndarray, " N"]) -> Measured:
    """Of something that is never negative: a jackknife over the groups, with Student's t.

    Its degrees of freedom come from Kish's effective number of groups, since a few large ones can outweigh the rest.
    """
    sums, counts = sums[counts > 0], counts[counts > 0]
    value = float(sums.sum() / counts.sum())
    if len(counts) < 2:
        return Measured(value, None, None)
    without_each = (sums.sum() - sums) / (counts.sum() - counts)
    error = np.sqrt((len(counts) - 1) * np.mean((without_each - value) ** 2))
    freedom = max(counts.sum() ** 2 / np.sum(counts**2) - 1, 1)
    margin = float(error * special.stdtrit(freedom, 1 - TAIL))
    return Measured(value, max(value - margin, 0.0), value + margin)


def proportion(right: Float[np.ndarray, " N"], asked: Float[np.ndarray, " N"]) -> Measured:
    """Each bound allows for one more group, which is all wrong or all right.

    It is a quantile of the beta distribution that has the mean and variance of a Bayesian bootstrap of the groups.
    For groups that are all right or all wrong that is Clopper and Pearson's bound, and it narrows as they agree.
    """
    right, asked = right[asked > 0], asked[asked > 0]

    def bound(unseen: float, quantile: float) -> float:
        hits, sizes = np.append(right, unseen * asked.max()), np.append(asked, asked.max())
        if (share := hits.sum() / sizes.sum()) == unseen:
            return unseen
        variance = np.sum((hits - share * sizes) ** 2) / sizes.sum() ** 2 * len(sizes) / (len(sizes) + 1)
        strength = share * (1 - share) / variance - 1
        return float(special.betaincinv(share * strength, (1 - share) * strength, quantile))

    return Measured(float(right.sum() / asked.sum()), bound(0.0, TAIL), bound(1.0, 1 - TAIL))
