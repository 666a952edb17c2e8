"""The categorical distribution."""

from __future__ import annotations

from collections.abc import Sequence

from anygrad import ops
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.distributions.distribution import Distribution
from anygrad.ops.convert import Operand, as_float, convert_operand


class Categorical(Distribution):
    """The distribution over the class indices of the last dimension of `probs` or `logits`.

    Args:
        probs: Non-negative weights, which are normalized to sum to 1.
        logits: Unnormalized log-probabilities.
        validate_args: Whether to check parameters and values; None selects True.

    Raises:
        ValueError: Unless exactly one of `probs` and `logits` is given, or if a probability is
            negative or NaN.
        ShapeError: If the given tensor is a scalar.
    """

    def __init__(
        self, probs: Operand = None, logits: Operand = None, validate_args: bool | None = None
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Categorical requires either probs or logits, but not both")
        parameter = as_float(logits if probs is None else probs)
        if not parameter.ndim:
            raise ShapeError(
                "Categorical requires probs or logits with a class dimension, got a scalar"
            )
        super().__init__(parameter.shape[:-1], validate_args)
        if probs is None:
            self.probs, self.logits = parameter.softmax(-1), parameter.log_softmax(-1)
        else:
            self.probs, eps = parameter / parameter.sum(-1, True), ops.finfo(parameter.dtype).eps
            self.logits = self.probs.clamp(eps, 1 - eps).log()
        self._check_constraint(
            self.probs >= 0, "probabilities of 0 or more, and no NaN in probs or logits"
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Sample class indices.

        Args:
            sample_shape: The shape of the samples per distribution.

        Returns:
            An int64 tensor of shape `(*sample_shape, *batch_shape)`.
        """
        expanded_probs = self.probs.expand(*sample_shape, *self.probs.shape)
        return ops.multinomial(expanded_probs.reshape(-1, expanded_probs.size(-1)), 1).reshape(
            expanded_probs.shape[:-1]
        )

    def log_prob(self, value: Operand) -> Tensor:
        """Compute the log-probability of class indices.

        Args:
            value: Class indices that broadcast against `batch_shape`.

        Returns:
            The log-probabilities, with the broadcast shape.

        Raises:
            ValueError: If `value` has a non-integer element.
        """
        labels = convert_operand(value, self.logits)
        if labels.is_floating_point():
            self._check_constraint(labels % 1 == 0, "integer class labels as the value of log_prob")
        shape = ops.broadcast_shapes(labels.shape, self.batch_shape)
        index = labels.long().expand(shape).unsqueeze(-1)
        return self.logits.expand(*shape, -1).gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        """Return the entropy in nats, with shape `batch_shape`."""
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0.0)).sum(-1)
