"""Copy elision: cuBLAS writes a matmul's result directly to the destination of a later copy.

This removes, for example, the copy that concatenates attention heads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from anygrad.compiler.ir.expr import Buffer
from anygrad.compiler.ir.schedule import BufferUser, Loop, Matmul, View
from anygrad.compiler.ir.strides import (
    compute_reshape_strides,
    get_contiguous_strides,
    get_dim_order,
)
from anygrad_cupy.codegen.gemm import as_matrix, is_aligned_for_batched_gemm


def elide_matmul_copies(
    nodes: Sequence[BufferUser], persistent_buffers: Collection[Buffer]
) -> list[BufferUser]:
    use_counts = Counter(b for node in nodes for b in (*node.reads, *node.writes))
    use_counts.update(persistent_buffers)
    producers: dict[Buffer, tuple[int, Matmul]] = {}  # With the index in `result`.
    result: list[BufferUser] = []
    for node in nodes:
        if isinstance(node, Matmul) and use_counts[node.out.buffer] == 2:
            producers[node.out.buffer] = len(result), node
        elif isinstance(node, Loop) and _is_copy(node) and node.reads[0] in producers:
            index, producer = producers[node.reads[0]]
            (target,) = node.writes
            is_target_accessed = any(
                target in x.reads or (target in x.writes and not target.has_disjoint_writers)
                for x in result[index:]
            )
            if not is_target_accessed and (matmul := _try_redirect_output(producer, node)):
                result[index] = matmul
                continue
        result.append(node)
    return result


def _is_copy(node: Loop) -> bool:
    if node.checks or len(node.stores) != 1:
        return False
    destination, value, reduce_op = node.stores[0]
    is_direct_load = (
        reduce_op is None and value.op == "load" and len(destination.args) == len(value.args) == 1
    )
    return is_direct_load and destination.data.role == "temporary"


def _try_redirect_output(matmul: Matmul, copy: Loop) -> Matmul | None:
    destination, value, _ = copy.stores[0]
    source, target, out = value.args[0].data, destination.args[0].data, matmul.out
    order = get_dim_order(copy.shape, source.strides)
    copies_whole_buffer = copy.size == out.buffer.size and source.strides == get_contiguous_strides(
        copy.shape, order
    )
    if not copies_whole_buffer or out.strides != get_contiguous_strides(out.shape):
        return None
    shape, strides = (tuple(x[axis] for axis in order) for x in (copy.shape, target.strides))
    if (out_strides := compute_reshape_strides(shape, strides, out.shape)) is None:
        return None
    redirected = Matmul(
        matmul.lhs, matmul.rhs, View(destination.data, target.offset, out.shape, out_strides)
    ).to_row_major()
    matrix = as_matrix(redirected.out)
    if matrix is None or matrix.is_transposed:
        return None
    # Misaligned rows would also exclude the fastest kernels of a strided batched GEMM.
    is_in_arena = all(buffer.role == "temporary" for buffer in redirected.reads)
    return redirected if is_in_arena and is_aligned_for_batched_gemm(redirected) else None
