"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygrad import ops
from anygrad.core.grad_mode import no_grad
from anygrad.core.tensor import Tensor
from anygrad.distributions.distribution import Distribution
from anygrad.ops.convert import Operand, as_float, convert_operands

_LOG_SQRT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    """The normal distribution.

    Args:
        loc: The mean.
        scale: The standard deviation, which broadcasts against `loc`.
        validate_args: Whether to check the parameters; None selects True.

    Raises:
        ValueError: If `scale` is not positive, or a parameter is NaN.
    """

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = ops.broadcast_tensors(*map(as_float, convert_operands(loc, scale)))
        self.mean, self.stddev = self.loc, self.scale
        super().__init__(self.loc.shape, validate_args)
        self._check_constraint(
            (self.scale > 0) & ~self.loc.isnan(), "a positive scale, and no NaN in loc or scale"
        )

    @property
    def variance(self) -> Tensor:
        """The variance, `scale ** 2`."""
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw reparameterized samples, which are differentiable in `loc` and `scale`.

        Args:
            sample_shape: The shape of the samples per distribution.

        Returns:
            A tensor of shape `(*sample_shape, *batch_shape)`.
        """
        shape = (*sample_shape, *self.batch_shape)
        return self.loc + self.scale * ops.randn_like(self.loc.expand(shape))

    @no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw samples that do not require gradients.

        Args:
            sample_shape: The shape of the samples per distribution.

        Returns:
            A tensor of shape `(*sample_shape, *batch_shape)`.
        """
        return self.rsample(sample_shape)

    def log_prob(self, value: Operand) -> Tensor:
        """Compute the log-density.

        Args:
            value: Points that broadcast against `batch_shape`.

        Returns:
            The log-densities, with the broadcast shape.
        """
        return ((value - self.loc) / self.scale).square() / -2 - self.scale.log() - _LOG_SQRT_TAU

    def entropy(self) -> Tensor:
        """Return the entropy in nats, with shape `batch_shape`."""
        return self.scale.log() + (0.5 + _LOG_SQRT_TAU)
