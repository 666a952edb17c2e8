"""The interface through which a backend controls lowering."""

from __future__ import annotations

from collections.abc import Collection

from anygrad.backend import Shape
from anygrad.backend.extern import ExternOp
from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import ExternCall, Matmul, ScheduleNode, View


class Target:
    """Hardware-dependent lowering decisions. Each code generator defines a subclass."""

    can_retry = True
    """Whether a call whose sparse matmul fails at run time can be retried with a dense plan."""

    supports_half = False
    """Whether half-precision loads, stores, casts and matmuls are native. If not, loops convert
    the bit patterns with integer ops, and matmuls use float32. Arithmetic always uses float32."""

    has_nondeterministic_scatter = False
    """Whether a scatter-add accumulates into an element in a nondeterministic order."""

    prefers_row_major_rhs = False
    """Whether to make one row-major copy of an rhs that several matmuls would each transpose."""

    def should_call_extern_matmul(self, matmul: Matmul) -> bool:
        """Return whether to lower `matmul` to an `ExternCall` of the op `matmul`."""
        return False

    def get_max_k_block(self, matmul: Matmul) -> int | None:
        """Return the K above which to apply split-K to `matmul`, or None for no limit."""
        return None

    def should_lower_to_reduction(self, matmul: Matmul) -> bool:
        """Return whether to lower `matmul` to a reduction, which can fuse with its consumers."""
        return 1 in matmul.out.shape[-2:]

    def should_tile_matmul(self, matmul: Matmul, has_im2col_operand: bool) -> bool:
        """Return whether to lower `matmul` to a tiled reduction, which needs no operand copies."""
        return False

    def get_split_k_count(self, matmul: Matmul) -> int:
        """Return the maximum split-K count for a tiled `matmul`."""
        return 1

    def can_read_operand(self, matmul: Matmul, operand: View, is_rhs: bool) -> bool:
        """Return whether `matmul` can read `operand` in place, with no row-major copy."""
        raise NotImplementedError

    def get_reduction_split_count(
        self, output_count: int, reduction_size: int, is_contiguous: bool
    ) -> int:
        """Return the maximum number of splits of a reduction, chosen to occupy all processors.

        The reduction has `output_count` results of `reduction_size` elements each. `is_contiguous`
        is whether its innermost axis has stride 1 in any array that it reads.
        """
        raise NotImplementedError

    def optimize_loops(
        self, nodes: list[ScheduleNode], persistent_buffers: Collection[Buffer]
    ) -> list[ScheduleNode]:
        """Return `nodes` after the target's own passes, which run before fusion."""
        return nodes

    def get_csr_capacity(self, row_count: int, column_count: int) -> int:
        """Return the number of non-zeros to allocate for the CSR form of a matrix of this shape."""
        raise NotImplementedError

    # A backend whose namespace supports extern ops overrides these three.

    def get_extern_dim_order(self, op: ExternOp, ndim: int) -> Shape:
        """Return the memory order in which to store an operand of `op` that has `ndim` axes."""
        raise NotImplementedError

    def can_extern_read(self, op: ExternOp, index: int, operand: View) -> bool:
        """Return whether `op` can read operand `index` in place. If not, it gets a copy."""
        raise NotImplementedError

    def make_extern_call(self, op: ExternOp, operands: tuple[View, ...]) -> ExternCall:
        """Return the node that runs `op`, with new buffers for its results and its workspace."""
        raise NotImplementedError
