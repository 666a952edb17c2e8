"""Activation modules. `nn.functional` defines the functions."""

from __future__ import annotations

from anygrad.backend import DeviceLike, DType
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F
from anygrad.nn.modules.layer import Layer
from anygrad.nn.parameter import Parameter
from anygrad.ops import zeros
from anygrad.ops.convert import Operand, convert_operand

__all__ = [
    "ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Sigmoid", "LogSigmoid",
    "Tanh", "Softmax", "LogSoftmax", "Softmin", "Softmax2d", "SELU", "CELU", "PReLU", "RReLU",
    "GLU", "Mish", "Threshold", "Hardtanh", "Hardsigmoid", "Hardswish", "Hardshrink", "Softshrink",
    "Tanhshrink", "Softsign",
]  # fmt: skip


class _InPlaceActivation(Layer):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class _SoftmaxBase(Layer):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim


class ReLU(_InPlaceActivation):
    """Compute `max(input, 0)`.

    The module form of `functional.relu`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.relu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.relu(input, self.inplace)


class ReLU6(_InPlaceActivation):
    """Compute `clamp(input, 0, 6)`.

    The module form of `functional.relu6`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.relu6`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.relu6(input, self.inplace)


class SiLU(_InPlaceActivation):
    """Compute `input * sigmoid(input)`.

    The module form of `functional.silu`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.silu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.silu(input, self.inplace)


class LeakyReLU(Layer):
    """Compute `where(input > 0, input, negative_slope * input)`.

    The module form of `functional.leaky_relu`.

    Args:
        negative_slope: The slope for negative inputs.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.leaky_relu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class ELU(Layer):
    """Compute `where(input > 0, input, alpha * (exp(input) - 1))`.

    The module form of `functional.elu`.

    Args:
        alpha: The scale of the negative branch.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.elu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.elu(input, self.alpha, self.inplace)


class GELU(Layer):
    """Compute `input * Phi(input)`, where `Phi` is the standard normal CDF.

    The module form of `functional.gelu`.

    Args:
        approximate: `"none"` for the exact CDF, or `"tanh"` for the tanh approximation.
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.gelu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `approximate` has another value.
        """
        return F.gelu(input, self.approximate)


class Softplus(Layer):
    """Compute `log(1 + exp(beta * input)) / beta`.

    The module form of `functional.softplus`.

    Args:
        beta: The input scale.
        threshold: The value of `beta * input` above which the result is `input` itself.
    """

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.softplus`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.softplus(input, self.beta, self.threshold)


class Sigmoid(Layer):
    """Compute `1 / (1 + exp(-input))`.

    The module form of `functional.sigmoid`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.sigmoid`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.sigmoid(input)


class LogSigmoid(Layer):
    """Compute `log(sigmoid(input))` without overflow.

    The module form of `functional.logsigmoid`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.logsigmoid`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.logsigmoid(input)


class Tanh(Layer):
    """Compute the hyperbolic tangent.

    The module form of `functional.tanh`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.tanh`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.tanh(input)


class Softmax(_SoftmaxBase):
    """Compute `exp(input)`, normalized to sum to 1 along `dim`.

    The module form of `functional.softmax`.

    Args:
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.softmax`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.softmax(input, self.dim)


class LogSoftmax(_SoftmaxBase):
    """Compute `log(softmax(input))` without overflow.

    The module form of `functional.log_softmax`.

    Args:
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.log_softmax`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.log_softmax(input, self.dim)


class Softmin(_SoftmaxBase):
    """Compute `softmax(-input)`.

    The module form of `functional.softmin`.

    Args:
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.softmin`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.softmin(input, self.dim)


class Softmax2d(Layer):
    """Softmax over the channel dimension of an image."""

    def forward(self, input: Operand) -> Tensor:
        """Apply softmax over the channels.

        Args:
            input: Shape `(N, C, H, W)` or `(C, H, W)`.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ShapeError: If `input` is not 3-D or 4-D.
        """
        x = convert_operand(input)
        if x.ndim not in (3, 4):
            raise ShapeError(f"Softmax2d needs shape (N, C, H, W) or (C, H, W), got {x._shape}")
        return F.softmax(x, -3)


class SELU(_InPlaceActivation):
    """Compute a scaled `elu` whose constants preserve zero mean and unit variance.

    The module form of `functional.selu`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.selu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.selu(input, self.inplace)


class Mish(_InPlaceActivation):
    """Compute `input * tanh(softplus(input))`.

    The module form of `functional.mish`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.mish`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.mish(input, self.inplace)


class Hardsigmoid(_InPlaceActivation):
    """Compute `clamp(input / 6 + 1 / 2, 0, 1)`.

    The module form of `functional.hardsigmoid`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.hardsigmoid`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.hardsigmoid(input, self.inplace)


class Hardswish(_InPlaceActivation):
    """Compute `input * hardsigmoid(input)`.

    The module form of `functional.hardswish`.

    Args:
        inplace: Whether to write the result into `input`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.hardswish`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.hardswish(input, self.inplace)


class Tanhshrink(Layer):
    """Compute `input - tanh(input)`.

    The module form of `functional.tanhshrink`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.tanhshrink`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.tanhshrink(input)


class Softsign(Layer):
    """Compute `input / (1 + abs(input))`.

    The module form of `functional.softsign`.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.softsign`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.softsign(input)


class Hardshrink(Layer):
    """Zero the elements whose absolute value does not exceed `lambd`.

    The module form of `functional.hardshrink`.

    Args:
        lambd: The threshold.
    """

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.hardshrink`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.hardshrink(input, self.lambd)


class Softshrink(Layer):
    """Compute the soft threshold `sign(input) * max(abs(input) - lambd, 0)`.

    The module form of `functional.softshrink`.

    Args:
        lambd: The threshold.
    """

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.softshrink`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `lambd` is negative.
        """
        return F.softshrink(input, self.lambd)


class CELU(Layer):
    """Compute `where(input > 0, input, alpha * (exp(input / alpha) - 1))`.

    The module form of `functional.celu`.

    Args:
        alpha: The scale of the negative branch.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.celu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `alpha` is 0.
        """
        return F.celu(input, self.alpha, self.inplace)


class GLU(Layer):
    """Multiply the first half of `input` along `dim` by the sigmoid of the second half.

    The module form of `functional.glu`.

    Args:
        dim: The dimension to split.
    """

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.glu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with half the size of `input` along `dim`.

        Raises:
            ShapeError: If the size of `dim` is odd.
        """
        return F.glu(input, self.dim)


class Threshold(Layer):
    """Replace the elements that do not exceed `threshold` with `value`.

    The module form of `functional.threshold`.

    Args:
        threshold: The largest value that is replaced.
        value: The replacement value.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.threshold`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.
        """
        return F.threshold(input, self.threshold, self.value, self.inplace)


class Hardtanh(Layer):
    """Clamp to `[min_val, max_val]`, with a zero gradient at the bounds.

    The module form of `functional.hardtanh`.

    Args:
        min_val: The lower bound.
        max_val: The upper bound.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.hardtanh`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `min_val > max_val`.
        """
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class RReLU(Layer):
    """Compute `leaky_relu` with random slopes in training, and their mean in evaluation.

    The module form of `functional.rrelu`.

    Args:
        lower: The lower bound of the uniformly distributed slopes.
        upper: The upper bound of the slopes.
        inplace: Whether to write the result into `input`.
    """

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.rrelu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ValueError: If `lower > upper`.
        """
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class PReLU(Layer):
    """Compute `leaky_relu` with learnable slopes.

    The module form of `functional.prelu`.

    Args:
        num_parameters: The number of slopes: 1, or the number of channels.
        init: The initial slope.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(zeros(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set all slopes to `init`."""
        self.weight.assign(self.init)

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.prelu`.

        Args:
            input: The input tensor.

        Returns:
            A tensor with the shape of `input`.

        Raises:
            ShapeError: If `weight` has another number of elements, or more than one dimension.
        """
        return F.prelu(input, self.weight)
