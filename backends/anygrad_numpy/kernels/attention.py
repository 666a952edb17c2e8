"""Plans blocked attention, whose memory is linear in the sequence lengths.

The forward pass runs an online softmax over blocks of keys, and the backward pass recomputes each
block of weights from the row statistics (Dao et al., "FlashAttention", 2022).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, cast

from anygrad.backend import Shape
from anygrad.backend.extern import AttentionOptions, ExternOp, TensorSpec
from anygrad.compiler.ir.strides import find_largest_divisor, get_contiguous_strides
from anygrad_numpy.kernels.attention_backward import emit_backward
from anygrad_numpy.kernels.attention_decode import emit_decode
from anygrad_numpy.kernels.attention_forward import emit_forward
from anygrad_numpy.kernels.attention_layout import (
    KEY_BLOCK_SIZE,
    AttentionConfig,
    AttentionSizes,
    get_scratch_shapes,
)
from anygrad_numpy.kernels.attention_matrices import PanelFormat
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan

if TYPE_CHECKING:
    from anygrad_numpy.codegen.jit import CpuInfo

MIN_MAC_COUNT = 2**12
_MIN_COMPILED_SCORE_COUNT, _MIN_EAGER_SCORE_COUNT = 48**2, 12**2  # For one head.
_MIN_COMPILED_QUERY_LENGTH = 16
# Up to this head count, dispatching the eager decomposition costs more than the kernel.
_MAX_SHORT_HEAD_COUNT = 64
# The compiled decomposition is faster below both score counts, unless the kernel can skip keys.
_MIN_NON_CAUSAL_SCORE_COUNT, _MIN_NON_CAUSAL_TOTAL_SCORE_COUNT = 100**2, 2**19
_MAX_SUM_LENGTH = 2**20  # Blocks are summed sequentially, which loses accuracy beyond this.
_MAX_QUERY_BLOCK_SIZE = 128
_TASKS_PER_THREAD = 2  # Each task has its own scratch memory.
_MIN_THREAD_UTILIZATION = 0.85
_MIN_PARTITION_CYCLES = 200_000
_EMITTERS = {"forward": emit_forward, "decode": emit_decode, "backward": emit_backward}
_ELEMENT_TYPES = {"float32": ("float", 4), "float64": ("double", 8)}


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    query, key, value = shapes[:3]
    if dtype not in _ELEMENT_TYPES or not all(map(math.prod, shapes)):
        return False
    head_count, query_length, key_length = math.prod(query[:-2]), query[-2], key[-2]
    queries_per_key_head = head_count // math.prod(key[:-2]) * query_length
    if max(key_length, queries_per_key_head) > _MAX_SUM_LENGTH:
        return False
    # Short sequences leave lanes empty, and their scores take little memory. The decomposition
    # is then faster, except that it must repeat grouped heads.
    options, score_count = cast(AttentionOptions, op.options), query_length * key_length
    if options.is_compiled:
        fits_cache = (
            score_count < _MIN_NON_CAUSAL_SCORE_COUNT
            and head_count * score_count < _MIN_NON_CAUSAL_TOTAL_SCORE_COUNT
        )
        is_ungrouped = queries_per_key_head == query_length
        is_short = query_length < _MIN_COMPILED_QUERY_LENGTH or (
            fits_cache and not options.is_causal
        )
        if score_count < _MIN_COMPILED_SCORE_COUNT or (is_short and is_ungrouped):
            return False
    elif score_count < _MIN_EAGER_SCORE_COUNT and head_count > _MAX_SHORT_HEAD_COUNT:
        return False
    return head_count * score_count * (key[-1] + value[-1]) >= MIN_MAC_COUNT


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    return tuple(range(ndim))


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    if not operand.shape or operand.shape[-1] == 1 or operand.strides[-1] == 1:
        return True
    return index == _count_dense_operands(op) and operand.strides[-1] == 0  # A broadcast mask.


def _count_dense_operands(op: ExternOp) -> int:
    """Return the number of operands before the mask and the dropout stream."""
    return 3 if op.name == "attention" else 6


def _get_outer_order(operand: TensorSpec) -> list[int]:
    """Return all axes but the last in memory order. Broadcast axes are outermost."""
    return sorted(range(len(operand.shape) - 1), key=lambda i: -abs(operand.strides[i] or math.inf))


def _make_result_specs(op: ExternOp, operands: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """Lay out each gradient like its operand, and the output so that its heads are adjacent."""
    orders = [_get_outer_order(x) for x in operands[: len(op.result_shapes)]]
    if op.name == "attention":
        head_axis = len(orders[0]) - 2
        if head_axis > 0:
            orders[0] = [*(axis for axis in orders[0] if axis != head_axis), head_axis]
        orders[1] = sorted(orders[1])
    return tuple(
        TensorSpec(shape, get_contiguous_strides(shape, (*order, len(order))), operands[0].dtype)
        for shape, order in zip(op.result_shapes, orders, strict=True)
    )


def _make_config(op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo) -> AttentionConfig:
    options = cast(AttentionOptions, op.options)
    element_type, itemsize = _ELEMENT_TYPES[operands[0].dtype]
    panel_bytes = (
        64 if cpu.vector_bytes == 16 and cpu.register_count == 32 else 2 * cpu.vector_bytes
    )
    tile_height = 8 if cpu.vector_bytes == 64 else 6
    mask_type = None
    if options.has_mask:
        mask_type = "i8" if operands[_count_dense_operands(op)].dtype == "bool" else element_type
    width = panel_bytes // itemsize
    kind: Literal["forward", "decode", "backward"] = "backward"
    if op.name == "attention":
        has_few_queries = operands[0].shape[-2] <= width // 4 and operands[1].shape[-2] >= width
        kind = "decode" if has_few_queries and not options.dropout_p else "forward"
    return AttentionConfig(
        PanelFormat(element_type, width, tile_height),
        max(len(operands[0].shape) - 2, 2),
        mask_type,
        options.dropout_p > 0,
        kind,
    )


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _choose_partition_count(head_count: int, max_count: int, thread_count: int) -> int:
    """Return into how many parts to split each of `head_count` heads, to occupy all threads."""

    def compute_utilization(count: int) -> float:
        load = head_count * count / thread_count
        return min(load / math.ceil(load), _MIN_THREAD_UTILIZATION)

    return max(range(1, max(min(max_count, thread_count), 1) + 1), key=compute_utilization)


def _estimate_cycles(config: AttentionConfig, sizes: AttentionSizes[int], head_count: int) -> int:
    width, length = config.panel_format.width, sizes.query_length
    key_count = min(sizes.key_length, sizes.lookahead + (length + width) // 2)
    panel_count = head_count * _divide_rounding_up(length, width)
    forward_cycles = panel_count * (key_count + 8) * (sizes.key_size + sizes.value_size + 16)
    return int(forward_cycles * {"forward": 1, "decode": 0.5, "backward": 2.5}[config.kind])


def _split_work(
    config: AttentionConfig, sizes: AttentionSizes[int], head_count: int, thread_count: int
) -> tuple[int, int, int]:
    """Return the `query_block_size`, the `item_count` and the `partition_count`."""
    width, length, group_size = config.panel_format.width, sizes.query_length, sizes.group_size
    panel_count, key_head_count = _divide_rounding_up(length, width), head_count // group_size

    def choose_block_size(min_block_count: float) -> int:
        max_size = max(int(panel_count / max(min_block_count, 1)), 1) * width
        return min(max_size, _MAX_QUERY_BLOCK_SIZE)

    if config.kind == "decode":
        max_head_count = min(width // length, head_count // thread_count)
        item_head_count = find_largest_divisor(group_size, max_head_count)
        return item_head_count * length, head_count // item_head_count, 1
    # Two query blocks per thread balance causal attention, where later queries see more keys.
    if config.kind == "forward":
        block_size = choose_block_size(2 * thread_count / head_count if thread_count > 1 else 1)
        return block_size, head_count * _divide_rounding_up(length, block_size), 1
    # The backward pass sums over all queries that share a key head. To split such a head, launch
    # `r` pairs query partition `p` with key partition `p + r`, so that no two tasks share a sum.
    max_count = min(
        sizes.key_length // KEY_BLOCK_SIZE,
        panel_count * group_size,
        math.isqrt(_estimate_cycles(config, sizes, group_size) // _MIN_PARTITION_CYCLES) + 1,
    )
    count = _choose_partition_count(key_head_count, max_count, thread_count)
    return choose_block_size(2 * count if count > 1 else 1), key_head_count * count, count


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    options, config = cast(AttentionOptions, op.options), _make_config(op, operands, cpu)
    results = _make_result_specs(op, operands)
    padding = (1,) * (config.batch_ndim + 2 - len(operands[0].shape))
    *batch_shape, query_length, key_size = padding + operands[0].shape
    *key_batch_shape, key_length, value_size = padding + operands[2].shape
    head_count, group_size = math.prod(batch_shape), batch_shape[-1] // key_batch_shape[-1]
    lookahead = 0 if options.is_causal else key_length
    extents = query_length, key_length, key_size, value_size, group_size, lookahead
    sizes = AttentionSizes(
        *extents,
        query_block_size=0,
        item_count=0,
        task_count=0,
        partition_count=0,
        partition_shift=0,
    )
    block_size, item_count, partition_count = _split_work(config, sizes, head_count, thread_count)
    task_count = min(item_count, 1 if thread_count == 1 else _TASKS_PER_THREAD * thread_count)
    sizes = sizes._replace(
        query_block_size=block_size,
        item_count=item_count,
        task_count=task_count,
        partition_count=partition_count,
    )
    dropout_p = options.dropout_p
    scalars = options.scale, dropout_p, 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    strides = [
        stride
        for spec in (*operands, *results)
        if spec.shape
        for stride in (0,) * (config.batch_ndim + 2 - len(spec.shape)) + spec.strides
    ]
    launches = tuple(
        KernelLaunch(
            _EMITTERS[config.kind],
            (config,),
            (*scalars, *sizes._replace(partition_shift=shift), *batch_shape, *strides),
            task_count,
            _estimate_cycles(config, sizes, head_count) // partition_count,
        )
        for shift in range(partition_count)
    )
    scratch_size = cast(int, sum(map(math.prod, get_scratch_shapes(config, sizes).values())))
    itemsize = _ELEMENT_TYPES[operands[0].dtype][1]
    return KernelPlan(launches, results, task_count * scratch_size * itemsize)
