"""Numbers and 0-d tensors that are out of range for the other operand's dtype."""

import math
import operator

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
import anygrad.nn.functional as F

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]
requires_float16 = pytest.mark.backends("numpy", "cupy")
parametrize_scalar_types = pytest.mark.parametrize(
    "make_scalar", [lambda n: n, lambda n: anygrad.tensor(np.array(n))], ids=["number", "0-d"]
)


def make_pixels():
    return anygrad.tensor([3, 200], dtype=anygrad.uint8)


def check_comparisons(mode, x, scalar, number):
    function = mode(lambda x, s: [f(*pair) for f in COMPARISONS for pair in ((x, s), (s, x))])
    expected = [
        [f(*(item, number)[::order]) for item in x.tolist()]
        for f in COMPARISONS
        for order in (1, -1)
    ]
    assert [result.tolist() for result in function(x, scalar)] == expected


@eager_and_compiled
@parametrize_scalar_types
@pytest.mark.parametrize(
    ("name", "items", "number"),
    [
        ("uint8", [3, 200, 0], 256),
        ("uint8", [3, 255], -1),
        ("int8", [-56, 127], 200),
        ("int32", [0, -5], 2**32),
        ("float32", [math.inf, 1], 1e300),
        ("float32", [0, 1], 1e-300),
    ],
)
def test_comparisons_are_exact(mode, make_scalar, name, items, number):
    x = anygrad.tensor(items, dtype=getattr(anygrad, name))
    check_comparisons(mode, x, make_scalar(number), number)


@eager_and_compiled
@pytest.mark.parametrize("number", [2**63, -(2**70), 2.0**24])
def test_int64_compares_exactly_with_any_number(mode, number):
    check_comparisons(mode, anygrad.tensor([2**63 - 1, 2**24 + 1, 2**24]), number, number)


@requires_float16
@eager_and_compiled
@parametrize_scalar_types
@pytest.mark.parametrize("number", [10**6, 1e-10])
def test_float16_comparisons_are_exact(mode, make_scalar, number):
    check_comparisons(mode, anygrad.tensor([0, 1, math.inf]).half(), make_scalar(number), number)


@parametrize_scalar_types
def test_a_float_in_range_is_rounded_before_comparison(make_scalar):
    assert (anygrad.tensor([0.1]) == make_scalar(0.1)).item()


@eager_and_compiled
@parametrize_scalar_types
def test_search_and_clamp_ops_are_exact(mode, make_scalar):
    def compute_results(x, high, low):
        return [
            anygrad.isin(x, high),
            anygrad.isin(high, x),
            anygrad.searchsorted(x, high),
            anygrad.bucketize(low, x),
            x.clamp(low, high),
            anygrad.maximum(x, low),
            anygrad.minimum(high, x),
        ]

    results = mode(compute_results)(make_pixels(), make_scalar(259), make_scalar(-1))
    assert [x.tolist() for x in results] == [[False] * 2, False, 2, 0, *[[3, 200]] * 3]
    assert results[-1].dtype is anygrad.uint8


NARROWING_OPS = {
    "add": operator.add,
    "rsub": lambda x, s: s - x,
    "mul_": operator.imul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "and": operator.and_,
    "maximum": anygrad.maximum,
    "clamp": lambda x, s: x.clamp(min=s),
    "where": lambda x, s: anygrad.where(x > 5, x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 5, s),
    "fill_": lambda x, s: x.fill_(s),
    "setitem": lambda x, s: operator.setitem(x, 0, s),
    "index_fill": lambda x, s: x.index_fill(0, anygrad.tensor([0]), s),
}


@parametrize_scalar_types
@pytest.mark.parametrize("op", NARROWING_OPS.values(), ids=NARROWING_OPS)
def test_out_of_range_integer_raises_instead_of_wrapping(op, make_scalar):
    x = make_pixels()
    with pytest.raises(OverflowError, match=r"256 is out of range for anygrad\.uint8"):
        op(x, make_scalar(256))
    assert x.tolist() == [3, 200]


@pytest.mark.parametrize("name", ["add", "floor_divide", "where", "masked_fill"])
def test_a_compiled_call_checks_each_new_0d_tensor(name):
    op = NARROWING_OPS[name]
    x = make_pixels()
    function = anygrad.compile(op, fullgraph=True)
    for number in range(1, 6):
        assert function(x, anygrad.tensor(number)).tolist() == op(x, number).tolist()
    with pytest.raises(OverflowError, match="256"):
        function(x, anygrad.tensor(256))


@pytest.mark.parametrize(
    "make",
    [
        lambda: anygrad.tensor([1, 300], dtype=anygrad.uint8),
        lambda: anygrad.CharTensor([-129.0]),
        lambda: anygrad.full((1,), 2**31, dtype=anygrad.int32),
        lambda: anygrad.arange(257, dtype=anygrad.uint8),
        lambda: anygrad.linspace(-1, 5, 3, dtype=anygrad.uint8),
        lambda: anygrad.logspace(0, 3, 2, dtype=anygrad.uint8),
        lambda: anygrad.tensor(np.int64(300), dtype=anygrad.uint8),
        lambda: make_pixels().copy_([1, 256]),
        lambda: make_pixels().fill_(anygrad.tensor(256.0)),
        lambda: anygrad.ones(1).long().fill_(anygrad.tensor(math.nan)),
        lambda: F.pad(make_pixels(), (1, 1), value=-1),
    ],
)
def test_creating_an_integer_out_of_range_raises(make):
    with pytest.raises(OverflowError, match="out of range"):
        make()


@requires_float16
@eager_and_compiled
@parametrize_scalar_types
@pytest.mark.parametrize(
    ("op", "number"),
    [
        (operator.add, 70000),
        (lambda x, s: s + x, 70000.0),
        (operator.truediv, 10**5),
        (lambda x, s: s / x, 1e5),
        (operator.mul, 1e-9),
        (operator.mod, 70000),
    ],
)
def test_float16_arithmetic_rounds_only_its_result(mode, make_scalar, op, number):
    array = np.array([-60000, -30000], np.float16)
    expected = op(array.astype(np.float64), number).astype(np.float16)
    actual = mode(op)(anygrad.tensor(array), make_scalar(number))
    np.testing.assert_array_equal(to_numpy(actual), expected, strict=True)


@eager_and_compiled
@parametrize_scalar_types
def test_float32_multiplication_accepts_a_scalar_in_float64_range(mode, make_scalar):
    def compute_results(x, scale):
        y = x * scale
        return y, anygrad.autograd.grad(y, x, anygrad.full((1,), 2.0**-100))[0]

    x = anygrad.tensor([2.0**-120], requires_grad=True)
    results = mode(compute_results)(x, make_scalar(2.0**130))
    assert [(x.item(), x.dtype) for x in results] == [(2**n, anygrad.float32) for n in (10, 30)]


FILLS = {
    "masked_fill": lambda x, value: x.masked_fill(x > 0, value),
    "masked_fill_": lambda x, value: x.masked_fill_(x > 0, value),
    "fill_": lambda x, value: x.fill_(value),
    "full_like": anygrad.full_like,
    "index_fill": lambda x, value: x.index_fill(0, anygrad.tensor([0]), value),
    "scatter": lambda x, value: x.scatter(0, anygrad.tensor([0]), value),
    "pad": lambda x, value: F.pad(x, (1, 1), value=value),
}


@requires_float16
@eager_and_compiled
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
@pytest.mark.parametrize(
    ("name", "value"), [("float16", -1e9), ("bfloat16", -3.4e38), ("float32", 1e300)]
)
def test_a_finite_fill_value_that_overflows_raises(mode, fill, name, value):
    x = anygrad.ones(2, dtype=getattr(anygrad, name))
    with pytest.raises(OverflowError, match=f"out of range for anygrad.{name}"):
        mode(lambda x: fill(x, value))(x)
    assert x.tolist() == [1, 1]
    for valid_value in (-math.inf, float(anygrad.finfo(x.dtype).min)):
        assert fill(anygrad.ones_like(x), valid_value)[0].item() == valid_value


@requires_float16
def test_masked_fill_raises_for_a_0d_tensor_that_overflows():
    x = anygrad.ones(2, dtype=anygrad.float16)
    with pytest.raises(OverflowError, match="out of range"):
        x.masked_fill(x > 0, anygrad.tensor(-1e9))
    assert x.masked_fill(x > 0, anygrad.tensor(-math.inf)).tolist() == [-math.inf] * 2


@requires_float16
def test_where_and_assignment_round_a_number_to_infinity_as_in_pytorch():
    x = anygrad.tensor([1, 2], dtype=anygrad.float16)
    assert anygrad.where(x > 1, x, -1e9).tolist() == [-math.inf, 2]
    x[x > 1] = -1e9
    assert x.tolist() == [1, -math.inf]


@requires_float16
@eager_and_compiled
@pytest.mark.parametrize("divisor", [np.array(2.0**17), np.array([2.0**17]), [2.0**17]])
def test_float16_arithmetic_keeps_the_range_of_raw_data(mode, divisor):
    result = mode(lambda x: x / divisor)(anygrad.tensor([1024, 2048], dtype=anygrad.float16))
    assert result.dtype is anygrad.float16
    assert result.tolist() == [2.0**-7, 2.0**-6]


@requires_float16
@eager_and_compiled
def test_float16_comparison_keeps_the_range_of_a_0d_array(mode):
    x = anygrad.tensor([0, 0.1, math.inf], dtype=anygrad.float16)
    large, small, tenth = np.array(1e5), np.array(1e-10), np.array(0.1)
    results = mode(lambda x: [x > large, x < small, x == tenth])(x)
    expected = [[False, False, True], [True, False, False], [False, True, False]]
    assert [result.tolist() for result in results] == expected
