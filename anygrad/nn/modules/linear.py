"""Dense layers, reshaping layers and the identity."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygrad.backend import DeviceLike, DType
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.nn import functional as F, init
from anygrad.nn.modules.layer import Layer
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops import flatten, unflatten, zeros
from anygrad.ops.convert import Operand

__all__ = ["Linear", "Bilinear", "Flatten", "Unflatten", "Identity"]


def reset_affine_parameters(weight: Tensor, bias: Tensor | None, fan_in: int) -> None:
    """Sample `weight` and `bias` uniformly within `1 / sqrt(fan_in)` of zero, as PyTorch does."""
    bound = 1 / math.sqrt(fan_in or 1)
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)


class Linear(Module):
    """Compute `input @ weight.T + bias`, with `weight` of shape `(out_features, in_features)`.

    Args:
        in_features: The size of the last input dimension.
        out_features: The size of the last output dimension.
        bias: Whether to add a learnable bias.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        weight = zeros(out_features, in_features, device=device, dtype=dtype)
        weight_array = weight.backend.to_weight_layout(weight.array)
        self.weight = Parameter(wrap_storage(make_storage(weight.backend, weight_array)))
        self.bias = Parameter(weight.new_zeros(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample the parameters uniformly within `1 / sqrt(in_features)` of zero."""
        reset_affine_parameters(self.weight, self.bias, self.in_features)

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.linear`.

        Args:
            input: Shape `(..., in_features)`.

        Returns:
            A tensor of shape `(..., out_features)`.
        """
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        """Return the feature sizes and whether there is a bias, for `repr`."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class Bilinear(Layer):
    """Compute `input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`.

    Args:
        in1_features: The size of the last dimension of `input1`.
        in2_features: The size of the last dimension of `input2`.
        out_features: The size of the last output dimension.
        bias: Whether to add a learnable bias.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        weight = zeros(out_features, in1_features, in2_features, device=device, dtype=dtype)
        self.weight = Parameter(weight)
        self.bias = Parameter(weight.new_zeros(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample the parameters uniformly within `1 / sqrt(in1_features)` of zero."""
        reset_affine_parameters(self.weight, self.bias, self.in1_features)

    def forward(self, input1: Operand, input2: Operand) -> Tensor:
        """Apply `functional.bilinear`.

        Args:
            input1: Shape `(..., in1_features)`.
            input2: Shape `(..., in2_features)`.

        Returns:
            A tensor of shape `(..., out_features)`.
        """
        return F.bilinear(input1, input2, self.weight, self.bias)


class Flatten(Layer):
    """Merge a range of dimensions, by default all except the batch dimension.

    Args:
        start_dim: The first dimension to merge.
        end_dim: The last dimension to merge.
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Operand) -> Tensor:
        """Merge the dimensions `start_dim` to `end_dim`.

        Args:
            input: The input tensor.

        Returns:
            The reshaped tensor.
        """
        return flatten(input, self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Split one dimension into several.

    Args:
        dim: The dimension to split.
        unflattened_size: The sizes of the new dimensions; one may be -1.
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Operand) -> Tensor:
        """Split `dim` into `unflattened_size`.

        Args:
            input: The input tensor.

        Returns:
            The reshaped tensor.
        """
        return unflatten(input, self.dim, self.unflattened_size)


class Identity(Module):
    """A placeholder module that returns its input.

    Args:
        *args: Ignored, so that it can replace any layer.
        **kwargs: Ignored.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        """Return the input unchanged.

        Args:
            input: The input tensor.

        Returns:
            `input`.
        """
        return input
