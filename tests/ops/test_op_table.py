"""The checks that run on every case of the op table."""

import numpy as np
import pytest
from ops.table import INF, NAN, OP_CASES
from support import compile_with_warmup, to_numpy, verify_compiled_graphs

import anygrad

FINITE_DIFFERENCE_STEP = 1e-6
EXTREMES = [0.0, INF, -1.0, 1.0, -INF, 200.0, -200.0, 0.5, NAN, 1.0, 1e-20, -2.0]


def parametrize_cases(predicate=lambda case: True):
    cases = list(filter(predicate, OP_CASES))
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def is_differentiable(case):
    return case.gradient and any(x.dtype == np.float64 for x in case.operands)


def make_tensors(library, arrays, dtype="float32", requires_grad=False):
    """Convert `arrays` to tensors. Only float64 arrays get `dtype` and `requires_grad`."""
    return [
        library.tensor(x, dtype=getattr(library, dtype), requires_grad=requires_grad)
        if x.dtype == np.float64
        else library.tensor(x)
        for x in arrays
    ]


def to_output_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def make_extreme_operands(case):
    """Return the operands with zeros, infinities and NaN, in a different order for each."""
    return [
        np.resize(np.roll(EXTREMES, 3 * i), x.shape) if x.dtype == np.float64 else x
        for i, x in enumerate(case.operands)
    ]


def compute_weighted_sum(library, outputs):
    """Reduce all float outputs to a scalar, with a distinct weight for each element."""
    total = 0
    for y in outputs:
        if y.is_floating_point():
            weights = (library.arange(y.numel(), dtype=y.dtype) + 2).reshape(y.shape)
            total = total + (y * weights).sum()
    return total


def compute_outputs_and_gradients(library, case, operands):
    outputs = to_output_list(case.call(library, *operands))
    leaves = [x for x in operands if x.requires_grad]
    if any(y.requires_grad for y in outputs):
        total = compute_weighted_sum(library, outputs)
        outputs += library.autograd.grad(total, leaves, materialize_grads=True)
    return [y.detach() for y in outputs]


def assert_close(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=tolerance, atol=tolerance, strict=True
        )


def assert_matches_reference(case, results, dtype):
    with np.errstate(all="ignore"):
        expected = list(map(np.asarray, to_output_list(case.reference(*case.operands))))
    has_floats = any(x.dtype == np.float64 for x in case.operands)
    dtype = dtype if has_floats else "float32"
    expected = [y.astype(dtype) if y.dtype.kind == "f" else y for y in expected]
    assert_close(results, expected, 1e-12 if dtype == "float64" else 1e-5)


@parametrize_cases()
def test_value_dtype_and_aliasing_match_reference(case):
    for dtype in ("float64", "float32"):
        operands = make_tensors(anygrad, case.operands, dtype)
        before = list(map(to_numpy, operands))
        results = to_output_list(case.call(anygrad, *operands))
        actual = list(map(to_numpy, results))
        assert_matches_reference(case, actual, dtype)
        assert all(y.device == anygrad.zeros(1).device for y in results)
        assert_close(list(map(to_numpy, operands)), before, 0)

    for x in operands:
        x.zero_()
    if case.view:
        assert actual[0].any() and not to_numpy(results[0]).any()
    else:
        assert_close(list(map(to_numpy, results)), actual, 0)


def assert_gradient_matches_differences(function, arrays, rng):
    """Compare along one random direction for each operand."""
    operands = make_tensors(anygrad, arrays, "float64", requires_grad=True)
    for i, x in enumerate(operands):
        if not x.requires_grad:
            continue
        direction = rng.standard_normal(x.shape)
        upper_value, lower_value = (
            function(
                make_tensors(anygrad, [*arrays[:i], perturbed, *arrays[i + 1 :]], "float64", True)
            )
            for perturbed in (
                arrays[i] + FINITE_DIFFERENCE_STEP * direction,
                arrays[i] - FINITE_DIFFERENCE_STEP * direction,
            )
        )
        total, directional_derivative = function(operands), 0
        if total.requires_grad:
            (gradient,) = anygrad.autograd.grad(total, x, materialize_grads=True)
            directional_derivative = (to_numpy(gradient) * direction).sum()
        assert directional_derivative == pytest.approx(
            (upper_value - lower_value).item() / (2 * FINITE_DIFFERENCE_STEP), rel=1e-6, abs=1e-6
        )


@parametrize_cases(is_differentiable)
def test_gradients_match_finite_differences_to_second_order(case):
    def compute_loss(operands):
        # The sine makes the incoming gradient depend on the operands, even for a linear op.
        outputs = to_output_list(case.call(anygrad, *operands))
        finite = [y.masked_fill(y.isinf(), 0).sin() for y in outputs if y.is_floating_point()]
        return (
            anygrad.zeros((), dtype=anygrad.float64) + compute_weighted_sum(anygrad, finite) / 100
        )

    def compute_grad_loss(operands):
        total, leaves = compute_loss(operands), [x for x in operands if x.requires_grad]
        if not total.requires_grad:
            return total
        gradients = anygrad.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        return compute_weighted_sum(anygrad, gradients) / 10

    for function in (compute_loss, compute_grad_loss):
        assert_gradient_matches_differences(function, case.operands, np.random.default_rng(0))


@parametrize_cases(lambda case: case.compiles)
def test_compiled_equals_eager(case, monkeypatch):
    verify_compiled_graphs(monkeypatch)

    def run_case(*operands):
        return compute_outputs_and_gradients(anygrad, case, operands)

    compiled = compile_with_warmup(run_case)
    operand_sets = (
        [case.operands, make_extreme_operands(case)] if case.extremes else [case.operands]
    )
    for arrays in operand_sets:
        operands = make_tensors(anygrad, arrays, requires_grad=True)
        assert_close(
            list(map(to_numpy, compiled(*operands))), list(map(to_numpy, run_case(*operands))), 1e-5
        )


@parametrize_cases(lambda case: case.in_pytorch)
def test_value_dtype_and_gradient_equal_pytorch(case):
    torch = pytest.importorskip("torch")

    def compute_results(library, arrays, requires_grad):
        operands = make_tensors(library, arrays, requires_grad=requires_grad)
        return list(map(to_numpy, compute_outputs_and_gradients(library, case, operands)))

    assert_close(
        compute_results(anygrad, case.operands, True),
        compute_results(torch, case.operands, True),
        1e-5,
    )
    if case.extremes:
        arrays = make_extreme_operands(case)
        actual, expected = (
            compute_results(anygrad, arrays, True),
            compute_results(torch, arrays, True),
        )
        count = len(compute_results(torch, arrays, False))
        assert_close(actual[:count], expected[:count], 1e-5)
        # A gradient that is NaN in PyTorch may be finite here; a finite one must match.
        for actual_grad, expected_grad in zip(actual[count:], expected[count:], strict=True):
            assert_close(
                [actual_grad[np.isfinite(expected_grad)]],
                [expected_grad[np.isfinite(expected_grad)]],
                1e-5,
            )


# These have no op case. `tests/core` and the other files in this directory cover them.
NAMES_WITHOUT_CASE = {
    *anygrad.ops.random.__all__, *anygrad.ops.type_info.__all__, *anygrad.ops.config.__all__,
    "uniform_", "normal_", "bernoulli_", "random_", "exponential_", "from_numpy", "is_tensor",
    "numel", "broadcast_shapes", "result_type", "backward", "retain_grad", "detach_", "cpu", "cuda",
    "half", "__init__", "__repr__", "__reduce_ex__", "__copy__", "__deepcopy__", "__contains__",
    "__hash__", "_make_leaf_like", "pin_memory", "itemsize", "nbytes", "ndimension", "squeeze_",
    "unsqueeze_", "transpose_", "t_", "linalg.LinAlgError", "bfloat16", "is_cpu", "get_device",
    "sparse_coo_tensor", "sparse_csr_tensor", "to_sparse", "to_dense",
}  # fmt: skip


@pytest.mark.backends("numpy")
def test_every_public_function_and_method_has_a_case():
    functions = {name: getattr(anygrad, name) for name in anygrad.ops.__all__}
    for module in ("linalg", "special"):
        owner = getattr(anygrad, module)
        functions |= {f"{module}.{name}": getattr(owner, name) for name in owner.__all__}
    methods = {
        name: member
        for cls in anygrad.ops.methods.TensorMethods.__mro__[:-1]
        for name, member in vars(cls).items()
        if callable(member) or isinstance(member, property)
    }
    members = [*functions.items(), *methods.items()]
    case_names = {case.name.partition("-")[0] for case in OP_CASES} | NAMES_WITHOUT_CASE
    covered = {id(member) for name, member in members if name in case_names}  # Aliases too.
    assert [name for name, member in members if id(member) not in covered] == []
    for name in functions.keys() & methods.keys() - {"where", "polygamma"}:
        assert getattr(anygrad.Tensor, name) is functions[name]
