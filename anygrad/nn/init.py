"""Parameter initialization. Each initializer fills a tensor in place and returns it."""

from __future__ import annotations

import math

from anygrad import linalg
from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import Generator, eye, rand, randn

__all__ = [
    "calculate_gain", "constant_", "zeros_", "ones_", "eye_", "dirac_", "uniform_", "normal_",
    "trunc_normal_", "xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_",
    "orthogonal_", "sparse_",
]  # fmt: skip

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the scale factor that preserves variance through `nonlinearity`.

    Args:
        nonlinearity: `"linear"`, `"conv..."`, `"sigmoid"`, `"tanh"`, `"relu"`, `"leaky_relu"` or
            `"selu"`.
        param: The negative slope of `"leaky_relu"`; None selects 0.01.

    Returns:
        The gain.

    Raises:
        ValueError: If `nonlinearity` is unknown.
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    name = "linear" if nonlinearity.startswith("conv") else nonlinearity
    if name not in _GAINS:
        raise ValueError(
            f"nonlinearity must be one of leaky_relu, {', '.join(_GAINS)}; got {nonlinearity!r}"
        )
    return _GAINS[name]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill `tensor` with `val`.

    Args:
        tensor: The tensor to fill in place.
        val: The fill value.

    Returns:
        `tensor`.
    """
    return tensor.assign(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with zeros.

    Args:
        tensor: The tensor to fill in place.

    Returns:
        `tensor`.
    """
    return tensor.assign(0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with ones.

    Args:
        tensor: The tensor to fill in place.

    Returns:
        `tensor`.
    """
    return tensor.assign(1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a 2-D tensor with the identity matrix.

    Args:
        tensor: The tensor to fill in place.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` is not 2-D.
    """
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ requires a 2-D tensor, got shape {tuple(tensor.shape)}")
    return tensor.assign(eye(*tensor.shape, device=tensor.backend))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution weight with the Dirac delta, which copies input channels to the output.

    Args:
        tensor: The tensor to fill in place.
        groups: The number of groups of the convolution.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` is not 3-D to 5-D, or `groups` does not divide its first dimension.
    """
    if tensor.ndim not in (3, 4, 5) or groups < 1 or len(tensor) % groups:
        raise ShapeError(
            "dirac_ requires a convolution weight with 3 to 5 dimensions and a first dimension "
            f"divisible by groups={groups}, got shape {tensor._shape}"
        )
    out_channels, in_channels, *kernel = tensor.shape
    center = zeros_(tensor).detach()[(..., *(size // 2 for size in kernel))]
    center.assign(eye(out_channels // groups, in_channels, device=tensor.backend).repeat(groups, 1))
    return tensor


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` with samples from the uniform distribution between `a` and `b`.

    Args:
        tensor: The tensor to fill in place.
        a: The lower bound.
        b: The upper bound.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.
    """
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` with samples from a normal distribution.

    Args:
        tensor: The tensor to fill in place.
        mean: The mean of the normal distribution.
        std: The standard deviation of the normal distribution.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.
    """
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` with samples from a normal distribution truncated to `[a, b]`.

    Args:
        tensor: The tensor to fill in place.
        mean: The mean of the normal distribution.
        std: The standard deviation of the normal distribution.
        a: The lower bound, as an absolute value and not a multiple of `std`.
        b: The upper bound.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ValueError: If the interval has no probability mass.
    """
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    if not low < high:
        raise ValueError(
            f"the normal distribution with mean={mean} and std={std} has no probability mass "
            f"between a={a} and b={b}; pass a < b, close enough to mean"
        )
    uniform_samples = rand(
        tensor.shape, generator=generator, dtype=dtypes.float64, device=tensor.backend
    )
    values = (uniform_samples * (high - low) + low).erfinv() * (std * math.sqrt(2)) + mean
    return tensor.assign(values.clamp(a, b))


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill `tensor` with orthonormal rows, or columns if there are fewer columns than rows.

    The dimensions after the first are flattened.

    Args:
        tensor: The tensor to fill in place.
        gain: The scale factor; see `calculate_gain`.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` has fewer than 2 dimensions.
    """
    if tensor.ndim < 2:
        raise ShapeError(f"orthogonal_ needs at least 2 dimensions, got shape {tensor._shape}")
    shape = (len(tensor), math.prod(tensor.shape[1:]))
    samples = randn(shape, generator=generator, dtype=dtypes.float64, device=tensor.backend)
    is_wide = shape[0] < shape[1]
    q, r = linalg.qr(samples.mT if is_wide else samples)
    # The sign correction makes `q` uniformly (Haar) distributed.
    q = q * r.diagonal().sign() * gain
    return tensor.assign((q.mT if is_wide else q).reshape(tensor.shape))


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Fill a matrix with normal samples, and zero a random subset of each column.

    Args:
        tensor: The tensor to fill in place.
        sparsity: The fraction of each column that is set to zero.
        std: The standard deviation of the normal distribution.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` is not 2-D, or `sparsity` is outside `[0, 1]`.
    """
    if tensor.ndim != 2 or not 0 <= sparsity <= 1:
        raise ShapeError(
            "sparse_ requires a 2-D tensor and sparsity between 0 and 1, got shape "
            f"{tensor._shape} and sparsity={sparsity}"
        )
    permutation = rand(tensor.shape, generator=generator, device=tensor.backend).argsort(0)
    normal_(tensor, 0.0, std, generator)
    tensor.detach().masked_fill_(permutation < math.ceil(sparsity * len(tensor)), 0.0)
    return tensor


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill `tensor` with uniform samples of variance `2 * gain**2 / (fan_in + fan_out)`.

    Args:
        tensor: The tensor to fill in place.
        gain: The scale factor; see `calculate_gain`.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` has fewer than 2 dimensions.
    """
    bound = math.sqrt(3) * _compute_xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill `tensor` with normal samples of variance `2 * gain**2 / (fan_in + fan_out)`.

    Args:
        tensor: The tensor to fill in place.
        gain: The scale factor; see `calculate_gain`.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` has fewer than 2 dimensions.
    """
    return normal_(tensor, 0.0, _compute_xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` with uniform samples of variance `gain**2 / fan`.

    Args:
        tensor: The tensor to fill in place.
        a: The negative slope of `"leaky_relu"`.
        mode: `"fan_in"` or `"fan_out"`, which selects `fan`.
        nonlinearity: The activation that determines `gain`; see `calculate_gain`.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` has fewer than 2 dimensions.
        ValueError: If `mode` or `nonlinearity` is unknown.
    """
    bound = math.sqrt(3) * _compute_kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill `tensor` with normal samples of variance `gain**2 / fan`.

    Args:
        tensor: The tensor to fill in place.
        a: The negative slope of `"leaky_relu"`.
        mode: `"fan_in"` or `"fan_out"`, which selects `fan`.
        nonlinearity: The activation that determines `gain`; see `calculate_gain`.
        generator: The random number generator; None selects the default generator.

    Returns:
        `tensor`.

    Raises:
        ShapeError: If `tensor` has fewer than 2 dimensions.
        ValueError: If `mode` or `nonlinearity` is unknown.
    """
    return normal_(tensor, 0.0, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Return `(fan_in, fan_out)`. It is private in PyTorch too, but custom layers often call it."""
    fans = _compute_fans(tensor)
    return fans["fan_in"], fans["fan_out"]


def _compute_fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(
            f"fan_in and fan_out require at least 2 dimensions, got shape {tuple(tensor.shape)}; "
            "use normal_ or zeros_"
        )
    out_channels, in_channels, *kernel_size = tensor.shape
    return {
        "fan_in": in_channels * math.prod(kernel_size) or 1,
        "fan_out": out_channels * math.prod(kernel_size) or 1,
    }


def _compute_xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_compute_fans(tensor).values()))


def _compute_kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _compute_fans(tensor)
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])
