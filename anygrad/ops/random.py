"""Random sampling. A seed gives the same values on every backend, eager or compiled."""

from __future__ import annotations

import math
import operator
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, Unpack

import numpy as np

from anygrad.backend import Backend, DeviceLike, DType, Shape, dtypes, philox
from anygrad.core.context import abort_trace
from anygrad.core.errors import ShapeError
from anygrad.core.op import create_leaf
from anygrad.core.rank_state import rank_state
from anygrad.core.symbolic_scalars import RandomState, random_state_lock
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import (
    Operand,
    as_float,
    cast_tensor,
    convert_operand,
    convert_operands,
    get_default_float_dtype,
    is_number,
)
from anygrad.ops.creation import CreationOptions, ResolvedOptions, Sizes, parse_shape, tensor
from anygrad.ops.indexing import check_condition
from anygrad.ops.shape import broadcast_shapes
from anygrad.ops.sorting import argsort, searchsorted

__all__ = [
    "Generator", "default_generator", "manual_seed", "initial_seed", "rand", "randn", "rand_like",
    "randn_like", "randint", "randperm", "normal", "bernoulli", "multinomial", "seed",
    "get_rng_state", "set_rng_state", "randint_like",
]  # fmt: skip

_STATE_STRUCT = struct.Struct("<qQ")
# The strides are odd, so that distinct ranks, and distinct counters, give distinct keys.
_RANK_STRIDE, _COUNTER_STRIDE = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9


class Generator:
    """A Philox random generator, initially seeded from the operating system.

    Its state is a key and a block counter.

    Args:
        device: Ignored; one generator supports every device.
    """

    def __init__(self, device: DeviceLike = None) -> None:
        self.state = RandomState()
        self.seed()

    def manual_seed(self, seed: int) -> Self:
        """Reset this generator with `seed`.

        Args:
            seed: An integer in `[-2**63, 2**64)`.

        Returns:
            This generator.

        Raises:
            ValueError: If `seed` is out of range.
        """
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed must fit in 64 bits, got {seed}")
        # The key is signed, so that it can be an int64 input of a compiled function.
        with random_state_lock:
            self.state.update(key=seed - philox.WORD_MODULUS if seed >= 2**63 else seed, counter=0)
        return self

    def seed(self) -> int:
        """Reset this generator with a seed from the operating system.

        Returns:
            The new seed.
        """
        return self.manual_seed(int.from_bytes(os.urandom(7))).initial_seed()

    def initial_seed(self) -> int:
        """Return the seed of this generator.

        Returns:
            The seed, as an unsigned 64-bit integer.
        """
        return int(self.state["key"]) % philox.WORD_MODULUS

    def get_state(self) -> Tensor:
        """Return the state of this generator, for `set_state`.

        Returns:
            The key and the counter, as a uint8 CPU tensor of 16 bytes.
        """
        abort_trace("reads the random state")
        packed = _STATE_STRUCT.pack(int(self.state["key"]), int(self.state["counter"]))
        return tensor(list(packed), dtypes.uint8, "cpu")

    def set_state(self, new_state: Tensor) -> Self:
        """Restore the state of this generator.

        Args:
            new_state: A state from `get_state`.

        Returns:
            This generator.

        Raises:
            ValueError: If `new_state` is not a uint8 tensor of 16 bytes.
        """
        state = convert_operand(new_state)
        if state.dtype is not dtypes.uint8 or state._shape != (_STATE_STRUCT.size,):
            raise ValueError(
                f"new_state must be the {_STATE_STRUCT.size} bytes returned by get_rng_state(), "
                f"got {state.dtype} of shape {state._shape}; PyTorch RNG states are not supported"
            )
        key, counter = _STATE_STRUCT.unpack(bytes(state.tolist()))
        with random_state_lock:
            self.state.update(key=key, counter=counter)
        return self


default_generator = Generator()
# A data loader thread sets its own generator, so that it does not race with the training loop.
current_generator = ContextVar("generator", default=default_generator)


def manual_seed(seed: int) -> Generator:
    """Reset the default generator with `seed`, for every device.

    Args:
        seed: An integer in `[-2**63, 2**64)`.

    Returns:
        The default generator.

    Raises:
        ValueError: If `seed` is out of range.
    """
    return current_generator.get().manual_seed(seed)


def initial_seed() -> int:
    """Return the seed of the default generator.

    Returns:
        The seed, as an unsigned 64-bit integer.
    """
    return current_generator.get().initial_seed()


def seed() -> int:
    """Reset the default generator with a seed from the operating system.

    Returns:
        The new seed.
    """
    return current_generator.get().seed()


def get_rng_state() -> Tensor:
    """Return the state of the default generator, for `set_rng_state`.

    Returns:
        A uint8 CPU tensor of 16 bytes.
    """
    return current_generator.get().get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore the state of the default generator.

    Args:
        new_state: A state from `get_rng_state`.

    Raises:
        ValueError: If `new_state` is not a uint8 tensor of 16 bytes.
    """
    current_generator.get().set_state(new_state)


@contextmanager
def use_rank_local_rng() -> Iterator[None]:
    """Give each rank a distinct random stream inside the context, even with equal seeds.

    The shared counter advances by one block if any value is sampled, regardless of how many. Ranks
    with different batch sizes therefore agree on later shuffles, and one saved state is valid for
    all ranks.
    """
    if rank_state["world_size"] < 2:
        yield
        return
    state = current_generator.get().state
    with random_state_lock:
        key, counter = state["key"], state["counter"]
        offset = (rank_state["rank"] + 1) * _RANK_STRIDE + counter * _COUNTER_STRIDE
        state.update(key=(key + offset) % 2**63, counter=0)
    try:
        yield
    finally:
        with random_state_lock:
            state.update(key=key, counter=counter + 1 if state["counter"] else counter)


def _sample_uniform(
    backend: Backend, shape: Shape, dtype: DType, generator: Generator | None
) -> Tensor:
    """Sample from `[0, 1)`, in float64 if `dtype` is float64 and otherwise in float32."""
    if not dtype.is_floating_point:
        raise TypeError(
            f"continuous sampling requires a floating-point dtype, got {dtype}; use randint or a "
            "float dtype"
        )
    sample_dtype = dtypes.promote_types(dtype, dtypes.float32)
    stream = reserve_samples(shape, sample_dtype, generator)
    native_dtype = backend.get_native_dtype(sample_dtype)
    return create_leaf(backend, lambda xp, *args: xp.uniform(*args, shape, native_dtype), *stream)


def reserve_samples(
    shape: Shape, dtype: DType, generator: Generator | None = None
) -> tuple[int, int]:
    """Advance `generator` past the samples of `shape`, and return their key and counter."""
    state = (generator or current_generator.get()).state
    with random_state_lock:
        key, counter = state["key"], state["counter"]
        state["counter"] = counter + philox.count_blocks(math.prod(shape), dtype.itemsize)
    return key, counter


def regenerate_samples(
    backend: Backend, stream: tuple[int, int], shape: Shape, dtype: DType
) -> Tensor:
    """Return the uniform samples for which `reserve_samples` returned `stream`."""
    native_dtype = backend.get_native_dtype(dtype)
    return create_leaf(
        backend, lambda xp, *args: xp.regenerate_uniform(*args, shape, native_dtype), *stream
    )


def rand(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    **options: Unpack[CreationOptions],
) -> Tensor:
    """Sample from the uniform distribution on `[0, 1)`.

    Args:
        *sizes: The shape, as separate integers or one sequence.
        size: The shape, as an alternative to `sizes`.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        TypeError: If the dtype is not floating point.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    samples = _sample_uniform(resolved.backend, parse_shape(sizes, size), resolved.dtype, generator)
    if resolved.dtype.is_half:
        level_count = 2 ** (int(dtypes.get_finfo(resolved.dtype).nmant) + 1)
        samples = (samples * level_count).floor() / level_count  # Rounding to nearest could give 1.
    return resolved.finalize_tensor(samples)


def randn(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    **options: Unpack[CreationOptions],
) -> Tensor:
    """Sample from the standard normal distribution, by the Box-Muller transform.

    Args:
        *sizes: The shape, as separate integers or one sequence.
        size: The shape, as an alternative to `sizes`.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        TypeError: If the dtype is not floating point.
    """
    resolved = ResolvedOptions(options, get_default_float_dtype())
    radial, angular = _sample_uniform(
        resolved.backend, (2, *parse_shape(sizes, size)), resolved.dtype, generator
    )
    return resolved.finalize_tensor(((1 - radial).log() * -2).sqrt() * (angular * math.tau).cos())


def _infer_shape_and_options(
    input: Operand, options: CreationOptions
) -> tuple[Shape, CreationOptions]:
    like = convert_operand(input)
    resolved = ResolvedOptions(options, like.dtype, like.backend)
    return like.shape, {**options, "dtype": resolved.dtype, "device": resolved.backend}


def rand_like(
    input: Operand, *, generator: Generator | None = None, **options: Unpack[CreationOptions]
) -> Tensor:
    """Sample a tensor like `input` from the uniform distribution on `[0, 1)`.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        TypeError: If the dtype is not floating point.
    """
    shape, options = _infer_shape_and_options(input, options)
    return rand(shape, generator=generator, **options)


def randn_like(
    input: Operand, *, generator: Generator | None = None, **options: Unpack[CreationOptions]
) -> Tensor:
    """Sample a tensor like `input` from the standard normal distribution.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        TypeError: If the dtype is not floating point.
    """
    shape, options = _infer_shape_and_options(input, options)
    return randn(shape, generator=generator, **options)


def _check_range_fits_dtype(name: str, min_value: int, max_value: int, dtype: DType) -> None:
    if dtype.is_floating_point:
        high = 2 ** (dtypes.get_finfo(dtype).nmant + 1)
        low = -high
    elif dtype is dtypes.bool:
        low, high = 0, 1
    else:
        low, high = np.iinfo(dtype.name).min, np.iinfo(dtype.name).max
    if min_value < low or max_value > high:
        raise ValueError(
            f"{name}: {dtype} cannot represent every integer from {min_value} to {max_value}; use "
            "a wider dtype"
        )


def randint(
    low: int = 0,
    high: int | Sizes | None = None,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[CreationOptions],
) -> Tensor:
    """Sample integers in `[low, high)`: `randint(high, size)` or `randint(low, high, size)`.

    Args:
        low: The lower bound, or the exclusive upper bound if `high` is omitted.
        high: The exclusive upper bound.
        size: The shape, as a sequence.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples, int64 by default.

    Raises:
        TypeError: If `size` is missing.
        ValueError: If the range is empty or the dtype cannot represent it.
    """
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError(f"randint requires a size such as (3,) after its bounds, got size={size!r}")
    shape, span = parse_shape((size,)), operator.index(high) - operator.index(low)  # type: ignore[arg-type]
    if not 0 < span <= 2**63:
        raise ValueError(
            f"randint requires low < high <= low + 2**63, got low={low} and high={high}"
        )
    resolved = ResolvedOptions(options, dtypes.int64)
    _check_range_fits_dtype("randint", low, low + span - 1, resolved.dtype)
    if span <= 2**32:
        offsets = (
            _sample_uniform(resolved.backend, shape, dtypes.float64, generator) * span
        ).long()
    else:  # One float64 sample has too few random bits.
        upper, lower = randint(2**32, (2, *shape), generator=generator, device=resolved.backend)
        offsets = (upper // 2 * 2**32 + lower) % min(span, 2**63 - 1)
    return resolved.finalize_tensor(offsets + low)


def randint_like(
    input: Operand,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[CreationOptions],
) -> Tensor:
    """Sample a tensor like `input` from the integers in `[low, high)`.

    Args:
        input: The tensor that provides the shape and the default dtype and device.
        low: The lower bound, or the exclusive upper bound if `high` is omitted.
        high: The exclusive upper bound.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        ValueError: If the range is empty or the dtype cannot represent it.
    """
    shape, options = _infer_shape_and_options(input, options)
    return randint(low, high, shape, generator=generator, **options)


def randperm(
    n: int, *, generator: Generator | None = None, **options: Unpack[CreationOptions]
) -> Tensor:
    """Return a random permutation of `range(n)`.

    Args:
        n: The number of elements.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A 1-d tensor, int64 by default.

    Raises:
        ValueError: If the dtype cannot represent `n - 1`.
    """
    resolved = ResolvedOptions(options, dtypes.int64)
    _check_range_fits_dtype("randperm", 0, n - 1, resolved.dtype)
    return resolved.finalize_tensor(
        argsort(_sample_uniform(resolved.backend, parse_shape((n,)), dtypes.float64, generator))
    )


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[CreationOptions],
) -> Tensor:
    """Sample from normal distributions. No gradient propagates to `mean` or `std`.

    Args:
        mean: The mean, a number or a tensor.
        std: The standard deviation, a number or a tensor.
        size: The shape; by default the broadcast shape of `mean` and `std`.
        generator: The random generator; None selects the default.
        **options: `dtype`, `device` and `requires_grad`; `pin_memory` and `memory_format` are
            ignored.

    Returns:
        A tensor of samples.

    Raises:
        TypeError: If `size` is None and `mean` and `std` are both numbers.
        ValueError: If `std` is negative.
    """
    arrays = convert_operands(*(x for x in (mean, std) if not is_number(x)))
    if size is None and not arrays:
        raise TypeError("normal requires size when mean and std are both numbers, got size=None")
    if not is_number(std):
        check_condition(arrays[-1] >= 0, ValueError("normal requires std >= 0 in every element"))
    elif not std >= 0:
        raise ValueError(f"normal requires std >= 0, got std={std}")
    if arrays:
        options = _infer_shape_and_options(arrays[0], options)[1]
    shape = broadcast_shapes(*(x.shape for x in arrays)) if size is None else size
    requires_grad = options.pop("requires_grad", False)
    noise = randn(shape, generator=generator, **options)
    return cast_tensor(noise * std + mean, noise.dtype).detach().requires_grad_(requires_grad)


def bernoulli(
    input: Operand, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Sample from Bernoulli distributions.

    Args:
        input: The probability of 1 for each element.
        p: If not None, one probability that replaces the values of `input`.
        generator: The random generator; None selects the default.

    Returns:
        A floating-point tensor of zeros and ones with the shape of `input`.

    Raises:
        ValueError: If a probability is outside `[0, 1]`.
    """
    probabilities = as_float(input)
    if p is not None:
        probabilities = probabilities.new_full(probabilities._shape, p)
    check_condition(
        (probabilities >= 0) & (probabilities <= 1),
        ValueError("bernoulli requires probabilities in [0, 1]"),
    )
    return cast_tensor(
        rand_like(probabilities, generator=generator) < probabilities, probabilities.dtype
    )


def sample_exponential(like: Tensor, generator: Generator | None) -> Tensor:
    """Sample float64 values with the shape of `like` from the standard exponential distribution."""
    return -(-_sample_uniform(like.backend, like._shape, dtypes.float64, generator)).log1p()


def multinomial(
    input: Operand,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Sample category indices in proportion to the weights in each row.

    Args:
        input: A 1-d or 2-d tensor of non-negative weights, which need not sum to 1.
        num_samples: The number of samples for each row.
        replacement: Whether an index may be sampled more than once.
        generator: The random generator; None selects the default.

    Returns:
        An int64 tensor whose last dimension has size `num_samples`.

    Raises:
        ShapeError: If `input` is not 1-d or 2-d, or has no categories.
        ValueError: If `num_samples < 1`, a weight is negative or not finite, or a row has too few
            positive weights.
    """
    weights = cast_tensor(as_float(input).detach(), dtypes.float64)
    if weights.ndim not in (1, 2) or not weights._shape[-1]:
        raise ShapeError(
            "multinomial requires a 1-d or 2-d input with at least one category, got shape "
            f"{weights._shape}"
        )
    if num_samples < 1:
        raise ValueError(f"multinomial requires num_samples >= 1, got {num_samples}")
    check_condition(
        (weights >= 0) & weights.isfinite(),
        ValueError("multinomial requires finite weights >= 0; apply softmax to logits"),
    )
    distinct_count = 1 if replacement else num_samples
    check_condition(
        (weights > 0).sum(-1) >= distinct_count,
        ValueError(
            f"multinomial requires {distinct_count} positive weight(s) in each row of input"
        ),
    )
    if distinct_count < num_samples:
        cumulative_weights = weights.cumsum(-1)
        shape = (*weights._shape[:-1], num_samples)
        samples = 1 - _sample_uniform(weights.backend, shape, dtypes.float64, generator)
        return searchsorted(cumulative_weights, samples * cumulative_weights[..., -1:])
    # Efraimidis-Spirakis sampling: the smallest exponential / weight keys are selected, in order.
    keys = (sample_exponential(weights, generator) / weights).masked_fill(weights == 0, math.inf)
    return (
        keys.argmin(-1, True)
        if distinct_count == 1
        else argsort(keys)[..., :distinct_count].clone()
    )
