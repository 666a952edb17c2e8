"""The time step of each recurrent cell, and its gradient.

The unrolled loop calls these functions on arrays, and a backend's kernel is generated from them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar, TypeAlias

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.namespace import SliceKey
from anygrad.nn.functional.activations import compute_sigmoid

Arrays: TypeAlias = Sequence[Array]


class Cell:
    """One time step on arrays. `x` and `hidden` are the input and hidden gate projections."""

    name: ClassVar[str]
    gate_count: ClassVar[int]
    # The gate count of each result of `compute_local_grads`. A count of 1 means no gate axis.
    local_grad_gate_counts: ClassVar[Shape]
    sums_projections: ClassVar[bool] = True  # Whether the gates depend on `x + hidden` alone.

    @staticmethod
    def compute_next_state(xp: Namespace, x: Array, hidden: Array, state: Arrays) -> Arrays:
        """Return the state after this step."""
        raise NotImplementedError

    @staticmethod
    def compute_local_grads(
        xp: Namespace, x: Array, hidden: Array, previous_state: Arrays, next_state: Arrays
    ) -> Arrays:
        """Return the derivatives that `compute_step_vjp` needs, for all steps at once."""
        raise NotImplementedError

    @staticmethod
    def compute_step_vjp(
        xp: Namespace, grads: Arrays, local_grads: Arrays
    ) -> tuple[Array, Array, Arrays]:
        """Return the gradients of `x`, `hidden` and each state; None for one not read directly."""
        raise NotImplementedError


class TanhCell(Cell):
    name = "tanh"
    gate_count = 1
    local_grad_gate_counts = (1,)

    @staticmethod
    def compute_next_state(xp: Namespace, x: Array, hidden: Array, state: Arrays) -> Arrays:
        return [xp.tanh(x + hidden)]

    @staticmethod
    def compute_local_grads(
        xp: Namespace, x: Array, hidden: Array, previous_state: Arrays, next_state: Arrays
    ) -> Arrays:
        return [1.0 - next_state[0] * next_state[0]]

    @staticmethod
    def compute_step_vjp(
        xp: Namespace, grads: Arrays, local_grads: Arrays
    ) -> tuple[Array, Array, Arrays]:
        grad = grads[0] * local_grads[0]
        return grad, grad, [None]


class ReluCell(TanhCell):
    name = "relu"

    @staticmethod
    def compute_next_state(xp: Namespace, x: Array, hidden: Array, state: Arrays) -> Arrays:
        return [xp.maximum(x + hidden, 0.0)]

    @staticmethod
    def compute_local_grads(
        xp: Namespace, x: Array, hidden: Array, previous_state: Arrays, next_state: Arrays
    ) -> Arrays:
        return [xp.astype(~(next_state[0] <= 0.0), x.dtype)]


class GruCell(Cell):
    name = "gru"
    gate_count = 3
    local_grad_gate_counts = (3, 1, 1)
    sums_projections = False

    @staticmethod
    def _compute_gates(xp: Namespace, x: Array, hidden: Array) -> Arrays:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = _split_columns(xp, x, 3), _split_columns(xp, hidden, 3)
        reset = compute_sigmoid(xp, x_r + h_r)
        return reset, compute_sigmoid(xp, x_z + h_z), xp.tanh(x_n + reset * h_n), h_n

    @staticmethod
    def compute_next_state(xp: Namespace, x: Array, hidden: Array, state: Arrays) -> Arrays:
        _, update, new, _ = GruCell._compute_gates(xp, x, hidden)
        return [new + update * (state[0] - new)]

    @staticmethod
    def compute_local_grads(
        xp: Namespace, x: Array, hidden: Array, previous_state: Arrays, next_state: Arrays
    ) -> Arrays:
        reset, update, new, h_n = GruCell._compute_gates(xp, x, hidden)
        dh_dnew = (1.0 - update) * (1.0 - new * new)
        reset_and_update_grads = (
            dh_dnew * h_n * reset * (1.0 - reset),
            (previous_state[0] - new) * update * (1.0 - update),
        )
        return _stack_gates(xp, [*reset_and_update_grads, dh_dnew]), reset, update

    @staticmethod
    def compute_step_vjp(
        xp: Namespace, grads: Arrays, local_grads: Arrays
    ) -> tuple[Array, Array, Arrays]:
        dh_dx, reset, update = local_grads
        grad_x = _insert_gate_axis(xp, grads[0]) * dh_dx
        is_new_gate = xp.reshape(xp.arange(3), (3, 1)) == 2
        grad_hidden = xp.where(is_new_gate, grad_x * _insert_gate_axis(xp, reset), grad_x)
        return grad_x, grad_hidden, [grads[0] * update]


class LstmCell(Cell):
    name = "lstm"
    gate_count = 4
    local_grad_gate_counts = (4, 1, 1)

    @staticmethod
    def _compute_gates(xp: Namespace, x: Array, hidden: Array) -> Arrays:
        preactivation = x + hidden
        # One sigmoid over all four gates is faster than three separate calls.
        i, f, _, o = _split_columns(xp, compute_sigmoid(xp, preactivation), 4)
        return (
            i,
            f,
            xp.tanh(xp.get_slice(preactivation, _get_column_slices(preactivation.shape, 4)[2])),
            o,
        )

    @staticmethod
    def compute_next_state(xp: Namespace, x: Array, hidden: Array, state: Arrays) -> Arrays:
        i, f, g, o = LstmCell._compute_gates(xp, x, hidden)
        c = f * state[1] + i * g
        return [o * xp.tanh(c), c]

    @staticmethod
    def compute_local_grads(
        xp: Namespace, x: Array, hidden: Array, previous_state: Arrays, next_state: Arrays
    ) -> Arrays:
        i, f, g, o = LstmCell._compute_gates(xp, x, hidden)
        previous_c, tanh_c = previous_state[1], xp.tanh(next_state[1])
        dc_dgates = g * i * (1.0 - i), previous_c * f * (1.0 - f), i * (1.0 - g * g)
        return (
            _stack_gates(xp, [*dc_dgates, tanh_c * o * (1.0 - o)]),
            o * (1.0 - tanh_c * tanh_c),
            f,
        )

    @staticmethod
    def compute_step_vjp(
        xp: Namespace, grads: Arrays, local_grads: Arrays
    ) -> tuple[Array, Array, Arrays]:
        (grad_h, grad_c), (gate_derivatives, dh_dc, forget) = grads, local_grads
        grad_c = grad_c + grad_h * dh_dc
        # A select compiles to one loop; a concatenation of the four gates does not.
        is_output_gate = xp.reshape(xp.arange(4), (4, 1)) == 3
        selected_grad = xp.where(
            is_output_gate, _insert_gate_axis(xp, grad_h), _insert_gate_axis(xp, grad_c)
        )
        grad = selected_grad * gate_derivatives
        return grad, grad, [None, grad_c * forget]


CELLS_BY_NAME: dict[str, type[Cell]] = {
    cell.name: cell for cell in (TanhCell, ReluCell, GruCell, LstmCell)
}


def _split_columns(xp: Namespace, x: Array, count: int) -> Arrays:
    return [xp.get_slice(x, key) for key in _get_column_slices(x.shape, count)]


@lru_cache(maxsize=64)
def _get_column_slices(shape: Shape, count: int) -> list[SliceKey]:
    rows, width = slice(0, shape[0], 1), shape[1] // count
    return [(rows, slice(i * width, (i + 1) * width, 1)) for i in range(count)]


def _insert_gate_axis(xp: Namespace, x: Array) -> Array:
    return xp.reshape(x, (x.shape[0], 1, x.shape[1]))


def _stack_gates(xp: Namespace, gates: Arrays) -> Array:
    return xp.concat([_insert_gate_axis(xp, gate) for gate in gates], axis=1)
