"""Emits the forward kernel of attention. A work item is one block of one head's queries."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.kernels.attention_layout import KEY_BLOCK_SIZE, AttentionConfig
from anygrad_numpy.kernels.attention_matrices import Matrix, to_index
from anygrad_numpy.kernels.attention_scores import AttentionEmitter, QueryBlock, Span
from anygrad_numpy.kernels.index import Index, emit_range

if TYPE_CHECKING:
    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

FORWARD_ARRAY_NAMES = ("query", "key", "value"), ("output", "statistics")
MAX_ROW, SUM_ROW = range(2)


def emit_forward(
    kernel: KernelBuilder, pointers: list[IRValue], arguments: list[Any], config: AttentionConfig
) -> None:
    emitter = _ForwardEmitter(kernel, pointers, arguments, config, FORWARD_ARRAY_NAMES)
    emitter.emit_item_loop(emitter.emit_item)


class _ForwardEmitter(AttentionEmitter):
    def emit_item(self, item: Index) -> None:
        block_count = self.count_query_blocks()
        head, rank = item // block_count, item % block_count
        # Alternate early and late blocks, so that causal attention gives tasks equal work.
        index = self.kernel.emit_select(
            (rank % 2).is_equal(0), (rank // 2).value, (block_count - 1 - rank // 2).value
        )
        queries = self.get_query_span(Index(self.kernel, index))
        block = QueryBlock(head, self.locate_head(head), queries)
        key_stop = self.count_visible_keys(queries)

        def visit_keys(start: Index) -> None:
            keys = self.get_key_span(start, key_stop)
            self.emit_key_block(block, keys, partial(self._update_panel, block))

        self.emit_panel_loop(block, partial(self._initialize_panel, block))
        emit_range(self.kernel, 0, key_stop, KEY_BLOCK_SIZE, visit_keys)
        self.emit_panel_loop(block, partial(self._store_panel, block))

    def _initialize_panel(self, block: QueryBlock, offset: Index, queries: Span) -> None:
        self.pack_queries(block, offset, queries)
        self.zero_panel(self.get_panel("output_panels", offset), self.sizes.value_size)
        initial_max = self.kernel.emit_splat(self.initial_max, self.width)
        self.scratch["statistics"].store(initial_max, MAX_ROW, offset)
        self.scratch["statistics"].store(self.make_vector(0), SUM_ROW, offset)

    def _update_panel(self, block: QueryBlock, offset: Index, queries: Span, keys: Span) -> None:
        kernel, width = self.kernel, self.width
        weights, statistics = self.scratch["weights"], self.scratch["statistics"]
        self.compute_scores(block, offset, queries, keys, weights)
        gains = (
            self.compute_dropout_gains(block, queries, keys) if self.config.has_dropout else None
        )

        def update_max(row: Index, maximum: IRValue) -> list[IRValue]:
            return [self.select_greater(weights.load(row, 0, width), maximum)]

        def exponentiate_row(row: Index, total: IRValue) -> list[IRValue]:
            weight = self.compute_exp(self.subtract(weights.load(row, 0, width), new_max))
            weights.store(
                self.multiply(weight, gains.load(row, 0, width)) if gains else weight, row
            )
            return [self.add(total, weight)]

        old_max = statistics.load(MAX_ROW, offset, width)
        (new_max,) = emit_range(kernel, 0, keys.length, 1, update_max, [old_max])
        (total,) = emit_range(kernel, 0, keys.length, 1, exponentiate_row, [self.make_vector(0)])
        correction = self.compute_exp(self.subtract(old_max, new_max))
        old_total = self.multiply(statistics.load(SUM_ROW, offset, width), correction)
        statistics.store(new_max, MAX_ROW, offset)
        statistics.store(self.add(old_total, total), SUM_ROW, offset)

        outputs, values = self.get_panel("output_panels", offset), self.scratch["values"]
        with kernel.emit_if(keys.start > 0):
            self._scale_outputs(outputs, correction)
        self.multiply_panel(
            values.transpose(), weights, outputs, self.sizes.value_size, keys.length, 1
        )

    def _scale_outputs(self, outputs: Matrix, factors: IRValue) -> None:
        def scale_row(row: Index) -> None:
            outputs.store(self.multiply(outputs.load(row, 0, self.width), factors), row)

        emit_range(self.kernel, 0, self.sizes.value_size, 1, scale_row)

    def _store_panel(self, block: QueryBlock, offset: Index, queries: Span) -> None:
        kernel, statistics = self.kernel, self.scratch["statistics"].slice_from(0, offset)
        reciprocal = self.invert_sum(statistics.load(SUM_ROW, 0, self.width))
        statistics.store(reciprocal, SUM_ROW)
        outputs = self.get_panel("output_panels", offset)
        self._scale_outputs(outputs, reciprocal)
        for name, panel, height in (
            ("output", outputs, self.sizes.value_size),
            ("statistics", statistics, to_index(kernel, 2)),
        ):
            destination = block.arrays[name].slice_from(queries.start)
            self.copy_transposed(panel, destination, height, queries.length, self.one)
