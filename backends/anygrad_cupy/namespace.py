"""CuPy's array API, adapted to match NumPy's results and to avoid implicit synchronization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import array_api_compat.cupy as compat
import cupy
from cupy._core import _routines_linalg as cupy_linalg
from cupy.lib.stride_tricks import as_strided

from anygrad.backend import Array, Namespace, Shape, philox
from anygrad.backend.config import settings
from anygrad.backend.extern import ExternOp
from anygrad.backend.namespace import MAX_FLOAT32_SCATTER_INDICES
from anygrad.backend.weight_layout import prefers_column_major
from anygrad.compiler.elementwise import ElementwiseProgram
from anygrad_cupy import eager_kernels
from anygrad_cupy.cudnn.eager import EagerCudnn
from anygrad_cupy.experimental import is_experimental_enabled
from anygrad_cupy.update_kernel import CupyUpdateKernel

_BFLOAT16_KIND = "V"  # Its `dtype.kind`.
_FLOAT_KINDS = "f" + _BFLOAT16_KIND
CUPY_VERSION = tuple(map(int, cupy.__version__.split(".")[:2]))
_HAS_BATCHED_BFLOAT16_MATMUL = CUPY_VERSION >= (14, 3)


def _is_bfloat16(x: Any) -> bool:
    return type(x) is cupy.ndarray and x.dtype.kind == _BFLOAT16_KIND


class CupyNamespace(Namespace):
    def __init__(self, has_tf32: bool) -> None:
        super().__init__(compat)
        self._has_tf32 = has_tf32
        self.cudnn = EagerCudnn()

    def supports_extern(self, op: ExternOp, *operands: Array) -> bool:
        return self.cudnn.supports_op(op, operands)

    def extern(self, op: ExternOp, *operands: Array) -> tuple[Array, ...]:
        return self.cudnn.run_op(op, operands)

    def make_update_kernel(
        self, program: ElementwiseProgram, targets: Sequence[Sequence[Array]]
    ) -> CupyUpdateKernel | None:
        is_dense = all(
            x.flags.c_contiguous or x.flags.f_contiguous for arrays in targets for x in arrays
        )
        return (
            CupyUpdateKernel(program, targets) if is_dense and is_experimental_enabled() else None
        )

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def permute_dims(self, x: Array, axes: Shape) -> Array:
        return x.transpose(axes)

    def astype(self, x: Array, dtype: Any) -> Array:
        if x.dtype.kind in _FLOAT_KINDS and dtype == cupy.uint8:  # So that negative values wrap.
            x = x.astype(cupy.int64)
        return x.astype(dtype)

    def copy(self, x: Array) -> Array:
        return x.copy(order="K" if prefers_column_major(x.shape) else "C")

    def sign(self, x: Array) -> Array:
        return eager_kernels.sign(x)

    def erf(self, x: Array) -> Array:
        return eager_kernels.erf(x)

    def chain(self, grad: Array, derivative: Array) -> Array:
        if type(derivative) is cupy.ndarray and derivative.dtype != grad.dtype:
            return super().chain(grad, derivative)
        return eager_kernels.chain(grad, derivative)

    def floor_divide(self, a: Array, b: Array) -> Array:
        return eager_kernels.floor_divide(a, b) if a.dtype.kind in _FLOAT_KINDS else a // b

    def remainder(self, a: Array, b: Array) -> Array:
        return eager_kernels.remainder(a, b) if a.dtype.kind in _FLOAT_KINDS else a % b

    # CuPy's `where` and `round` promote bfloat16 to float32, and it cannot sort bfloat16.

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if (_is_bfloat16(a) and type(b) is not cupy.ndarray) or (
            _is_bfloat16(b) and (_is_bfloat16(a) or type(a) is not cupy.ndarray)
        ):
            return eager_kernels.where(condition, a, b)
        return cupy.where(condition, a, b)

    def round(self, x: Array) -> Array:
        return cupy.rint(x) if x.dtype.kind in _FLOAT_KINDS else x.copy()

    def argsort(self, x: Array, axis: int, stable: bool = True) -> Array:
        keys = x.astype(cupy.float32) if _is_bfloat16(x) else x
        return cupy.ascontiguousarray(keys.argsort(axis))  # CuPy's sort is always stable.

    def cumulative_sum(self, x: Array, axis: int = 0) -> Array:
        if x.ndim == 1 and settings.is_deterministic:  # CUB's 1-D scan is nondeterministic.
            return x[None].cumsum(1)[0]
        return x.cumsum(axis)

    def matmul(self, a: Array, b: Array) -> Array:
        if not _HAS_BATCHED_BFLOAT16_MATMUL and _is_bfloat16(a) and max(a.ndim, b.ndim) > 2:
            return (a.astype(cupy.float32) @ b.astype(cupy.float32)).astype(a.dtype)
        if not (settings.is_tf32_allowed and self._has_tf32):
            return a @ b
        previous_compute_type = cupy_linalg.get_compute_type(cupy.float32)
        cupy_linalg.set_compute_type(cupy.float32, cupy_linalg.COMPUTE_TYPE_TF32)
        try:
            return a @ b
        finally:
            cupy_linalg.set_compute_type(cupy.float32, previous_compute_type)

    def windows(self, x: Array, axis: int, size: int, step: int, dilation: int) -> Array:
        shape, strides = list(x.shape), list(x.strides)
        shape[axis] = (shape[axis] - dilation * (size - 1) - 1) // step + 1
        strides[axis] *= step
        return as_strided(x, (*shape, size), (*strides, x.strides[axis] * dilation))

    def scatter(
        self, values: Array, index: Array, size: int, axis: int, combine: Literal["sum", "max"]
    ) -> Array:
        is_float, trailing_shape = values.dtype.kind in _FLOAT_KINDS, values.shape[axis + 1 :]
        if (
            values.itemsize < 4
        ):  # No atomics for these dtypes, and too little precision to accumulate.
            upcast = values.astype(cupy.float32 if is_float else cupy.int32)
            return self.scatter(upcast, index, size, axis, combine).astype(values.dtype)
        is_large_sum = combine == "sum" and index.size > MAX_FLOAT32_SCATTER_INDICES
        if is_large_sum and values.dtype == cupy.float32:
            upcast = values.astype(cupy.float64)
            return self.scatter(upcast, index, size, axis, combine).astype(values.dtype)
        result = cupy.zeros((*values.shape[:axis], size, *trailing_shape), values.dtype)
        if not values.size:
            return result
        if is_float and combine == "sum" and settings.is_deterministic:
            order = index.argsort()
            segment_starts = cupy.searchsorted(index.take(order), cupy.arange(size + 1))
            return eager_kernels.segment_sum(
                values, order, segment_starts, size, index.size, math.prod(trailing_shape), result
            )
        ufunc = cupy.add if combine == "sum" else cupy.maximum
        ufunc.at(result, (slice(None),) * axis + (index,), values)
        return result

    def uniform(self, key: int, counter: int, shape: Shape, dtype: Any) -> Array:
        return eager_kernels.uniform(
            cupy.uint64(key % philox.WORD_MODULUS), cupy.uint64(counter), cupy.empty(shape, dtype)
        )
