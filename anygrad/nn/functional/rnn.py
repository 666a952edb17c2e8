"""A recurrent cell unrolled over a batch of sequences: the portable body of the `rnn` op.

Each time step costs one matmul and a few elementwise ops, forward and backward. The cell's local
gradients and the weight gradients are computed once for the whole sequence. Slicing tensors per
step would instead create a sequence-sized gradient for each slice.

Sequences are packed time-major: step `t` has `batch_sizes[t]` rows, longest sequence first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

from anygrad.backend import Array, Namespace, Shape
from anygrad.core.context import context
from anygrad.core.op import Node
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.rnn_autograd import (
    call_on_arrays,
    record_recurrence,
    set_backward_modes,
    unpack_node,
)
from anygrad.nn.functional.rnn_cells import CELLS_BY_NAME, Arrays, Cell
from anygrad.nn.utils.rnn import PackedLayout, take_rows
from anygrad.ops import zeros_like
from anygrad.ops.tensor_namespace import TensorNamespace

OPERAND_NAMES = ("x", "weight_hh", "initial_h", "initial_c", "bias", "weight_hr")
_HISTORY_NAMES = ("history_h", "history_c")


def _split_time_steps(xp: Namespace, x: Array, batch_sizes: Shape) -> Arrays:
    """Return the rows of `x` for each time step."""
    trailing_slices = [slice(0, n, 1) for n in x.shape[1:]]
    return [
        xp.get_slice(x, (slice(start, start + size, 1), *trailing_slices))
        for start, size in _compute_spans(batch_sizes)
    ]


def _slice_rows(xp: Namespace, x: Array, start: int, count: int) -> Array:
    if count == x.shape[0]:
        return x
    return xp.get_slice(x, (slice(start, start + count, 1), *(slice(0, n, 1) for n in x.shape[1:])))


def _reshape_to_matrix(xp: Namespace, x: Array) -> Array:
    return xp.reshape(x, (x.shape[0], math.prod(x.shape[1:])))


def _compute_spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _apply_affine(x: Array, weight: Array, bias: Array) -> Array:
    return x @ weight if bias is None else x @ weight + bias


def _run_recurrence(
    xp: Namespace,
    cell: type[Cell],
    batch_sizes: Shape,
    x: Array,
    weight_hh: Array,
    initial_h: Array,
    initial_c: Array = None,
    bias: Array = None,
    weight_hr: Array = None,
) -> dict[str, Array]:
    """Return the value of each state after each step, packed like the rows of `x`."""
    state, history, transposed_weight = _filter_none(initial_h, initial_c), [], weight_hh.mT
    if len(batch_sizes) > 1:  # Copy once to the contiguous layout that each step's matmul reads.
        transposed_weight = xp.reshape(
            xp.reshape(transposed_weight, (math.prod(weight_hh.shape),)), transposed_weight.shape
        )
    for size, step_input in zip(batch_sizes, _split_time_steps(xp, x, batch_sizes), strict=True):
        if size < state[0].shape[0]:
            state = [_slice_rows(xp, value, 0, size) for value in state]
        hidden = _apply_affine(state[0], transposed_weight, bias)
        output, *other_states = cell.compute_next_state(xp, step_input, hidden, state)
        state = [output if weight_hr is None else output @ weight_hr.mT, *other_states]
        history.append(state)
    histories = [xp.concat(values, axis=0) for values in zip(*history, strict=True)]
    return dict(zip(_HISTORY_NAMES, histories, strict=False))


def _backprop_through_time(
    xp: Namespace,
    cell: type[Cell],
    batch_sizes: Shape,
    x: Array,
    weight_hh: Array,
    initial_h: Array,
    history_h: Array,
    grad_history_h: Array,
    initial_c: Array = None,
    history_c: Array = None,
    grad_history_c: Array = None,
    bias: Array = None,
    weight_hr: Array = None,
) -> dict[str, Array]:
    """Return the gradient of each operand by its name, recomputing the gates from the states."""
    next_state = _filter_none(history_h, history_c)
    previous_state = [
        _get_previous_states(xp, *pair, batch_sizes)
        for pair in zip(_filter_none(initial_h, initial_c), next_state, strict=True)
    ]
    hidden = _apply_affine(previous_state[0], weight_hh.mT, bias)
    local_grads = cell.compute_local_grads(xp, x, hidden, previous_state, next_state)
    unprojected = (
        None if weight_hr is None else cell.compute_next_state(xp, x, hidden, previous_state)[0]
    )
    del hidden  # Free it early: like `local_grads`, it is as large as all the gates.
    output_grads = _filter_none(grad_history_h, grad_history_c)
    step_grads, state_grads = _run_backward_steps(
        xp, output_grads, local_grads, weight_hh, weight_hr, cell, batch_sizes
    )
    del local_grads

    x_grads, hidden_grads, h_grads = zip(*reversed(step_grads), strict=True)
    grad_hidden = _reshape_to_matrix(xp, xp.concat(hidden_grads, axis=0))
    grads = dict(zip(("initial_h", "initial_c"), state_grads, strict=False))
    grads["x"] = (
        grad_hidden if cell.sums_projections else _reshape_to_matrix(xp, xp.concat(x_grads, axis=0))
    )
    grads["weight_hh"] = grad_hidden.mT @ previous_state[0]
    if bias is not None:
        grads["bias"] = xp.sum(grad_hidden, axis=(0,), keepdims=False)
    if weight_hr is not None:
        grads["weight_hr"] = xp.concat(h_grads, axis=0).mT @ unprojected
    return grads


def _run_backward_steps(
    xp: Namespace,
    output_grads: Arrays,
    local_grads: Arrays,
    weight: Array,
    projection: Array,
    cell: type[Cell],
    batch_sizes: Shape,
) -> tuple[list[Arrays], Arrays]:
    """Return the per-step gradients of `x`, `hidden` and `h`, and the initial state's gradients.

    The steps are in reverse order.
    """
    state_grads: list[Array] = [None] * len(output_grads)
    step_grads: list[Arrays] = []
    arrays_by_step = zip(
        *(_split_time_steps(xp, array, batch_sizes) for array in (*output_grads, *local_grads)),
        strict=True,
    )
    for step_arrays in reversed(list(arrays_by_step)):
        grad_h, *other_grads = map(partial(_add_to_leading_rows, xp), step_arrays, state_grads)
        grads = [grad_h if projection is None else grad_h @ projection, *other_grads]
        grad_x, grad_hidden, direct_grads = cell.compute_step_vjp(
            xp, grads, step_arrays[len(output_grads) :]
        )
        state_grads = [
            _add_to_leading_rows(xp, _reshape_to_matrix(xp, grad_hidden) @ weight, direct_grads[0]),
            *direct_grads[1:],
        ]
        step_grads.append((grad_x, grad_hidden, grad_h))
    return step_grads, state_grads


def _get_previous_states(
    xp: Namespace, initial_state: Array, next_state: Array, batch_sizes: Shape
) -> Array:
    """Return the input state of each step, as packed rows."""
    if batch_sizes[-1] == batch_sizes[0]:
        spans = [(0, sum(batch_sizes[1:]))]
    else:
        spans = [
            (start, size)
            for (start, _), size in zip(_compute_spans(batch_sizes), batch_sizes[1:], strict=False)
        ]
    return xp.concat(
        [initial_state, *(_slice_rows(xp, next_state, *span) for span in spans if span[1])], axis=0
    )


def _add_to_leading_rows(xp: Namespace, x: Array, addend: Array) -> Array:
    """Add `addend`, which has rows only for the sequences that continue, to the top rows of `x`."""
    if addend is None:
        return x
    leading_count, trailing_count = addend.shape[0], x.shape[0] - addend.shape[0]
    if not trailing_count:
        return x + addend
    return xp.concat(
        [
            _slice_rows(xp, x, 0, leading_count) + addend,
            _slice_rows(xp, x, leading_count, trailing_count),
        ],
        axis=0,
    )


def _filter_none(*values: Array) -> list[Array]:
    return [value for value in values if value is not None]


def _compute_histories(
    cell: type[Cell], batch_sizes: Shape, operands: dict[str, Tensor]
) -> dict[str, Tensor]:
    histories = call_on_arrays(_run_recurrence, operands, cell, batch_sizes)
    constants = {"cell_name": cell.name, "batch_sizes": batch_sizes}
    outputs = [*histories.values()]
    record_recurrence(_compute_grads, operands, outputs, operands | histories, **constants)
    return histories


def _compute_grads(
    node: Node, grads: dict[int, Tensor], edge_indices: list[int]
) -> Sequence[Tensor]:
    saved, tensors, names = unpack_node(node, edge_indices)
    cell, batch_sizes = CELLS_BY_NAME[saved["cell_name"]], saved["batch_sizes"]
    for index, name in enumerate(name for name in _HISTORY_NAMES if name in tensors):
        tensors[f"grad_{name}"] = grads[index] if index in grads else zeros_like(tensors[name])
    if not context.grad_enabled:
        results = call_on_arrays(_backprop_through_time, tensors, cell, batch_sizes)
        return [results[name] for name in names]
    with set_backward_modes(grad_enabled=True):
        # Higher-order gradients also flow through the histories, so recompute them on the tape.
        operands = {name: x for name, x in tensors.items() if name in OPERAND_NAMES}
        tensors |= _compute_histories(cell, batch_sizes, operands)
        xp = TensorNamespace(node.backend)
        results = _backprop_through_time(xp, cell, batch_sizes, **tensors)
    return [results[name] for name in names]


def unroll_cell(
    cell: type[Cell], batch_sizes: Shape, is_reversed: bool, operands: dict[str, Tensor]
) -> list[Tensor]:
    """Return the output rows and the final states, for `operands` named as in `OPERAND_NAMES`."""
    if is_reversed:
        operands = operands | {"x": _reverse_sequences(operands["x"], batch_sizes)}
    histories = [*_compute_histories(cell, batch_sizes, operands).values()]
    return [
        _reverse_sequences(histories[0], batch_sizes) if is_reversed else histories[0],
        *(_select_last_rows(history, batch_sizes) for history in histories),
    ]


def _reverse_sequences(rows: Tensor, batch_sizes: Shape) -> Tensor:
    if batch_sizes[0] == batch_sizes[-1]:
        return rows.unflatten(0, (len(batch_sizes), batch_sizes[0])).flip(0).flatten(0, 1)
    return take_rows(rows, PackedLayout(batch_sizes).get_reversed_row_indices())


def _select_last_rows(rows: Tensor, batch_sizes: Shape) -> Tensor:
    if batch_sizes[0] == batch_sizes[-1]:
        return rows[len(rows) - batch_sizes[0] :]
    return take_rows(rows, PackedLayout(batch_sizes).get_last_row_indices())
