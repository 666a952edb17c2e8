"""Emits the forward kernel of attention for few queries, which would leave most lanes empty.

Here the scores have a row for each query and a lane for each key. Each is summed in the order of
the other kernels, so the backward kernel recomputes the same bits. A work item is all queries of
some heads that share a key head.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from anygrad_numpy.codegen.ir_builder import IRValue, make_literal
from anygrad_numpy.kernels.attention_forward import FORWARD_ARRAY_NAMES, MAX_ROW, SUM_ROW
from anygrad_numpy.kernels.attention_layout import KEY_BLOCK_SIZE, AttentionConfig
from anygrad_numpy.kernels.attention_matrices import Matrix, to_index
from anygrad_numpy.kernels.attention_scores import AttentionEmitter, Span
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.vectors import emit_lane_mask

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder


def emit_decode(
    kernel: KernelBuilder, pointers: list[IRValue], arguments: list[Any], config: AttentionConfig
) -> None:
    emitter = _DecodeEmitter(kernel, pointers, arguments, config, FORWARD_ARRAY_NAMES)
    emitter.emit_item_loop(emitter.emit_item)


class _DecodeEmitter(AttentionEmitter):
    def emit_item(self, item: Index) -> None:
        kernel, sizes = self.kernel, self.sizes
        head_count = sizes.query_block_size // sizes.query_length
        heads = Span(item * head_count, head_count)
        arrays = self.locate_head(heads.start)
        key_stop = self.count_visible_keys(Span(to_index(kernel, 0), sizes.query_length))

        def visit_keys(start: Index) -> None:
            self._emit_key_block(heads, arrays, self.get_key_span(start, key_stop))

        self._emit_query_loop(heads, self._initialize_row)
        emit_range(kernel, 0, key_stop, KEY_BLOCK_SIZE, visit_keys)
        self._emit_query_loop(heads, self._store_row)

    def _emit_query_loop(
        self, heads: Span, body: Callable[[dict[str, Matrix], Index, Index], None]
    ) -> None:
        """Emit `body(arrays, query, row)` for each query. `row` is its row in scratch memory."""
        length = self.sizes.query_length

        def visit_head(index: Index) -> None:
            arrays = self.locate_head(heads.start + index)
            emit_range(self.kernel, 0, length, 1, lambda i: body(arrays, i, index * length + i))

        emit_range(self.kernel, 0, heads.length, 1, visit_head)

    def _copy_row(self, source: Matrix, out: Matrix, length: Index, factor: IRValue) -> None:
        """Store the first row of `source`, times `factor`, in the first column of `out`."""
        self.copy_transposed(source, out, to_index(self.kernel, 1), length, factor)

    def _update_outputs(self, row: Index, update: Callable[[IRValue], IRValue]) -> None:
        outputs = self.scratch["outputs"].slice_from(row)

        def update_vector(column: Index) -> None:
            outputs.store(update(outputs.load(0, column, self.width)), 0, column)

        emit_range(self.kernel, 0, self.sizes.value_size, self.width, update_vector)

    def _initialize_row(self, arrays: dict[str, Matrix], query: Index, row: Index) -> None:
        source, column = (
            arrays["query"].slice_from(query),
            self.scratch["queries"].slice_from(0, row),
        )
        self._copy_row(source, column, self.sizes.key_size, self.scale)
        self._update_outputs(row, lambda _: self.make_vector(0))
        self.scratch["statistics"].store(self.initial_max, MAX_ROW, row)
        self.scratch["statistics"].store(make_literal(0, self.element_type), SUM_ROW, row)

    def _emit_key_block(self, heads: Span, arrays: dict[str, Matrix], keys: Span) -> None:
        kernel, sizes, scratch, width = self.kernel, self.sizes, self.scratch, self.width
        row_count, weights = sizes.query_block_size, scratch["weights"]
        has_mask = self.config.mask_type is not None

        def copy_mask(head_arrays: dict[str, Matrix], query: Index, row: Index) -> None:
            source = head_arrays["mask"].slice_from(query, keys.start)
            self._copy_row(source, weights.slice_from(row).transpose(), keys.length, self.one)

        def compute_scores(column: Index) -> None:
            source, panel = arrays["key"].slice_from(keys.start + column), scratch["key_panel"]
            lane_count = (keys.length - column).minimum(width)
            self.pack_panel(source, panel, lane_count, sizes.key_size, self.one)
            queries, scores = scratch["queries"].transpose(), weights.slice_from(0, column)
            self.multiply_panel(queries, panel, scores, row_count, sizes.key_size, int(has_mask))

        def add_values(column: Index) -> None:
            values, outputs = (scratch[x].slice_from(0, column) for x in ("values", "outputs"))
            self.multiply_panel(weights, values, outputs, row_count, keys.length, 1)

        def update_row(row: Index) -> None:
            queries = Span(row % sizes.query_length, to_index(kernel, 1))
            self._update_softmax(row, (self.count_visible_keys(queries) - keys.start))

        if has_mask:
            self._emit_query_loop(heads, copy_mask)
        emit_range(kernel, 0, keys.length, width, compute_scores)
        emit_range(kernel, 0, row_count, 1, update_row)
        source = arrays["value"].slice_from(keys.start)
        self.pack_rows(source, scratch["values"], keys.length, sizes.value_size)
        emit_range(kernel, 0, sizes.value_size, width, add_values)

    def _reduce_lanes(self, x: IRValue, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
        while (half := x.lane_count // 2) > 0:
            x = combine(*(self.kernel.emit_shuffle(x, x, range(i, i + half)) for i in (0, half)))
        return x

    def _update_softmax(self, row: Index, visible_count: Index) -> None:
        kernel, weights, statistics = (
            self.kernel,
            self.scratch["weights"],
            self.scratch["statistics"],
        )
        scores = kernel.emit_select(
            emit_lane_mask(kernel, visible_count, KEY_BLOCK_SIZE),
            weights.load(row, 0, KEY_BLOCK_SIZE),
            make_literal(-math.inf, self.element_type),
        )
        old_max = statistics.load(MAX_ROW, row)
        new_max = self._reduce_lanes(self.select_greater(scores, old_max), self.select_greater)
        exponentials = self.compute_exp(self.subtract(scores, new_max))
        correction = self.compute_exp(self.subtract(old_max, new_max))
        old_total = self.multiply(statistics.load(SUM_ROW, row), correction)
        weights.store(exponentials, row)
        statistics.store(new_max, MAX_ROW, row)
        statistics.store(
            self.add(old_total, self._reduce_lanes(exponentials, self.add)), SUM_ROW, row
        )
        self._update_outputs(row, partial(self.multiply, correction))

    def _store_row(self, arrays: dict[str, Matrix], query: Index, row: Index) -> None:
        statistics = self.scratch["statistics"].slice_from(0, row)
        reciprocal = self.invert_sum(statistics.load(SUM_ROW))
        arrays["statistics"].store(statistics.load(MAX_ROW), query, MAX_ROW)
        arrays["statistics"].store(reciprocal, query, SUM_ROW)
        self._update_outputs(row, partial(self.multiply, reciprocal))
        source, output = self.scratch["outputs"].slice_from(row), arrays["output"].slice_from(query)
        self.unpack_rows(source, output, to_index(self.kernel, 1), self.sizes.value_size, 0)
