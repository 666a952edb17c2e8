"""One direction of a recurrent layer as an extern call, which runs all time steps.

The input projection and the weight gradients are ordinary matmuls over all rows, outside the call.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anygrad.backend import Array, Namespace, Shape, dtypes
from anygrad.backend.extern import ExternOp
from anygrad.backend.extern_rnn import RnnOptions, get_rnn_signature
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.op import Node, make_device_mismatch_error
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.rnn import OPERAND_NAMES, unroll_cell
from anygrad.nn.functional.rnn_autograd import (
    call_on_arrays,
    get_namespace,
    record_recurrence,
    set_backward_modes,
    unpack_node,
)
from anygrad.nn.functional.rnn_cells import CELLS_BY_NAME, Cell
from anygrad.ops import tensor
from anygrad.ops.autograd import grad
from anygrad.ops.blas import linear

_OUTPUT_NAMES = ("output", "final_h", "final_c")


def run_recurrent_layer(
    cell: type[Cell],
    batch_sizes: Shape,
    is_reversed: bool,
    input: Tensor,
    state: Sequence[Tensor],
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_hr: Tensor | None = None,
) -> list[Tensor]:
    """Return the output, packed like the rows of `input`, and then each final state."""
    options = RnnOptions(
        cell.name,
        is_reversed,
        has_bias=bias_hh is not None,
        has_projection=weight_hr is not None,
        is_packed=batch_sizes[0] != batch_sizes[-1],
        saves_for_backward=context.grad_enabled,
    )
    shapes = _compute_shapes(cell, len(input), state)
    op = _make_op("rnn", options, shapes)
    is_supported = _supports_op(op, weight_hh)
    if cell.sums_projections and bias_ih is not None and bias_hh is not None:
        # A kernel adds the sum in registers. The unrolled loop adds it once, outside the steps.
        bias = bias_ih + bias_hh
        bias_ih, bias_hh = (None, bias) if is_supported else (bias, None)
    initial_c = state[1] if len(state) > 1 else None
    values = linear(input, weight_ih, bias_ih), weight_hh, state[0], initial_c, bias_hh, weight_hr
    operands = {name: x for name, x in zip(OPERAND_NAMES, values, strict=True) if x is not None}
    _check_operands(operands, shapes)
    # Under autocast, the recurrence still runs in the dtype of its weights.
    dtype = weight_hh.dtype
    if not is_supported or any(
        not (x.dtype is dtype or x.dtype.is_half) for x in operands.values()
    ):
        return unroll_cell(cell, batch_sizes, is_reversed, operands)

    can_recompute_x = operands["x"].dtype is dtype
    operands = {name: x.to(dtype) for name, x in operands.items()}
    if options.is_packed:
        offsets = list(itertools.accumulate(batch_sizes, initial=0))
        operands["step_offsets"] = tensor(offsets, dtype=dtypes.int64, device=weight_hh.backend)
    results = _run_op(op, options, operands)
    outputs = [results.pop(name) for name in _OUTPUT_NAMES if name in results]
    # An unpacked batch saves no constant whose size grows with the step count.
    constants = {"options": options, "batch_sizes": batch_sizes if options.is_packed else None}
    saved_tensors = operands | results
    if can_recompute_x:  # Only the portable body reads `x`, which is as large as all the gates.
        del saved_tensors["x"]
        saved_tensors |= {"input": input, "weight_ih": weight_ih}
        saved_tensors |= {} if bias_ih is None else {"bias_ih": bias_ih}
    record_recurrence(_compute_grads, operands, outputs, saved_tensors, **constants)
    return outputs


def _check_operands(operands: dict[str, Tensor], shapes: dict[str, Shape]) -> None:
    backend = operands["weight_hh"].backend
    for name, x in operands.items():
        if x.backend is not backend:
            raise make_device_mismatch_error("rnn", backend, x.backend)
        if x._shape != shapes[name]:
            description = "input @ weight_ih.T" if name == "x" else name
            raise ShapeError(
                f"a recurrent layer requires {description} to have shape {shapes[name]}, got "
                f"{x._shape}; a parameter may have been replaced by one of another shape"
            )


def _compute_shapes(cell: type[Cell], row_count: int, state: Sequence[Tensor]) -> dict[str, Shape]:
    """Return the shape of each operand and result that `backend/extern_rnn.py` names."""
    (batch_size, output_size), hidden_size = state[0]._shape, state[-1]._shape[1]
    gate_size = cell.gate_count * hidden_size
    shapes: dict[str, Shape] = {
        "weight_hh": (gate_size, output_size),
        "weight_hr": (output_size, hidden_size),
        "bias": (gate_size,),
        "local_grads": (row_count, sum(cell.local_grad_gate_counts) * hidden_size),
        "unprojected": (row_count, hidden_size),
    }
    for names, shape in (
        (("x", "grad_x", "grad_hidden"), (row_count, gate_size)),
        (("output", "previous_h", "grad_h"), (row_count, output_size)),
        (("initial_h", "final_h", "grad_initial_h"), (batch_size, output_size)),
        (("initial_c", "final_c", "grad_initial_c"), (batch_size, hidden_size)),
    ):
        shapes |= dict.fromkeys(names, shape)
    return shapes


def _make_op(op_name: str, options: RnnOptions, shapes: dict[str, Shape]) -> ExternOp:
    _, result_names = get_rnn_signature(op_name, options)
    return ExternOp(op_name, options, tuple([shapes[name] for name in result_names]))


def _supports_op(op: ExternOp, weight_hh: Tensor) -> bool:
    backend = weight_hh.backend
    return bool(backend.call(get_namespace(backend).supports_extern, op, weight_hh._read_array()))


def _run_op(op: ExternOp, options: RnnOptions, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    operand_names, result_names = get_rnn_signature(op.name, options)

    def call_extern(xp: Namespace, **arrays: Array) -> dict[str, Array]:
        return dict(zip(result_names, xp.extern(op, *arrays.values()), strict=True))

    return call_on_arrays(call_extern, {name: tensors[name] for name in operand_names})


def _compute_grads(
    node: Node, grads: dict[int, Tensor], edge_indices: list[int]
) -> Sequence[Tensor]:
    saved, tensors, names = unpack_node(node, edge_indices)
    options, local_grads = saved["options"], tensors["local_grads"]
    row_count, create_graph = len(local_grads), context.grad_enabled
    cell = CELLS_BY_NAME[options.cell_name]
    state = [tensors[name] for name in ("initial_h", "initial_c") if name in tensors]
    shapes = _compute_shapes(cell, row_count, state)
    op = _make_op("rnn_backward", options, shapes)
    if not create_graph and _supports_op(op, tensors["weight_hh"]):
        for index, name in enumerate(_OUTPUT_NAMES[: 1 + len(state)]):
            tensors[f"grad_{name}"] = (
                grads[index] if index in grads else local_grads.new_zeros(shapes[name])
            )
        tensors |= _run_op(op, options, tensors)
        with set_backward_modes(grad_enabled=False):
            return [_compute_input_grad(name, tensors) for name in names]
    # Higher-order gradients and `vmap` differentiate the portable body.
    batch_sizes = saved["batch_sizes"] or (len(state[0]),) * (row_count // len(state[0]))
    with set_backward_modes(grad_enabled=True):
        if "x" not in tensors:
            tensors["x"] = linear(tensors["input"], tensors["weight_ih"], tensors.get("bias_ih"))
        # One view per operand keeps the gradients separate if operands are the same tensor.
        views = {name: y.view_as(y) for name, y in tensors.items() if name in OPERAND_NAMES}
        outputs = unroll_cell(cell, batch_sizes, options.is_reversed, views)
    return grad(
        [outputs[index] for index in grads],
        [views[name] for name in names],
        list(grads.values()),
        create_graph=create_graph,
    )


def _compute_input_grad(name: str, tensors: dict[str, Tensor]) -> Tensor:
    """Return the gradient of the operand `name` from the results of both extern calls."""
    grad_hidden = tensors["grad_hidden"]
    if name == "weight_hh":
        return grad_hidden.mT @ tensors["previous_h"]
    if name == "weight_hr":
        return tensors["grad_h"].mT @ tensors["unprojected"]
    if name == "bias":
        return grad_hidden.sum(0)
    return tensors.get("grad_x", grad_hidden) if name == "x" else tensors[f"grad_{name}"]
