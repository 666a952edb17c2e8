"""Kernels for pooling and interpolation, vectorised over channels-last channels.

Each result element is gathered from the elements that a table lists for each spatial axis. A
backward op uses the transposed tables, so no two tasks write one element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from anygrad.backend import Shape
from anygrad.backend.extern import ExternOp, TensorSpec
from anygrad.compiler.ir.strides import get_contiguous_strides
from anygrad_numpy.codegen.ir_builder import LLVM_TYPES, IRValue, make_literal
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand
from anygrad_numpy.kernels.plans import KernelLaunch, KernelPlan

if TYPE_CHECKING:
    from anygrad.nn.functional.fused_pooling import AxisTaps, PooledAxis
    from anygrad_numpy.codegen.jit import CpuInfo
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_MIN_ELEMENT_COUNT = 2**13
_MAX_TAP_COUNT = 2**13  # For each axis. The tables are cached with the plan.
_MAX_WINDOW_SIZE = 256  # For each axis. It bounds the rounding error of a sum.
_RECORD_SIZE = 2  # An element's record is its first tap and divisor; a tap's, its index and weight.


class _Axis(NamedTuple):
    """A spatial axis: integers in a plan, and `Index` values in a kernel."""

    result_size: Any
    source_size: Any
    source_stride: Any
    table_offset: Any


def _get_taps(op: ExternOp) -> list[AxisTaps]:
    return [cast("PooledAxis", axis).make_taps() for axis in op.options]


def supports_op(op: ExternOp, shapes: tuple[Shape, ...], dtype: str) -> bool:
    both_shapes = (shapes[0], op.result_shapes[0])
    if (
        dtype not in ("float32", "float64")
        or max(map(math.prod, both_shapes)) < _MIN_ELEMENT_COUNT
        or max(math.prod(shape[2:]) for shape in both_shapes) >= 2**31
        or max(max(shape[2:]) for shape in both_shapes) > _MAX_TAP_COUNT
    ):
        return False
    for output_indices, input_indices, _, divisors in _get_taps(op):
        window_sizes = np.bincount(output_indices, minlength=len(divisors))
        if len(output_indices) > _MAX_TAP_COUNT or not window_sizes.all():
            return False
        if max(window_sizes.max(), np.bincount(input_indices).max()) > _MAX_WINDOW_SIZE:
            return False
    return True


def get_dim_order(op: ExternOp, ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


def can_read(op: ExternOp, index: int, operand: TensorSpec) -> bool:
    if index == 0:
        return operand.strides[1] == 1 or operand.shape[1] == 1
    order = get_dim_order(op, len(operand.shape))
    return operand.strides == get_contiguous_strides(operand.shape, order)


def _encode_axis(
    taps: AxisTaps, size: int, is_backward: bool, offset: int, dtype: str
) -> list[int]:
    """Return `size + 1` element records and then the tap records, for the table at `offset`."""
    elements, sources, weights, divisors = taps
    if is_backward:
        order = np.argsort(sources, kind="stable")
        weights = (weights / divisors[elements])[order]
        elements, sources, divisors = sources[order], elements[order], np.ones(size)
    first_taps = np.searchsorted(elements, np.arange(size + 1))
    words = np.zeros((size + 1 + len(sources), _RECORD_SIZE), np.int64)
    words[:, 0] = np.concatenate([offset + _RECORD_SIZE * (size + 1 + first_taps), sources])
    words[:, 1:].view(dtype)[:, 0] = np.concatenate([divisors, [1], weights])
    return words.ravel().tolist()


def make_plan(
    op: ExternOp, operands: tuple[TensorSpec, ...], cpu: CpuInfo, thread_count: int
) -> KernelPlan:
    source, shape, all_taps = operands[0], op.result_shapes[0], _get_taps(op)
    strides = get_contiguous_strides(shape, get_dim_order(op, len(shape)))
    dtypes = (source.dtype, "int32")[: len(op.result_shapes)]
    table: list[int] = []
    axes = []
    for i, taps in enumerate(all_taps, 2):
        axes.append(_Axis(shape[i], source.shape[i], source.strides[i], len(table)))
        is_backward = op.name.endswith("_backward")
        table += _encode_axis(taps, shape[i], is_backward, len(table), source.dtype)
    register_lanes = cpu.vector_bytes // np.dtype(source.dtype).itemsize
    lane_count = min(4 * register_lanes, 1 << shape[1].bit_length() - 1)
    while lane_count > register_lanes and -shape[1] % lane_count > shape[1] // 4:
        lane_count //= 2  # The last vector would mostly repeat the previous one.
    access_count = math.prod(shape) + math.prod([*shape[:2], *(len(x.weights) for x in all_taps)])
    launch = KernelLaunch(
        emit_pooling,
        (op.name, LLVM_TYPES[source.dtype], lane_count),
        (shape[1], source.strides[0], *itertools.chain(*axes)),
        shape[0] * math.prod(shape[2:-1]),
        2 * access_count // min(lane_count, register_lanes),
        tuple(table),
    )
    return KernelPlan((launch,), tuple(TensorSpec(shape, strides, dtype) for dtype in dtypes))


class _Window(NamedTuple):
    """The taps of one result element along one axis, as offsets in the table."""

    axis: _Axis
    start: Index
    stop: Index
    divisor: IRValue


class _Position(NamedTuple):
    """A source vector: its memory offset, and its flat index in the spatial axes visited so far."""

    offset: Index
    flat_index: IndexLike


class _PoolingEmitter:
    def __init__(
        self, kernel: KernelBuilder, source: IRValue, table: IRValue, vector: tuple[str, int]
    ) -> None:
        self._kernel, self._source, self._table = kernel, source, table
        self._element_type, self._lane_count = vector

    def _splat_number(self, value: float) -> IRValue:
        return self._kernel.emit_splat(make_literal(value, self._element_type), self._lane_count)

    def _splat_index(self, index: IndexLike) -> IRValue:
        (value,) = self._kernel.broadcast_operands(to_operand(index))
        truncated = self._kernel.emit_cast("trunc", value, "i32")
        return self._kernel.emit_splat(truncated, self._lane_count)

    def _load_word(self, offset: Index) -> Index:
        return Index(self._kernel, self._kernel.emit_load(self._table, "i64", offset.value))

    def _load_number(self, record: Index) -> IRValue:
        address = self._kernel.emit_gep(self._table, "i64", (record + 1).value)
        return self._kernel.emit_load(address, self._element_type)

    def _load_source(self, position: _Position) -> IRValue:
        offset = position.offset.value
        return self._kernel.emit_load(self._source, self._element_type, offset, self._lane_count)

    def load_window(self, axis: _Axis, index: Index) -> _Window:
        record = axis.table_offset + index * _RECORD_SIZE
        start, stop = self._load_word(record), self._load_word(record + _RECORD_SIZE)
        return _Window(axis, start, stop, self._load_number(record))

    def _advance_position(self, position: _Position, axis: _Axis, tap: Index) -> _Position:
        index = self._load_word(tap)
        return _Position(
            position.offset + index * axis.source_stride,
            index + axis.source_size * position.flat_index,
        )

    def _emit_taps(
        self,
        windows: Sequence[_Window],
        position: _Position,
        body: Callable[..., Sequence[IRValue]],
        carried: Sequence[IRValue],
    ) -> Sequence[IRValue]:
        """Call `body(position, *carried)` for each tap of `windows`, in row-major order."""
        if not windows:
            return body(position, *carried)
        axis, start, stop, _ = windows[0]

        def emit_tap(tap: Index, *values: IRValue) -> Sequence[IRValue]:
            inner_position = self._advance_position(position, axis, tap)
            return self._emit_taps(windows[1:], inner_position, body, values)

        return emit_range(self._kernel, start, stop, _RECORD_SIZE, emit_tap, carried)

    def emit_sum(self, windows: Sequence[_Window], position: _Position, zero: float) -> IRValue:
        """Return the weighted sum. Each axis has its own accumulator, which starts at `zero`."""
        if not windows:
            return self._load_source(position)
        kernel, (axis, start, stop, _) = self._kernel, windows[0]

        def add_tap(tap: Index, total: IRValue) -> list[IRValue]:
            term = self.emit_sum(windows[1:], self._advance_position(position, axis, tap), zero)
            weight = kernel.emit_splat(self._load_number(tap), self._lane_count)
            return [kernel.emit_intrinsic("fmuladd", weight, term, total)]

        return emit_range(kernel, start, stop, _RECORD_SIZE, add_tap, [self._splat_number(zero)])[0]

    def emit_max(self, windows: Sequence[_Window], position: _Position) -> Sequence[IRValue]:
        """Return the maximum and its flat index. The first NaN, or the first of equals, wins."""
        kernel, first = self._kernel, position
        for window in windows:
            first = self._advance_position(first, window.axis, window.start)

        def compare_tap(tap: _Position, maximum: IRValue, index: IRValue) -> list[IRValue]:
            value = self._load_source(tap)
            is_new_maximum = kernel.emit_binary(
                "and",
                kernel.emit_binary("fcmp ugt", value, maximum),
                kernel.emit_binary("fcmp ord", maximum, maximum),
            )
            return [
                kernel.emit_select(is_new_maximum, value, maximum),
                kernel.emit_select(is_new_maximum, self._splat_index(tap.flat_index), index),
            ]

        initial = [self._splat_number(-math.inf), self._splat_index(first.flat_index)]
        return self._emit_taps(windows, position, compare_tap, initial)

    def emit_max_grad(
        self,
        windows: Sequence[_Window],
        position: _Position,
        flat_index: Index,
        get_indices_address: Callable[[IndexLike], IRValue],
    ) -> Sequence[IRValue]:
        """Return the sum of the gradients of the windows whose maximum is at `flat_index`."""
        kernel, zeros = self._kernel, self._splat_number(0)
        own_index = self._splat_index(flat_index)

        def add_tap(tap: _Position, total: IRValue) -> list[IRValue]:
            indices = kernel.emit_load(
                get_indices_address(tap.flat_index), "i32", 0, self._lane_count
            )
            is_match = kernel.emit_binary("icmp eq", indices, own_index)
            term = kernel.emit_select(is_match, self._load_source(tap), zeros)
            return [kernel.emit_binary("fadd", total, term)]

        return self._emit_taps(windows, position, add_tap, [zeros])


def emit_pooling(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    op_name: str,
    element_type: str,
    lane_count: int,
) -> None:
    """A task is a row of the result. The last vector of a pixel overlaps the previous one."""
    channel_count, batch_stride, *rest = arguments
    field_count = len(_Axis._fields)
    axes = [_Axis(*rest[i : i + field_count]) for i in range(0, len(rest), field_count)]
    table = kernel.emit_gep(kernel.get_pointer(None, 0), "i64", len(arguments))
    emitter = _PoolingEmitter(kernel, pointers[0], table, (element_type, lane_count))
    results = pointers[2:] if op_name == "pooling_max_backward" else pointers[1:]
    source_area = math.prod(axis.source_size for axis in axes)
    result_area = math.prod(axis.result_size for axis in axes)

    def emit_vector(windows: list[_Window], sample: Index, pixel: Index, channel: Index) -> None:
        channel = channel.minimum(channel_count - lane_count)
        position, offset = (
            _Position(sample * batch_stride + channel, 0),
            pixel * channel_count + channel,
        )

        def get_indices_address(flat_index: IndexLike) -> IRValue:
            element = (sample * source_area + flat_index) * channel_count + channel
            return kernel.emit_gep(pointers[1], "i32", element.value)

        if op_name == "pooling_max":
            values = emitter.emit_max(windows, position)
        elif op_name == "pooling_max_backward":
            flat_index = pixel - sample * result_area
            values = emitter.emit_max_grad(windows, position, flat_index, get_indices_address)
        elif op_name == "pooling_sum_backward":
            values = [emitter.emit_sum(windows, position, 0.0)]
        else:  # Adding to -0.0 preserves the bits of a single term.
            divisor = windows[0].divisor
            for window in windows[1:]:
                divisor = kernel.emit_binary("fmul", divisor, window.divisor)
            values = [
                kernel.emit_binary("fdiv", emitter.emit_sum(windows, position, -0.0), divisor)
            ]
        for value, pointer in zip(values, results, strict=False):
            kernel.emit_store(value, pointer, offset.value)

    def emit_row(row: Index) -> None:
        sample = row
        outer_windows: list[_Window] = []
        for axis in reversed(axes[:-1]):
            outer_windows.insert(0, emitter.load_window(axis, sample % axis.result_size))
            sample = sample // axis.result_size

        def emit_pixel(column: Index) -> None:
            windows = [*outer_windows, emitter.load_window(axes[-1], column)]
            body = partial(emit_vector, windows, sample, row * axes[-1].result_size + column)
            emit_range(kernel, 0, channel_count, lane_count, body)

        emit_range(kernel, 0, axes[-1].result_size, 1, emit_pixel)

    emit_range(kernel, Index(kernel, kernel.begin), Index(kernel, kernel.end), 1, emit_row)
