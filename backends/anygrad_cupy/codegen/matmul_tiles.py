"""Tiling of a loop whose reduction is a matmul, with one output tile per thread block.

The operands are arbitrary expressions, and M, N and K may each span several axes. A convolution
therefore runs as an implicit GEMM, and a matmul's epilogue is fused into its kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anygrad.backend import Shape
from anygrad_cupy.codegen.cost_model import (
    THREADS_PER_BLOCK,
    WARP_SIZE,
    KernelCost,
    ceil_div,
    estimate_load_cycles,
    floor_power_of_two,
)
from anygrad_cupy.codegen.loop_features import LoopFeatures, OperandFeatures
from anygrad_cupy.codegen.reduction_config import MAX_ELEMENTS_PER_THREAD, estimate_pointwise_cycles

_TILE_DIM_SIZES = (4, 8, 16, 32, 64, 128, 256)
_ACCUMULATORS_PER_BLOCK = THREADS_PER_BLOCK * 4 * 4  # Held in registers.
_MIN_TILE_SIZE = 64
_MAX_K_BLOCK_ELEMENTS = 17 * THREADS_PER_BLOCK  # A K block is staged in registers.
_MIN_K_BLOCK = 8
_MACS_PER_CYCLE = 80  # Below the peak of 128, because of shared memory bandwidth.
_EPILOGUE_CYCLES = 300


class TileDim(NamedTuple):
    """The M (rows) or N (columns) dimension of a tiled matmul."""

    operand_index: int  # The operand that varies along this dimension.
    axes: Shape
    length: int
    tile_size: int
    is_k_major: bool  # Whether the operand is contiguous along K, not along this dimension.

    @property
    def tile_count(self) -> int:
        return ceil_div(self.length, self.tile_size)

    @property
    def has_remainder(self) -> bool:
        return self.length % self.tile_size > 0


class TileConfig(NamedTuple):
    rows: TileDim
    columns: TileDim
    k_block: int  # The K extent of the operand blocks in shared memory.
    cost: KernelCost

    @property
    def shared_bytes(self) -> int:
        return 4 * max(
            _ACCUMULATORS_PER_BLOCK,
            (self.rows.tile_size + self.columns.tile_size + 8) * self.k_block,
        )


def iter_tile_configs(features: LoopFeatures, block_shape: Shape) -> Iterator[TileConfig]:
    """Yield the tilings of `block_shape`. Columns take the last axis, to coalesce the stores."""
    last_axis = len(block_shape) - 1
    column_operand = next(
        (i for i, x in enumerate(features.matmul_operands) if last_axis in x.free_axes), None
    )
    if column_operand is None:
        return
    k_size = features.reductions[0].element_count
    candidates = (
        _iter_tile_dims(features.matmul_operands[i], i, block_shape)
        for i in (1 - column_operand, column_operand)
    )
    for (rows, row_cycles), (columns, column_cycles) in itertools.product(*candidates):
        tile_area = rows.tile_size * columns.tile_size
        edge_length = rows.tile_size + columns.tile_size
        padded_k_size = max(floor_power_of_two(2 * k_size - 1), _MIN_K_BLOCK)
        k_block = min(floor_power_of_two(_MAX_K_BLOCK_ELEMENTS // edge_length), padded_k_size)
        if (
            not _MIN_TILE_SIZE <= tile_area <= _ACCUMULATORS_PER_BLOCK
            or k_block < _ACCUMULATORS_PER_BLOCK // tile_area
        ):
            continue
        k_block_count = ceil_div(k_size, k_block)
        elements_per_thread = ceil_div(tile_area, THREADS_PER_BLOCK)
        load_cycles = (rows.tile_size * row_cycles + columns.tile_size * column_cycles) // WARP_SIZE
        compute_cycles = k_block_count * k_block * (load_cycles + tile_area // _MACS_PER_CYCLE)
        compute_cycles += _EPILOGUE_CYCLES + elements_per_thread * estimate_pointwise_cycles(
            features
        )
        block_count = (
            math.prod(block_shape)
            // (rows.length * columns.length)
            * rows.tile_count
            * columns.tile_count
        )
        serial_load_count = k_block_count + ceil_div(elements_per_thread, MAX_ELEMENTS_PER_THREAD)
        yield TileConfig(
            rows, columns, k_block, KernelCost(block_count, serial_load_count, compute_cycles)
        )


def _iter_tile_dims(
    operand: OperandFeatures, operand_index: int, block_shape: Shape
) -> Iterator[tuple[TileDim, int]]:
    """Yield each candidate with a warp's cycles to load 32 elements into shared memory."""
    axes, (reads, op_count) = operand
    length = math.prod(block_shape[axis] for axis in axes)
    k_major_cycles = sum(estimate_load_cycles(a.inner[-1] if a.inner else 0) for a in reads)
    mn_major_cycles = (
        sum(estimate_load_cycles(a.strides[axes[-1]]) for a in reads) if length > 1 else math.inf
    )
    cycles = int(min(k_major_cycles, mn_major_cycles)) + op_count // 4 + 2
    for size in _TILE_DIM_SIZES:
        if (
            size < max(2 * length, 2 * _TILE_DIM_SIZES[0])
            or size * _TILE_DIM_SIZES[0] <= _MIN_TILE_SIZE
        ):
            yield (
                TileDim(operand_index, axes, length, size, k_major_cycles < mn_major_cycles),
                cycles,
            )
