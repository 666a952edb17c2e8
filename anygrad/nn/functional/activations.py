"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from anygrad import ops
from anygrad.backend import Array, DType, Namespace
from anygrad.core.errors import ShapeError
from anygrad.core.op import ArrayFunction, Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.dense import one_hot
from anygrad.ops.autocast_policy import autocast_to_float32
from anygrad.ops.convert import (
    Operand,
    as_float,
    convert_operand,
    promote_operands,
    upcast_half,
)
from anygrad.ops.mutation import convert_like, make_inplace_method

__all__ = [
    "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "softplus", "logsigmoid", "softmax",
    "log_softmax", "softmin", "gumbel_softmax", "celu", "selu", "prelu", "rrelu", "glu", "mish",
    "threshold", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "tanhshrink",
    "softsign", "relu_", "leaky_relu_", "elu_", "celu_", "selu_", "rrelu_", "threshold_",
    "hardtanh_",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# Below this, no kernel fuses a gated activation, and saving the gate takes little memory.
_MIN_NUMEL_TO_RECOMPUTE_GATE = 2**13


def _apply_activation(function: Callable[[Tensor], Tensor], x: Tensor, inplace: bool) -> Tensor:
    return make_inplace_method(function)(x) if inplace else function(x)


def _is_half(x: Array) -> bool:
    return getattr(x.dtype, "itemsize", None) == 2


def _upcast_half_array(xp: Namespace, x: Array) -> Array:
    return xp.astype(x, xp.float32) if _is_half(x) else x


def _scale_array(xp: Namespace, x: Array, factor: Array) -> Array:
    """Return `x * factor`, without rounding the number `factor` to 16 bits."""
    return xp.astype(xp.astype(x, xp.float32) * factor, x.dtype) if _is_half(x) else x * factor


def _apply_scaled_activation(op: Op, input: Operand, scale: float, inplace: bool) -> Tensor:
    return _apply_activation(
        lambda x: op(*promote_operands(op.name, x, scale)), as_float(input), inplace
    )


def _mask_saturated(xp: Namespace, grad: Array, x: Array, low: Array, high: Array) -> Array:
    return xp.mask(grad, ~((x <= low) | (x >= high)))


def _compute_hardsigmoid(xp: Namespace, x: Array) -> Array:
    return xp.minimum(xp.maximum(x + 3.0, 0.0), 6.0) / 6.0


_hardtanh = Op(
    "hardtanh",
    lambda xp, x, low, high: xp.minimum(xp.maximum(x, low), high),
    _mask_saturated,
    lambda xp, grad, x, low, high: xp.mask(grad, (x <= low) & (x < high)),
    lambda xp, grad, x, high: xp.mask(grad, x >= high),
    is_pointwise=True,
)
_hardsigmoid = Op(
    "hardsigmoid",
    _compute_hardsigmoid,
    lambda xp, grad, x: _mask_saturated(xp, grad / 6.0, x, -3.0, 3.0),
    is_pointwise=True,
)
_hardswish = Op(
    "hardswish",
    lambda xp, x: x * _compute_hardsigmoid(xp, x),
    lambda xp, grad, x: xp.chain(
        grad, _compute_hardsigmoid(xp, x) + _mask_saturated(xp, x / 6.0, x, -3.0, 3.0)
    ),
    is_pointwise=True,
)
_leaky_relu = Op(
    "leaky_relu",
    lambda xp, x, slope: xp.where(x > 0.0, x, _scale_array(xp, x, slope)),
    lambda xp, grad, x, slope: xp.where(x > 0.0, grad, _scale_array(xp, grad, slope)),
    lambda xp, grad, x: xp.chain(xp.mask(grad, ~(x > 0.0)), x),
    is_pointwise=True,
)
_elu = Op(
    "elu",
    lambda xp, x, alpha: xp.where(x > 0.0, x, _scale_array(xp, xp.expm1(x), alpha)),
    lambda xp, grad, x, alpha: xp.where(
        x > 0.0, grad, xp.chain(_scale_array(xp, grad, alpha), xp.exp(x))
    ),
    lambda xp, grad, x: xp.chain(xp.mask(grad, ~(x > 0.0)), xp.expm1(x)),
    is_pointwise=True,
)


def relu(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `max(input, 0)`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return convert_operand(input).relu_() if inplace else ops.relu(input)


def threshold(input: Operand, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements that do not exceed `threshold` with `value`.

    Args:
        input: The input tensor.
        threshold: The largest value that is replaced.
        value: The replacement value.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(
        lambda x: x.masked_fill(x <= threshold, value), convert_operand(input), inplace
    )


def hardtanh(
    input: Operand, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp to `[min_val, max_val]`, with a zero gradient at the bounds.

    Args:
        input: The input tensor.
        min_val: The lower bound.
        max_val: The upper bound.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `min_val > max_val`.
    """
    if min_val > max_val:
        raise ValueError(
            f"min_val must not exceed max_val, got min_val={min_val} and max_val={max_val}"
        )
    return _apply_activation(
        lambda x: _hardtanh(x, convert_like(min_val, x), convert_like(max_val, x)),
        convert_operand(input),
        inplace,
    )


def relu6(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `clamp(input, 0, 6)`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `clamp(input / 6 + 1 / 2, 0, 1)`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(_hardsigmoid, as_float(input), inplace)


def hardswish(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `input * hardsigmoid(input)`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(_hardswish, as_float(input), inplace)


def hardshrink(input: Operand, lambd: float = 0.5) -> Tensor:
    """Zero the elements whose absolute value does not exceed `lambd`.

    Args:
        input: The input tensor.
        lambd: The threshold.

    Returns:
        A tensor with the shape of `input`.
    """
    x = convert_operand(input)
    return x.masked_fill(x.abs() <= lambd, 0)


def softshrink(input: Operand, lambd: float = 0.5) -> Tensor:
    """Compute the soft threshold `sign(input) * max(abs(input) - lambd, 0)`.

    Args:
        input: The input tensor.
        lambd: The threshold.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `lambd` is negative.
    """
    if lambd < 0:
        raise ValueError(f"lambd must be non-negative, got {lambd}")
    x = as_float(input)
    return x - x.clamp(-lambd, lambd)


def tanhshrink(input: Operand) -> Tensor:
    """Compute `input - tanh(input)`.

    Args:
        input: The input tensor.

    Returns:
        A tensor with the shape of `input`.
    """
    x = as_float(input)
    return x - x.tanh()


def softsign(input: Operand) -> Tensor:
    """Compute `input / (1 + abs(input))`.

    Args:
        input: The input tensor.

    Returns:
        A tensor with the shape of `input`.
    """
    x = as_float(input)
    return x / (x.abs() + 1)


def leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Compute `where(input > 0, input, negative_slope * input)`.

    Args:
        input: The input tensor.
        negative_slope: The slope for negative inputs.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_scaled_activation(_leaky_relu, input, negative_slope, inplace)


def elu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Compute `where(input > 0, input, alpha * (exp(input) - 1))`.

    Args:
        input: The input tensor.
        alpha: The scale of the negative branch.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_scaled_activation(_elu, input, alpha, inplace)


def celu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Compute `where(input > 0, input, alpha * (exp(input / alpha) - 1))`.

    Args:
        input: The input tensor.
        alpha: The scale of the negative branch.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `alpha` is 0.
    """
    if alpha == 0:
        raise ValueError(f"alpha must be non-zero, because celu divides by it; got {alpha}")
    return _apply_activation(
        lambda x: ops.where(x > 0, x, (x / alpha).expm1() * alpha), as_float(input), inplace
    )


def selu(input: Operand, inplace: bool = False) -> Tensor:
    """Compute a scaled `elu` whose constants preserve zero mean and unit variance.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(lambda x: elu(x, SELU_ALPHA) * SELU_SCALE, as_float(input), inplace)


def prelu(input: Operand, weight: Operand) -> Tensor:
    """Compute `leaky_relu` with learnable slopes.

    Args:
        input: The input tensor.
        weight: One slope, or one per channel (dimension 1 of `input`).

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ShapeError: If `weight` has another number of elements, or more than one dimension.
    """
    x = as_float(input)
    slopes, channel_count = convert_operand(weight, x), x._shape[1] if x.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.numel() not in (1, channel_count):
        raise ShapeError(
            f"prelu requires a weight with 1 or {channel_count} slopes for an input of shape "
            f"{x._shape}, got shape {slopes._shape}"
        )
    shape = (slopes.numel(), *[1] * (x.ndim - 2)) if x.ndim else ()
    return _leaky_relu(*promote_operands("prelu", x, slopes.reshape(shape)))


def rrelu(
    input: Operand,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Compute `leaky_relu` with random slopes in training, and their mean in evaluation.

    Args:
        input: The input tensor.
        lower: The lower bound of the uniformly distributed slopes.
        upper: The upper bound of the slopes.
        training: Whether to sample the slopes.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `lower > upper`.
    """
    if lower > upper:
        raise ValueError(f"lower must not exceed upper, got lower={lower} and upper={upper}")
    x = as_float(input)
    slope = lower + (upper - lower) * (ops.rand_like(x) if training else 0.5)
    return _apply_activation(lambda x: ops.where(x > 0, x, x * slope), x, inplace)


def glu(input: Operand, dim: int = -1) -> Tensor:
    """Multiply the first half of `input` along `dim` by the sigmoid of the second half.

    Args:
        input: The input tensor.
        dim: The dimension to split.

    Returns:
        A tensor with half the size of `input` along `dim`.

    Raises:
        ShapeError: If the size of `dim` is odd.
    """
    x = as_float(input)
    if not x.ndim or x.size(dim) % 2:
        raise ShapeError(
            f"glu requires an even size along dim={dim}, got an input of shape {x._shape}"
        )
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def compute_sigmoid(xp: Namespace, x: Array) -> Array:
    return 1.0 / (1.0 + xp.exp(-x))


def _make_self_gated_activation(
    name: str, compute_gate: ArrayFunction, compute_derivative: ArrayFunction
) -> Callable[[Tensor], Tensor]:
    """Return the activation `x * compute_gate(xp, x)`.

    `compute_derivative(xp, x, gate)` returns the derivative of the gate with respect to `x`.
    """

    def compute_input_grad(xp: Namespace, grad: Array, x: Array, gate: Array) -> Array:
        return xp.chain(grad, gate + x * compute_derivative(xp, x, gate))

    def compute_output(xp: Namespace, x: Array) -> Array:
        upcast = _upcast_half_array(xp, x)
        output = upcast * compute_gate(xp, upcast)
        return output if upcast is x else xp.astype(output, x.dtype)

    def recompute_input_grad(xp: Namespace, grad: Array, x: Array) -> Array:
        grad, x = _upcast_half_array(xp, grad), _upcast_half_array(xp, x)
        return compute_input_grad(xp, grad, x, compute_gate(xp, x))

    recomputing_op = Op(name, compute_output, recompute_input_grad, is_pointwise=True)
    # The VJP of `multiply_op` includes the path through `gate`, so that of `gate_op` is used only
    # by second derivatives.
    gate_op = Op(
        name, compute_gate, lambda xp, grad, x, out: xp.chain(grad, compute_derivative(xp, x, out))
    )
    multiply_op = Op(name, lambda xp, x, gate: x * gate, compute_input_grad)

    def apply_gated_activation(x: Tensor) -> Tensor:
        if x.numel() >= _MIN_NUMEL_TO_RECOMPUTE_GATE or x._storage.dtype.is_half:
            return recomputing_op(x)
        return multiply_op(x, gate_op(x))

    return apply_gated_activation


_GELU_CUBIC_COEFFICIENT, _GELU_SIGMOID_SCALE = 0.044715, math.sqrt(8 / math.pi)


def _compute_tanh_gate(xp: Namespace, x: Array) -> Array:
    """Return `(1 + tanh(z)) / 2`, computed as `sigmoid(2 * z)`."""
    factor = x * x * (-_GELU_CUBIC_COEFFICIENT * _GELU_SIGMOID_SCALE) - _GELU_SIGMOID_SCALE
    return 1.0 / (1.0 + xp.exp(factor * x))


def _compute_tanh_gate_derivative(xp: Namespace, x: Array, gate: Array) -> Array:
    # Multiply left to right: a saturated gate's zero derivative is applied before `x * x` can
    # overflow.
    sigmoid_derivative = gate * (1.0 - gate) * _GELU_SIGMOID_SCALE
    return sigmoid_derivative * x * x * (3 * _GELU_CUBIC_COEFFICIENT) + sigmoid_derivative


_silu = _make_self_gated_activation(
    "silu", compute_sigmoid, lambda xp, x, gate: gate * (1.0 - gate)
)
_GELU_BY_APPROXIMATION = {
    "none": _make_self_gated_activation(
        "gelu",
        lambda xp, x: (xp.erf(x * math.sqrt(0.5)) + 1.0) * 0.5,
        lambda xp, x, gate: xp.exp(x * x * -0.5) * math.sqrt(0.5 / math.pi),
    ),
    "tanh": _make_self_gated_activation("gelu", _compute_tanh_gate, _compute_tanh_gate_derivative),
}


def silu(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `input * sigmoid(input)`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(_silu, as_float(input), inplace)


def gelu(input: Operand, approximate: str = "none") -> Tensor:
    """Compute `input * Phi(input)`, where `Phi` is the standard normal CDF.

    Args:
        input: The input tensor.
        approximate: `"none"` for the exact CDF, or `"tanh"` for the tanh approximation.

    Returns:
        A tensor with the shape of `input`.

    Raises:
        ValueError: If `approximate` has another value.
    """
    if approximate not in _GELU_BY_APPROXIMATION:
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _GELU_BY_APPROXIMATION[approximate](as_float(input))


def _compute_softplus(xp: Namespace, x: Array) -> Array:
    return xp.maximum(x, 0.0) + xp.log1p(xp.exp(-xp.abs(x)))


_softplus = Op(
    "softplus",
    _compute_softplus,
    lambda xp, grad, x: grad * compute_sigmoid(xp, x),
    is_pointwise=True,
)


def softplus(input: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Compute `log(1 + exp(beta * input)) / beta`.

    Args:
        input: The input tensor.
        beta: The input scale.
        threshold: The value of `beta * input` above which the result is `input` itself.

    Returns:
        A tensor with the shape of `input`.
    """
    x = autocast_to_float32(as_float(input))
    return ops.where(x * beta > threshold, x, _softplus(x * beta) / beta)


def mish(input: Operand, inplace: bool = False) -> Tensor:
    """Compute `input * tanh(softplus(input))`.

    Args:
        input: The input tensor.
        inplace: Whether to write the result into `input`.

    Returns:
        A tensor with the shape of `input`.
    """
    return _apply_activation(lambda x: x * _softplus(x).tanh(), as_float(input), inplace)


def logsigmoid(input: Operand) -> Tensor:
    """Compute `log(sigmoid(input))` without overflow.

    Args:
        input: The input tensor.

    Returns:
        A tensor with the shape of `input`.
    """
    return -_softplus(-as_float(input))


def _get_softmax_dim(input: Operand, dim: int | None) -> int:
    """Return `dim`, or PyTorch's implicit dimension if `dim` is None."""
    if dim is not None:
        return dim
    return 0 if convert_operand(input).ndim in (0, 1, 3) else 1


def softmax(input: Operand, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Compute `exp(input)`, normalized to sum to 1 along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
        dtype: The dtype to convert `input` to first; None keeps its dtype.

    Returns:
        A tensor with the shape of `input`.
    """
    return ops.softmax(input, _get_softmax_dim(input, dim), dtype)


def log_softmax(input: Operand, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Compute `log(softmax(input))` without overflow.

    Args:
        input: The input tensor.
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
        dtype: The dtype to convert `input` to first; None keeps its dtype.

    Returns:
        A tensor with the shape of `input`.
    """
    return ops.log_softmax(input, _get_softmax_dim(input, dim), dtype)


def softmin(input: Operand, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """Compute `softmax(-input)`.

    Args:
        input: The input tensor.
        dim: The dimension to normalize over; None selects 0 for 0-D, 1-D and 3-D inputs, otherwise
            1.
        dtype: The dtype to convert `input` to first; None keeps its dtype.

    Returns:
        A tensor with the shape of `input`.
    """
    return softmax(-convert_operand(input).to(dtype), dim)


def gumbel_softmax(logits: Operand, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """Draw a differentiable sample from the Gumbel-softmax distribution.

    Args:
        logits: Unnormalized log-probabilities.
        tau: The temperature.
        hard: Whether to return a one-hot sample with the soft sample's gradient.
        dim: The class dimension.

    Returns:
        A tensor with the shape of `logits` that sums to 1 along `dim`.
    """
    x = as_float(logits)
    noise = -(-ops.rand_like(upcast_half(x)).log()).log()
    soft_sample = ((x + noise) / tau).softmax(dim).to(x.dtype)
    if not hard:
        return soft_sample
    one_hot_sample = one_hot(soft_sample.argmax(dim), x.size(dim)).movedim(-1, dim)
    return one_hot_sample + (soft_sample - soft_sample.detach())


def _make_inplace_variant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    variant = partial(function, inplace=True)
    _, _, sections = (function.__doc__ or "").partition("\n")
    variant.__doc__ = f"Apply `{function.__name__}` with `inplace=True`.\n{sections}"
    return variant


relu_ = _make_inplace_variant(relu)
leaky_relu_ = _make_inplace_variant(leaky_relu)
elu_ = _make_inplace_variant(elu)
celu_ = _make_inplace_variant(celu)
selu_ = _make_inplace_variant(selu)
rrelu_ = _make_inplace_variant(rrelu)
threshold_ = _make_inplace_variant(threshold)
hardtanh_ = _make_inplace_variant(hardtanh)
