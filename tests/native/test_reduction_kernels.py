"""The generated kernels of the norms, softmax, cross-entropy, sums and the embedding gradient."""

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import COMPILE_WARMUP_CALL_COUNT

import anygrad
from anygrad.nn import functional as F
from anygrad_numpy.codegen import jit
from anygrad_numpy.kernels import reduction, reduction_schedule, scatter

pytestmark = pytest.mark.backends("numpy")

IMAGE_SHAPE, ROWS_SHAPE = (5, 21, 13, 15), (7, 19, 131)
CHANNELS_LAST = (0, 2, 3, 1)


@pytest.fixture
def op_names(monkeypatch):
    return install_guard_zones(monkeypatch)


def make_array(shape, order=None, dtype=np.float32, seed=0):
    """Return normal random values whose axes are stored in `order`, outermost first."""
    order = order or range(len(shape))
    values = np.random.default_rng(seed).standard_normal([shape[axis] for axis in order])
    return values.astype(dtype).transpose(np.argsort(order))


def make_labels(library, x):
    shape = (x.shape[0], *x.shape[2:])
    return library.tensor(np.random.default_rng(1).integers(x.shape[1], size=shape))


def compute_results(library, function, arrays):
    """Return the output and the gradients, for an output gradient with the output's layout."""
    tensors = [library.from_numpy(x).requires_grad_() for x in arrays]
    output = function(library, *tensors)
    grad = np.empty_like(output.detach().numpy())
    grad[...] = make_array(grad.shape, seed=9) + 0.5
    grads = library.autograd.grad(output, tensors, library.from_numpy(grad))
    return [x.detach().numpy() for x in (output, *grads)]


def compute_portable_results(monkeypatch, function, arrays):
    with monkeypatch.context() as patch:
        patch.setattr(reduction, "MIN_NUMEL", np.inf)
        patch.setattr(scatter, "MIN_NUMEL", np.inf)
        return compute_results(anygrad, function, [x.astype(np.float64) for x in arrays])


def assert_results_close(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = 20 * np.finfo(actual.dtype).eps * scale
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def apply_batch_norm(library, x, weight, bias):
    return library.nn.functional.batch_norm(x, None, None, weight, bias, training=True)


def apply_eval_batch_norm(library, x, weight, bias):
    variance = weight.detach().abs() + 1
    return library.nn.functional.batch_norm(x, bias.detach() * 2, variance, weight, bias)


def apply_instance_norm(library, x, weight, bias):
    return library.nn.functional.instance_norm(x, weight=weight, bias=bias)


def apply_group_norm(library, x, weight, bias):
    return library.nn.functional.group_norm(x, 7, weight, bias)


def apply_layer_norm(library, x, *parameters):
    return library.nn.functional.layer_norm(x, x.shape[-1:], *parameters)


def apply_rms_norm(library, x, weight):
    return library.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def apply_cross_entropy(library, x):
    return library.nn.functional.cross_entropy(x, make_labels(library, x), ignore_index=3)


def apply_smoothed_cross_entropy(library, x):
    weight = library.linspace(0.5, 2, x.shape[1], dtype=library.float64).to(x.dtype)
    return library.nn.functional.cross_entropy(
        x, make_labels(library, x), weight, ignore_index=3, label_smoothing=0.25
    )


def apply_embedding(library, table):
    indices = np.random.default_rng(1).integers(len(table) - 2, size=(9, 61))
    return library.nn.functional.embedding(library.tensor(indices), table)


def apply_softmax(library, x):
    return x.softmax(1)


# Each row has the function, the input's shape and memory order, and the parameters' shapes.
CASES = {
    f"{function.__name__.removeprefix('apply_')}-{name}": (function, IMAGE_SHAPE, order, shapes)
    for function, shapes in [
        (apply_batch_norm, [(21,)] * 2),
        (apply_eval_batch_norm, [(21,)] * 2),
        (apply_instance_norm, [(21,)] * 2),
        (apply_group_norm, [(21,)] * 2),
        (apply_softmax, []),
        (apply_smoothed_cross_entropy, []),
    ]
    for name, order in [("contiguous", None), ("channels_last", CHANNELS_LAST)]
} | {
    "batch_norm-wide": (apply_batch_norm, (19, 2051), None, [(2051,)] * 2),
    "batch_norm-one_channel": (apply_batch_norm, (20011, 1), None, [(1,)] * 2),
    "group_norm-large_groups": (apply_group_norm, (2, 14, 97, 97), CHANNELS_LAST, [(14,)] * 2),
    "layer_norm": (apply_layer_norm, ROWS_SHAPE, None, [(131,)] * 2),
    "layer_norm-transposed": (apply_layer_norm, ROWS_SHAPE, (0, 2, 1), [(131,)] * 2),
    "layer_norm-one_row": (apply_layer_norm, (20011,), None, [(20011,)] * 2),
    "layer_norm-no_parameters": (apply_layer_norm, (3001, 7), None, []),
    "rms_norm": (apply_rms_norm, ROWS_SHAPE, None, [(19, 131)]),
    "log_softmax": (lambda library, x: x.log_softmax(-1), (29, 1201), None, []),
    "logsumexp": (lambda library, x: x.logsumexp((0, 2)), ROWS_SHAPE, None, []),
    "cross_entropy": (apply_cross_entropy, (301, 67), None, []),
    "var": (lambda library, x: x.var((0, 2)), ROWS_SHAPE, None, []),
    "mean": (lambda library, x: x.mean((2, 3)), (17, 21, 13, 15), CHANNELS_LAST, []),
    "sum": (lambda library, x: x.sum(0), (1001, 67), None, []),
    "embedding": (apply_embedding, (53, 37), None, []),
}


def make_case(name, dtype=np.float32):
    function, shape, order, parameter_shapes = CASES[name]
    parameters = [make_array(x, None, dtype, i + 1) for i, x in enumerate(parameter_shapes)]
    return function, [make_array(shape, order, dtype), *parameters]


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_portable_body(name, op_names, monkeypatch):
    function, arrays = make_case(name)
    expected = compute_portable_results(monkeypatch, function, arrays)
    assert not op_names
    assert_results_close(compute_results(anygrad, function, arrays), expected)
    assert len(op_names) == (1 if name in ("mean", "sum", "embedding") else 2)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_pytorch(name):
    torch = pytest.importorskip("torch")
    function, arrays = make_case(name)
    expected = compute_results(torch, function, [x.astype(np.float64) for x in arrays])
    assert_results_close(compute_results(anygrad, function, arrays), expected)


@pytest.mark.parametrize("name", ["batch_norm-channels_last", "cross_entropy", "embedding"])
def test_float64_kernels_match_the_portable_body(name, op_names, monkeypatch):
    function, arrays = make_case(name, np.float64)
    expected = compute_portable_results(monkeypatch, function, arrays)
    assert_results_close(compute_results(anygrad, function, arrays), expected)
    assert op_names


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("name", ["batch_norm-channels_last", "cross_entropy", "embedding"])
def test_kernels_support_other_vector_widths(name, vector_bytes, op_names, monkeypatch):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    function, arrays = make_case(name)
    expected = compute_portable_results(monkeypatch, function, arrays)
    assert_results_close(compute_results(anygrad, function, arrays), expected)
    assert op_names


@pytest.mark.parametrize("seed", range(12))
def test_random_reductions_match_numpy(seed, op_names, monkeypatch):
    def compute_reductions(xp, x, y, first_axes, second_axes):
        shifted = x - xp.max(x, axis=first_axes, keepdims=True)
        return shifted, xp.sum(shifted * y, axis=second_axes, keepdims=True)

    monkeypatch.setattr(reduction, "MIN_NUMEL", 2)
    for name in ("_MIN_TILE_NUMEL", "_MIN_CONTIGUOUS_NUMEL", "_MIN_NUMEL_PER_PARTIAL"):
        monkeypatch.setattr(reduction_schedule, name, 4)
    rng = np.random.default_rng(seed)
    shape = tuple(rng.permutation([37, *rng.choice([1, 2, 5, 19], 3)]).tolist())
    x = make_array(shape, rng.permutation(4).tolist(), np.float64)
    y = make_array([rng.choice([1, size]) for size in shape], None, np.float64, 1)
    args = x, y, *(tuple(np.flatnonzero(rng.random(4) < 0.5).tolist()) for _ in range(2))
    results = reduction.try_fused_reduction(compute_reductions, *args)
    for actual, expected in zip(results, compute_reductions(np, *args), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-11, strict=True)
    assert op_names == ["reduction"]


def test_class_weight_gradient_matches_log_softmax_and_nll_loss(op_names):
    def apply_fused(library, x, weight):
        return F.cross_entropy(x, make_labels(library, x), weight, ignore_index=3)

    def apply_composed(library, x, weight):
        return F.nll_loss(x.log_softmax(1), make_labels(library, x), weight, ignore_index=3)

    arrays = [make_array((301, 67)), np.abs(make_array((67,), seed=1))]
    actual = compute_results(anygrad, apply_fused, arrays)
    assert op_names == ["reduction"] * 2
    assert_results_close(actual, compute_results(anygrad, apply_composed, arrays))


@pytest.mark.parametrize("name", ["batch_norm-contiguous", "layer_norm"])
def test_mutating_the_input_before_backward_raises(name):
    function, arrays = make_case(name)
    x, *parameters = (anygrad.tensor(array, requires_grad=True) * 1 for array in arrays)
    loss = function(anygrad, x, *parameters).sum()
    x += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("shape", [(7, 5), (301, 67)])
def test_logits_can_be_mutated_after_cross_entropy(shape, is_compiled):
    def compute_grads(x, mutates_logits):
        logits = x * 2
        loss = apply_smoothed_cross_entropy(anygrad, logits)
        if mutates_logits:
            logits[:, 0] = -np.inf
        (grad,) = anygrad.autograd.grad(loss, x, retain_graph=True)
        (differentiable_grad,) = anygrad.autograd.grad(loss, x, create_graph=True)
        return grad, *anygrad.autograd.grad(differentiable_grad.square().sum(), x)

    x = anygrad.tensor(make_array(shape), requires_grad=True)
    function = anygrad.compile(compute_grads, fullgraph=True) if is_compiled else compute_grads
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        results = function(x, True)
    assert_results_close([y.numpy() for y in results], [y.numpy() for y in compute_grads(x, False)])


@pytest.mark.parametrize("name", ["batch_norm-channels_last", "layer_norm", "embedding"])
def test_results_do_not_depend_on_the_thread_count(name):
    function, arrays = make_case(name)
    previous_count, results = anygrad.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            anygrad.set_num_threads(thread_count)
            results.append(compute_results(anygrad, function, arrays))
    finally:
        anygrad.set_num_threads(previous_count)
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("name", ["batch_norm-channels_last", "group_norm-channels_last"])
def test_results_keep_the_memory_order_of_the_input(name):
    function, arrays = make_case(name)
    assert function(anygrad, *map(anygrad.from_numpy, arrays)).numpy().strides == arrays[0].strides


@pytest.mark.parametrize(
    "make_view",
    [
        lambda x: x[::-1, :131],
        lambda x: x[:, ::-2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["reversed_rows", "strided_columns", "broadcast_rows", "broadcast_columns", "unaligned"],
)
def test_strided_operands_give_the_same_results(make_view, op_names):
    def compute_centered(xp, x):
        return x - xp.max(x, axis=(1,), keepdims=True)

    x = make_view(make_array((151, 263)))
    actual = reduction.try_fused_reduction(compute_centered, x)
    np.testing.assert_array_equal(actual, compute_centered(np, x))
    assert op_names == ["reduction"]


@pytest.mark.parametrize("name", ["log_softmax", "cross_entropy", "batch_norm-channels_last"])
def test_nan_and_infinity_propagate_as_in_the_portable_body(name, monkeypatch):
    function, arrays = make_case(name)
    arrays[0][0, 1], arrays[0][1, -1], arrays[0][2, 5] = np.nan, np.inf, -np.inf
    expected = compute_portable_results(monkeypatch, function, arrays)
    assert_results_close(compute_results(anygrad, function, arrays), expected)


def test_variance_is_accurate_when_the_mean_is_large(op_names):
    x = make_array((20011, 19)) + 1e4
    mean, variance = anygrad.zeros(19), anygrad.zeros(19)
    F.batch_norm(anygrad.from_numpy(x), mean, variance, training=True, momentum=1.0)
    np.testing.assert_allclose(mean.numpy(), x.mean(0, np.float64), rtol=2e-7)
    np.testing.assert_allclose(variance.numpy(), x.var(0, np.float64, ddof=1), rtol=1e-5)
    assert op_names == ["reduction"]


@pytest.mark.parametrize("shape", [(10**7, 1), (10**7 // 2, 2)])
def test_long_sums_are_accurate(shape):
    total = reduction.try_sum(np.full(shape, 0.1, np.float32), (0,))
    np.testing.assert_allclose(total, shape[0] * 0.1, rtol=1e-6)


def test_cross_entropy_rejects_a_label_out_of_range():
    labels = anygrad.zeros(301, dtype=anygrad.int64)
    labels[200] = 67
    with pytest.raises(IndexError, match="67"):
        F.cross_entropy(anygrad.zeros(301, 67), labels)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm-channels_last", "var"])
def test_compiled_results_match_the_kernels(name):
    function, arrays = make_case(name)

    def compute_grads(*tensors):
        output = function(anygrad, *tensors)
        return output.detach(), *anygrad.autograd.grad(output.sin().sum(), tensors)

    tensors = [anygrad.from_numpy(x).requires_grad_() for x in arrays]
    compiled = anygrad.compile(compute_grads, fullgraph=True)
    for _ in range(4):
        results = compiled(*tensors)
    assert_results_close([x.numpy() for x in results], [x.numpy() for x in compute_grads(*tensors)])


@pytest.mark.parametrize("name", ["batch_norm-channels_last", "layer_norm", "cross_entropy"])
def test_second_order_gradients_match_finite_differences(name):
    function, arrays = make_case(name, np.float64)
    x, *parameters = map(anygrad.from_numpy, arrays)
    direction = anygrad.from_numpy(make_array(x.shape, None, np.float64, 5))

    def compute_slope(x, create_graph=False):
        loss = function(anygrad, x.requires_grad_(), *parameters).sin().sum()
        return (anygrad.autograd.grad(loss, x, create_graph=create_graph)[0] * direction).sum()

    difference = compute_slope(x + 1e-5 * direction) - compute_slope(x - 1e-5 * direction)
    curvature = (anygrad.autograd.grad(compute_slope(x, True), x)[0] * direction).sum()
    assert curvature.item() == pytest.approx(difference.item() / 2e-5, rel=1e-6)


def test_cross_entropy_hessian_supports_batched_labels():
    compute_hessian = anygrad.func.hessian(F.cross_entropy)
    batch, labels = (
        anygrad.tensor(make_array((3, 2, 5))),
        anygrad.tensor([[0, 4], [1, -100], [2, 2]]),
    )
    expected = anygrad.stack([*map(compute_hessian, batch, labels)])
    assert_results_close([anygrad.vmap(compute_hessian)(batch, labels).numpy()], [expected.numpy()])


def test_vmap_matches_a_loop_over_the_kernels():
    function, (x, *parameters) = make_case("layer_norm")
    batch, parameters = anygrad.tensor(np.stack([x, x * x])), [*map(anygrad.tensor, parameters)]
    compute_grad = anygrad.func.grad(lambda x: function(anygrad, x, *parameters).sin().sum())
    expected = anygrad.stack([compute_grad(x) for x in batch])
    assert_results_close([anygrad.vmap(compute_grad)(batch).numpy()], [expected.numpy()])
