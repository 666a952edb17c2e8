"""Large draws of uniform random numbers, with the bits of NumPy's Philox generator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from anygrad.backend import Array, DType, Shape, philox
from anygrad.backend.config import settings
from anygrad.backend.dtypes import DTYPES_BY_NAME
from anygrad.backend.extern import TensorSpec
from anygrad.core.context import disable_tracing
from anygrad_numpy.availability import find_native_code_failure
from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.codegen.philox import emit_uniform_block
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan
from anygrad_numpy.kernels.pointwise_eager import PointwiseCall

if TYPE_CHECKING:
    from anygrad_numpy.kernels.index import Index

_MIN_SAMPLE_COUNT = 2**16
_CYCLES_PER_BLOCK = 40
_MAX_CACHED_CALLS = 1024


def try_uniform(key: int, counter: int, shape: Shape, dtype: Any) -> Array | None:
    """Return the result of `Namespace.uniform`, or None if no kernel applies."""
    count = math.prod(shape)
    if count < _MIN_SAMPLE_COUNT or not settings.is_compile_enabled:
        return None
    if (call := _get_call(count, np.dtype(dtype), settings.thread_count)) is None:
        return None
    stream = np.array([key % philox.WORD_MODULUS, counter], np.uint64)
    return call.run((stream,), ())[:count].reshape(shape)


@lru_cache(_MAX_CACHED_CALLS)
def _get_call(count: int, dtype: np.dtype[Any], thread_count: int) -> PointwiseCall | None:
    if find_native_code_failure():
        return None
    block_count = philox.count_blocks(count, dtype.itemsize)
    config, cycles = (DTYPES_BY_NAME[dtype.name],), block_count * _CYCLES_PER_BLOCK
    launch = KernelLaunch(_emit_blocks, config, (), block_count, cycles)
    samples = TensorSpec((block_count * philox.BLOCK_BYTES // dtype.itemsize,), (1,), dtype.name)
    with disable_tracing():
        return PointwiseCall(KernelPlan((launch,), (samples,)), 1, returns_tuple=False)


def _emit_blocks(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], dtype: DType
) -> None:
    stream, _, samples, _ = pointers
    key, counter = (kernel.emit_load(stream, "i64", i) for i in range(2))

    def emit_block(block_index: IRValue) -> None:
        block = emit_uniform_block(kernel, key, counter, block_index, dtype)
        kernel.emit_store(block, samples, kernel.emit_binary("mul", block_index, block.lane_count))

    kernel.emit_loop(kernel.begin, kernel.end, 1, emit_block)
