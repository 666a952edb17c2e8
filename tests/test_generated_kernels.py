"""Compares compiled training steps and single kernels with eager execution.

On `numpy`, each test also runs with narrower vectors, and as a GPU launch plan emulated on the
host.
"""

import numpy as np
import pytest
from gpu.emulated_gpu import emulate_gpu, lower_cublas_threshold
from support import compile_with_warmup, to_numpy

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad_numpy.codegen import jit

pytestmark = pytest.mark.backends("numpy", "cupy")


@pytest.fixture(
    params=["default", "32-byte vectors", "16-byte vectors", "emulated GPU"], autouse=True
)
def select_code_generator(request, backend, monkeypatch):
    if request.param != "default" and backend != "numpy":
        pytest.skip("this variant patches the code generator of the numpy backend")
    lower_cublas_threshold(monkeypatch)
    if request.param == "emulated GPU":
        emulate_gpu(monkeypatch)
    elif request.param != "default":
        narrow_cpu = jit.get_host_cpu()._replace(
            vector_bytes=int(request.param[:2]), register_count=16
        )
        monkeypatch.setattr(jit, "get_host_cpu", lambda: narrow_cpu)


def assert_compiled_matches_eager(function, *args, tolerance=1e-5):
    for actual, expected in zip(compile_with_warmup(function)(*args), function(*args), strict=True):
        assert actual.dtype is expected.dtype
        scale = np.abs(np.nan_to_num(to_numpy(expected).astype(float), posinf=0, neginf=0)).max(
            initial=1
        )
        np.testing.assert_allclose(
            to_numpy(actual), to_numpy(expected), rtol=0, atol=tolerance * scale
        )


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 5), (37, 67), (2, 9001), (4500, 3)])
def test_reductions_along_each_axis_match_eager(shape):
    def compute_reductions(x):
        sums = [x.sum(), x.sum(0), x.sum(1), x.T.square().sum(1), (x > 0).sum(0), (x > 2).any(1)]
        extremes = [x.amax(0), x.amin(1), x.argmax(1), x.softmax(1)] if x.numel() else []
        return [*sums, *extremes]

    assert_compiled_matches_eager(compute_reductions, anygrad.randn(shape))


def test_strided_and_broadcast_elementwise_ops_match_eager():
    def compute_outputs(x, y):
        return [
            x[1::2, ::3].T * y,
            x.flip(1) - y[0],
            anygrad.cat([x.T, x.T.exp()], 1),
            x.long() % 3,
        ]

    assert_compiled_matches_eager(
        compute_outputs,
        anygrad.randn(35, 41)[:, 1:] * 4,
        anygrad.randn(14, 1)[:, :1].expand(14, 1)[:14],
    )


def test_loop_with_several_elements_per_thread_matches_eager():
    assert_compiled_matches_eager(lambda x: [x * 2 + 1], anygrad.randn(2**20 + 77))


def test_large_inplace_update_includes_the_remainder():
    counters = anygrad.zeros(2**20 + 5)
    increment_and_sum = anygrad.compile(lambda: counters.add_(1).sum(), fullgraph=True)
    assert [increment_and_sum().item() for _ in range(4)] == [
        n * len(counters) for n in range(1, 5)
    ]


def test_gather_scatter_and_unfold_match_eager():
    def compute_outputs(table, indices):
        gathered = table[indices]
        windows = table.unfold(0, 3, 2)
        return [
            gathered,
            *anygrad.autograd.grad(gathered.square().sum() + windows.sin().sum(), table),
        ]

    assert_compiled_matches_eager(
        compute_outputs, anygrad.randn(51, 7, requires_grad=True), anygrad.randint(-51, 51, (300,))
    )


@pytest.mark.parametrize("dtype", [anygrad.float32, anygrad.float64])
def test_random_numbers_are_bitwise_identical_to_eager(dtype):
    def generate_samples():
        anygrad.manual_seed(2**63 + 5)
        return [anygrad.rand(3, dtype=dtype), anygrad.rand(2501, dtype=dtype)]

    assert_compiled_matches_eager(generate_samples, tolerance=0)


@pytest.mark.parametrize(
    "sizes", [(7, 5, 3), (33, 70, 19), (331, 337, 347), (9, 4000, 70), (5, 1601, 17)]
)
def test_matmul_matches_eager_for_every_layout(sizes):
    row_count, k_size, column_count = sizes
    b = anygrad.randn(k_size, column_count + 2)[:, 1:-1]
    c = anygrad.randn(column_count, k_size)

    def compute_matmuls(a):
        return [a @ b, a @ c.T, (c @ a.T).T, b.T @ c.T, a.flip(0) @ b]

    assert_compiled_matches_eager(compute_matmuls, anygrad.randn(row_count, k_size))


def test_batched_matmul_matches_eager():
    keys, shared = anygrad.randn(3, 130, 2, 110), anygrad.randn(2, 110, 101)

    def compute_matmuls(queries):
        heads = queries.transpose(1, 2)
        return [heads @ keys.permute(0, 2, 3, 1), heads @ shared, shared[0].T @ heads.mT]

    assert_compiled_matches_eager(compute_matmuls, anygrad.randn(3, 130, 2, 110))


def make_bag_of_words(row_count, density):
    x = (anygrad.rand(row_count, 1031) < density) * anygrad.rand(row_count, 1031)
    x[:, 0], x[1, :200] = 1.0, 2.0  # One dense column, and one row with many non-zeros.
    return x


def train_model(decorate_step, batches, width, corrupt_model=None):
    anygrad.manual_seed(1)
    model = nn.Sequential(nn.Linear(1031, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 3))
    optimizer = anygrad.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)

    @decorate_step
    def train_step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    results = []
    for batch_index, batch in enumerate(batches):
        if corrupt_model and batch_index == len(batches) - 1:
            corrupt_model(model)
        results += [to_numpy(train_step(*batch)), to_numpy(model[0].weight.grad)]
    return [*results, *map(to_numpy, model.parameters())], train_step


@pytest.mark.parametrize(
    "corrupt_model", [None, lambda model: model[0].weight.data[2, 700].fill_(np.inf)]
)
def test_training_on_sparse_and_dense_batches_matches_eager(corrupt_model):
    densities = [0.01] * 6 + [0.6, 0.01, 0.01]
    batches = [(make_bag_of_words(70, density), anygrad.randint(3, (70,))) for density in densities]
    expected, _ = train_model(lambda train_step: train_step, batches, 20, corrupt_model)
    actual, train_step = train_model(anygrad.compile(fullgraph=True), batches, 20, corrupt_model)
    assert "non-zeros" in (text := train_step.explain()) or "unless ANYGRAD_CUDA_GRAPH" in text
    assert np.isnan(expected[-6]).any() == (corrupt_model is not None)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("out_features", [1, 37])
def test_sparse_matmul_and_its_gradient_match_eager(out_features):
    rows = make_bag_of_words(70, 0.05).to_sparse()[[69, 3, 3, *range(40)]]
    weight = anygrad.randn(rows.shape[1], out_features, requires_grad=True)

    def compute_output_and_grad(rows):
        output = rows @ weight
        return [output.detach(), *anygrad.autograd.grad(output.sin().sum(), weight)]

    assert_compiled_matches_eager(compute_output_and_grad, rows)


def test_invalid_label_cancels_its_update_and_later_queued_updates():
    model = nn.Linear(4, 3)
    optimizer = anygrad.optim.Adam(model.parameters())

    @anygrad.compile(fullgraph=True)
    def train_step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    x = anygrad.randn(2, 4)
    valid_labels = anygrad.tensor([0, 2])
    invalid_labels = anygrad.tensor([0, 7])
    for _ in range(5):
        train_step(x, valid_labels)
    weight_before = to_numpy(model.weight)
    with pytest.raises(IndexError, match="class label 7"):
        train_step(x, invalid_labels)
        train_step(x, valid_labels)
        model.weight.backend.synchronize()
    np.testing.assert_array_equal(to_numpy(model.weight), weight_before)
    assert optimizer.state[model.weight]["step"] == 5
    train_step(x, valid_labels)
    assert optimizer.state[model.weight]["step"] == 6
    assert not np.array_equal(to_numpy(model.weight), weight_before)


@pytest.mark.backends("numpy")
def test_invalid_label_preserves_previous_gradients_of_sparse_batches(request):
    if "emulated" in request.node.name:
        pytest.skip("on a GPU the error is asynchronous, and invalidates the gradients")

    def compute_grads(decorate_step):
        anygrad.manual_seed(1)
        model = nn.Sequential(nn.Linear(1031, 20), nn.Tanh(), nn.Linear(20, 3))
        optimizer = anygrad.optim.SGD(model.parameters(), lr=0.1)

        @decorate_step
        def train_step(x, y):
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        for _ in range(5):
            train_step(make_bag_of_words(70, 0.01), anygrad.randint(3, (70,)))
        with pytest.raises(IndexError, match="class label 7"):
            train_step(make_bag_of_words(70, 0.01), anygrad.full((70,), 7))
        return [to_numpy(parameter.grad) for parameter in model.parameters()]

    for actual, expected in zip(
        compute_grads(anygrad.compile), compute_grads(lambda train_step: train_step), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
