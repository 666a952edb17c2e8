"""Evaluates a function of sums over rows in chunks, so that it needs no more than one in memory.

The traced graph is partitioned at its sums. The subgraph before them runs on each chunk, and the
subgraph after them runs once, on the totals.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Bounds, dtypes, resolve_backend
from anygrad.compiler.ir.graph import GraphNode
from anygrad.core.pytree import map_arguments
from anygrad.core.storage import Storage
from anygrad.core.tensor import wrap_storage
from anygrad.ops import as_tensor
from anygrad.training.row_analysis import (
    Aggregate,
    PerRow,
    Reduction,
    RowAnalysis,
    evaluate_node,
)
from anygrad.training.row_batches import RowBatch


class Slot(NamedTuple):
    """The result of an earlier `Instruction`."""

    instruction_index: int


class Instruction(NamedTuple):
    """An array call. The ops `"total"` and `"average"` read the next of the totals instead."""

    op: str
    args: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class RowSums:
    """The sums over a chunk of rows, and the instructions that compute the result from them."""

    instructions: list[Instruction]
    totals: list[NDArray[np.float64]]
    total_weight: float


def can_compute_row_sums(analysis: RowAnalysis) -> bool:
    if analysis.reduction not in (Reduction.SUM, Reduction.FUNCTION_OF_SUMS):
        return False
    return not any(node.op in ("scalar", "uniform") for node in analysis.trace.nodes)


def compute_row_sums(analysis: RowAnalysis, batch: RowBatch) -> RowSums:
    """Run the per-row part of the graph on `batch`. A row's weight multiplies its terms."""
    trace, dependencies = analysis.trace, analysis.dependencies
    arguments = zip(trace.arguments, batch.tensors, strict=True)
    arrays = trace.arrays | {node: tensor.array for node, tensor in arguments}
    total_weight = float(batch.row_count if batch.weights is None else batch.weights.sum())
    instructions: list[Instruction] = []
    totals: list[NDArray[np.float64]] = []
    slots: dict[GraphNode, Slot] = {}

    def emit_instruction(instruction: Instruction, total: Any = None) -> Slot:
        instructions.append(instruction)
        if total is not None:
            totals.append(np.asarray(total, np.float64))
        return Slot(len(instructions) - 1)

    def convert_operand(arg: Any, other: Any) -> Any:
        if type(arg) is tuple:
            return tuple(map(convert_operand, arg, other))
        if type(arg) is GraphNode and arg not in slots:
            constant = _wrap_array(arg, arrays[arg]).double().numpy() * total_weight
            slots[arg] = emit_instruction(
                Instruction("average", (arg.dtype is dtypes.bool,)), constant
            )
        if analysis.is_row_count_multiple(arg, other):
            return emit_instruction(Instruction("total"), arg / trace.row_count * total_weight)
        return slots[arg] if type(arg) is GraphNode else arg

    def resize_literal(arg: Any, other: Any) -> Any:
        if type(arg) is slice:
            return slice(arg.start, resize_literal(arg.stop, other.stop), arg.step)
        if type(arg) in (tuple, Bounds):
            return getattr(arg, "_make", tuple)(map(resize_literal, arg, other))
        is_size = analysis.is_row_count_multiple(arg, other)
        return arg * batch.row_count // trace.row_count if is_size else arg

    for node, other in analysis.counterparts.items():
        if not isinstance(dependencies[node], Aggregate):
            if node not in arrays:
                args = resize_literal(node.args, other.args)
                arrays[node] = evaluate_node(node, arrays, args, node.options)
        elif node.op == "sum" and isinstance(rows := dependencies[node.args[0]], PerRow):
            axis = analysis.get_row_axis(node.args[0])
            total = _sum_rows(node, arrays[node.args[0]], axis, rows.stride or 1, batch.weights)
            slots[node] = emit_instruction(Instruction("total"), total)
        elif node.op == "astype":
            slots[node] = emit_instruction(
                Instruction("astype", (slots[node.args[0]], node.dtype.name))
            )
        else:
            args = convert_operand(node.args, other.args)
            slots[node] = emit_instruction(Instruction(node.op, args, tuple(node.options.items())))
    return RowSums(instructions, totals, total_weight)


def evaluate_row_sums(chunks: Sequence[RowSums]) -> float:
    """Return the function's value on the rows of all `chunks`, computed in float64."""
    backend, merged = resolve_backend("cpu"), merge_row_sums(chunks)
    totals = iter(merged.totals)
    results: list[NDArray[Any]] = []

    def resolve_argument(arg: Any) -> Any:
        return map_arguments(arg, {Slot: lambda slot: results[slot.instruction_index]})

    for op, args, options in merged.instructions:
        if op == "total":
            result = next(totals)
        elif op == "average":
            result = (next(totals) / merged.total_weight).astype(bool if args[0] else np.float64)
        elif op == "astype":
            result = resolve_argument(args[0]).astype(bool if args[1] == "bool" else np.float64)
        else:
            result = backend.call(getattr(backend.xp, op), *resolve_argument(args), **dict(options))
        results.append(np.asarray(result))
    return float(results[-1].mean())


def merge_row_sums(chunks: Sequence[RowSums]) -> RowSums:
    layouts = [(chunk.instructions, [x.shape for x in chunk.totals]) for chunk in chunks]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError("the function's traced graph differs between batches")
    totals = [np.sum(parts, axis=0) for parts in zip(*(x.totals for x in chunks), strict=True)]
    return RowSums(chunks[0].instructions, totals, sum(chunk.total_weight for chunk in chunks))


def _sum_rows(
    node: GraphNode, terms: Array, axis: int, stride: int, weights: NDArray[np.float64] | None
) -> NDArray[np.float64]:
    tensor = _wrap_array(node, terms).double()
    if weights is not None:
        element_weights = weights[np.arange(tensor.shape[axis]) // stride % len(weights)]
        shape = (-1, *[1] * (tensor.ndim - axis - 1))
        tensor = tensor * as_tensor(element_weights.reshape(shape), device=tensor.backend)
    return tensor.sum(node.options["axis"]).reshape(node.shape).numpy()


def _wrap_array(node: GraphNode, array: Array) -> Any:
    assert node.backend is not None
    return wrap_storage(Storage(node.backend.xp.asarray(array), node.backend))
