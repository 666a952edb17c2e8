"""The GPU's lowering decisions, chiefly between cuBLAS, tiles and reductions for each matmul."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol, TypeAlias

from anygrad.backend import Shape, dtypes
from anygrad.backend.config import settings
from anygrad.backend.extern import ExternOp
from anygrad.compiler.executable import UnsupportedGraphError
from anygrad.compiler.ir.schedule import ExternCall, Matmul, View
from anygrad.compiler.scheduling import Target
from anygrad_cupy.codegen.cost_model import (
    THREADS_PER_BLOCK,
    WARP_SIZE,
    ceil_div,
    get_resident_block_count,
    get_resident_thread_count,
    sm_count,
)
from anygrad_cupy.codegen.dense_to_csr import get_row_capacity
from anygrad_cupy.codegen.gemm import as_matrix, is_aligned_for_batched_gemm
from anygrad_cupy.codegen.subkernel import RuntimeArgs
from anygrad_cupy.codegen.vectorization import MIN_ELEMENT_COUNT
from anygrad_cupy.cudnn import calls

_MIN_K_FOR_SPLIT = 2048
_MIN_K_PER_SPLIT = 256
_TYPICAL_TILE_SIZE = 32 * 32


class CudnnPlan(Protocol):
    """The part of a cuDNN plan that lowering reads."""

    @property
    def workspace_bytes(self) -> int: ...


PlanFinder: TypeAlias = Callable[[calls.CudnnCall], CudnnPlan | None]


class GpuTarget(Target):
    can_retry = False
    supports_half = has_nondeterministic_scatter = True

    # The minimum MAC counts for cuBLAS. The first applies if tensor cores are usable or tiles lack
    # the dtype, and the second otherwise. Tiles have lower throughput, but save launches.
    min_cublas_mac_count, min_cublas_float32_mac_count = 2**23, 2**26
    # Up to this channel count, materializing im2col costs more than cuBLAS saves.
    max_implicit_gemm_channels = 128

    def __init__(self, runtime_args: RuntimeArgs, find_cudnn_plan: PlanFinder) -> None:
        self._runtime_args, self._find_cudnn_plan = runtime_args, find_cudnn_plan

    def get_extern_dim_order(self, op: ExternOp, ndim: int) -> Shape:
        return calls.get_dim_order(op, ndim)

    def can_extern_read(self, op: ExternOp, index: int, operand: View) -> bool:
        byte_offset = operand.offset * operand.buffer.dtype.itemsize
        return self._runtime_args.is_aligned(operand.buffer) and (
            not self._has_dynamic_address(operand)
            and calls.can_read(op, index, operand.spec, byte_offset)
        )

    def make_extern_call(self, op: ExternOp, operands: tuple[View, ...]) -> ExternCall:
        call = calls.make_call(op, [view.spec for view in operands])
        if (plan := self._find_cudnn_plan(call)) is None:
            raise UnsupportedGraphError(
                f"{op.name} on operands with strides {[view.strides for view in operands]}"
            )
        return ExternCall.allocate_buffers(op, operands, call.results, plan.workspace_bytes, plan)

    def should_lower_to_reduction(self, matmul: Matmul) -> bool:
        return (
            super().should_lower_to_reduction(matmul)
            or matmul.mac_count < self.min_cublas_mac_count
        )

    def should_tile_matmul(self, matmul: Matmul, has_im2col_operand: bool) -> bool:
        dtype, min_output_dim = matmul.out.buffer.dtype, min(matmul.out.shape[-2:])
        if min_output_dim == 1 or not (dtype is dtypes.float32 or dtype.is_half):
            return False
        if dtype.is_half or settings.is_tf32_allowed:
            return matmul.mac_count < self.min_cublas_mac_count
        return matmul.mac_count < self.min_cublas_float32_mac_count or (
            has_im2col_operand and min_output_dim <= self.max_implicit_gemm_channels
        )

    def get_split_k_count(self, matmul: Matmul) -> int:
        k_size = matmul.lhs.shape[-1]
        tile_count = ceil_div(math.prod(matmul.out.shape), _TYPICAL_TILE_SIZE)
        if k_size < _MIN_K_FOR_SPLIT:
            return 1
        return min(k_size // _MIN_K_PER_SPLIT, get_resident_block_count() // tile_count)

    def can_read_operand(self, matmul: Matmul, operand: View, is_rhs: bool) -> bool:
        # The addresses in a captured cuBLAS call are fixed.
        if (matrix := as_matrix(operand)) is None or self._has_dynamic_address(operand):
            return False
        # A dynamic-address operand is copied into the arena, where every buffer is aligned.
        is_in_arena = all(
            x.buffer.role != "input" or self._has_dynamic_address(x)
            for x in (matmul.lhs, matmul.rhs)
        )
        return matrix.batch_stride is not None or (
            is_in_arena and is_aligned_for_batched_gemm(matmul)
        )

    def _has_dynamic_address(self, view: View) -> bool:
        return self._runtime_args.get_argument_slot(view.buffer) is not None

    def get_reduction_split_count(
        self, output_count: int, reduction_size: int, is_contiguous: bool
    ) -> int:
        group_size = THREADS_PER_BLOCK if output_count < 8 else WARP_SIZE
        is_large = output_count * reduction_size >= 8 * MIN_ELEMENT_COUNT
        if is_contiguous and is_large and output_count >= 2 * sm_count.get():
            return 1  # At most one block computes each output.
        if reduction_size <= group_size * (16 if is_large else 64):
            return 1
        thread_count = get_resident_thread_count()
        if is_large and not is_contiguous:
            thread_count *= 4  # A vectorized loop computes four or eight outputs per thread.
        return min(thread_count // (output_count * group_size), reduction_size // (group_size * 16))

    def get_csr_capacity(self, row_count: int, column_count: int) -> int:
        return row_count * get_row_capacity(column_count)
