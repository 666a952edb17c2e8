"""Determines from its traced graph how a loss or a metric combines the rows of a batch.

The function is traced at two row counts. Comparing the graphs shows which axes and which literals
depend on the row count. An op that has no rule here makes the result `OPAQUE`, which is safe.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from anygrad.backend import Array
from anygrad.compiler.ir.graph import GraphNode, find_live_nodes, format_argument
from anygrad.compiler.ir.ops import Tag, select_ops
from anygrad.compiler.python_codegen import GlobalsTable
from anygrad.compiler.tracing.tracer import Tracer
from anygrad.core.grad_mode import no_grad
from anygrad.core.pytree import map_arguments
from anygrad.ops.convert import convert_operand
from anygrad.training.rng_state import RngState
from anygrad.training.row_batches import RowBatch

_PROBE_ROW_COUNTS = (7, 11, 13, 17, 19, 23, 29, 31)
_LARGE_PROBE_ROW_COUNTS = (4099, 1031, 257, 61)
_MAX_PROBE_BYTES = 2**20
_POINTWISE_OPS = select_ops(Tag.POINTWISE)
_AXIS_OPS = select_ops(Tag.ALONG_AXIS)
_LAYOUT_OPS = frozenset({"permute_dims", "broadcast_to"})
_LINEAR_OPS = _LAYOUT_OPS | {"negative", "astype", "reshape", "get_slice", "sum"}


class Reduction(Enum):
    """How a function's value on a batch depends on the rows."""

    MEAN = "a mean over rows"
    SUM = "a sum over rows"
    FUNCTION_OF_SUMS = "a function of sums over rows, such as a ratio or a square root"
    OPAQUE = "anything else"


@dataclass(frozen=True)
class Constant:
    """A value that does not depend on the rows."""


@dataclass(frozen=True)
class PerRow:
    """Element `i` of the row axis depends only on row `i // stride % row_count`.

    `stride` is None if all rows are equal. `uses_row_index` marks a value derived from `arange`.
    """

    stride: int | None
    uses_row_index: bool = False


@dataclass(frozen=True)
class Aggregate:
    """A function of sums over rows. `has_offset` marks a sum to which a constant was added."""

    reduction: Reduction
    has_offset: bool = False


Dependency = Constant | PerRow | Aggregate | None
"""None is any other dependency on the rows."""


class Trace(NamedTuple):
    """A traced graph. `nodes` ends with the result. `arrays` has the array of each input."""

    row_count: int
    nodes: list[GraphNode]
    arrays: dict[GraphNode, Array]
    arguments: list[GraphNode]


def trace_on_rows(function: Callable[..., Any], batch: RowBatch, row_count: int) -> Trace | None:
    """Trace `function` on `row_count` rows of `batch`. Return None if it reads tensor values."""
    probe = batch.select_rows(np.arange(row_count) % batch.row_count)
    with closing(Tracer(GlobalsTable(), fullgraph=False)) as tracer:
        with tracer.enable_tracing(), no_grad():
            arguments = [tensor._read_array().node for tensor in probe.tensors]
            output = convert_operand(function(*probe.get_arguments()), probe.tensors[-1])
            result = output._read_array().node
        if tracer.unsupported_reason is not None:
            return None
        arrays = {alias.initial_node: alias.array for alias in tracer.list_input_aliases()}
        return Trace(row_count, find_live_nodes([result], tracer.nodes), arrays, arguments)


def evaluate_node(
    node: GraphNode, arrays: dict[GraphNode, Array], args: Any, options: Any
) -> Array:
    """Run the op of `node` on `args`, in which each `GraphNode` is looked up in `arrays`."""
    assert node.backend is not None
    if node.op == "constant":
        return node.backend.from_host(args[0])
    args = map_arguments(args, {GraphNode: arrays.__getitem__})
    return node.backend.call(getattr(node.backend.xp, node.op), *args, **options)


class RowAnalysis:
    """The `reduction` of a function, and the dependency of each node of its `trace` on the rows.

    `is_defined` is False if the function raises on the probe rows. `pairwise_bytes` is the largest
    intermediate that grows faster than the row count, divided by the square of that count.
    """

    def __init__(
        self, function: Callable[..., Any], batch: RowBatch, second_row_count: int | None = None
    ) -> None:
        self.reduction, self.is_defined, self.pairwise_bytes = Reduction.OPAQUE, True, 0.0
        self.dependencies: dict[GraphNode, Dependency] = {}
        # A row count that equals another size would make the two graphs merge different nodes.
        sizes = {size for tensor in batch.tensors for size in tensor.shape}
        row_counts = sorted(_PROBE_ROW_COUNTS, key=sizes.__contains__)[:2]
        row_counts[1] = second_row_count or row_counts[1]
        try:
            with RngState([]).preserve_state(), warnings.catch_warnings(action="ignore"):
                first, second = (trace_on_rows(function, batch, count) for count in row_counts)
        except Exception:
            self.is_defined = False
            return
        if not first or not second or [x.op for x in first.nodes] != [x.op for x in second.nodes]:
            return
        self.trace, self._other_row_count = first, second.row_count
        self.counterparts = dict(zip(first.nodes, second.nodes, strict=True))
        for argument, axis in zip(first.arguments, batch.row_axes, strict=True):
            if axis is not None:
                stride = 1 if batch.is_interleaved else argument.shape[axis] // first.row_count
                self.dependencies[argument] = PerRow(stride)
        for node, other in self.counterparts.items():
            if node not in self.dependencies:
                self.dependencies[node] = self._infer_dependency(node)
            if len(self._find_varying_axes(node)) > 1:
                size = other.size * other.dtype.itemsize / second.row_count**2
                self.pairwise_bytes = max(self.pairwise_bytes, size)
        match self.dependencies[first.nodes[-1]]:
            case Aggregate(reduction):
                self.reduction = reduction
            case Constant() | PerRow(uses_row_index=False):
                self.reduction = Reduction.MEAN

    def get_row_axis(self, node: GraphNode) -> int:
        return self._find_varying_axes(node)[0]

    def is_row_count_multiple(self, literal: Any, other: Any) -> bool:
        """Return whether a pair of literals from the two graphs is proportional to the rows."""
        is_number = isinstance(literal, int | float) and isinstance(other, int | float)
        return (
            is_number
            and literal != other
            and math.isclose(literal * self._other_row_count, other * self.trace.row_count)
        )

    def _find_varying_axes(self, node: GraphNode) -> list[int]:
        pairs = zip(node.shape, self.counterparts[node].shape, strict=False)
        return [axis for axis, (size, other) in enumerate(pairs) if size != other]

    def _find_varying_literals(self, node: GraphNode) -> dict[int, tuple[Any, Any]]:
        other = self.counterparts[node]
        pairs = zip((*node.args, node.options), (*other.args, other.options), strict=False)
        return {
            index: (arg, other_arg)
            for index, (arg, other_arg) in enumerate(pairs)
            if format_argument(_erase_nodes(arg)) != format_argument(_erase_nodes(other_arg))
        }

    def _infer_dependency(self, node: GraphNode) -> Dependency:
        operands = [self.dependencies[operand] for operand in node.iter_operands()]
        other, axes = self.counterparts[node], self._find_varying_axes(node)
        expected_operands = [self.counterparts[x] for x in node.iter_operands()]
        has_same_operands = expected_operands == list(other.iter_operands())
        if None in operands or not has_same_operands or len(node.shape) != len(other.shape):
            return None
        if any(isinstance(operand, Aggregate) for operand in operands):
            is_per_row = axes or any(isinstance(operand, PerRow) for operand in operands)
            return None if is_per_row else self._infer_aggregate(node)
        if axes:
            sizes = node.shape[axes[0]], other.shape[axes[0]]
            is_linear = len(axes) == 1 and self.is_row_count_multiple(*sizes)
            return self._infer_per_row(node, axes[0]) if is_linear else None
        if rows := [operand for operand in operands if isinstance(operand, PerRow)]:
            is_row_sum = node.op == "sum" and not rows[0].uses_row_index
            return Aggregate(Reduction.SUM) if is_row_sum else None
        return None if node.op != "uniform" and self._find_varying_literals(node) else Constant()

    def _infer_per_row(self, node: GraphNode, axis: int) -> Dependency:
        op, literals = node.op, self._find_varying_literals(node)
        rows = {
            x: item
            for x in node.iter_operands()
            if isinstance(item := self.dependencies[x], PerRow)
        }
        if not rows:
            if op == "arange":
                return PerRow(node.shape[0] // self.trace.row_count, uses_row_index=True)
            is_uniform = op in ("uniform", "broadcast_to") or (op == "full" and 1 not in literals)
            return PerRow(None) if is_uniform else None
        if op == "reshape":
            return self._infer_reshape(node, axis, rows[node.args[0]])
        if op == "take":
            return self._infer_take(node, rows)
        if op in ("get_slice", "set_slice"):
            key, source = node.args[-1], node if op == "set_slice" else node.args[0]
            source_axis = self.get_row_axis(source)
            is_row_local = key[source_axis] == slice(0, source.shape[source_axis], 1)
        elif op in _AXIS_OPS:
            operated = np.atleast_1d(node.options.get("axis", node.args[-1])).tolist()
            is_row_local = all(isinstance(item, int) for item in operated) and not any(
                self.get_row_axis(x) in [item % len(x.shape) for item in operated] for x in rows
            )
        else:
            # Arithmetic on a row index may use the row count; `_infer_take` checks the result.
            allows_literals = op == "check" or all(item.uses_row_index for item in rows.values())
            is_elementwise = op in _POINTWISE_OPS and (allows_literals or not literals)
            is_row_local = is_elementwise or op in _LAYOUT_OPS or op == "matmul"
        return _merge_rows(rows.values()) if is_row_local else None

    def _infer_reshape(self, node: GraphNode, axis: int, rows: PerRow) -> Dependency:
        if rows.stride is None:
            return rows
        source = node.args[0]
        flat_stride = rows.stride * math.prod(source.shape[self.get_row_axis(source) + 1 :])
        stride, remainder = divmod(flat_stride, math.prod(node.shape[axis + 1 :]))
        if remainder or node.shape[axis] % (stride * self.trace.row_count):
            return None
        return replace(rows, stride=stride)

    def _infer_take(self, node: GraphNode, rows: dict[GraphNode, PerRow]) -> Dependency:
        source, index = node.args[:2]
        if source not in rows or self.get_row_axis(source) != node.options["axis"]:
            return _merge_rows(rows.values())
        # `gather` indexes the flattened source, so each index must stay inside its own row.
        if index not in rows or not rows[index].uses_row_index or rows[source].uses_row_index:
            return None
        arrays = dict(self.trace.arrays)
        for ancestor in find_live_nodes([index], self.trace.nodes):
            if ancestor.op in ("scalar", "uniform"):
                return None
            if ancestor not in arrays:
                arrays[ancestor] = evaluate_node(ancestor, arrays, ancestor.args, ancestor.options)
        indices = index.backend.to_host(arrays[index])
        source_rows = indices // (rows[source].stride or 1)
        index_rows = np.arange(len(indices)) // (rows[index].stride or 1)
        is_row_local = not ((source_rows - index_rows) % self.trace.row_count).any()
        return PerRow(rows[index].stride) if is_row_local else None

    def _infer_aggregate(self, node: GraphNode) -> Dependency:
        op, literals = node.op, self._find_varying_literals(node)
        if not all(self.is_row_count_multiple(*pair) for pair in literals.values()):
            return None
        terms = [self.dependencies[arg] if type(arg) is GraphNode else arg for arg in node.args]
        sums = [term for term in terms if isinstance(term, Aggregate)]
        if op == "astype" and not node.dtype.is_floating_point:
            is_truncated = node.args[0].dtype.is_floating_point
            return None if is_truncated else Aggregate(Reduction.FUNCTION_OF_SUMS)
        if op == "divide" and [*literals] == [1] and terms[0] == Aggregate(Reduction.SUM):
            return Aggregate(Reduction.MEAN)
        if not literals and len({item.reduction for item in sums}) == 1:
            is_scaled = op == "multiply" or (op == "divide" and terms[0] is sums[0])
            if op in _LINEAR_OPS or (is_scaled and len(sums) == 1):
                return sums[0]
            if op in ("add", "subtract"):
                adds_constant = len(sums) == 1 and 0 not in terms
                has_offset = adds_constant or any(item.has_offset for item in sums)
                return Aggregate(sums[0].reduction, has_offset)
        return Aggregate(Reduction.FUNCTION_OF_SUMS)


def infer_interleaving(function: Callable[..., Any], batch: RowBatch) -> bool:
    """Return whether reordering the rows keeps the value only if they are read as interleaved."""
    pairs = zip(batch.tensors, batch.row_axes, strict=True)
    if all(axis is None or tensor.shape[axis] == batch.row_count for tensor, axis in pairs):
        return False

    def compute_value(rows: RowBatch) -> float:
        with RngState([]).preserve_state(), warnings.catch_warnings(action="ignore"):
            return float(
                convert_operand(function(*rows.get_arguments()), rows.tensors[-1]).double().mean()
            )

    order = np.roll(np.arange(batch.row_count), 1)
    layouts = batch, replace(batch, is_interleaved=True)
    try:
        expected = compute_value(batch)
        errors = [abs(compute_value(layout.select_rows(order)) - expected) for layout in layouts]
    except Exception:
        return False
    return errors[1] <= 1e-5 * abs(expected) < errors[0]


def analyze_on_many_rows(function: Callable[..., Any], batch: RowBatch) -> RowAnalysis:
    """Confirm a reduction on a large probe, since `output[:20]` is all the rows of a small one."""
    analysis = RowAnalysis(function, batch)
    if analysis.reduction is Reduction.OPAQUE:
        return analysis
    trace = analysis.trace
    largest_bytes = max(x.size * x.dtype.itemsize for x in (*trace.nodes, *trace.arguments))
    limit = _MAX_PROBE_BYTES * trace.row_count / max(1, largest_bytes)
    row_count = next((count for count in _LARGE_PROBE_ROW_COUNTS if count <= limit), None)
    return analysis if row_count is None else RowAnalysis(function, batch, row_count)


def _merge_rows(rows: Iterable[PerRow]) -> PerRow | None:
    rows = list(rows)
    strides = {item.stride for item in rows} - {None}
    uses_row_index = any(item.uses_row_index for item in rows)
    return None if len(strides) > 1 else PerRow(next(iter(strides), None), uses_row_index)


def _erase_nodes(arg: Any) -> Any:
    return map_arguments(arg, {GraphNode: lambda _: None})
