"""Evaluates the portable definition of a recurrent cell on the scalars of one hidden unit.

The cell receives arrays of expressions with one row and a hidden size of 1. Its slices and
concatenations then only select expressions, and its arithmetic builds the kernel's code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import DType, Shape
from anygrad.backend.array_operators import OperatorMixin
from anygrad.backend.namespace import SliceKey
from anygrad.compiler.ir.expr import Expr, apply_op, cast_expr
from anygrad.nn.functional.rnn_cells import Cell


class _ExprNamespace:
    """The array API functions that cells use. Any other name is an elementwise op."""

    def __getattr__(self, op: str) -> Callable[..., _ExprArray]:
        return partial(_map_elements, partial(apply_op, op))

    def arange(self, stop: int) -> _ExprArray:
        return _ExprArray(np.arange(stop).astype(object))

    def astype(self, x: _ExprArray, dtype: DType) -> _ExprArray:
        return _map_elements(partial(cast_expr, dtype=dtype), x)

    def concat(self, arrays: Sequence[_ExprArray], axis: int) -> _ExprArray:
        return _ExprArray(np.concatenate([x.elements for x in arrays], axis))

    def equal(self, indices: _ExprArray, index: int) -> _ExprArray:
        """Compare the integers from `arange`."""
        return _ExprArray(indices.elements == index)

    def get_slice(self, x: _ExprArray, key: SliceKey) -> _ExprArray:
        return _ExprArray(x.elements[key])

    def reshape(self, x: _ExprArray, shape: Shape) -> _ExprArray:
        return _ExprArray(x.elements.reshape(shape))

    def where(self, condition: _ExprArray, a: _ExprArray, b: _ExprArray) -> _ExprArray:
        """Select by a `condition` from `equal`, which is known before the kernel runs."""
        return _ExprArray(np.where(condition.elements, a.elements, b.elements))


class _ExprArray(OperatorMixin):
    xp: Any = _ExprNamespace()

    def __init__(self, elements: NDArray[Any]) -> None:
        self.elements, self.shape = elements, elements.shape

    @property
    def dtype(self) -> DType:
        return _flatten_arrays([self])[0].dtype


def _map_elements(function: Callable[..., Expr], *operands: _ExprArray | float) -> _ExprArray:
    arrays = np.broadcast(*(x.elements if isinstance(x, _ExprArray) else x for x in operands))
    return _make_array([function(*elements) for elements in arrays], arrays.shape)


def _make_array(exprs: Sequence[Expr], shape: Shape = (1, -1)) -> _ExprArray:
    return _ExprArray(np.fromiter(exprs, object).reshape(shape))


def _flatten_arrays(arrays: Sequence[_ExprArray]) -> list[Expr]:
    return [expr for x in arrays for expr in x.elements.flat]


def trace_forward_step(
    cell: type[Cell], x: Sequence[Expr], hidden: Sequence[Expr], state: Sequence[Expr]
) -> tuple[list[Expr], list[Expr]]:
    """Return the next state and the local gradients. `x` and `hidden` have one entry per gate."""
    arguments = (
        _ExprArray.xp,
        _make_array(x),
        _make_array(hidden),
        [_make_array([s]) for s in state],
    )
    next_state = cell.compute_next_state(*arguments)
    local_grads = cell.compute_local_grads(*arguments, next_state)
    return _flatten_arrays(next_state), _flatten_arrays(local_grads)


def trace_backward_step(
    cell: type[Cell], grads: Sequence[Expr], local_grads: Sequence[Expr]
) -> tuple[list[Expr], list[Expr], list[Expr | None]]:
    """Return the results of `cell.compute_step_vjp`, with one expression per gate or state."""
    remaining = iter(local_grads)
    local_grad_arrays = [
        _make_array([next(remaining) for _ in range(count)], (1, count, 1) if count > 1 else (1, 1))
        for count in cell.local_grad_gate_counts
    ]
    grad_x, grad_hidden, state_grads = cell.compute_step_vjp(
        _ExprArray.xp, [_make_array([grad]) for grad in grads], local_grad_arrays
    )
    return (
        _flatten_arrays([grad_x]),
        _flatten_arrays([grad_hidden]),
        [None if grad is None else grad.elements.item() for grad in state_grads],
    )
