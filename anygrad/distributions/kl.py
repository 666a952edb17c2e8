"""The KL divergence between distributions."""

from __future__ import annotations

import math

from anygrad.core.tensor import Tensor
from anygrad.distributions.categorical import Categorical
from anygrad.distributions.distribution import Distribution
from anygrad.distributions.normal import Normal


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Compute the Kullback-Leibler divergence `KL(p || q)`.

    Args:
        p: A `Normal` or `Categorical` distribution.
        q: A distribution of the same class.

    Returns:
        The divergences, with the broadcast batch shape.

    Raises:
        NotImplementedError: For any other pair of classes.
    """
    if isinstance(p, Normal) and isinstance(q, Normal):
        variance_ratio = (p.scale / q.scale).square()
        return (
            variance_ratio + ((p.loc - q.loc) / q.scale).square() - 1 - variance_ratio.log()
        ) / 2
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        log_ratios = (p.logits - q.logits).masked_fill(q.probs == 0, math.inf)
        return (p.probs * log_ratios.masked_fill(p.probs == 0, 0.0)).sum(-1)
    raise NotImplementedError(
        "kl_divergence requires two Normal or two Categorical distributions, got "
        f"p={type(p).__name__} and q={type(q).__name__}"
    )
