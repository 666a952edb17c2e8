"""The accuracy of the CPU's vectorized math functions over the whole floating-point range."""

import math

import numpy as np
import pytest
from support import compile_with_warmup, to_numpy

import anygrad

pytestmark = pytest.mark.backends("numpy")

FLOAT32_AND_FLOAT64_OPS = ["exp", "expm1", "log", "log1p", "log2", "tanh"]
FLOAT32_ONLY_OPS = [
    "log10", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh",
    "atanh",
]  # fmt: skip
EDGE_CASES = [
    0.0, 1.0, 0.5, 2.0, 3.0, np.inf, np.nan, 88.72, 88.73, 103.9, 1e-45, 709.78, 709.79, 745.1,
]  # fmt: skip


def make_test_inputs(dtype):
    random_bytes = np.random.default_rng(0).bytes(200_000 * np.dtype(dtype).itemsize)
    ranges = [
        np.linspace(-12, 12, 50_001),
        np.linspace(-1, 1, 50_001),
        np.linspace(-760, 720, 9001),
    ]
    fixed_values = np.concatenate([EDGE_CASES, np.negative(EDGE_CASES), *ranges]).astype(dtype)
    return np.concatenate([fixed_values, np.frombuffer(random_bytes, dtype)])


def compute_max_ulp_error(name, *operands):
    """Return the maximum error in ULP, and assert that signs, infinities and NaN match exactly."""
    function = compile_with_warmup(lambda *tensors: getattr(anygrad, name)(*tensors))
    actual = to_numpy(function(*map(anygrad.tensor, operands)))
    with np.errstate(all="ignore"):
        if name == "erf":
            reference = np.vectorize(math.erf)(operands[0].astype(float))
        else:
            reference = getattr(np, name)(*(x.astype(np.longdouble) for x in operands))
        expected = reference.astype(actual.dtype)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (np.signbit(actual) == np.signbit(expected))[is_finite].all()
    return (
        np.abs(actual[is_finite] - reference[is_finite]) / np.spacing(np.abs(expected[is_finite]))
    ).max()


@pytest.mark.parametrize("name", FLOAT32_AND_FLOAT64_OPS + FLOAT32_ONLY_OPS)
def test_float32_error_is_within_3_ulp(name):
    assert compute_max_ulp_error(name, make_test_inputs(np.float32)) <= 3


@pytest.mark.parametrize("name", FLOAT32_AND_FLOAT64_OPS)
def test_float64_error_is_within_3_ulp(name):
    assert compute_max_ulp_error(name, make_test_inputs(np.float64)) <= (2 if name == "exp" else 3)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
def test_binary_function_error_is_within_1_ulp(name):
    x = make_test_inputs(np.float32)
    samples = np.concatenate([x[: 2 * len(EDGE_CASES)], x[::1500]])
    assert (
        compute_max_ulp_error(name, *(grid.ravel() for grid in np.meshgrid(samples, samples))) <= 1
    )


def test_representable_powers_and_logarithms_are_exact():
    n = anygrad.arange(-20.0, 21)
    assert compile_with_warmup(lambda n: (2**n).log2())(n).tolist() == n.tolist()
    assert compile_with_warmup(lambda n: (10**n).log10())(n).tolist() == n.tolist()
    assert compile_with_warmup(lambda n: (n * n * n * n) ** 0.25)(n).tolist() == n.abs().tolist()
