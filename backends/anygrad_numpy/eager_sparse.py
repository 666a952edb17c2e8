"""Eager sparse matmul through a generated kernel. LLVM is loaded on first use."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from anygrad.backend import Array, SparseLayout, resolve_backend, sparse
from anygrad.backend.config import settings
from anygrad.core.context import disable_tracing
from anygrad_numpy.availability import find_native_code_failure


def sparse_product(*arrays: Array, layout: SparseLayout) -> Array:
    """Run a sparse matmul with a generated kernel, because NumPy has no such function."""
    layouts = tuple((x.shape, x.dtype, x.strides) for x in arrays)
    with disable_tracing():  # Keep compilation and thread startup out of an active trace.
        return _compile_sparse_matmul(layouts, layout, settings.thread_count)(*arrays)[0]


@lru_cache(maxsize=16)
def _compile_sparse_matmul(
    layouts: tuple[Any, ...], layout: SparseLayout, thread_count: int
) -> Any:
    if find_native_code_failure():
        xp = resolve_backend("cpu").xp
        return lambda dense, row_ranges, col_indices, values: [
            sparse.compute_sparse_matmul(xp, dense, row_ranges, col_indices, values, layout)
        ]
    from anygrad_numpy.codegen.single_op import NativeCall, make_single_op_graph

    dense_shape, row_ranges_shape = layouts[0][0], layouts[1][0]
    shape = (layout.width if layout.is_transposed else row_ranges_shape[0], dense_shape[1])
    return NativeCall(make_single_op_graph("sparse_product", layouts, layout, shape))
