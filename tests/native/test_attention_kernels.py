"""The CPU attention kernels equal the portable body and PyTorch, and use linear memory."""

import tracemalloc
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import func, nn
from anygrad.autograd import grad
from anygrad.compiler import CompileWarning
from anygrad.nn import functional as F
from anygrad.nn.functional import fused_attention
from anygrad.utils.checkpoint import checkpoint
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import attention

pytestmark = pytest.mark.backends("numpy")
BOTH_OPS = ["attention", "attention_backward"]
TOLERANCES = {"float32": 2e-5, "float64": 1e-12}


class Case(NamedTuple):
    query: tuple
    key: tuple
    value_size: int
    mask: tuple | None = None
    mask_dtype: str = "bool"
    options: Mapping = MappingProxyType({})

    def make_arrays(self, dtype="float32"):
        """Return the query, the key, the value, the output's gradient and the mask."""
        rng = np.random.default_rng(0)
        shapes = [self.query, self.key]
        shapes += [(*shape[:-1], self.value_size) for shape in (self.key, self.query)]
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        if self.mask is None:
            return *arrays, None
        mask = np.asarray(rng.random(self.mask) < 0.7)
        if len(self.mask) > 1 and self.mask[-2] > 1:
            mask[..., 1, :] = False
            mask[..., 2, :64] = False
        if self.mask_dtype != "bool":
            mask = np.where(mask, rng.standard_normal(self.mask), -np.inf).astype(dtype)
        return *arrays, mask


CAUSAL, GROUPED = {"is_causal": True}, {"enable_gqa": True}
CASES = {
    "plain": Case((2, 3, 37, 9), (2, 3, 71, 9), 21),
    "causal": Case((1, 2, 150, 32), (1, 2, 150, 32), 32, options=CAUSAL),
    "causal with more keys": Case((2, 1, 35, 7), (2, 1, 140, 7), 3, options=CAUSAL),
    "causal with more queries": Case((1, 1, 270, 1), (1, 1, 67, 1), 70, options=CAUSAL),
    "one long head": Case((521, 10), (521, 10), 6, options=CAUSAL | {"scale": -0.3}),
    "one query": Case((3, 2, 1, 40), (3, 2, 131, 40), 24),
    "few grouped queries": Case(
        (2, 6, 3, 19), (2, 2, 150, 19), 37, (2, 6, 3, 150), options=GROUPED
    ),
    "few causal queries": Case((9, 2, 4, 24), (9, 2, 70, 24), 8, (9, 1, 1, 70), options=CAUSAL),
    "two queries": Case((2, 2, 2, 9), (2, 2, 67, 9), 5, (1, 67), "float"),
    "one key": Case((3, 2, 50, 12), (3, 2, 1, 12), 12),
    "3-D": Case((5, 17, 14), (5, 17, 14), 2, (17, 17)),
    "5-D": Case((2, 3, 2, 99, 8), (2, 3, 2, 103, 8), 8, (2, 1, 2, 99, 103), "float"),
    "broadcast keys": Case((2, 3, 20, 8), (1, 1, 133, 8), 8),
    "grouped": Case((2, 6, 33, 16), (2, 2, 200, 16), 5, (6, 33, 200), options=GROUPED),
    "one key head": Case((1, 4, 260, 20), (1, 1, 260, 20), 20, options=GROUPED | CAUSAL),
    "padding mask": Case((3, 2, 41, 8), (3, 2, 77, 8), 8, (3, 1, 1, 77)),
    "row mask": Case((2, 2, 131, 8), (2, 2, 77, 8), 8, (131, 1), "float"),
    "scalar mask": Case((2, 2, 41, 8), (2, 2, 9, 8), 8, (), "float"),
    "additive mask": Case((2, 2, 70, 8), (2, 2, 130, 8), 8, (70, 130), "float"),
    "causal and masked": Case((2, 2, 70, 8), (2, 2, 70, 8), 8, (2, 1, 70, 70), options=CAUSAL),
    "dropout": Case((2, 3, 37, 8), (2, 3, 139, 8), 5, options={"dropout_p": 0.3}),
    "everything": Case(
        (1, 2, 203, 12), (1, 1, 205, 12), 7, (205,), options=GROUPED | CAUSAL | {"dropout_p": 0.5}
    ),
}


@pytest.fixture
def op_names(monkeypatch):
    return install_guard_zones(monkeypatch)


@pytest.fixture
def thread_count(request):
    previous_count = anygrad.get_num_threads()
    anygrad.set_num_threads(request.param)
    yield
    anygrad.set_num_threads(previous_count)


def make_tensors(arrays, library=anygrad):
    tensors = [None if x is None else library.from_numpy(x) for x in arrays]
    return [x.requires_grad_() for x in tensors[:3]] + tensors[3:]


def make_step(options, library=anygrad):
    def compute_output_and_grads(q, k, v, output_grad, mask):
        output = library.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
        return output.detach(), *library.autograd.grad(output, (q, k, v), output_grad)

    return compute_output_and_grads


def run_seeded(function, *args):
    anygrad.manual_seed(5)
    return *function(*args), anygrad.rand(3)  # The generator must end in the same state.


def run_portable(function, *args):
    with pytest.MonkeyPatch.context() as monkeypatch, np.errstate(all="ignore"):
        monkeypatch.setenv("ANYGRAD_COMPILE", "0")
        return run_seeded(function, *args)


def assert_close(actual, expected, tolerance=TOLERANCES["float32"]):
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype is b.dtype
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), rtol=tolerance, atol=tolerance)


def check_against_portable(function, args, tolerance=TOLERANCES["float32"]):
    assert_close(run_seeded(function, *args), run_portable(function, *args), tolerance)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("thread_count", [1, 3], indirect=True)
@pytest.mark.usefixtures("thread_count")
def test_kernels_equal_the_portable_body(name, op_names):
    check_against_portable(make_step(CASES[name].options), make_tensors(CASES[name].make_arrays()))
    assert op_names == BOTH_OPS


@pytest.mark.parametrize("name", ["two queries", "additive mask", "everything"])
def test_float64_kernels_equal_the_portable_body(name, op_names):
    tensors = make_tensors(CASES[name].make_arrays("float64"))
    check_against_portable(make_step(CASES[name].options), tensors, TOLERANCES["float64"])
    assert op_names == BOTH_OPS


@pytest.mark.parametrize("name", [x for x in CASES if x not in ("dropout", "everything")])
def test_kernels_equal_pytorch(name):
    torch, case = pytest.importorskip("torch"), CASES[name]
    arrays, options = case.make_arrays(), case.options
    actual = make_step(options)(*make_tensors(arrays))
    if case.mask is not None:  # PyTorch needs a mask of two dimensions, and no `is_causal` with it.
        mask = np.broadcast_to(arrays[-1], (*case.query[:-1], case.key[-2]))
        mask = np.tril(mask) if options.get("is_causal") else mask.copy()
        arrays, options = (*arrays[:-1], mask), options | {"is_causal": False}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = make_step(options, torch)(*make_tensors(arrays, torch))
    assert_close(actual, [anygrad.from_numpy(x.numpy()) for x in expected])


@pytest.mark.parametrize("name", ["causal", "5-D", "broadcast keys", "row mask", "everything"])
@pytest.mark.parametrize("thread_count", [3], indirect=True)
@pytest.mark.usefixtures("thread_count")
def test_compiled_kernels_equal_the_portable_body(name, op_names):
    step, tensors = make_step(CASES[name].options), make_tensors(CASES[name].make_arrays())
    compiled = anygrad.compile(step, fullgraph=True)
    for _ in range(4):
        compiled(*tensors)
    assert op_names[:2] == BOTH_OPS
    op_names.clear()
    assert_close(run_seeded(compiled, *tensors), run_portable(step, *tensors))
    assert not op_names


@pytest.mark.parametrize("name", ["3-D", "padding mask"])
def test_compile_decomposes_short_sequences(name, op_names):
    step, tensors = make_step({}), make_tensors(CASES[name].make_arrays())
    actual = compile_with_warmup(step)(*tensors)
    assert not op_names
    assert_close(actual, step(*tensors))
    assert op_names == BOTH_OPS


@pytest.mark.parametrize(("vector_bytes", "register_count"), [(16, 16), (16, 32), (64, 32)])
def test_kernels_support_other_vector_widths(vector_bytes, register_count, op_names, monkeypatch):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes, register_count=register_count)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    for case in (CASES["everything"], CASES["two queries"]):
        check_against_portable(make_step(case.options), make_tensors(case.make_arrays()))
    assert op_names == BOTH_OPS * 2


LAYOUTS = {
    "heads of a projection": lambda x: (
        x.swapaxes(1, 2).repeat(2, 2)[:, :, : x.shape[1]].swapaxes(1, 2)
    ),
    "column-major": np.asfortranarray,
    "reversed rows": lambda x: x[:, ::-1, ::-1],
    "reversed columns": lambda x: x[..., ::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_read_strided_operands(layout, op_names):
    case = Case((2, 3, 21, 12), (2, 3, 35, 12), 9, (2, 3, 21, 35), "float")
    check_against_portable(make_step({}), make_tensors(map(LAYOUTS[layout], case.make_arrays())))
    assert op_names == BOTH_OPS


@pytest.mark.parametrize("axes", [(0, 2, 1, 3), (1, 2, 0, 3)], ids=["batch first", "time first"])
def test_output_has_the_memory_order_of_the_projection(axes):
    q, k, v = (x.permute(axes) for x in anygrad.randn(19, 21, 6, 8).chunk(3, 2))
    output = to_numpy(F.scaled_dot_product_attention(q, k, v))
    assert output.transpose(np.argsort(axes)).flags.c_contiguous


@pytest.mark.parametrize("fill_value", [-1e9, np.finfo(np.float32).min])
def test_a_row_masked_by_a_large_finite_value_has_uniform_weights(fill_value, op_names):
    *arrays, mask = CASES["additive mask"].make_arrays()
    check_against_portable(make_step({}), make_tensors([*arrays, np.maximum(mask, fill_value)]))
    assert op_names == BOTH_OPS


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("name", ["plain", "additive mask", "one query"])
def test_non_finite_values_propagate(name, index, value):
    arrays = CASES[name].make_arrays()
    arrays[index][0, 1, -1, 2] = value
    step, tensors = make_step({}), make_tensors(arrays)
    actual, expected = run_seeded(step, *tensors), run_portable(step, *tensors)
    assert_close(actual[:1], expected[:1])
    assert_close(*([x.where(x.isfinite(), np.nan) for x in xs] for xs in (actual, expected)))


@pytest.mark.parametrize("name", ["plain", "one query"])
def test_backward_recomputes_large_scores_exactly(name):
    check_against_portable(
        lambda *args: make_step({"scale": 1e8})(*args)[::3], make_tensors(CASES[name].make_arrays())
    )


def compute_loss(q, k, v, mask):
    options = CASES["everything"].options
    return F.scaled_dot_product_attention(q, k, v, mask, **options).sin().sum((0, 2, 3))


def compute_second_derivatives(q, k, v, mask):
    grads = grad(compute_loss(q, k, v, mask).sum(), (q, k, v), create_graph=True)
    return grad(sum(x.square().sum() for x in grads), (q, k, v))


TRANSFORMS = {
    "second order": compute_second_derivatives,
    "jacrev": lambda *args: [x.detach() for x in func.jacrev(compute_loss, (0, 1, 2))(*args)],
    "checkpoint": lambda *args: grad(checkpoint(compute_loss, *args).sum(), args[:3]),
    "vmap": lambda q, *args: [
        x.detach()
        for x in func.vmap(lambda x: compute_loss(x, *args), randomness="same")(
            anygrad.stack([q, -q])
        )
    ],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_transforms_use_the_same_dropout_mask(name, is_compiled, op_names):
    q, k, v, _, mask = make_tensors(
        Case((1, 2, 49, 8), (1, 1, 51, 8), 7, (51,)).make_arrays("float64")
    )
    function = TRANSFORMS[name]
    if is_compiled:
        function = anygrad.compile(TRANSFORMS[name], fullgraph=True)
        for _ in range(4):
            function(q, k, v, mask)
    expected = run_portable(TRANSFORMS[name], q, k, v, mask)
    assert_close(run_seeded(function, q, k, v, mask), expected, TOLERANCES["float64"])
    assert ("attention" in op_names) == (name != "vmap")


def test_eager_backward_follows_a_compiled_forward_with_dropout(op_names):
    q, k, v, _, mask = make_tensors(CASES["everything"].make_arrays())
    compiled = anygrad.compile(compute_loss, fullgraph=True)
    for seed in range(5):
        results = []
        for function in (compiled, compute_loss):
            anygrad.manual_seed(seed)
            results.append(grad(function(q, k, v, mask).sum(), (q, k, v)))
        assert_close(*results)
    assert op_names[-3:] == ["attention_backward", *BOTH_OPS]


@pytest.mark.parametrize("dtype", [anygrad.float16, anygrad.bfloat16])
def test_half_precision_is_computed_in_float32(dtype, op_names):
    *tensors, mask = make_tensors(CASES["padding mask"].make_arrays())
    tensors = [x.to(dtype) for x in tensors]
    actual = make_step({})(*tensors, mask)
    assert op_names == BOTH_OPS
    assert_close(
        actual, [x.to(dtype) for x in make_step({})(*(x.float() for x in tensors), mask)], 0
    )


def test_a_mask_that_requires_grad_gets_its_gradient():
    q, k, v, _, mask = make_tensors(CASES["additive mask"].make_arrays())
    check_against_portable(
        lambda: grad(F.scaled_dot_product_attention(q, k, v, mask.requires_grad_()).sum(), mask), ()
    )


def test_overwriting_the_mask_before_backward_preserves_gradients(op_names):
    q, k, v, output_grad, mask = make_tensors(CASES["padding mask"].make_arrays())
    expected = make_step({})(q, k, v, output_grad, mask)[1:]
    output = F.scaled_dot_product_attention(q, k, v, mask)
    mask.fill_(True)
    assert_close(grad(output, (q, k, v), output_grad), expected, 0)
    assert op_names == BOTH_OPS * 2


@pytest.mark.parametrize("mode", ["eager", "compiled forward", "compiled step"])
def test_output_can_change_in_place_before_backward(mode, op_names):
    case = CASES["everything"]
    q, k, v, output_grad, mask = make_tensors(case.make_arrays())

    def compute_output(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, **case.options)

    def compute_grads(forward, q, k, v):
        output = forward(q, k, v)
        output += q[..., : case.value_size]
        return grad(output, (q, k, v), output_grad)

    expected = run_portable(compute_grads, compute_output, q, k, v)
    forward = anygrad.compile(compute_output) if mode == "compiled forward" else compute_output
    step = partial(compute_grads, forward)
    step = anygrad.compile(step, fullgraph=True) if mode == "compiled step" else step
    for _ in range(4):
        assert_close(run_seeded(step, q, k, v), expected)
    assert op_names[:3] == ["attention", *BOTH_OPS]


def test_eager_recomputation_of_a_traced_checkpoint_selects_the_same_kernel(op_names):
    q, k, v, output_grad, mask = make_tensors(CASES["3-D"].make_arrays())
    compiled = anygrad.compile(lambda *args: checkpoint(F.scaled_dot_product_attention, *args))
    expected = make_step({})(q, k, v, output_grad, mask)[1:]
    with pytest.warns(CompileWarning, match="checkpoint"):
        for _ in range(4):
            assert_close(grad(compiled(q, k, v, mask), (q, k, v), output_grad), expected, 0)


@pytest.mark.parametrize("randomness", ["error", "different"])
def test_batched_backward_uses_the_dropout_mask_of_the_forward_pass(randomness, op_names):
    q, k, v, output_grad, _ = make_tensors(CASES["dropout"].make_arrays())

    def compute_grads():
        _, pullback = func.vjp(partial(F.scaled_dot_product_attention, dropout_p=0.3), q, k, v)
        batched = func.vmap(func.vmap(pullback), randomness=randomness)
        return batched(output_grad.expand(2, 3, *output_grad.shape))

    check_against_portable(compute_grads, ())
    assert [op_names.count(name) for name in BOTH_OPS] == [1, 0]


@pytest.mark.parametrize("name", ["additive mask", "broadcast keys", "everything"])
def test_large_attention_without_a_kernel_saves_no_weights(name, monkeypatch):
    q, k, v, _, mask = tensors = make_tensors(CASES[name].make_arrays())
    options = CASES[name].options
    expected = run_portable(make_step(options), *tensors)
    monkeypatch.setenv("ANYGRAD_COMPILE", "0")
    monkeypatch.setattr(fused_attention, "MIN_RECOMPUTED_SCORE_COUNT", 0)
    assert_close(run_seeded(make_step(options), *tensors), expected)
    tracemalloc.start()
    try:
        output = F.scaled_dot_product_attention(q, k, v, mask, **options)
        saved_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert output.requires_grad and saved_bytes < 2 * np.prod(q.shape[:-1]) * k.shape[-2]


def test_transformer_layers_use_the_kernels(op_names):
    model = nn.Transformer(16, 2, 1, 1, 8)
    source, target, padding = (
        anygrad.randn(19, 3, 16),
        anygrad.randn(13, 3, 16),
        anygrad.rand(3, 19) < 0.3,
    )

    def compute_grads():
        output = model(source, target, src_key_padding_mask=padding, tgt_is_causal=True)
        return grad(output.sin().sum(), list(model.parameters()))

    check_against_portable(compute_grads, ())
    assert [op_names.count(name) for name in BOTH_OPS] == [3, 3]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("thread_count", [2], indirect=True)
@pytest.mark.usefixtures("thread_count")
def test_memory_is_linear_in_the_length(is_compiled):
    length, step = 2048, make_step(CAUSAL | {"dropout_p": 0.1})
    step(*make_tensors(CASES["padding mask"].make_arrays()))
    tensors = make_tensors(Case((1, 1, length, 4), (1, 1, length, 4), 4, (length,)).make_arrays())
    step = compile_with_warmup(step) if is_compiled else step
    tracemalloc.start()
    try:
        step(*tensors)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < length**2  # A quarter of one score matrix.


def test_backward_splits_few_heads_over_many_threads():
    spec = attention.TensorSpec((1, 1, 4096, 64), (0, 0, 64, 1), "float32")
    op = attention.ExternOp(
        "attention_backward", attention.AttentionOptions(1.0, True), (spec.shape,) * 3
    )
    plan = attention.make_plan(op, (spec,) * 6, jit.get_host_cpu(), 16)
    assert min(launch.task_count for launch in plan.launches) >= 14
