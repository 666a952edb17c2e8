"""Emits the backward kernel of attention.

A work item pairs a partition of one key head's key blocks with a partition of the query blocks
that attend to it. It adds to the gradients of both, which the first launch initialises.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.kernels.attention_layout import KEY_BLOCK_SIZE, AttentionConfig
from anygrad_numpy.kernels.attention_matrices import Matrix, to_index
from anygrad_numpy.kernels.attention_scores import AttentionEmitter, QueryBlock, Span
from anygrad_numpy.kernels.index import Index, emit_range

if TYPE_CHECKING:
    from collections.abc import Callable

    from anygrad_numpy.codegen.kernel_builder import KernelBuilder

_ARRAY_NAMES = (
    ("query", "key", "value", "output", "output_grad", "statistics"),
    ("query_grad", "key_grad", "value_grad"),
)
_MAX_ROW, _RECIPROCAL_ROW, _MEAN_GRAD_ROW = range(3)


def emit_backward(
    kernel: KernelBuilder, pointers: list[IRValue], arguments: list[Any], config: AttentionConfig
) -> None:
    emitter = _BackwardEmitter(kernel, pointers, arguments, config, _ARRAY_NAMES)
    emitter.emit_item_loop(emitter.emit_item)


class _BackwardEmitter(AttentionEmitter):
    def emit_item(self, item: Index) -> None:
        kernel, sizes = self.kernel, self.sizes
        first_head = item // sizes.partition_count * sizes.group_size
        partition = item % sizes.partition_count
        key_partition = (partition + sizes.partition_shift) % sizes.partition_count
        block_count = self.count_query_blocks()

        def visit_head(head: Index) -> None:
            arrays = self.locate_head(head)
            with kernel.emit_if((head - first_head + sizes.partition_shift).is_equal(0)):
                zero_grads = partial(self._zero_key_grads, arrays)
                self._emit_key_loop(key_partition, sizes.key_length, zero_grads)

            def visit_block(index: Index) -> None:
                block = QueryBlock(head, arrays, self.get_query_span(index))
                self._emit_query_block(block, key_partition)

            self._emit_partition_loop(
                (partition + head) % sizes.partition_count, block_count, visit_block
            )

        emit_range(kernel, first_head, first_head + sizes.group_size, 1, visit_head)

    def _emit_partition_loop(
        self, partition: Index, block_count: Index, body: Callable[[Index], None]
    ) -> None:
        """Emit `body(index)` for the blocks of `partition`.

        Blocks are assigned to the partitions in alternating order, which balances causal attention.
        """
        kernel, count = self.kernel, self.sizes.partition_count

        def visit_round(round_index: Index) -> None:
            offset = partition + round_index % 2 * (count - 1 - 2 * partition)
            index = round_index * count + offset
            with kernel.emit_if(index < block_count):
                body(index)

        emit_range(kernel, 0, (block_count + count - 1) // count, 1, visit_round)

    def _emit_key_loop(self, partition: Index, stop: Index, body: Callable[[Span], None]) -> None:
        self._emit_partition_loop(
            partition,
            (stop + KEY_BLOCK_SIZE - 1) // KEY_BLOCK_SIZE,
            lambda index: body(self.get_key_span(index * KEY_BLOCK_SIZE, stop)),
        )

    def _zero_key_grads(self, arrays: dict[str, Matrix], keys: Span) -> None:
        zeros = self.get_panel("partial_grads", 0)
        max_size = self.sizes.key_size.maximum(self.sizes.value_size)
        self.zero_panel(zeros, max_size // self.width + 1)
        for name, size in (
            ("key_grad", self.sizes.key_size),
            ("value_grad", self.sizes.value_size),
        ):
            destination = arrays[name].slice_from(keys.start)
            self.unpack_rows(replace(zeros, row_stride=0), destination, keys.length, size, 0)

    def _emit_query_block(self, block: QueryBlock, key_partition: Index) -> None:
        sizes, (start, length) = self.sizes, block.queries
        for name, packed_name, size in (
            ("query", "queries", sizes.key_size),
            ("output_grad", "output_grads", sizes.value_size),
        ):
            source = block.arrays[name].slice_from(start)
            self.pack_rows(source, self.scratch[packed_name], length, size)

        def visit_keys(keys: Span) -> None:
            self.emit_key_block(block, keys, partial(self._update_panel, block))
            update_key_grads = partial(self._update_key_grads, block, keys)
            emit_range(self.kernel, 0, keys.length, self.width, update_key_grads)

        def store_panel(offset: Index, queries: Span) -> None:
            panel = self.get_panel("query_grad_panels", offset)
            destination = block.arrays["query_grad"].slice_from(queries.start)
            self.copy_transposed(panel, destination, sizes.key_size, queries.length, self.one)

        self.emit_panel_loop(block, partial(self._initialize_panel, block))
        self._emit_key_loop(key_partition, self.count_visible_keys(block.queries), visit_keys)
        self.emit_panel_loop(block, store_panel)

    def _initialize_panel(self, block: QueryBlock, offset: Index, queries: Span) -> None:
        kernel, sizes, width = self.kernel, self.sizes, self.width

        def pack_array(name: str, panel: Matrix, height: Index) -> Matrix:
            source = block.arrays[name].slice_from(queries.start)
            self.pack_panel(source, panel, queries.length, height, self.one)
            return panel

        self.pack_queries(block, offset, queries)
        query_grads = self.get_panel("query_grad_panels", offset)
        with kernel.emit_if(sizes.partition_shift.is_equal(0)):
            self.zero_panel(query_grads, sizes.key_size)
        with kernel.emit_if(sizes.partition_shift > 0):
            pack_array("query_grad", query_grads, sizes.key_size)
        statistics = self.scratch["statistics"].slice_from(0, offset)
        pack_array("statistics", statistics, to_index(kernel, 2))
        outputs = pack_array("output", self.get_panel("output_panels", 0), sizes.value_size)
        grads = self.get_panel("output_grad_panels", offset)
        pack_array("output_grad", grads, sizes.value_size)

        def add_product(row: Index, total: IRValue) -> list[IRValue]:
            factors = outputs.load(row, 0, width), grads.load(row, 0, width)
            return [kernel.emit_intrinsic("fmuladd", *factors, total)]

        # `output . output_grad` equals the weighted mean of the weights' gradients.
        (mean_grad,) = emit_range(
            kernel, 0, sizes.value_size, 1, add_product, [self.make_vector(0)]
        )
        statistics.store(mean_grad, _MEAN_GRAD_ROW)

    def _update_panel(self, block: QueryBlock, offset: Index, queries: Span, keys: Span) -> None:
        """Compute the weights and the scores' gradients, and add to the queries' gradients."""
        sizes, scratch, width = self.sizes, self.scratch, self.width
        weights, grads = (
            scratch[name].slice_from(0, offset) for name in ("weights", "score_grads")
        )
        self.compute_scores(block, offset, queries, keys, weights)
        output_grads = self.get_panel("output_grad_panels", offset)
        self.multiply_panel(
            scratch["values"], output_grads, grads, keys.length, sizes.value_size, 0
        )
        gains = (
            self.compute_dropout_gains(block, queries, keys) if self.config.has_dropout else None
        )
        maximum, reciprocal, mean_grad = (
            scratch["statistics"].load(row, offset, width)
            for row in (_MAX_ROW, _RECIPROCAL_ROW, _MEAN_GRAD_ROW)
        )
        scale = self.kernel.emit_splat(self.scale, width)

        def update_row(row: Index) -> None:
            exponential = self.compute_exp(self.subtract(weights.load(row, 0, width), maximum))
            kept_weight = weight = self.multiply(exponential, reciprocal)
            grad = grads.load(row, 0, width)
            if gains:
                gain = gains.load(row, 0, width)
                kept_weight, grad = self.multiply(weight, gain), self.multiply(grad, gain)
            weights.store(kept_weight, row)
            grad = self.multiply(self.subtract(grad, mean_grad), scale)
            grads.store(self.multiply(grad, weight), row)

        emit_range(self.kernel, 0, keys.length, 1, update_row)
        query_grads = self.get_panel("query_grad_panels", offset)
        self.multiply_panel(
            scratch["keys"].transpose(), grads, query_grads, sizes.key_size, keys.length, 1
        )

    def _update_key_grads(self, block: QueryBlock, keys: Span, row: Index) -> None:
        """Add to the gradients of one panel width of keys and values, from row `row` of `keys`."""
        sizes, scratch, first_key = self.sizes, self.scratch, keys.start + row
        row_count = (keys.length - row).minimum(self.width)
        first_query = (first_key - sizes.lookahead - block.queries.start).maximum(0)
        depth, partial_grads = block.queries.length - first_query, scratch["partial_grads"]

        def add_product(name: str, lhs_name: str, rhs_name: str, size: Index) -> None:
            lhs = scratch[lhs_name].slice_from(row, first_query)

            def multiply_columns(column: Index) -> None:
                rhs = scratch[rhs_name].slice_from(first_query, column)
                out = partial_grads.slice_from(0, column)
                self.multiply_panel(lhs, rhs, out, row_count, depth, 0)

            emit_range(self.kernel, 0, size, self.width, multiply_columns)
            destination = block.arrays[name].slice_from(first_key)
            self.unpack_rows(partial_grads, destination, row_count, size, 1)

        add_product("key_grad", "score_grads", "queries", sizes.key_size)
        add_product("value_grad", "weights", "output_grads", sizes.value_size)
