"""Long reductions are split into blocks, whether or not the block size divides their length."""

import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad.compiler.ir.schedule import Loop, Matmul
from anygrad.compiler.scheduling import make_plan
from anygrad.compiler.tracing.function_tracing import trace_function
from anygrad_numpy.codegen.target import CpuTarget

pytestmark = pytest.mark.backends("numpy")

PRIME = 131_101
CASES = {
    "sum": ((PRIME,), lambda x: x.sum()),
    "reversed": ((PRIME,), lambda x: x.flip(0).sum()),
    "argmax": ((PRIME,), lambda x: x.argmax()),
    "short_outer_axis": ((2, PRIME + 1), lambda x: x[:, 1:].sum()),
    "rows": ((3, PRIME), lambda x: (x * x[:, :1]).sum(1)),
    "columns": ((1009, 300), lambda x: x.sum(0)),
    "batched_columns": ((3, 1009, 100), lambda x: x.amax(1) + x.sum(1)),
    "matmul": ((9, 10_007), lambda x: x[:4] @ x[4:].T),
    "batched_matmul": ((2, 10_007, 9), lambda x: x[..., :4].mT @ x[0, :, 4:]),
}


def get_reduction_lengths(node):
    if isinstance(node, Matmul):
        return [node.lhs.shape[-1]]
    return [np.prod(x.data.shape) for x in node.reductions] if isinstance(node, Loop) else []


@pytest.mark.parametrize("name", CASES)
def test_reduction_with_a_remainder_is_split_and_exact(name):
    shape, reduce = CASES[name]
    x = anygrad.randint(-3, 4, shape).float()  # Sums of small integers are exact in any order.
    x.view(-1)[-1] = 9
    plan = make_plan(trace_function(reduce, [x]), CpuTarget())
    assert max(n for node in plan.nodes for n in get_reduction_lengths(node)) < max(shape) / 4
    np.testing.assert_array_equal(to_numpy(compile_with_warmup(reduce)(x)), to_numpy(reduce(x)))


@pytest.mark.parametrize("length", [5, 7, 13])
def test_short_remainder_and_single_element_blocks(length, monkeypatch):
    def compute_sums(x):
        return anygrad.cat([x.sum(0).flatten(), x.sum(2).flatten(), x[:, 1:].sum((0, 2))])

    monkeypatch.setattr(CpuTarget, "get_reduction_split_count", lambda *_: 4)
    x = anygrad.randint(-3, 4, (length, 3, length)).float()
    assert compile_with_warmup(compute_sums)(x).tolist() == compute_sums(x).tolist()
