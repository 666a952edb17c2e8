"""3x3 convolution and its gradients by Winograd's algorithm.

A task transforms a block of patches into its own scratch memory, multiplies 16 pairs of matrices
and transforms the products back. The transforms subtract, which can turn an infinity into NaN. A
task therefore sets its flag if a result is not finite, and the direct kernels then recompute the
whole result. They also recompute it for a weight with a masked tap, for which the weight transform
stores NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from anygrad.backend.extern import TensorSpec
from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.kernels import convolution_winograd_transforms as transforms
from anygrad_numpy.kernels.convolution_regions import Convolution, make_regions
from anygrad_numpy.kernels.convolution_tiles import (
    MAX_FLAG_COUNT,
    TileShape,
    divide_rounding_up,
    get_target_task_count,
    get_vector_column,
    load_vector,
    make_panels,
    round_up,
)
from anygrad_numpy.kernels.convolution_weights import TRANSFORM_SKEW_ROWS, WeightTransform
from anygrad_numpy.kernels.convolution_winograd_steps import (
    MATRIX_COUNT,
    MAX_MATRIX_ROWS,
    SKEW,
    Image,
    Partition,
    Scratch,
    TaskEmitter,
    get_matrix_stride,
    get_source_stride,
)
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.plans import KernelLaunch

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_TAP_COUNT = 9
WEIGHT_TRANSFORM = WeightTransform(transforms.transform_weight, _TAP_COUNT, MATRIX_COUNT)

_MIN_CHANNELS = 16  # At least the widest vector, and the rows of any tile.
_BLOCK_PATCHES, _GRAD_BLOCK_PATCHES, _GRAD_BLOCK_CHANNELS = 24, 64, 48
_MAX_CACHED_WEIGHT_BYTES = 2**18  # Larger weights need larger blocks, to be read fewer times.
# In multiplications: the cost of one in a product, of transforming an element, and of a filter.
_PRODUCT_COST, _ELEMENT_TRANSFORM_COST, _FILTER_TRANSFORM_COST = 1.1, 8, 300


def is_winograd_faster(convolution: Convolution) -> bool:
    """Return whether the algorithm applies, and costs less than the taps outside the padding."""
    options, channel_counts = (
        convolution.options,
        (convolution.channel_count, convolution.column_count),
    )
    if (
        convolution.kernel_shape[-2:] != (3, 3)
        or max(options.groups, *options.stride, *options.dilation) > 1
        or min(channel_counts) < _MIN_CHANNELS
    ):
        return False
    cost_per_product = _PRODUCT_COST + sum(_ELEMENT_TRANSFORM_COST / x for x in channel_counts)
    cost = _count_patches(convolution) * MATRIX_COUNT * cost_per_product + _FILTER_TRANSFORM_COST
    direct_cost = sum(x.pixel_count * x.row_count for x in make_regions(convolution))
    return cost * convolution.row_count / _TAP_COUNT < direct_cost


def _count_patches(convolution: Convolution) -> int:
    *outer_sizes, height, width, _ = convolution.destination.shape
    return math.prod(outer_sizes) * ((height + 1) // 2) * ((width + 1) // 2)


def make_winograd_launch(
    convolution: Convolution, tile: TileShape, thread_count: int
) -> tuple[KernelLaunch, int]:
    """Return the launch that reads the transformed weight, and its bytes of workspace."""
    panels, patch_count = make_panels(convolution, tile), _count_patches(convolution)
    term_count = panels.row_count // _TAP_COUNT
    weight_size = (
        panels.panel_count * MATRIX_COUNT * (term_count + TRANSFORM_SKEW_ROWS) * tile.width
    )
    is_cached = weight_size * tile.item_size <= _MAX_CACHED_WEIGHT_BYTES
    block_count = divide_rounding_up(patch_count, _BLOCK_PATCHES if is_cached else MAX_MATRIX_ROWS)
    block_size = round_up(divide_rounding_up(patch_count, block_count), tile.row_count)
    unit_count = divide_rounding_up(patch_count, block_size) * panels.panel_count
    task_count = min(unit_count, get_target_task_count(thread_count), MAX_FLAG_COUNT)
    partition = Partition(task_count, unit_count, patch_count, block_size, term_count)
    return _make_launch(_emit_winograd, convolution, tile, partition, weight_size)


def make_winograd_grad_launch(
    convolution: Convolution, tile: TileShape, thread_count: int, min_split_count: int
) -> tuple[KernelLaunch, int, int]:
    """Return the launch that sums the weight gradient, its bytes of workspace and split count."""
    panels, patch_count = make_panels(convolution, tile), _count_patches(convolution)
    block_channels = panels.channel_count
    if block_channels > MAX_MATRIX_ROWS:
        block_channels = _GRAD_BLOCK_CHANNELS
    depth_tap_count = math.prod(convolution.kernel_shape[:-2])
    row_block_count = depth_tap_count * divide_rounding_up(panels.channel_count, block_channels)
    task_count = min(get_target_task_count(thread_count), MAX_FLAG_COUNT)
    parallel_count = min(
        divide_rounding_up(task_count, row_block_count), patch_count // (2 * _GRAD_BLOCK_PATCHES)
    )
    split_count = max(parallel_count, min_split_count)
    part_count = min(
        divide_rounding_up(task_count, split_count * row_block_count), panels.panel_count
    )
    unit_count = split_count * part_count * row_block_count
    partition = Partition(
        min(unit_count, task_count),
        unit_count,
        patch_count,
        _GRAD_BLOCK_PATCHES,
        block_channels,
        split_count,
        part_count,
    )
    sum_size = split_count * panels.panel_count * panels.row_count * tile.width
    return *_make_launch(_emit_winograd_grad, convolution, tile, partition, sum_size), split_count


def _make_image(spec: TensorSpec, padding: Sequence[int] = ()) -> Image:
    """Return the layout of `spec`, with a depth of 1 if it has two spatial axes."""
    batch_stride, *strides, _ = spec.strides
    sizes = (1, *spec.shape[1:-1])[-3:]
    return Image._make((*sizes, batch_stride, *(0, *strides)[-3:], *(0, 0, 0, *padding)[-3:]))


def _make_launch(
    emit: Callable[..., None],
    convolution: Convolution,
    tile: TileShape,
    partition: Partition,
    packed_size: int,
) -> tuple[KernelLaunch, int]:
    panels, padding = make_panels(convolution, tile), convolution.options.padding_before
    if convolution.is_adjoint:
        padding = tuple(n - 1 - x for n, x in zip(convolution.kernel_shape, padding, strict=True))
    pixel_size = round_up(max(panels.channel_count, panels.column_count), SKEW)
    matrices_size = MATRIX_COUNT * get_matrix_stride(tile)
    products = 2 * pixel_size
    grads, sources = products + matrices_size, products + 2 * matrices_size
    size = sources + MATRIX_COUNT * get_source_stride(partition)
    scratch = Scratch(round_up(packed_size, SKEW), size, pixel_size, products, grads, sources)
    images = *_make_image(convolution.source, padding), *_make_image(convolution.destination)
    vector_count = panels.panel_count * tile.vector_count * panels.row_count // _TAP_COUNT
    cycles = partition.patch_count * MATRIX_COUNT * vector_count // 2
    arguments = (*panels, *images, *partition, *scratch)
    launch = KernelLaunch(emit, (tile,), arguments, partition.task_count, cycles)
    return launch, (scratch.start + partition.task_count * size) * tile.item_size


def _emit_winograd(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], tile: TileShape
) -> None:
    """Emit the kernel whose unit of work is one panel of one block of patches."""
    source, _, destination, workspace = pointers
    task = TaskEmitter(kernel, tile, arguments, (source, destination), workspace)
    panels, partition = task.panels, task.partition
    channel_count, panel_count = panels.channel_count, panels.panel_count
    term_count = partition.source_width
    weight_stride = (term_count + TRANSFORM_SKEW_ROWS) * tile.width

    def emit_block(block: Index, begin: Index, end: Index) -> None:
        start = (block * partition.block_size).minimum(partition.patch_count - tile.row_count)
        count = (partition.patch_count - start).minimum(partition.block_size)

        def transform_plane(depth_tap: Index) -> None:
            task.fill_patch_table(start, count, depth_tap, task.discarded_pixel)
            task.transform_sources(count, 0, channel_count, depth_tap * channel_count)

        def emit_panel(panel: Index) -> None:
            def store_patch(patch: Index, vector: Index, offset: Index) -> None:
                results = task.transform_products(transforms.transform_products, offset)
                column = get_vector_column(tile, panels, panel, vector)
                for result, pixel in zip(results, task.load_pixel_pointers(patch), strict=True):
                    kernel.emit_store(result, pixel, column.value)

            weights = task.offset_pointer(task.packed, panel * MATRIX_COUNT * weight_stride)
            task.multiply_matrices((count, term_count), (term_count, 1), weights, weight_stride)
            task.emit_vectors(0, count, store_patch)

        first = block * panel_count
        panel_range = (begin - first).maximum(0), (end - first).minimum(panel_count)
        with task.emit_unless_flagged():
            emit_range(kernel, 0, term_count // channel_count, 1, transform_plane)
            emit_range(kernel, *panel_range, 1, emit_panel)

    def emit_units(begin: Index, end: Index) -> None:
        block_range = begin // panel_count, divide_rounding_up(end, panel_count)
        emit_range(kernel, *block_range, 1, lambda block: emit_block(block, begin, end))

    task.emit_tasks(emit_units)


def _emit_winograd_grad(
    kernel: KernelBuilder, pointers: Sequence[IRValue], arguments: Sequence[Index], tile: TileShape
) -> None:
    """Emit the kernel whose unit sums one split of the patches, for some panels and channels."""
    grad, source, _, workspace = pointers
    task = TaskEmitter(kernel, tile, arguments, (source, grad), workspace)
    panels, partition = task.panels, task.partition
    channel_count, block_channels = panels.channel_count, partition.source_width
    channel_block_count = divide_rounding_up(channel_count, block_channels)
    row_block_count = panels.row_count // (channel_count * _TAP_COUNT) * channel_block_count

    def emit_unit(unit: Index) -> None:
        row_block, quotient = unit % row_block_count, unit // row_block_count
        part, split = quotient % partition.part_count, quotient // partition.part_count
        depth_tap = row_block // channel_block_count
        first_channel = row_block % channel_block_count * block_channels
        # A short last block also computes some channels of the previous one, and discards them.
        overlap = (first_channel + _MIN_CHANNELS - channel_count).maximum(0)
        first_channel -= overlap
        row_count = (channel_count - first_channel).minimum(block_channels)
        first_row = depth_tap * _TAP_COUNT * channel_count + first_channel
        begin, end = (partition.patch_count * (split + i) // partition.split_count for i in (0, 1))

        def emit_panel(panel: Index, start: Index, count: Index) -> None:
            row = (split * panels.panel_count + panel) * panels.row_count + first_row
            sums = task.offset_pointer(task.packed, row * tile.width)

            def transform_grad(patch: Index, vector: Index, offset: Index) -> None:
                pixels = task.load_pixel_pointers(patch)
                column = get_vector_column(tile, panels, panel, vector)
                results = task.transform_vectors(transforms.transform_output_grad, pixels, column)
                pointer = task.offset_pointer(task.grads, offset)
                for i, result in enumerate(results):
                    kernel.emit_store(result, pointer, i * task.matrix_stride)

            def add_taps(row: Index, vector: Index, offset: Index) -> None:
                for term in task.transform_products(transforms.transform_grad_products, offset):
                    total = kernel.emit_binary(
                        "fadd", load_vector(kernel, tile, sums, offset), term
                    )
                    kernel.emit_store(
                        kernel.emit_select(start > begin, total, term), sums, offset.value
                    )
                    offset += channel_count * tile.width

            task.emit_vectors(0, count, transform_grad)
            terms = count, block_channels
            task.multiply_matrices((row_count, 1), terms, task.grads, task.matrix_stride)
            task.emit_vectors(overlap, row_count, add_taps)

        def emit_block(start: Index) -> None:
            count = (end - start).minimum(_GRAD_BLOCK_PATCHES)
            task.fill_patch_table(start, count, depth_tap, task.zero_pixel)
            task.transform_sources(count, first_channel, row_count, 0)
            first, stop = (panels.panel_count * (part + i) // partition.part_count for i in (0, 1))
            emit_range(kernel, first, stop, 1, lambda panel: emit_panel(panel, start, count))

        emit_range(kernel, begin, end, _GRAD_BLOCK_PATCHES, emit_block)

    task.emit_tasks(lambda begin, end: emit_range(kernel, begin, end, 1, emit_unit))
