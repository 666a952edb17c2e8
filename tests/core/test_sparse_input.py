import copy
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import anygrad
from anygrad import nn, optim
from anygrad.nn import functional as F
from anygrad.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

scipy_sparse = pytest.importorskip("scipy.sparse")


def make_low_density_array(rows, columns, seed=0, dtype=np.float32):
    """Return a dense array of mostly zeros, with one empty row and one full row."""
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.15)
    dense[:1], dense[1:2] = 0, 0.5
    return dense.astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual.detach().numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("container", ["matrix", "array"])
def test_linear_accepts_every_scipy_format(sparse_format, container):
    dense, layer = make_low_density_array(5, 9, dtype=np.float64), nn.Linear(9, 3)
    matrix = getattr(scipy_sparse, f"{sparse_format}_{container}")(dense)
    assert_close(layer(matrix), layer(dense).detach().numpy())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("shape", [(7, 13, 5), (1, 9, 1), (3, 1, 2), (5, 530, 17), (0, 4, 3)])
@pytest.mark.parametrize(
    "to_sparse", [scipy_sparse.csr_array, lambda x: anygrad.tensor(x).to_sparse()]
)
def test_sparse_training_matches_dense_training(is_compiled, shape, to_sparse):
    rows, features, outputs = shape
    model = nn.Linear(features, outputs)
    dense_model = copy.deepcopy(model)

    def make_train_step(model):
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.5)

        def train_step(x):
            optimizer.zero_grad()
            output = model(x)
            output.tanh().sum().backward()
            optimizer.step()
            return output.detach()

        return train_step

    step = anygrad.compile(make_train_step(model), fullgraph=True, disable=not is_compiled)
    reference = make_train_step(dense_model)
    for seed in range(6):
        dense = np.roll(make_low_density_array(rows + 2, features, seed), seed, axis=0)[:rows]
        assert_close(step(to_sparse(dense)), reference(anygrad.tensor(dense)).numpy())
        assert_close(model.weight.grad, dense_model.weight.grad.numpy())
    assert_close(model.weight, dense_model.weight.detach().numpy())


def test_sparse_matmul_passes_gradcheck_and_gradgradcheck():
    x = anygrad.tensor(make_low_density_array(4, 5, dtype=np.float64)).to_sparse()
    weight = anygrad.randn(5, 2, dtype=anygrad.float64, requires_grad=True)
    assert anygrad.autograd.gradcheck(lambda w: (x @ w).sin(), weight)
    assert anygrad.autograd.gradgradcheck(lambda w: (x @ w).sin(), weight)


def test_sparse_matmul_supports_vectors_and_batched_weights():
    dense, weights = make_low_density_array(4, 6), anygrad.randn(3, 6, 2)
    x, host_weights = anygrad.tensor(dense).to_sparse(), weights.numpy()
    assert_close(x @ weights[0, :, 0], dense @ host_weights[0, :, 0])
    assert_close(x[2] @ weights[0], dense[2] @ host_weights[0])
    assert_close(anygrad.sparse.mm(x, weights[1]), dense @ host_weights[1])
    assert_close(anygrad.vmap(lambda w: x @ w)(weights), dense @ host_weights)


def test_implicit_zero_times_infinity_is_zero():
    x = anygrad.sparse_coo_tensor([[0], [1]], [2.0], (2, 2))
    assert (x @ anygrad.tensor([[anygrad.inf], [3.0]])).tolist() == [[6.0], [0.0]]


def test_constructors_sort_indices_and_sum_duplicates():
    tensors = [
        anygrad.sparse_coo_tensor([[2, 0, 2, 2], [1, 2, 0, 1]], [1, 2, 3, 4]),
        anygrad.sparse_csr_tensor([0, 1, 1, 4], [2, 1, 0, 1], [2.0, 1.0, 3.0, 4.0], (3, 3)),
        anygrad.tensor(scipy_sparse.csr_array(([2, 1, 3, 4], [2, 1, 0, 1], [0, 1, 1, 4]))),
    ]
    for x in tensors:
        assert x.is_sparse and x.dtype is anygrad.float32 and x.shape == (3, 3)
        assert x.to_dense().tolist() == [[0, 0, 2], [0, 0, 0], [3, 5, 0]]
        assert x.values().tolist() == [2, 3, 5] and x.indices().tolist() == [[0, 2, 2], [2, 0, 1]]
        assert (x.crow_indices().tolist(), x.col_indices().tolist()) == ([0, 1, 1, 3], [2, 0, 1])


@pytest.mark.parametrize(
    "key",
    [3, -1, slice(1, 4), slice(None, None, -2), [4, 4, 0], [], np.arange(5) % 2 == 0, (1, ...)],
)
def test_row_indexing_matches_dense(key):
    dense = make_low_density_array(5, 8)
    x = anygrad.tensor(dense).to_sparse()
    assert_close(x[key].to_dense(), dense[key])


def test_copies_are_independent_and_values_is_a_view():
    matrix = scipy_sparse.csr_array(np.eye(3, dtype=np.float32))
    x = anygrad.as_tensor(matrix)
    copies = [x.clone(), copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.double()]
    batch = x[[2, 0]]
    batch.values().mul_(5)
    x.values().mul_(2)
    assert [other.values().tolist() for other in copies] == [[1, 1, 1]] * 4
    assert matrix.data.tolist() == [1, 1, 1]
    assert (batch @ anygrad.ones(3)).tolist() == [5, 5]
    assert (x @ anygrad.ones(3)).tolist() == [2, 2, 2]


def test_compiled_step_tracks_a_captured_sparse_tensor():
    captured = {"x": anygrad.eye(3).to_sparse()[[0, 1]]}
    step = anygrad.compile(lambda w: captured["x"] @ w, fullgraph=True)
    w = anygrad.tensor([1.0, 2.0, 3.0])
    assert [step(w).tolist() for _ in range(4)] == [[1, 2]] * 4
    captured["x"].values().mul_(2)
    assert [step(w).tolist() for _ in range(4)] == [[2, 4]] * 4
    captured["x"] = anygrad.eye(3).to_sparse()[[2, 2]]
    assert step(w).tolist() == [3, 3]


@pytest.mark.backends("numpy")
def test_varying_nonzero_counts_do_not_recompile():
    rng = np.random.default_rng(0)
    dense = rng.random((400, 3000)) < rng.random((400, 1)) / 10
    layer, x = nn.Linear(3000, 4), scipy_sparse.csr_array(dense)
    step = anygrad.compile(lambda batch: layer(batch).detach(), fullgraph=True)
    for batch, rows in DataLoader(TensorDataset(x, np.arange(400)), 40, shuffle=True):
        assert_close(step(batch), layer(dense[rows.numpy()] * 1.0).detach().numpy())
    assert "Version 1" in (text := step.explain()) and "Version 2" not in text


class ScipyRows:
    def __init__(self, matrix):
        self.matrix = matrix

    def __len__(self):
        return self.matrix.shape[0]

    def __getitem__(self, i):
        return self.matrix[i], i


@pytest.mark.parametrize(
    "make_dataset",
    [
        TensorDataset,
        lambda *columns: Subset(TensorDataset(*columns), [5, 1, 2, 6]),
        lambda x, rows: ConcatDataset(
            [TensorDataset(x[:3], rows[:3]), TensorDataset(x[3:], rows[3:])]
        ),
        lambda x, _: ScipyRows(x),
    ],
)
def test_loaders_keep_rows_sparse(make_dataset):
    dense = make_low_density_array(7, 6)
    dataset = make_dataset(scipy_sparse.csr_matrix(dense), np.arange(7))
    batches = list(DataLoader(dataset, 3, shuffle=True))
    assert sum(len(batch) for batch, _ in batches) == len(dataset)
    for batch, rows in batches:
        assert batch.is_sparse
        assert_close(batch.to_dense(), dense[rows.numpy()])


@pytest.mark.backends("numpy")
def test_fit_does_not_densify_sparse_input():
    rows, features = 2048, 500_000  # 4 GB if dense, and 1 GB for one batch.
    columns = np.random.default_rng(0).integers(features, size=rows * 10)
    x = scipy_sparse.csr_array(
        (np.ones(rows * 10), columns, np.arange(rows + 1) * 10), (rows, features)
    )
    model = nn.Linear(features, 1)
    tracemalloc.start()
    data = (x, np.ones((rows, 1)))
    history = anygrad.fit(
        model, F.mse_loss, optim.SGD(model.parameters(), 0.2), data, batch_size=512, epochs=3
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 and history["loss"][-1] < history["loss"][0]


@pytest.mark.backends("numpy")
def test_concurrent_sparse_matmuls_are_correct():
    x, mismatches = anygrad.tensor(make_low_density_array(64, 600)).to_sparse(), []

    def check_matmuls(scale):
        w = anygrad.full((8, 600), scale).T  # Copied into the workspace first.
        expected = x.to_dense() @ w
        mismatches.extend(not anygrad.allclose(x @ w, expected, atol=1e-3) for _ in range(200))

    threads = [threading.Thread(target=check_matmuls, args=(scale,)) for scale in (1.0, -1.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert mismatches == [False] * 400


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + 1,
        lambda x: x.sum(),
        lambda x: x.numpy(),
        lambda x: x.T,
        lambda x: x.zero_(),
        lambda x: x.requires_grad_(),
        lambda x: x.long(),
        lambda x: anygrad.ones(2, 2) @ x,
        lambda x: anygrad.ones(2, 2).copy_(x),
        lambda x: F.dropout(x),
        lambda x: F.mse_loss(anygrad.ones(2, 2), x),
        lambda x: anygrad.cat([x, x], 1),
    ],
)
def test_unsupported_op_error_suggests_to_dense(operation):
    with pytest.raises(TypeError, match="to_dense"):
        operation(anygrad.eye(2).to_sparse())


def test_invalid_indices_and_shapes_raise():
    matrix = scipy_sparse.csr_array(np.eye(2))
    matrix.indices[1] = 2
    with pytest.raises(IndexError, match="column 2 is out of range"):
        anygrad.tensor(matrix)
    with pytest.raises(IndexError, match="out of range"):
        anygrad.sparse_coo_tensor([[0], [-1]], [1.0], (2, 2))
    with pytest.raises(ValueError, match="crow_indices"):
        anygrad.sparse_csr_tensor([0, 2, 1], [0], [1.0])
    with pytest.raises(IndexError, match="index 2 is out of range"):
        anygrad.eye(2).to_sparse()[2]
    with pytest.raises(IndexError, match="whole rows"):
        anygrad.eye(2).to_sparse()[:, 0]
    with pytest.raises(ValueError, match="at most"):
        anygrad.tensor(scipy_sparse.csr_array((1, 2**31)))
    with pytest.raises(RuntimeError, match="in_features"):
        nn.Linear(3, 1)(anygrad.eye(2).to_sparse())
