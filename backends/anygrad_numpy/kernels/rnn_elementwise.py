"""The elementwise passes of one time step, over a few rows of several matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygrad.compiler.ir.expr import Expr
from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range
from anygrad_numpy.kernels.rnn_matmul import Matrix, VectorFormat
from anygrad_numpy.kernels.vectors import (
    emit_elementwise,
    emit_lane_mask,
    load_masked,
    store_masked,
)

_CACHE_LINE_SIZES = {"float": 16, "double": 8}  # In elements.


def emit_row_map(
    kernel: KernelBuilder,
    vector_format: VectorFormat,
    shape: tuple[Index, Index],
    function: Callable[..., Sequence[Expr]],
    source_groups: Sequence[Sequence[Matrix]],
    destinations: Sequence[Matrix],
    unroll_factor: int = 1,
) -> None:
    """Emit the elementwise `function`, which takes one list of expressions per source group.

    Its leading results are stored in `destinations`, and any others are not computed. An iteration
    takes `unroll_factor` vectors while they fit, so that their dependency chains overlap.
    """
    (row_count, width), (element_type, lane_count, _) = shape, vector_format
    sources = [source for group in source_groups for source in group]
    block_size = unroll_factor * lane_count

    def call_function(_: object, *operands: Expr) -> Sequence[Expr]:
        remaining = iter(operands)
        groups = [[next(remaining) for _ in group] for group in source_groups]
        return function(*groups)[: len(destinations)]

    def emit_row(row: Index) -> None:
        next_row = (row + 1).minimum(row_count - 1)

        def get_addresses(matrices: Sequence[Matrix], column: Index) -> list[IRValue]:
            return [x.slice_from(row, column).pointer for x in matrices]

        def emit_stores(results: Sequence[IRValue], column: Index) -> None:
            for result, address in zip(results, get_addresses(destinations, column), strict=True):
                kernel.emit_store(result, address)

        def emit_block(column: Index) -> None:
            addresses = get_addresses(sources, column)
            operands = [kernel.emit_load(x, element_type, 0, block_size) for x in addresses]
            emit_stores(emit_elementwise(kernel, call_function, *operands), column)
            # The gates are too many short streams for the hardware prefetcher.
            for x in (*sources, *destinations):
                if not x.is_cached:
                    for offset in range(0, block_size, _CACHE_LINE_SIZES[element_type]):
                        kernel.emit_prefetch(x.slice_from(next_row, column + offset).pointer)

        def emit_vector(column: Index) -> None:
            mask = emit_lane_mask(kernel, width - column, lane_count)
            addresses = get_addresses(sources, column)
            operands = [load_masked(kernel, x, element_type, mask) for x in addresses]
            results = emit_elementwise(kernel, call_function, *operands)
            # A masked store is several times slower than a plain one on some processors.
            with kernel.emit_if(column + lane_count <= width):
                emit_stores(results, column)
            with kernel.emit_if(column + lane_count > width):
                for result, x in zip(results, get_addresses(destinations, column), strict=True):
                    store_masked(kernel, result, x, mask)

        tail_start: IndexLike = 0
        if unroll_factor > 1:
            tail_start = width // block_size * block_size
            emit_range(kernel, 0, tail_start, block_size, emit_block)
        emit_range(kernel, tail_start, width, lane_count, emit_vector)

    emit_range(kernel, 0, row_count, 1, emit_row)
