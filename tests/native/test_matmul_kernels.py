"""The matmul kernels against NumPy in float64 and PyTorch, eager and compiled."""

import subprocess
import sys

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad.backend.config import settings
from anygrad.nn import functional as F
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import matmul_eager

pytestmark = pytest.mark.backends("numpy")

# Row count, depth and column count. They cover every tile size, edge and block boundary.
SHAPES = [
    (1, 1, 1), (5, 1, 5), (6, 3, 16), (7, 8, 17), (8, 17, 24), (9, 4, 25), (13, 37, 41),
    (50, 531, 9), (99, 7, 33), (11, 300, 531), (5, 2, 2100), (7, 3001, 7), (1, 67, 1031),
    (3, 4099, 21), (1031, 19, 1), (29, 77, 4), (1, 9001, 1), (2, 1, 40), (40, 1, 2),
]  # fmt: skip


@pytest.fixture
def op_names(monkeypatch):
    return install_guard_zones(monkeypatch)


def make_operand(*shape, dtype=np.float32, is_row_major=True):
    """Return small integers, whose products sum exactly in any order."""
    x = np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)
    return x if is_row_major else x.mT.copy().mT


def assert_product_is_exact(lhs, rhs, *bias):
    result = matmul_eager.try_matmul(lhs, rhs, *bias)
    assert result.dtype == lhs.dtype
    np.testing.assert_array_equal(result, np.matmul(lhs, rhs, dtype=np.float64) + sum(bias))


@pytest.mark.parametrize("is_lhs_row_major", [True, False])
@pytest.mark.parametrize("is_rhs_row_major", [True, False])
def test_every_layout_and_shape_is_exact(is_lhs_row_major, is_rhs_row_major, op_names, monkeypatch):
    for thread_count in (1, 3):
        monkeypatch.setattr(settings, "thread_count", thread_count)
        for row_count, depth, column_count in SHAPES:
            lhs = make_operand(row_count, depth, is_row_major=is_lhs_row_major)
            rhs = make_operand(depth, column_count, is_row_major=is_rhs_row_major)
            assert_product_is_exact(lhs, rhs)
    assert op_names == ["matmul"] * 2 * len(SHAPES)


@pytest.mark.parametrize(
    ("vector_bytes", "register_count", "dtype", "is_row_major"),
    [
        (16, 16, np.float64, False),
        (16, 32, np.float32, True),
        (32, 16, np.float64, True),
        (32, 16, np.float32, False),
        (64, 32, np.float32, False),
    ],
)
def test_bias_is_added_once_at_any_vector_width(
    vector_bytes, register_count, dtype, is_row_major, op_names, monkeypatch
):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes, register_count=register_count)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    monkeypatch.setattr(settings, "thread_count", 3)
    for row_count, depth, column_count in SHAPES:
        lhs = make_operand(row_count, depth, dtype=dtype, is_row_major=is_row_major)
        rhs = make_operand(depth, column_count, dtype=dtype, is_row_major=is_row_major)
        assert_product_is_exact(lhs, rhs, make_operand(column_count, dtype=dtype))


@pytest.mark.parametrize(
    ("lhs_batch", "rhs_batch"), [((3,), (3,)), ((), (2, 3)), ((4, 1), (3,)), ((2, 1, 2), (3, 1))]
)
def test_batch_axes_broadcast(lhs_batch, rhs_batch, op_names, monkeypatch):
    monkeypatch.setattr(settings, "thread_count", 3)
    for row_count, depth, column_count in [(7, 9, 19), (9, 4100, 2)]:
        lhs = make_operand(*lhs_batch, row_count, depth)
        assert_product_is_exact(lhs, make_operand(*rhs_batch, depth, column_count))


@pytest.mark.parametrize("size", [3, 21])
def test_strided_operands_are_exact(size, op_names):
    base = make_operand(64, 64)
    unaligned = np.zeros(base.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(64, 64)
    unaligned[...] = base
    broadcasts = [np.broadcast_to(x, base.shape) for x in (base[0], base[:, :1], base[0, 0])]
    for x in [base[::-1], base[:, ::-1], base[::2, ::2], base.T[:, ::-2], unaligned, *broadcasts]:
        assert_product_is_exact(x[:size, :23], base[:23, :19])
        assert_product_is_exact(base[:19, :23], x[:23, :size])


def test_large_operand_with_no_unit_stride_is_copied(op_names):
    base = make_operand(2, 802, 842)[:, ::2, ::2]
    for lhs in (base, base.mT, np.broadcast_to(base[:, :1, :1], base.shape)):
        assert_product_is_exact(lhs, make_operand(lhs.shape[-1], 5))


@pytest.mark.parametrize("row_count", [2, 7])
def test_nan_and_infinity_reach_only_their_row_and_column(row_count, op_names):
    lhs, rhs = make_operand(row_count, 13), make_operand(13, 19)
    lhs[-1, -1], lhs[0, 0], rhs[0, -1], rhs[5, 2] = np.inf, 0, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_product_is_exact(lhs, rhs)
        assert_product_is_exact(rhs.T, lhs.T)


@pytest.mark.parametrize("size", [1, 5])
def test_long_float32_contraction_is_accurate(size):
    x = np.broadcast_to(np.full(10_000_019, 0.1, np.float32), (size, 10_000_019))
    np.testing.assert_allclose(matmul_eager.try_matmul(x, x.T), 100_000.19, rtol=1e-5)


def test_unsupported_operands_are_declined():
    x = make_operand(6, 6)
    for operands in [
        (x, x[:5]), (x, x[0]), (x, x.astype(np.float64)), (x[:0], x), (x, x, x[0, :1]),
        (x.astype(np.int32),) * 2, (x.astype(">f4"),) * 2, (np.stack([x] * 2), np.stack([x] * 3)),
    ]:  # fmt: skip
        assert matmul_eager.try_matmul(*operands) is None


def differentiate_linear(library, x, weight, bias):
    output = library.nn.functional.linear(x, weight, bias)
    return output, *library.autograd.grad(output.square().sum(), (x, weight, bias))


def make_linear_operands(library):
    shapes = [(3, 67, 211), (131, 211), (131,)]
    return [library.tensor(make_operand(*x, dtype=np.float64), requires_grad=True) for x in shapes]


def test_linear_matches_pytorch_eager_and_compiled(op_names):
    torch = pytest.importorskip("torch")
    expected = differentiate_linear(torch, *make_linear_operands(torch))
    operands = make_linear_operands(anygrad)
    eager_results = differentiate_linear(anygrad, *operands)
    assert op_names == ["matmul"] * 3
    step = anygrad.compile(
        lambda: [x.detach() for x in differentiate_linear(anygrad, *operands)], fullgraph=True
    )
    compiled_results = [step() for _ in range(5)][-1]
    assert step.explain().count("native matmul of") == 3
    for results in (eager_results, compiled_results):
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_array_equal(to_numpy(result), reference.detach().numpy())


def test_second_order_gradient_and_vmap_match_the_portable_body(op_names, monkeypatch):
    def compute_results():
        x, weight, bias = make_linear_operands(anygrad)
        loss = F.linear(x, weight, bias).square().sum()
        (grad,) = anygrad.autograd.grad(loss, x, create_graph=True)
        batched = anygrad.vmap(lambda rows: F.linear(rows, weight, bias))(x)
        return [to_numpy(y) for y in (batched, *anygrad.autograd.grad(grad.sum(), (weight, bias)))]

    results = compute_results()
    call_count = len(op_names)
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    np.testing.assert_equal(results, compute_results())
    assert len(op_names) == call_count > 0


def test_compiled_matmul_copies_an_operand_with_no_unit_stride():
    lhs, rhs = make_operand(201, 420), make_operand(210, 230)
    step = compile_with_warmup(lambda a, b: a[:, ::2] @ b)
    result = step(anygrad.tensor(lhs), anygrad.tensor(rhs))
    np.testing.assert_array_equal(to_numpy(result), lhs[:, ::2] @ rhs)


def test_one_kernel_serves_every_shape_and_layout_eager_and_compiled(monkeypatch):
    modules, compile_module = [], jit.compile_module

    def record_module(text, cpu, **options):
        modules.append(text)
        return compile_module(text, cpu, **options)

    matmul_eager.try_matmul(make_operand(7, 5), make_operand(5, 9))
    monkeypatch.setattr(jit, "compile_module", record_module)
    step = compile_with_warmup(lambda x: (x @ x.T) @ (x @ x.T).T + (x.T @ x).trace())
    step(anygrad.tensor(make_operand(173, 181)))
    assert modules and not any("call void @llvm.prefetch" in text for text in modules)


def test_small_eager_matmul_does_not_load_llvm():
    program = (
        "import sys, anygrad\n"
        "anygrad.nn.Linear(64, 64)(anygrad.ones(64, 64)).sum().backward()\n"
        "assert 'llvmlite' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
