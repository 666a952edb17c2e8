"""Every case of the op table under vmap and jvp, which need no op-specific code."""

import numpy as np
import pytest
from ops.table import OP_CASES
from support import to_numpy

import anygrad
from anygrad import func

# A case that cannot be compiled reads values in Python, which vmap also rejects.
FLOAT_CASES = [
    case
    for case in OP_CASES
    if case.compiles and case.gradient and any(x.dtype == np.float64 for x in case.operands)
]


@pytest.mark.parametrize("case", FLOAT_CASES, ids=[case.name for case in FLOAT_CASES])
def test_vmap_gradients_match_a_loop_and_jvp_matches_grad(case):
    operands = [anygrad.tensor(x) for x in case.operands]
    float_indices = tuple(i for i, x in enumerate(operands) if x.dtype is anygrad.float64)

    def compute_loss(*operands):
        result = case.call(anygrad, *(x.clone() for x in operands))
        outputs = result if isinstance(result, tuple) else [result]
        # Upcast first, since the sine of an integer or a bool is float32.
        return sum(y.double().masked_fill(y.isinf(), 0).sin().sum() for y in outputs)

    function = func.grad_and_value(compute_loss, float_indices)
    for batched_indices in {float_indices[:1], float_indices[-1:], tuple(range(len(operands)))}:
        scaled_operands = [
            x * 0.9 if i in batched_indices and i in float_indices else x
            for i, x in enumerate(operands)
        ]
        pairs = enumerate(zip(operands, scaled_operands, strict=True))
        inputs = [anygrad.stack(pair) if i in batched_indices else pair[0] for i, pair in pairs]
        dims = tuple(0 if i in batched_indices else None for i in range(len(operands)))
        grads, value = func.vmap(function, dims)(*inputs)
        for k, example in enumerate([scaled_operands, operands]):
            example_grads, example_value = function(*example)
            for actual, expected in zip(
                [*grads, value], [*example_grads, example_value], strict=True
            ):
                np.testing.assert_allclose(to_numpy(actual[1 - k]), to_numpy(expected), 1e-9, 1e-9)

    first_index, direction = float_indices[0], anygrad.rand_like(operands[float_indices[0]])
    _, tangent = func.jvp(
        lambda x: compute_loss(*operands[:first_index], x, *operands[first_index + 1 :]),
        (operands[first_index],),
        (direction,),
    )
    assert tangent.item() == pytest.approx(
        (example_grads[0] * direction).sum().item(), rel=1e-6, abs=1e-9
    )
