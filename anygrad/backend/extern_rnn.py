"""The options, operands and results of the `rnn` and `rnn_backward` extern ops.

Both run one direction of one layer on time-major rows. `R` is the row count, `N` the batch size,
`H` the hidden size, `G` the gate count, and `P` the projection size or else `H`.

| Name | Shape |
|---|---|
| `weight_hh`, `weight_hr`, `bias` | `(G * H, P)`, `(P, H)`, `(G * H,)` |
| `x`, the projected input; `grad_x`; `grad_hidden` | `(R, G * H)` |
| `output`, `grad_output`, `previous_h`; `grad_h`, with the gradient of later steps | `(R, P)` |
| `initial_h`, `final_h` and their gradients | `(N, P)` |
| `initial_c`, `final_c` and their gradients | `(N, H)` |
| `local_grads`, the results of the cell's `compute_local_grads` | `(R, a multiple of H)` |
| `unprojected`, the output before its projection | `(R, H)` |
| `step_offsets`, the int64 index of each step's first row, and then `R` | `(step count + 1,)` |

`supports_extern` may receive `weight_hh` alone, so that a caller need not compute the other
operands of an op that the backend declines.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class RnnOptions(NamedTuple):
    cell_name: str  # "tanh", "relu", "gru" or "lstm".
    is_reversed: bool
    has_bias: bool
    has_projection: bool
    is_packed: bool  # If False, each time step has `N` rows.
    saves_for_backward: bool


@cache
def get_rnn_signature(op_name: str, options: RnnOptions) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the operands and of the results, in order."""
    has_c, saves = options.cell_name == "lstm", options.saves_for_backward
    common = {
        "weight_hh": True,
        "weight_hr": options.has_projection,
        "step_offsets": options.is_packed,
    }
    if op_name == "rnn":
        operands = {"x": True, "bias": options.has_bias, "initial_h": True, "initial_c": has_c}
        results = {"output": True, "final_h": True, "final_c": has_c}
        results |= dict.fromkeys(("local_grads", "previous_h"), saves)
        results["unprojected"] = saves and options.has_projection
    else:
        operands = dict.fromkeys(("local_grads", "grad_output", "grad_final_h"), True)
        operands["grad_final_c"] = has_c
        # Except in a GRU, `grad_x` equals `grad_hidden`.
        results = {"grad_hidden": True, "grad_initial_h": True, "grad_initial_c": has_c}
        results |= {"grad_x": options.cell_name == "gru", "grad_h": options.has_projection}
    return _filter_names(common | operands), _filter_names(results)


def _filter_names(is_present_by_name: dict[str, bool]) -> tuple[str, ...]:
    return tuple(name for name, is_present in is_present_by_name.items() if is_present)
