"""Single-pass prefix sum and sort kernels for short segments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from anygrad.backend import Shape, dtypes
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import FallbackCall, View
from anygrad_cupy.codegen.cost_model import (
    THREADS_PER_BLOCK,
    KernelCost,
    ceil_div,
    floor_power_of_two,
    get_resident_thread_count,
)
from anygrad_cupy.codegen.subkernel import C_TYPES, SubKernel

_MAX_SCAN_LENGTH = 2**18
_MAX_SORT_LENGTH = 2**13
_MAX_COMPARISON_COUNT = 2**30


@dataclass(eq=False)
class _SegmentedOp:
    source: View
    out: View
    axis: int

    @property
    def reads(self) -> list[Buffer]:
        return [self.source.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def segment_length(self) -> int:
        return self.out.shape[self.axis]

    @property
    def segment_count(self) -> int:
        return self.out.buffer.size // self.segment_length

    def emit_element(self, subkernel: SubKernel, view: View, index: str) -> str:
        """Return a C++ lvalue for element `index` of `view`, in the C++ variable `segment`."""
        batch_axes = [axis for axis in range(len(view.shape)) if axis != self.axis]
        terms = [
            f"segment / {math.prod(view.shape[i] for i in batch_axes if i > axis)}"
            f" % {view.shape[axis]} * {view.strides[axis]}"
            for axis in batch_axes
        ]
        terms.append(f"{index} * {view.strides[self.axis]}")
        return f"{subkernel.get_pointer(view.buffer, view.offset)}[{' + '.join(terms)}]"


class PrefixSum(_SegmentedOp):
    description = "prefix sum"

    def emit_kernel(self, subkernel: SubKernel) -> None:
        """Emit a scan in which each lane sums one chunk, then adds the preceding chunks' sums.

        A chunk starts from exactly the value at which the previous one ends, so adding a zero never
        changes the sum.
        """
        group_size = floor_power_of_two(
            min(
                self.segment_length // 4,
                get_resident_thread_count() // self.segment_count,
                THREADS_PER_BLOCK,
            )
        )
        chunk_size, dtype = ceil_div(self.segment_length, group_size), self.out.buffer.dtype
        if dtype.is_floating_point:
            dtype = dtypes.float64
        c_type, element = C_TYPES[dtype.name], self.emit_element(subkernel, self.source, "k")
        subkernel.cost = KernelCost(
            ceil_div(self.segment_count * group_size, THREADS_PER_BLOCK), chunk_size // 4 + 2
        )
        subkernel.lines.append(f"""
            const int segment = (block * THREADS + threadIdx.x) / {group_size};
            const int group_lane = threadIdx.x % {group_size}, start = group_lane * {chunk_size};
            const int stop = segment < {self.segment_count}
                ? min(start + {chunk_size}, {self.segment_length}) : 0;
            {c_type}* const chunk_sums = ({c_type}*)shared_memory + threadIdx.x - group_lane;
            {c_type} chunk_sum = 0, prefix_sum = 0;
            for (int k = start; k < stop; ++k) chunk_sum += {element};
            chunk_sums[group_lane] = chunk_sum;
            __syncthreads();
            for (int i = 0; i < group_lane; ++i) prefix_sum += chunk_sums[i];
            chunk_sum = 0;
            for (int k = start; k < stop; ++k) {{
                chunk_sum += {element};
                {self.emit_element(subkernel, self.out, "k")} = prefix_sum + chunk_sum;
            }}
        """)


class RankSort(_SegmentedOp):
    description = "rank sort"

    def emit_kernel(self, subkernel: SubKernel) -> None:
        """Emit one thread per element to compute its rank. The sort is stable, with NaN last."""
        dtype, size = self.source.buffer.dtype, self.out.buffer.size
        c_type = "float" if dtype.is_half else C_TYPES[dtype.name]
        subkernel.cost = KernelCost(ceil_div(size, THREADS_PER_BLOCK), self.segment_length // 8 + 2)
        subkernel.lines.append(f"""
            const int flat_index = block * THREADS + threadIdx.x;
            const int segment = flat_index / {self.segment_length},
                index = flat_index % {self.segment_length};
            if (flat_index < {size}) {{
                const {c_type} key = {self.emit_element(subkernel, self.source, "index")};
                int rank = 0;
                #pragma unroll 8
                for (int k = 0; k < {self.segment_length}; ++k) {{
                    const {c_type} other = {self.emit_element(subkernel, self.source, "k")};
                    rank += k < index ? other <= key || key != key
                                    : other < key || (key != key && other == other);
                }}
                {self.emit_element(subkernel, self.out, "rank")} = index;
            }}
        """)


def has_scan_or_sort_kernel(op: str, shape: Shape, options: dict[str, Any]) -> bool:
    if op not in ("cumulative_sum", "argsort"):
        return False
    length = shape[options["axis"]]
    if op == "cumulative_sum":
        return length <= _MAX_SCAN_LENGTH
    return length <= min(_MAX_SORT_LENGTH, _MAX_COMPARISON_COUNT // math.prod(shape))


def lower_scan_or_sort(call: FallbackCall) -> PrefixSum | RankSort:
    if not has_scan_or_sort_kernel(call.op, call.out.shape, call.options):
        raise UnsupportedGraphError(f"{call.op} with a result of shape {call.out.shape}")
    node_type = PrefixSum if call.op == "cumulative_sum" else RankSort
    return node_type(call.args[0], call.out, call.options["axis"] % len(call.out.shape))
