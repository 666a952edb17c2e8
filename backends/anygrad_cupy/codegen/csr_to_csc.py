"""CSR to CSC conversion: count each column's non-zeros, allocate its range, then scatter."""

from __future__ import annotations

from dataclasses import dataclass

from anygrad.backend import dtypes
from anygrad.backend.config import settings
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import Buffer, make_constant
from anygrad.compiler.ir.schedule import CsrToCsc, Loop, Store, View
from anygrad_cupy.codegen.cost_model import THREADS_PER_BLOCK, WARPS_PER_BLOCK, KernelCost, ceil_div
from anygrad_cupy.codegen.subkernel import KernelNode, SubKernel


@dataclass(eq=False)
class _ColumnScatter:
    """One warp per row atomically increments the range end of each non-zero's column."""

    node: CsrToCsc
    stores_values: bool

    @property
    def description(self) -> str:
        return f"CSR to CSC: {'scatter' if self.stores_values else 'count'} non-zeros"

    @property
    def reads(self) -> list[Buffer]:
        return [*self.node.csr, self.node.csc.row_ranges]

    @property
    def writes(self) -> list[Buffer]:
        return list(self.node.csc) if self.stores_values else [self.node.csc.row_ranges]

    def emit_kernel(self, subkernel: SubKernel) -> None:
        row_count = self.node.shape[0]
        column_ranges = subkernel.get_pointer(self.node.csc.row_ranges)
        ranges, col_indices, values = map(subkernel.get_pointer, self.node.csr)
        store_source = ""
        if self.stores_values:
            _, csc_rows, csc_values = map(subkernel.get_pointer, self.node.csc)
            store_source = f"{csc_rows}[slot] = row; {csc_values}[slot] = {values}[k];"
        subkernel.cost = KernelCost(ceil_div(row_count, WARPS_PER_BLOCK), 8)
        subkernel.lines.append(f"""
            const int row = block * {WARPS_PER_BLOCK} + threadIdx.x / WARP,
                lane = threadIdx.x % WARP;
            if (row < {row_count})
                for (int k = {ranges}[2 * row] + lane; k < {ranges}[2 * row + 1]; k += WARP) {{
                    const int slot = atomicAdd(&{column_ranges}[2 * {col_indices}[k] + 1], 1);
                    {store_source}
                }}
        """)


@dataclass(eq=False)
class _OffsetAllocation:
    """Replaces each count by an empty range. Ranges are unordered, so no prefix sum is needed."""

    column_ranges: Buffer
    next_offset: Buffer
    description = "CSR to CSC: allocate column ranges"

    @property
    def reads(self) -> list[Buffer]:
        return [self.column_ranges, self.next_offset]

    writes = reads

    def emit_kernel(self, subkernel: SubKernel) -> None:
        column_count = self.column_ranges.size // 2
        ranges = subkernel.get_pointer(self.column_ranges)
        subkernel.cost = KernelCost(ceil_div(column_count, THREADS_PER_BLOCK), 2)
        subkernel.lines.append(f"""
            const int column = block * THREADS + threadIdx.x;
            if (column < {column_count})
                if (const int count = {ranges}[2 * column + 1])
                    {ranges}[2 * column] = {ranges}[2 * column + 1]
                        = atomicAdd({subkernel.get_pointer(self.next_offset)}, count);
        """)


def lower_csr_to_csc(node: CsrToCsc) -> list[Loop | KernelNode]:
    if settings.is_deterministic:  # The order within a column depends on atomics.
        raise UnsupportedGraphError(
            "a sparse matrix transpose with use_deterministic_algorithms(True)"
        )
    ranges, next_offset = node.csc.row_ranges, Buffer(dtypes.int32, 1)
    views = (View(buffer, 0, (buffer.size,), (1,)) for buffer in (ranges, next_offset))
    zero_fills = [
        Loop(x.shape, [Store(x.make_load(), make_constant(0, dtypes.int32))]) for x in views
    ]
    return [
        *zero_fills,
        _ColumnScatter(node, False),
        _OffsetAllocation(ranges, next_offset),
        _ColumnScatter(node, True),
    ]
