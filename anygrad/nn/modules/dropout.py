"""Dropout modules, active only in training mode. `nn.functional` defines the functions."""

from __future__ import annotations

from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.functional.dropouts import apply_channel_dropout, check_probability
from anygrad.nn.modules.module import Module
from anygrad.ops.convert import Operand

__all__ = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(p)
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        """Return `p` and `inplace`, for `repr`."""
        return f"p={self.p}, inplace={self.inplace}"


class Dropout(_Dropout):
    """In training mode, zero each element with probability `p`, and scale the others.

    The module form of `functional.dropout`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.dropout`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.dropout(input, self.p, self.training, self.inplace)


class AlphaDropout(_Dropout):
    """Set random elements to SELU's saturation value, preserving zero mean and unit variance.

    The module form of `functional.alpha_dropout`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.alpha_dropout`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `p` is outside `[0, 1]`.
            TypeError: If dropout is applied to a tensor that is not floating-point.
        """
        return F.alpha_dropout(input, self.p, self.training, self.inplace)


class FeatureAlphaDropout(_Dropout):
    """Apply `alpha_dropout` to entire channels.

    The module form of `functional.feature_alpha_dropout`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.feature_alpha_dropout`.

        Args:
            input: Shape `(N, C, ...)`.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `p` is outside `[0, 1]`.
            TypeError: If dropout is applied to a tensor that is not floating-point.
        """
        return F.feature_alpha_dropout(input, self.p, self.training, self.inplace)


class _ChannelDropout(_Dropout):
    _rank: int

    def forward(self, input: Operand) -> Tensor:
        """Apply channel dropout.

        Args:
            input: Shape `(N, C, *sizes)` or `(C, *sizes)`.

        Returns:
            A tensor with the shape of `input`.
        """
        return apply_channel_dropout(self._rank, input, self.p, self.training, self.inplace)


class Dropout1d(_ChannelDropout):
    """Zero each channel with probability `p`, and scale the others by `1 / (1 - p)`.

    The module form of `functional.dropout1d`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    _rank = 1


class Dropout2d(_ChannelDropout):
    """Zero each channel with probability `p`, and scale the others by `1 / (1 - p)`.

    The module form of `functional.dropout2d`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    _rank = 2


class Dropout3d(_ChannelDropout):
    """Zero each channel with probability `p`, and scale the others by `1 / (1 - p)`.

    The module form of `functional.dropout3d`.

    Args:
        p: The probability of dropping.
        inplace: Whether to write the result into `input`.
    """

    _rank = 3
