"""Ops with no generated kernel, which run as calls between the kernels of a compiled step."""

import pytest
from compiler.compile_helpers import WARMUP_CALL_COUNT, assert_matches_eager, get_explanation

import anygrad
from anygrad import linalg
from anygrad.core.op import Op

_unstack_sum = Op("unstack_sum", lambda xp, x: xp.add(*xp.unstack(x, axis=1)[:2]))
_stack_pair = Op("stack_pair", lambda xp, x, y: xp.stack([x, y], axis=-2))

FUNCTIONS = {
    "solver": lambda x: linalg.solve(x @ x.mT + anygrad.eye(3), x),
    "factorization": lambda x: linalg.svd(x).S,
    "batched solver": anygrad.vmap(lambda row: row.exp().diag().inverse()),
    "sort": lambda x: x.sort(0).values + x.topk(2).values.sum(),
    "scan": lambda x: x.cumsum(1) * x.cumprod(0),
    "stack": lambda x: _stack_pair(x, x.exp()),
    "tuple of results": _unstack_sum,
}


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_step_around_a_fallback_call_runs_generated_code(name):
    def compute_output(x):
        return FUNCTIONS[name](x * 2).tanh()

    compiled = anygrad.compile(compute_output, fullgraph=True)
    for _ in range(WARMUP_CALL_COUNT):
        x = anygrad.randn(3, 3)
        assert anygrad.allclose(compiled(x), compute_output(x), atol=1e-5)
    explanation = get_explanation(compiled)
    assert "native loop" in explanation and "interpreter" not in explanation


@assert_matches_eager
def test_failed_factorization_raises_and_leaves_the_state_as_in_eager_mode(compile):
    total = anygrad.zeros(2, 2)

    @compile
    def accumulate_factor(x):
        factor = linalg.cholesky(x)
        total.add_(factor + anygrad.rand(2, 2))
        return factor

    for scale in (*range(1, WARMUP_CALL_COUNT + 1), -1, 2):
        try:
            yield accumulate_factor(anygrad.eye(2) * scale).clone().tolist()
        except linalg.LinAlgError as error:
            yield str(error)
        yield total.clone()
