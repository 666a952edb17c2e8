"""Lowering decisions for the CPU."""

from __future__ import annotations

from collections.abc import Collection

from anygrad.backend import Shape
from anygrad.backend.config import settings
from anygrad.backend.extern import ExternOp
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import ExternCall, FallbackCall, Matmul, ScheduleNode, View
from anygrad.compiler.scheduling import Target
from anygrad_numpy.codegen import jit
from anygrad_numpy.codegen.loop_passes import reduce_memory_traffic
from anygrad_numpy.codegen.matmul import MAX_PANEL_K
from anygrad_numpy.codegen.sparse import get_row_capacity
from anygrad_numpy.kernels.plans import get_family, get_plan

_MIN_EXTERN_MAC_COUNT = 2**22
_MAX_NARROW_COLUMN_COUNT = 16
_MIN_PARALLEL_MAC_COUNT = 2**21


def is_python_fallback(node: ScheduleNode) -> bool:
    return isinstance(node, FallbackCall)


class CpuTarget(Target):
    prefers_row_major_rhs = True

    def should_call_extern_matmul(self, matmul: Matmul) -> bool:
        row_count, column_count = matmul.out.shape[-2:]
        if column_count <= _MAX_NARROW_COLUMN_COUNT and matmul.lhs.strides[-1] == 1:
            return False  # Each row of `lhs` is read once, so packing it would not pay.
        return row_count * column_count * matmul.lhs.shape[-1] >= _MIN_EXTERN_MAC_COUNT

    def can_read_operand(self, matmul: Matmul, operand: View, is_rhs: bool) -> bool:
        can_pack = operand.strides[-2] == 1 and operand.shape[-2] <= MAX_PANEL_K
        return not is_rhs or operand.strides[-1] == 1 or can_pack

    def get_max_k_block(self, matmul: Matmul) -> int | None:
        k_size, column_count = matmul.rhs.shape[-2:]
        is_weight_bound = (
            len(matmul.rhs.shape) == 2
            and matmul.rhs.strides == (column_count, 1)
            and k_size > 8 * matmul.lhs.shape[0]
        )
        if is_weight_bound and matmul.mac_count >= _MIN_PARALLEL_MAC_COUNT:
            # Each thread then reads the same weight rows that it later updates.
            return min(max(-(-k_size // settings.thread_count), 128), MAX_PANEL_K)
        return MAX_PANEL_K

    def get_reduction_split_count(
        self, output_count: int, reduction_size: int, is_contiguous: bool
    ) -> int:
        return min(reduction_size // 2**14, 16) if output_count < 256 else 1

    def optimize_loops(
        self, nodes: list[ScheduleNode], persistent_buffers: Collection[Buffer]
    ) -> list[ScheduleNode]:
        return reduce_memory_traffic(nodes, persistent_buffers)

    def get_csr_capacity(self, row_count: int, column_count: int) -> int:
        # The CSR and CSC buffers need equal capacity, whichever is filled first.
        return max(
            row_count * get_row_capacity(column_count), column_count * get_row_capacity(row_count)
        )

    def get_extern_dim_order(self, op: ExternOp, ndim: int) -> Shape:
        return get_family(op).get_dim_order(op, ndim)

    def can_extern_read(self, op: ExternOp, index: int, operand: View) -> bool:
        return get_family(op).can_read(op, index, operand.spec)

    def make_extern_call(self, op: ExternOp, operands: tuple[View, ...]) -> ExternCall:
        specs = tuple(view.spec for view in operands)
        plan = get_plan(op, specs, jit.get_host_cpu(), settings.thread_count)
        return ExternCall.allocate_buffers(op, operands, plan.results, plan.workspace_bytes, plan)
