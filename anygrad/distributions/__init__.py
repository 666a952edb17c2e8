"""Probability distributions with sampling, log-probabilities and KL divergences."""

from anygrad.distributions.categorical import Categorical
from anygrad.distributions.kl import kl_divergence
from anygrad.distributions.normal import Normal

__all__ = ["Normal", "Categorical", "kl_divergence"]
