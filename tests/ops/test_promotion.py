"""Type promotion of two operands, and the accuracy of arithmetic in narrow dtypes."""

import itertools
import operator

import numpy as np
import pytest
from support import to_numpy

import anygrad

DTYPE_NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
DTYPE_NAME_BY_CODE = dict(
    zip(["b", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"], DTYPE_NAMES, strict=True)
)
TWO_TENSORS = """
    b  u1 i1 i2 i4 i8 f2 f4 f8
    u1 u1 i2 i2 i4 i8 f2 f4 f8
    i1 i2 i1 i2 i4 i8 f2 f4 f8
    i2 i2 i2 i2 i4 i8 f2 f4 f8
    i4 i4 i4 i4 i4 i8 f2 f4 f8
    i8 i8 i8 i8 i8 i8 f2 f4 f8
    f2 f2 f2 f2 f2 f2 f2 f4 f8
    f4 f4 f4 f4 f4 f4 f4 f4 f8
    f8 f8 f8 f8 f8 f8 f8 f8 f8
"""
TENSOR_AND_0D = """
    b  u1 i1 i2 i4 i8 f2 f4 f8
    u1 u1 u1 u1 u1 u1 f2 f4 f8
    i1 i1 i1 i1 i1 i1 f2 f4 f8
    i2 i2 i2 i2 i2 i2 f2 f4 f8
    i4 i4 i4 i4 i4 i4 f2 f4 f8
    i8 i8 i8 i8 i8 i8 f2 f4 f8
    f2 f2 f2 f2 f2 f2 f2 f2 f2
    f4 f4 f4 f4 f4 f4 f4 f4 f4
    f8 f8 f8 f8 f8 f8 f8 f8 f8
"""
TENSOR_AND_NUMBER = [
    (True, "b u1 i1 i2 i4 i8 f2 f4 f8"),
    (2, "i8 u1 i1 i2 i4 i8 f2 f4 f8"),
    (np.int64(2), "i8 u1 i1 i2 i4 i8 f2 f4 f8"),
    (2.5, "f4 f4 f4 f4 f4 f4 f2 f4 f8"),
    (np.float64(2.5), "f4 f4 f4 f4 f4 f4 f2 f4 f8"),
]
requires_float16 = pytest.mark.backends("numpy", "cupy")


@pytest.fixture
def supported_dtype_names(backend):
    return [name for name in DTYPE_NAMES if (backend, name) != ("strict", "float16")]


def make_ones(library, shape, name):
    return library.ones(shape, dtype=getattr(library, name))


@pytest.mark.parametrize(
    ("table", "shape"), [(TWO_TENSORS, (2,)), (TENSOR_AND_0D, ())], ids=["1-d", "0-d"]
)
def test_tensor_pair_dtype_matches_promotion_table(table, shape, supported_dtype_names):
    for (left, right), code in zip(
        itertools.product(DTYPE_NAMES, DTYPE_NAMES), table.split(), strict=True
    ):
        if left in supported_dtype_names and right in supported_dtype_names:
            a, b = make_ones(anygrad, (2,), left), make_ones(anygrad, shape, right)
            actual = {(a + b).dtype, (b * a).dtype, anygrad.result_type(a, b)}
            assert actual == {getattr(anygrad, DTYPE_NAME_BY_CODE[code])}, (left, right)


@pytest.mark.parametrize(("number", "codes"), TENSOR_AND_NUMBER)
def test_number_promotes_only_if_its_kind_is_higher(number, codes, supported_dtype_names):
    for name, code in zip(DTYPE_NAMES, codes.split(), strict=True):
        if name in supported_dtype_names:
            x = make_ones(anygrad, (2,), name)
            assert (x + number).dtype.name == (number * x).dtype.name == DTYPE_NAME_BY_CODE[code]


@pytest.mark.parametrize(
    "binary_op",
    [
        lambda m, a, b: a + b,
        lambda m, a, b: b * a,
        lambda m, a, b: a / b,
        lambda m, a, b: a <= b,
        lambda m, a, b: m.where(a > 0, a, b),
    ],
)
def test_promotion_equals_pytorch(binary_op, supported_dtype_names):
    torch = pytest.importorskip("torch")
    right_operands = [*itertools.product([(2,), ()], supported_dtype_names), True, 3, 0.5]
    for left, right in itertools.product(
        itertools.product([(2,), ()], supported_dtype_names), right_operands
    ):
        actual, expected = (
            binary_op(
                m, make_ones(m, *left), make_ones(m, *right) if isinstance(right, tuple) else right
            )
            for m in (anygrad, torch)
        )
        np.testing.assert_allclose(to_numpy(actual), expected.numpy(), 1e-6, strict=True)


def test_gradient_has_the_leaf_dtype():
    a = anygrad.ones(2, requires_grad=True)
    b = anygrad.full((2,), 3, dtype=anygrad.float64, requires_grad=True)
    (a * b + a.double()).sum().backward()
    assert (a.grad.dtype, b.grad.dtype) == (anygrad.float32, anygrad.float64)
    assert (a.grad.tolist(), b.grad.tolist()) == ([4, 4], [1, 1])


def test_inplace_op_preserves_dtype_or_raises():
    x, counts = anygrad.ones(2), anygrad.tensor([1, 2])
    x += anygrad.ones(2, dtype=anygrad.float64)
    assert x.dtype is anygrad.float32
    for update in (operator.iadd, operator.itruediv):
        with pytest.raises(TypeError, match="in-place op cannot write a result"):
            update(counts, 0.5)
    assert counts.tolist() == [1, 2]


def test_a_scaled_operand_is_promoted_first():
    x, other = anygrad.zeros(1, dtype=anygrad.float64), anygrad.ones(1)
    assert x.add(other, alpha=0.1).item() == x.addcmul(other, other, value=0.1).item() == 0.1
    assert x.add([1.0], alpha=2).tolist() == [2]


def test_a_narrow_integer_compares_with_any_number():
    pixels = anygrad.tensor([0, 255], dtype=anygrad.uint8)
    assert (pixels < 300).tolist() == (pixels > -1).tolist() == [True, True]


@requires_float16
def test_float16_accumulates_in_float32():
    x = anygrad.ones(4000, 2).half()
    assert x.sum(0).tolist() == x.cumsum(0)[-1].tolist() == x.norm(1, 0).tolist() == [4000, 4000]
    assert (x * 100).mean().item() == 100
    assert x.logsumexp(0)[0].item() == pytest.approx(1 + np.log(4000), rel=1e-3)
    assert anygrad.tensor([-1000, 0, 1000]).half().std().item() == 1000


@requires_float16
def test_float16_scaling_accepts_an_out_of_range_number():
    x = anygrad.tensor([0.25]).half()
    assert ((x * 2**17).item(), (x / 2**17).item()) == (2**15, 2**-19)
