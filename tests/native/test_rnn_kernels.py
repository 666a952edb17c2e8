"""The recurrent kernels equal the unrolled loop and PyTorch, in value and gradient."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from native.kernel_helpers import install_guard_zones
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.core.errors import ShapeError
from anygrad.func import jacrev
from anygrad.utils.checkpoint import checkpoint
from anygrad_numpy.codegen import jit

pytestmark = pytest.mark.backends("numpy")

LAYERS = {
    "tanh": ("RNN", {"bidirectional": True}),
    "relu": ("RNN", {"nonlinearity": "relu", "bias": False}),
    "gru": ("GRU", {"bidirectional": True, "batch_first": True}),
    "lstm": ("LSTM", {"num_layers": 2}),
    "projected_lstm": ("LSTM", {"proj_size": 11, "bidirectional": True, "bias": False}),
}
BOTH_OP_NAMES = {"rnn", "rnn_backward"}
INPUT_SIZE = 3
LENGTHS = [2, 7, 1, 7, 3, 5, 5, 2, 6, 1, 4, 7, 2]


@pytest.fixture
def op_names(monkeypatch):
    return install_guard_zones(monkeypatch)


@pytest.fixture(params=[1, 3])
def thread_count(request):
    original_thread_count = anygrad.get_num_threads()
    anygrad.set_num_threads(request.param)
    yield
    anygrad.set_num_threads(original_thread_count)


def make_layer(name, hidden_size, library=anygrad):
    class_name, options = LAYERS[name]
    return getattr(library.nn, class_name)(INPUT_SIZE, hidden_size, **options)


def sample_inputs(layer, step_count, batch_size):
    """Return the input and each initial state, as arrays."""
    rng = np.random.default_rng(0)
    leading_shape = (batch_size, step_count) if layer.batch_first else (step_count, batch_size)
    state_shape = (layer.num_layers * (1 + layer.bidirectional), batch_size)
    shapes = [(*leading_shape, INPUT_SIZE), (*state_shape, layer.proj_size or layer.hidden_size)]
    if isinstance(layer, nn.LSTM):
        shapes.append((*state_shape, layer.hidden_size))
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def convert_inputs(arrays, library=anygrad):
    return [library.tensor(array, requires_grad=True) for array in arrays]


def compute_outputs(layer, inputs, lengths=None, library=anygrad):
    x, *state = inputs
    if lengths:
        x = library.nn.utils.rnn.pack_padded_sequence(x, lengths, layer.batch_first, False)
    output, final_state = layer(x, tuple(state) if len(state) == 2 else state[0])
    return [output.data if lengths else output, *(final_state if state[1:] else [final_state])]


def compute_outputs_and_grads(layer, inputs, lengths=None, library=anygrad):
    outputs = compute_outputs(layer, inputs, lengths, library)
    loss = sum(output.sin().sum() for output in outputs)
    return [*outputs, *library.autograd.grad(loss, [*inputs, *layer.parameters()])]


def assert_all_close(actual_tensors, expected_tensors, tolerance=1e-5):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        actual, expected = to_numpy(actual), to_numpy(expected)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, tolerance * scale, strict=True)


def assert_matches_unrolled_loop(monkeypatch, op_names, function, tolerance=1e-5):
    """Compare `function()` with and without kernels, and return the names of the ops it ran."""
    op_names.clear()
    with monkeypatch.context() as patch:
        patch.setenv("ANYGRAD_COMPILE", "0")
        expected = function()
    assert not op_names
    assert_all_close(function(), expected, tolerance)
    return {name for name in op_names if name.startswith("rnn")}


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_match_unrolled_loop_on_odd_sizes(monkeypatch, op_names, name):
    sizes = [(1, 1, 12), (4, 2, 16), (3, 3, 67), (2, 9, 33), (5, 17, 41), (3, 1, 83)]
    for step_count, batch_size, hidden_size in sizes + [(3, 4, 1)] * (name != "projected_lstm"):
        layer = make_layer(name, hidden_size)
        inputs = convert_inputs(sample_inputs(layer, step_count, batch_size))
        run_layer = partial(compute_outputs_and_grads, layer, inputs)
        assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == BOTH_OP_NAMES


@pytest.mark.usefixtures("thread_count")
@pytest.mark.parametrize("name", ["gru", "projected_lstm"])
def test_kernels_match_unrolled_loop_on_packed_sequences(monkeypatch, op_names, name):
    layer = make_layer(name, 45)
    inputs = convert_inputs(sample_inputs(layer, max(LENGTHS), len(LENGTHS)))
    run_layer = partial(compute_outputs_and_grads, layer, inputs, LENGTHS)
    assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == BOTH_OP_NAMES


@pytest.mark.parametrize("name", LAYERS)
def test_kernels_match_pytorch(op_names, name):
    torch = pytest.importorskip("torch")
    layer, torch_layer = make_layer(name, 19), make_layer(name, 19, torch)
    layer.load_state_dict({key: x.numpy() for key, x in torch_layer.state_dict().items()})
    arrays = sample_inputs(layer, 6, 7)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # It warns on projections.
        expected = compute_outputs_and_grads(
            torch_layer, convert_inputs(arrays, torch), None, torch
        )
    assert_all_close(compute_outputs_and_grads(layer, convert_inputs(arrays)), expected)
    assert set(op_names) >= BOTH_OP_NAMES


@pytest.mark.parametrize(("vector_bytes", "register_count"), [(16, 16), (16, 32), (64, 32)])
def test_kernels_work_at_other_vector_widths(monkeypatch, op_names, vector_bytes, register_count):
    cpu = jit.get_host_cpu()._replace(vector_bytes=vector_bytes, register_count=register_count)
    monkeypatch.setattr(jit, "get_host_cpu", lambda: cpu)
    layer = make_layer("relu", 69)
    run_layer = partial(
        compute_outputs_and_grads, layer, convert_inputs(sample_inputs(layer, 3, 7))
    )
    assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == BOTH_OP_NAMES


def test_float64_kernels_match_unrolled_loop(monkeypatch, op_names):
    layer = make_layer("lstm", 21).double()
    inputs = convert_inputs([x.astype(np.float64) for x in sample_inputs(layer, 4, 5)])
    run_layer = partial(compute_outputs_and_grads, layer, inputs)
    assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer, 1e-13) == BOTH_OP_NAMES


@pytest.mark.parametrize("name", ["gru", "projected_lstm"])
def test_forward_kernel_runs_without_saving_for_backward(monkeypatch, op_names, name):
    layer = make_layer(name, 37)
    run_layer = partial(compute_outputs, layer, convert_inputs(sample_inputs(layer, 4, 5)))
    with anygrad.no_grad():
        assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == {"rnn"}


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["relu", "gru", "lstm"])
def test_non_finite_input_affects_only_its_sequence(monkeypatch, op_names, name, value):
    layer = make_layer(name, 9)
    arrays = sample_inputs(layer, 4, 4)
    arrays[0][1, 1, 0] = value
    run_layer = partial(compute_outputs_and_grads, layer, convert_inputs(arrays))
    assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == BOTH_OP_NAMES
    assert run_layer()[1][:, [0, 2, 3]].isfinite().all()


def test_strided_operands_and_unused_outputs_match_unrolled_loop(monkeypatch, op_names):
    layer, x = nn.LSTM(INPUT_SIZE, 10), anygrad.randn(4, 5, INPUT_SIZE)
    layer.weight_hh_l0 = nn.Parameter(anygrad.randn(10, 40).T / 4)
    state = anygrad.randn(1, 1, 10, requires_grad=True)

    def compute_grads():
        _, (_, c) = layer(x, (state.expand(1, 5, 10),) * 2)
        return anygrad.autograd.grad(c.sum(), [state, *layer.parameters()])

    assert assert_matches_unrolled_loop(monkeypatch, op_names, compute_grads) == BOTH_OP_NAMES


def test_autocast_runs_the_kernels_in_float32(monkeypatch, op_names):
    layer = make_layer("gru", 9)
    inputs = convert_inputs(sample_inputs(layer, 4, 5))
    with anygrad.autocast("cpu", anygrad.bfloat16):
        run_layer = partial(compute_outputs, layer, inputs)
        assert assert_matches_unrolled_loop(monkeypatch, op_names, run_layer) == {"rnn"}


@pytest.mark.parametrize(("name", "saved_count"), [("gru", 6), ("projected_lstm", 8)])
def test_saved_values_per_hidden_unit_are_bounded(name, saved_count):
    hidden_size, row_count = 64, 2000
    layer, x = make_layer(name, hidden_size), anygrad.randn(40, 50, INPUT_SIZE)
    layer(x)  # Builds the kernels.
    tracemalloc.start()
    try:
        output, _ = layer(x)
        saved_bytes = tracemalloc.get_traced_memory()[0] - output.numpy(force=True).nbytes
    finally:
        tracemalloc.stop()
    direction_count, itemsize = 2, 4
    assert saved_bytes / (direction_count * row_count * hidden_size * itemsize) < saved_count + 0.5


@pytest.mark.parametrize("lengths", [None, [3, 1]])
@pytest.mark.parametrize("name", ["gru", "projected_lstm"])
def test_second_order_gradients_match_unrolled_loop(monkeypatch, op_names, name, lengths):
    layer = make_layer(name, 12)
    inputs = convert_inputs(sample_inputs(layer, 3, 2))

    def compute_second_order_grads():
        loss = sum(output.sin().sum() for output in compute_outputs(layer, inputs, lengths))
        grads = anygrad.autograd.grad(loss, inputs, create_graph=True)
        return anygrad.autograd.grad(sum(x.square().sum() for x in grads), [*layer.parameters()])

    assert "rnn" in assert_matches_unrolled_loop(monkeypatch, op_names, compute_second_order_grads)


def test_vmap_and_jacrev_match_unrolled_loop(monkeypatch, op_names):
    layer, x = make_layer("gru", 4), anygrad.randn(2, 3, INPUT_SIZE)

    def compute_results():
        return [transform(lambda x: layer(x)[0])(x) for transform in (anygrad.vmap, jacrev)]

    assert "rnn" in assert_matches_unrolled_loop(monkeypatch, op_names, compute_results)


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_compiled_step_matches_eager(name):
    layer = make_layer(name, 19)
    inputs = convert_inputs(sample_inputs(layer, 7, 13))

    def run_layer(*inputs):
        return [x.detach() for x in compute_outputs_and_grads(layer, inputs)]

    assert_all_close(compile_with_warmup(run_layer)(*inputs), run_layer(*inputs))


def test_backward_runs_after_compiled_forward(op_names):
    layer, x = make_layer("lstm", 7), anygrad.randn(5, 2, INPUT_SIZE, requires_grad=True)

    def compute_loss(x):
        return layer(x)[0].sin().sum()

    actual = anygrad.autograd.grad(compile_with_warmup(compute_loss)(x), x)
    assert "rnn_backward" in op_names
    assert_all_close(actual, anygrad.autograd.grad(compute_loss(x), x))


def test_plan_size_is_independent_of_step_count():
    layer = make_layer("gru", 2)

    def count_plan_lines(step_count):
        run_step = anygrad.compile(
            lambda x: anygrad.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0), fullgraph=True
        )
        for _ in range(5):
            run_step(anygrad.ones(2, step_count, INPUT_SIZE))
        assert "rnn_backward" in run_step.explain()
        return len(run_step.explain().splitlines())

    assert count_plan_lines(2500) <= count_plan_lines(10) + 5  # Long sums are split.


def test_weight_of_wrong_shape_raises_before_any_kernel_runs(op_names):
    layer = nn.GRU(INPUT_SIZE, 4)
    layer.weight_hh_l0 = nn.Parameter(anygrad.zeros(12, 3))
    with pytest.raises(ShapeError):
        layer(anygrad.randn(5, 2, INPUT_SIZE))
    assert "rnn" not in op_names


def test_negative_batch_size_raises():
    sequence = nn.utils.rnn.PackedSequence(anygrad.randn(4, INPUT_SIZE), anygrad.tensor([5, -1]))
    with pytest.raises(ShapeError, match="non-negative"):
        nn.GRU(INPUT_SIZE, 4)(sequence)


def test_checkpointed_layer_has_the_same_gradients(op_names):
    layer, x = make_layer("lstm", 7), anygrad.randn(5, 2, INPUT_SIZE, requires_grad=True)

    def compute_loss(x):
        return layer(x)[0].sin().sum()

    actual = anygrad.autograd.grad(checkpoint(compute_loss, x), x)
    assert op_names.count("rnn") == 2 * layer.num_layers
    assert_all_close(actual, anygrad.autograd.grad(compute_loss(x), x), tolerance=0)


def test_empty_batch_gives_empty_results():
    output, (h, c) = make_layer("lstm", 7)(anygrad.zeros(5, 0, INPUT_SIZE))
    assert (output.shape, h.shape, c.shape) == ((5, 0, 7), (2, 0, 7), (2, 0, 7))
