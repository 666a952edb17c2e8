"""The time loops of a recurrent layer, forward and backward.

Sequences are independent, so a range of tasks takes its own batch rows through all time steps with
no synchronization. Each batch row has a scratch row in the workspace that holds its running state,
which a step updates in place only if the sequence is long enough to take part in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from anygrad.backend.extern_rnn import RnnOptions, get_rnn_signature
from anygrad.compiler.ir.expr import Expr, make_constant
from anygrad.nn.functional.rnn_cells import CELLS_BY_NAME
from anygrad_numpy.codegen.ir_builder import IRValue
from anygrad_numpy.codegen.kernel_builder import KernelBuilder
from anygrad_numpy.kernels.index import Index, emit_range
from anygrad_numpy.kernels.rnn_cells import trace_backward_step, trace_forward_step
from anygrad_numpy.kernels.rnn_elementwise import emit_row_map
from anygrad_numpy.kernels.rnn_matmul import Matrix, VectorFormat, emit_packed_matmul

_CELL_UNROLL_FACTOR = 4


class LoopArguments(NamedTuple):
    """The run-time arguments of a time loop: integers in a plan, and `Index` values in a kernel."""

    task_count: Any
    batch_size: Any
    step_count: Any
    is_descending: Any  # 1 if the loop starts at the last time step, else 0.
    hidden_size: Any
    output_size: Any
    # The workspace holds the packed `weight_hh` at offset 0. Offsets and strides count elements.
    weight_hr_offset: Any
    scratch_offset: Any
    scratch_stride: Any
    padded_hidden_size: Any


SCRATCH_STATE_COUNT = 3  # A scratch row holds `h`, `c` and the unprojected `h`, and then the gates.


def emit_loop_kernel(
    kernel: KernelBuilder,
    pointers: Sequence[IRValue],
    arguments: Sequence[Index],
    op_name: str,
    options: RnnOptions,
    vector_format: VectorFormat,
) -> None:
    operand_names, result_names = get_rnn_signature(op_name, options)
    named_pointers = dict(zip((*operand_names, *result_names, "workspace"), pointers, strict=True))
    emitter = _LoopEmitter(
        kernel, named_pointers, LoopArguments(*arguments), options, vector_format
    )
    if op_name == "rnn":
        emitter.emit_time_loop("initial", emitter.emit_forward_step, "final")
    else:
        emitter.emit_time_loop("grad_final", emitter.emit_backward_step, "grad_initial")


class _LoopEmitter:
    def __init__(
        self,
        kernel: KernelBuilder,
        pointers: dict[str, IRValue],
        arguments: LoopArguments,
        options: RnnOptions,
        vector_format: VectorFormat,
    ) -> None:
        self.kernel, self.pointers, self.arguments = kernel, pointers, arguments
        self.options, self.vector_format = options, vector_format
        self.cell, self.element_type = CELLS_BY_NAME[options.cell_name], vector_format.element_type
        self._emit_map = partial(emit_row_map, kernel, vector_format)
        self.hidden_size: Index = arguments.hidden_size
        self.output_size: Index = arguments.output_size
        self.gate_size = self.hidden_size * self.cell.gate_count
        self.batch_start, self.batch_stop = (
            Index(kernel, task) * arguments.batch_size // arguments.task_count
            for task in (kernel.begin, kernel.end)
        )
        workspace = Matrix(
            pointers["workspace"], self.element_type, arguments.scratch_stride, is_cached=True
        )
        self.packed_weight_hh = workspace.pointer
        self.packed_weight_hr = workspace.slice_from(0, arguments.weight_hr_offset).pointer
        scratch = workspace.slice_from(self.batch_start, arguments.scratch_offset)
        self.h, c, unprojected, self.hidden = (
            scratch.slice_from(0, arguments.padded_hidden_size * i)
            for i in range(SCRATCH_STATE_COUNT + 1)
        )
        # The state that the cell computes, or its gradient.
        self.cell_state = [unprojected if options.has_projection else self.h]
        self.running_states = {"h": (self.h, self.output_size)}
        if "initial_c" in pointers or "grad_initial_c" in pointers:
            self.cell_state.append(c)
            self.running_states["c"] = c, self.hidden_size

    def emit_time_loop(
        self, source_prefix: str, emit_step: Callable[[Index, Index, Index], None], prefix: str
    ) -> None:
        """Call `emit_step(counter, first_row, row_count)` for each step, between two state copies.

        The states are read from the operands `{source_prefix}_h` and `_c`, and written to the
        results `{prefix}_h` and `_c`.
        """
        kernel, arguments = self.kernel, self.arguments
        batch_size = self.batch_stop - self.batch_start

        def emit_iteration(counter: Index) -> None:
            reversed_counter = arguments.step_count - 1 - counter
            step = kernel.emit_select(
                arguments.is_descending > 0, reversed_counter.value, counter.value
            )
            start, stop = (self._get_step_offset(Index(kernel, step) + i) for i in range(2))
            row_count = (stop - start).minimum(self.batch_stop) - self.batch_start
            with kernel.emit_if(row_count > 0):
                emit_step(counter, start + self.batch_start, row_count)

        for name, (state, width) in self.running_states.items():
            source = self._get_rows(f"{source_prefix}_{name}", self.batch_start, width)
            self._emit_copy(batch_size, width, source, state)
        emit_range(kernel, 0, arguments.step_count, 1, emit_iteration)
        for name, (state, width) in self.running_states.items():
            destination = self._get_rows(f"{prefix}_{name}", self.batch_start, width)
            self._emit_copy(batch_size, width, state, destination)

    def emit_forward_step(self, counter: Index, first_row: Index, row_count: Index) -> None:
        options, gate_count = self.options, self.cell.gate_count
        emit_matmul = partial(emit_packed_matmul, self.kernel, self.vector_format, step=counter)
        if options.saves_for_backward:
            previous_h = self._get_rows("previous_h", first_row, self.output_size)
            self._emit_copy(row_count, self.output_size, self.h, previous_h)
        sizes = row_count, self.output_size, self.gate_size
        emit_matmul(self.h, self.packed_weight_hh, self.hidden, sizes)

        def compute_step(
            x: list[Expr], hidden: list[Expr], bias: list[Expr], state: list[Expr]
        ) -> list[Expr]:
            hidden = [a + b for a, b in zip(hidden, bias, strict=True)] if bias else hidden
            next_state, local_grads = trace_forward_step(self.cell, x, hidden, state)
            return [*next_state, next_state[0], *local_grads]

        output = self._get_rows("output", first_row, self.output_size)
        destinations = [*self.cell_state]
        if not options.has_projection:
            destinations.append(output)
        elif options.saves_for_backward:
            destinations.append(self._get_rows("unprojected", first_row, self.hidden_size))
        if options.saves_for_backward:
            destinations += self._get_local_grads(first_row)
        bias = []
        if options.has_bias:
            bias_rows = Matrix(
                self.pointers["bias"], self.element_type, self.hidden_size * 0, is_cached=True
            )
            bias = self._split_gates(bias_rows, gate_count)
        sources = [
            self._get_gates("x", first_row, gate_count),
            self._split_gates(self.hidden, gate_count),
            bias,
            [state for state, _ in self.running_states.values()],
        ]
        shape = row_count, self.hidden_size
        self._emit_map(shape, compute_step, sources, destinations, _CELL_UNROLL_FACTOR)
        if options.has_projection:
            sizes = row_count, self.hidden_size, self.output_size
            emit_matmul(self.cell_state[0], self.packed_weight_hr, self.h, sizes)
            self._emit_copy(row_count, self.output_size, self.h, output)

    def emit_backward_step(self, counter: Index, first_row: Index, row_count: Index) -> None:
        """Emit one step. The running states hold the gradients of the step's next state."""
        gate_count = self.cell.gate_count
        emit_matmul = partial(emit_packed_matmul, self.kernel, self.vector_format, step=counter)
        grad_output = [self._get_rows("grad_output", first_row, self.output_size)]
        if self.options.has_projection:
            grad_h = self._get_rows("grad_h", first_row, self.output_size)
            sources = [[self.h], grad_output]
            self._emit_map((row_count, self.output_size), _add_to_first, sources, [grad_h])
            sizes = row_count, self.output_size, self.hidden_size
            emit_matmul(grad_h, self.packed_weight_hr, self.cell_state[0], sizes)
            grad_output = []

        def compute_step(
            state_grads: list[Expr], output_grads: list[Expr], local_grads: list[Expr]
        ) -> list[Expr]:
            grads = _add_to_first(state_grads, output_grads)
            grad_x, grad_hidden, direct_grads = trace_backward_step(self.cell, grads, local_grads)
            zero = make_constant(0, grads[0].dtype)
            return [*(zero if x is None else x for x in direct_grads), *grad_hidden, *grad_x]

        sources = [self.cell_state, grad_output, self._get_local_grads(first_row)]
        grad_hidden = self._get_gates("grad_hidden", first_row, gate_count)
        destinations = [*(state for state, _ in self.running_states.values()), *grad_hidden]
        if "grad_x" in self.pointers:
            destinations += self._get_gates("grad_x", first_row, gate_count)
        shape = row_count, self.hidden_size
        self._emit_map(shape, compute_step, sources, destinations, _CELL_UNROLL_FACTOR)
        sizes = row_count, self.gate_size, self.output_size
        emit_matmul(grad_hidden[0], self.packed_weight_hh, self.h, sizes, accumulates=True)

    def _get_step_offset(self, step: Index) -> Index:
        if not self.options.is_packed:
            return step * self.arguments.batch_size
        offset = self.kernel.emit_load(self.pointers["step_offsets"], "i64", step.value)
        return Index(self.kernel, offset)

    def _get_rows(self, name: str, first_row: Index, width: Index) -> Matrix:
        return Matrix(self.pointers[name], self.element_type, width).slice_from(first_row)

    def _split_gates(self, rows: Matrix, gate_count: int) -> list[Matrix]:
        return [rows.slice_from(0, self.hidden_size * gate) for gate in range(gate_count)]

    def _get_gates(self, name: str, first_row: Index, gate_count: int) -> list[Matrix]:
        rows = self._get_rows(name, first_row, self.hidden_size * gate_count)
        return self._split_gates(rows, gate_count)

    def _get_local_grads(self, first_row: Index) -> list[Matrix]:
        return self._get_gates("local_grads", first_row, sum(self.cell.local_grad_gate_counts))

    def _emit_copy(self, row_count: Index, width: Index, source: Matrix, out: Matrix) -> None:
        self._emit_map((row_count, width), lambda values: values, [[source]], [out])


def _add_to_first(values: Sequence[Expr], addends: Sequence[Expr]) -> list[Expr]:
    return [sum(addends, values[0]), *values[1:]]
