"""The array API, plus the few primitives that it lacks, each with a portable definition."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from anygrad.backend import philox, solvers, sparse, special
from anygrad.backend.extern import ExternOp

if TYPE_CHECKING:
    from anygrad.compiler.elementwise import ElementwiseProgram

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
SliceKey: TypeAlias = tuple[int | slice, ...]

MAX_FLOAT32_SCATTER_INDICES = 2**15
"""With more indices than this, `scatter` sums floats in float64, since all may be equal."""

_CREATION_FUNCTIONS = ("arange", "asarray", "empty", "eye", "full", "ones", "zeros")


class Bounds(NamedTuple):
    """The valid integer range `[low, high)`, and the error for a value outside it.

    Args:
        low: The inclusive lower bound.
        high: The exclusive upper bound.
        message: The error message, with `{}` for the invalid value.
        error: The exception type.
    """

    low: int
    high: int
    message: str
    error: type[Exception] = IndexError

    def make_error(self, value: int) -> Exception:
        """Return the exception for an invalid integer.

        Args:
            value: The integer that is out of range.
        """
        return self.error(self.message.format(value))


class UpdateKernel(Protocol):
    """The result of `Namespace.make_update_kernel`."""

    def set_scalars(self, scalars: Sequence[float]) -> None:
        """Set the program's scalars for the later calls of `run`."""

    def run(self, grads: list[Array]) -> None:
        """Update the targets. Each of `grads` has its parameter's shape and dtype.

        The kernel may replace items of `grads`.
        """


def _make_window_slice_key(shape: Shape, axis: int, start: int, count: int, step: int) -> SliceKey:
    axis_slice = slice(start, start + (count - 1) * step + 1, step)
    return tuple(axis_slice if i == axis else slice(0, size, 1) for i, size in enumerate(shape))


class Namespace:
    """The `xp` that ops are written against.

    It exposes every name of an array API module, with creation functions bound to one device. A
    backend overrides a function or a primitive by defining it in a subclass.

    Args:
        module: An array API module.
        device: The library's own device object, or None for its default.
    """

    min_fused_size = sys.maxsize
    """The element count from which an eager elementwise op calls `fuse_pointwise`."""

    is_compiled = False
    """Whether calls are recorded in a graph, in which the compiler fuses elementwise ops."""

    def __init__(self, module: ModuleType, device: Any = None) -> None:
        for name, value in vars(module).items():
            if not name.startswith("_") and not hasattr(type(self), name):
                needs_device = name in _CREATION_FUNCTIONS and device is not None
                setattr(self, name, partial(value, device=device) if needs_device else value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def copy(self, x: Array) -> Array:
        """Return a copy in newly allocated memory.

        Args:
            x: The array to copy.
        """
        return self.asarray(x, copy=True)

    def get_slice(self, x: Array, key: SliceKey) -> Array:
        """Return `x[key]`, which may be a view.

        Args:
            x: The array to index.
            key: One in-range integer or positive-step slice for each axis.
        """
        return x[(*key, ...)]

    def set_slice(self, x: Array, value: Array, key: SliceKey) -> Array:
        """Return a copy of `x` with `value` written at `key`.

        Args:
            x: The base array.
            value: The values to write.
            key: As in `get_slice`.
        """
        result = self.copy(x)
        result[(*key, ...)] = value
        return result

    def windows(self, x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
        """Extract sliding windows along one axis.

        Args:
            x: The input array.
            axis: The axis to slide along.
            size: The number of elements in a window.
            step: The distance between windows.
            dilation: The distance between a window's elements.

        Returns:
            An array, possibly a view of `x`, in which `axis` indexes the windows and a new last
            axis indexes their elements.
        """
        count = (x.shape[axis] - dilation * (size - 1) - 1) // step + 1
        keys = (
            _make_window_slice_key(x.shape, axis, i * dilation, count, step) for i in range(size)
        )
        return self.stack([self.get_slice(x, key) for key in keys], axis=-1)

    def overlap_add(self, x: Array, axis: int, length: int, step: int, dilation: int) -> Array:
        """Sum windows into their source indices. This is the adjoint of `windows`.

        Args:
            x: The windows, laid out as `windows` returns them.
            axis: The axis that indexes the windows.
            length: The result's size along `axis`.
            step: The distance between windows.
            dilation: The distance between a window's elements.
        """
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 : -1])
        is_half = getattr(x.dtype, "name", None) in ("float16", "bfloat16")
        accumulator = self.zeros(shape, dtype=self.float32 if is_half else x.dtype)
        for i in range(x.shape[-1]):
            key = _make_window_slice_key(shape, axis, i * dilation, x.shape[axis], step)
            accumulator[key] += x[..., i]
        return self.astype(accumulator, x.dtype) if is_half else accumulator

    def scatter(
        self, values: Array, index: Array, size: int, axis: int, combine: Literal["sum", "max"]
    ) -> Array:
        """Return zeros into which slice `i` of `values` is reduced at `index[i]`.

        Args:
            values: The slices to scatter.
            index: A 1-D array with one destination index for each slice.
            size: The result's size along `axis`.
            axis: The axis to scatter along.
            combine: The reduction, `"sum"` or `"max"`.
        """
        trailing_shape = (1,) * (values.ndim - axis - 1)
        is_match = self.reshape(self.arange(size), (size, 1)) == index
        masked_values = self.where(
            self.reshape(is_match, is_match.shape + trailing_shape),
            self.expand_dims(values, axis=axis),
            0,
        )
        initial = self.zeros(
            (*masked_values.shape[: axis + 1], 1, *masked_values.shape[axis + 2 :]),
            dtype=values.dtype,
        )
        combined = getattr(self, combine)(
            self.concat([initial, masked_values], axis=axis + 1), axis=axis + 1
        )
        return self.astype(combined, values.dtype)

    def sparse_product(
        self,
        dense: Array,
        row_ranges: Array,
        col_indices: Array,
        values: Array,
        layout: sparse.SparseLayout,
    ) -> Array:
        """Return the matmul of a sparse matrix, or its transpose, and `dense`.

        Args:
            dense: The right operand.
            row_ranges: Each row's `(start, stop)` in `col_indices` and `values`.
            col_indices: The column index of each non-zero.
            values: The non-zero values.
            layout: The matrix's width and capacity, and whether to transpose it.
        """
        return sparse.compute_sparse_matmul(self, dense, row_ranges, col_indices, values, layout)

    def check(self, values: Array, bounds: Bounds) -> Array:
        """Return a copy of `values` after a bounds check.

        Args:
            values: An integer array.
            bounds: The valid range.

        Raises:
            Exception: `bounds.error`, if a value is out of range.
        """
        if 0 not in values.shape:
            # CuPy ships these two reductions, but would take seconds to compile `any`.
            min_value, max_value = self.min(values), self.max(values)
            if (min_value < bounds.low) | (max_value >= bounds.high):
                raise bounds.make_error(
                    int(min_value) if int(min_value) < bounds.low else int(max_value)
                )
        return self.copy(values)

    def exchange(self, x: Array, collective: Callable[[Array], object]) -> Array:
        """Return a row-major copy of `x`, after a collective has updated the copy in place.

        Args:
            x: The input array.
            collective: Called with the copy.
        """
        result = self.empty(x.shape, dtype=x.dtype)
        result[...] = x
        collective(result)
        return result

    def uniform(self, key: int, counter: int, shape: Shape, dtype: Any) -> Array:
        """Return uniform random numbers in `[0, 1)` from a Philox stream.

        Args:
            key: The stream's key.
            counter: The number of blocks already consumed.
            shape: The result's shape.
            dtype: The native float32 or float64 dtype.
        """
        return philox.generate_uniform(self, key, counter, shape, dtype)

    def regenerate_uniform(self, key: int, counter: int, shape: Shape, dtype: Any) -> Array:
        """Return `uniform` for samples that an earlier op consumed, outside any active `vmap`.

        Every example gets the same samples, whatever the `randomness` of that `vmap`.

        Args:
            key: The stream's key.
            counter: The number of blocks consumed before that op.
            shape: The result's shape.
            dtype: The native float32 or float64 dtype.
        """
        return self.uniform(key, counter, shape, dtype)

    def erf(self, x: Array) -> Array:
        """Return the elementwise error function.

        Args:
            x: A floating-point array.
        """
        return special.erf(self, x)

    def matrix_exp(self, x: Array) -> Array:
        """Return the matrix exponential. The number of matmuls depends on the values of `x`.

        Args:
            x: A float64 square matrix, or a batch of them.
        """
        return solvers.compute_matrix_exp(self, x)

    def matmul_add(self, a: Array, b: Array, bias: Array) -> Array:
        """Return `a @ b + bias`, which a backend may compute in one kernel.

        Args:
            a: A matrix of shape `(m, k)`.
            b: A matrix of shape `(k, n)`.
            bias: A vector of shape `(n,)`.
        """
        return self.matmul(a, b) + bias

    def fuse_pointwise(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(self, *args)`, with a hint to run it as one fused kernel.

        Args:
            function: A pure function that returns an array or a tuple of arrays. A kernel requires
                it to be elementwise, and is cached under its identity.
            *args: Arrays, floats, which are run-time arguments, and hashable constants.
        """
        return function(self, *args)

    def fuse_reductions(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(self, *args)`, with a hint to fuse its elementwise ops and reductions.

        Args:
            function: Returns an array or a tuple of arrays. It may call elementwise functions,
                `astype`, `broadcast_to`, and `sum` and `max` with `keepdims=True` and a tuple of
                non-negative axes.
            *args: Arrays and hashable constants. The first is a floating-point array, and the
                other arrays broadcast to its shape.
        """
        return function(self, *args)

    def make_update_kernel(
        self, program: ElementwiseProgram, targets: Sequence[Sequence[Array]]
    ) -> UpdateKernel | None:
        """Return a kernel for an optimizer's update of several parameters, or None to decline.

        It must round each operation as the functions of this namespace do.

        Args:
            program: Computes the new targets of one parameter from the old ones and its gradient.
            targets: For each parameter, the arrays to overwrite: the parameter and its state.
        """
        return None

    def supports_extern(self, op: ExternOp, *operands: Array) -> bool:
        """Return whether `extern` can run `op`. If not, the caller decomposes it.

        Args:
            op: The composite op.
            *operands: Its operands.
        """
        return False

    def extern(self, op: ExternOp, *operands: Array) -> tuple[Array, ...]:
        """Run a supported `op` in a vendor library. Read its results with `get_result`.

        Args:
            op: An op for which `supports_extern` is true.
            *operands: Its operands.
        """
        raise NotImplementedError

    def get_result(self, results: tuple[Array, ...], index: int) -> Array:
        """Return `results[index]`. In a graph, this node selects one output of an `extern`.

        Args:
            results: The value that `extern` returned.
            index: The output's index.
        """
        return results[index]

    def chain(self, grad: Array, derivative: Array) -> Array:
        """Return `grad * derivative`, but zero where `grad` is zero and `derivative` is not finite.

        Args:
            grad: The output gradient.
            derivative: The local derivative.
        """
        return grad * self.where((grad != 0) | self.isfinite(derivative), derivative, 0.0)

    def mask(self, x: Array, keep: Array) -> Array:
        """Return `x` where `keep` is true, and zero elsewhere.

        Args:
            x: A floating-point array.
            keep: A boolean array.
        """
        return self.where(keep, x, 0.0)
