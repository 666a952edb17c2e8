"""Emits the steps that the forward and backward kernels of attention share.

Scores are computed transposed, in panels with a row for each key and a lane for each query. So
the softmax needs no reduction across lanes, and its statistics are vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anygrad.backend import dtypes
from anygrad_numpy.codegen.ir_builder import IRValue, make_constant_vector, make_literal
from anygrad_numpy.codegen.philox import emit_uniform_block
from anygrad_numpy.kernels import attention_matrices as matrices
from anygrad_numpy.kernels.attention_layout import (
    KEY_BLOCK_SIZE,
    SAMPLES_PER_PHILOX_BLOCK,
    AttentionConfig,
    AttentionSizes,
    get_scratch_shapes,
)
from anygrad_numpy.kernels.attention_matrices import Matrix
from anygrad_numpy.kernels.index import Index, IndexLike, emit_range, to_operand

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_STREAM_NAMES = ("dropout_key", "dropout_counter")
_KEY_HEAD_NAMES = ("key", "value", "key_grad", "value_grad")
# The integer type, mantissa bits, exponent bias and number of Taylor terms.
_EXP_FORMATS = {"float": ("i32", 23, 127, 8), "double": ("i64", 52, 1023, 14)}


class Span(NamedTuple):
    start: Index
    length: Index


class QueryBlock(NamedTuple):
    head: Index  # The row-major index over all batch axes.
    arrays: dict[str, Matrix]  # The operands and results of that head.
    queries: Span


class AttentionEmitter:
    """Holds the arguments of a kernel. `names` are its operands and results without options."""

    def __init__(
        self,
        kernel: KernelBuilder,
        pointers: list[IRValue],
        arguments: list[Any],
        config: AttentionConfig,
        names: tuple[Sequence[str], Sequence[str]],
    ) -> None:
        self.kernel, self.config = kernel, config
        self.element_type, self.width, _ = config.panel_format
        self.make_vector = config.panel_format.make_vector
        self.multiply_panel = partial(matrices.multiply_panel, kernel, config.panel_format)
        self.copy_transposed = partial(matrices.copy_transposed, kernel, config.panel_format)
        self.pack_rows = partial(matrices.pack_rows, kernel, config.panel_format)
        self.unpack_rows = partial(matrices.unpack_rows, kernel, config.panel_format)
        self.zero_panel = partial(matrices.zero_panel, kernel, config.panel_format)
        self.add, self.subtract, self.multiply = (
            partial(kernel.emit_binary, name) for name in ("fadd", "fsub", "fmul")
        )
        self.one = make_literal(1, self.element_type)
        # A finite maximum gives a masked score the weight 0, even if its whole row is masked.
        lowest = np.finfo(np.float32 if self.element_type == "float" else np.float64).min
        self.initial_max = make_literal(float(lowest), self.element_type)

        remaining = iter(arguments)
        scale, dropout_p, gain = islice(remaining, 3)
        self._dropout_p = kernel.emit_cast("fptrunc", dropout_p, "float")
        self.scale, self._gain = (
            kernel.emit_cast("fptrunc", x, "float") if self.element_type == "float" else x
            for x in (scale, gain)
        )
        self.sizes: AttentionSizes[Index] = AttentionSizes(
            *islice(remaining, len(AttentionSizes._fields))
        )
        self._batch_shape: list[Index] = list(islice(remaining, config.batch_ndim))
        mask_names = ("mask",) if config.mask_type else ()
        stream_names = _STREAM_NAMES if config.has_dropout else ()
        all_names = (*names[0], *mask_names, *stream_names, *names[1], "workspace")
        self._pointers = dict(zip(all_names, pointers, strict=True))
        self._strides: dict[str, list[Index]] = {
            name: list(islice(remaining, config.batch_ndim + 2))
            for name in (*names[0], *mask_names, *names[1])
        }
        self.scratch = self._initialize_scratch()

    def _initialize_scratch(self) -> dict[str, Matrix]:
        shapes = get_scratch_shapes(self.config, self.sizes)
        size = sum(row_count * stride for row_count, stride in shapes.values())
        workspace = Matrix(self.kernel, self._pointers["workspace"], self.element_type, size)
        pointer, scratch = workspace.get_address(Index(self.kernel, self.kernel.begin)), {}
        # Matmuls read rows of padding, where a subnormal left in memory would slow them down.
        vectors = Matrix(self.kernel, pointer, self.element_type, self.width)
        self.zero_panel(vectors, matrices.to_index(self.kernel, size) // self.width)
        for name, (row_count, stride) in shapes.items():
            scratch[name] = Matrix(self.kernel, pointer, self.element_type, stride)
            pointer = scratch[name].get_address(row_count)
        return scratch

    def emit_item_loop(self, body: Callable[[Index], None]) -> None:
        start, stop = (
            Index(self.kernel, task) * self.sizes.item_count // self.sizes.task_count
            for task in (self.kernel.begin, self.kernel.end)
        )
        emit_range(self.kernel, start, stop, 1, body)

    def locate_head(self, head: Index) -> dict[str, Matrix]:
        """Return the matrix of each operand and result for query head `head`."""
        indices: list[Index] = []
        for size in self._batch_shape[:0:-1]:
            indices.insert(0, head % size)
            head = head // size
        indices.insert(0, head)
        key_indices, arrays = [*indices[:-1], indices[-1] // self.sizes.group_size], {}
        for name, (*batch_strides, row_stride, column_stride) in self._strides.items():
            element_type = (self.config.mask_type if name == "mask" else None) or self.element_type
            terms = zip(
                key_indices if name in _KEY_HEAD_NAMES else indices, batch_strides, strict=True
            )
            offset = to_operand(sum(index * stride for index, stride in terms))
            pointer = self.kernel.emit_gep(self._pointers[name], element_type, offset)
            strides = row_stride, column_stride if name == "mask" else 1
            arrays[name] = Matrix(self.kernel, pointer, element_type, *strides)
        return arrays

    def count_query_blocks(self) -> Index:
        size = self.sizes.query_block_size
        return (self.sizes.query_length + size - 1) // size

    def get_query_span(self, block_index: Index) -> Span:
        size = self.sizes.query_block_size
        start = block_index * size
        return Span(start, (self.sizes.query_length - start).minimum(size))

    def count_visible_keys(self, queries: Span) -> Index:
        stop = queries.start + queries.length + self.sizes.lookahead
        return stop.minimum(self.sizes.key_length)

    def emit_panel_loop(self, block: QueryBlock, body: Callable[[Index, Span], None]) -> None:
        """Emit `body(offset, queries)` for each panel. `offset` is relative to `block`."""
        start, length = block.queries

        def visit_panel(offset: Index) -> None:
            body(offset, Span(start + offset, (length - offset).minimum(self.width)))

        emit_range(self.kernel, 0, length, self.width, visit_panel)

    def emit_key_block(
        self, block: QueryBlock, keys: Span, body: Callable[[Index, Span, Span], None]
    ) -> None:
        """Pack `keys`, and emit `body(offset, queries, visible_keys)` for each panel with any."""
        for name, size in (("key", self.sizes.key_size), ("value", self.sizes.value_size)):
            source = block.arrays[name].slice_from(keys.start)
            self.pack_rows(source, self.scratch[f"{name}s"], keys.length, size)

        def visit_panel(offset: Index, queries: Span) -> None:
            count = (self.count_visible_keys(queries) - keys.start).minimum(keys.length)
            with self.kernel.emit_if(count > 0):
                body(offset, queries, Span(keys.start, count))

        self.emit_panel_loop(block, visit_panel)

    def get_panel(self, name: str, offset: IndexLike) -> Matrix:
        return replace(self.scratch[name].slice_from(offset), row_stride=self.width)

    def pack_panel(
        self, source: Matrix, panel: Matrix, lane_count: Index, height: Index, factor: IRValue
    ) -> None:
        """Transpose `lane_count` rows of `source` into `panel`, and zero its other lanes."""
        with self.kernel.emit_if(lane_count < self.width):
            self.zero_panel(panel, height)
        self.copy_transposed(source, panel, lane_count, height, factor)

    def pack_queries(self, block: QueryBlock, offset: Index, queries: Span) -> None:
        source = block.arrays["query"].slice_from(queries.start)
        panel = self.get_panel("query_panels", offset)
        self.pack_panel(source, panel, queries.length, self.sizes.key_size, self.scale)

    def compute_scores(
        self, block: QueryBlock, offset: Index, queries: Span, keys: Span, scores: Matrix
    ) -> None:
        """Store the masked scores. Both passes get the same bits."""
        kernel, has_mask = self.kernel, self.config.mask_type is not None
        if has_mask:
            mask = block.arrays["mask"].slice_from(queries.start, keys.start)
            self.pack_panel(mask, scores, queries.length, keys.length, self.one)
        panel, depth = self.get_panel("query_panels", offset), self.sizes.key_size
        self.multiply_panel(self.scratch["keys"], panel, scores, keys.length, depth, int(has_mask))

        diagonal_row = queries.start + self.sizes.lookahead - keys.start
        lanes = make_constant_vector(range(self.width), "i32")

        def hide_earlier_queries(row: Index) -> None:
            first_lane = kernel.emit_cast("trunc", (row - diagonal_row).value, "i32")
            is_hidden = kernel.emit_binary("icmp slt", lanes, first_lane)
            # Without `freeze`, LLVM emits a masked store, which is microcoded on AMD processors.
            vector = scores.load(row, 0, self.width)
            vector = kernel.emit_instruction(f"freeze {vector}", self.element_type, self.width)
            scores.store(kernel.emit_select(is_hidden, self.make_vector(-math.inf), vector), row)

        emit_range(kernel, diagonal_row + 1, keys.length, 1, hide_earlier_queries)

    def compute_dropout_gains(self, block: QueryBlock, queries: Span, keys: Span) -> Matrix:
        """Return the panel of factors that `dropout` applies to the weights of all heads."""
        kernel, sizes, sample_count = self.kernel, self.sizes, SAMPLES_PER_PHILOX_BLOCK
        key, counter = (kernel.emit_load(self._pointers[name], "i64") for name in _STREAM_NAMES)
        rows = self.scratch["gain_rows"].slice_from(0, sample_count)

        def generate_row(row: Index) -> None:
            query = block.head * sizes.query_length + queries.start + row
            first_sample = query * sizes.key_length + keys.start

            def generate_block(column: Index) -> None:
                block_index = ((first_sample + column) // sample_count).value
                samples = emit_uniform_block(kernel, key, counter, block_index, dtypes.float32)
                is_kept = kernel.emit_binary("fcmp oge", samples, self._dropout_p)
                zero = make_literal(0, self.element_type)
                rows.store(kernel.emit_select(is_kept, self._gain, zero), row, column)

            first_column = 0 - first_sample % sample_count
            emit_range(kernel, first_column, keys.length, sample_count, generate_block)

        emit_range(kernel, 0, queries.length, 1, generate_row)
        self.pack_panel(rows, self.scratch["gains"], queries.length, keys.length, self.one)
        return self.scratch["gains"]

    def get_key_span(self, start: Index, stop: Index) -> Span:
        return Span(start, (stop - start).minimum(KEY_BLOCK_SIZE))

    def select_greater(self, x: IRValue, default: IRValue) -> IRValue:
        """Return `x` where it exceeds `default`, so a NaN propagates from `default` only."""
        return self.kernel.emit_select(self.kernel.emit_binary("fcmp ogt", x, default), x, default)

    def invert_sum(self, total: IRValue) -> IRValue:
        """Return `1 / total`, or 0 for a query whose keys the mask excludes."""
        kernel, zero = self.kernel, make_literal(0, self.element_type)
        reciprocal = kernel.emit_binary("fdiv", self.one, total)
        if self.config.mask_type is None:
            return reciprocal
        return kernel.emit_select(kernel.emit_binary("fcmp oeq", total, zero), zero, reciprocal)

    def compute_exp(self, x: IRValue) -> IRValue:
        """Return `exp(x)` for `x <= 0` or NaN, and 0 below the normal range.

        It takes half the instructions of the general `exp`, and keeps subnormals out of matmuls.
        """
        kernel, lane_count = self.kernel, x.lane_count

        def make_vector(value: float) -> IRValue:
            return kernel.emit_splat(make_literal(value, self.element_type), lane_count)

        integer_type, mantissa_bits, bias, term_count = _EXP_FORMATS[self.element_type]
        multiply_add = partial(kernel.emit_intrinsic, "fmuladd")
        x = self.select_greater(make_vector(-bias * math.log(2)), x)
        # Adding this puts the biased exponent in the low mantissa bits.
        rounding_constant = make_vector(1.5 * 2**mantissa_bits + bias)
        rounded = multiply_add(x, make_vector(math.log2(math.e)), rounding_constant)
        exponent = self.subtract(rounded, rounding_constant)
        # The rounding error of `log(2)` adds less error than rounding `x` itself did.
        x = multiply_add(exponent, make_vector(-math.log(2)), x)
        # Horner's rule on pairs of terms halves the dependency chain.
        coefficients = [make_vector(1 / math.factorial(degree)) for degree in range(term_count)]
        square = self.multiply(x, x)
        *pairs, polynomial = (
            multiply_add(coefficients[i + 1], x, coefficients[i]) for i in range(0, term_count, 2)
        )
        for pair in reversed(pairs):
            polynomial = multiply_add(polynomial, square, pair)
        bits = kernel.emit_cast("bitcast", rounded, integer_type)
        power = kernel.emit_binary("shl", bits, mantissa_bits)
        return self.multiply(polynomial, kernel.emit_cast("bitcast", power, self.element_type))
