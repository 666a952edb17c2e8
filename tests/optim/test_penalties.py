"""Each penalty minimizes its documented objective, and `max_norm` bounds the slice norms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn, optim
from anygrad.models import DynamicFFN
from anygrad.nn import Linear, functional as F
from anygrad.optim import SGD

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.8, "dampening": 0.5}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {"weight_decay": 0}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "alpha": 0.9}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("Adagrad", {"lr": 1.0, "lr_decay": 0.001}),
    ("Adadelta", {"lr": 0.5, "eps": 0.001}),
    ("Adamax", {}),
]
parametrize_optimizers = pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)


def make_train_step(optimizer, loss, is_compiled=True):
    def train_step(*batch):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()

    return anygrad.compile(train_step, fullgraph=True) if is_compiled else train_step


def test_weight_decay_equals_an_l2_loss_term():
    x, y = Tensor(np.random.default_rng(0).random((5, 2))), Tensor(np.eye(3)[[0, 2, 1, 2, 2]])

    def compute_updated_weight(weight_decay, penalty):
        model = Linear(2, 3, False)
        model.weight.assign(np.ones_like(model.weight.data))
        optimizer = SGD(params=model.parameters(), weight_decay=weight_decay)
        (F.cross_entropy(model(x), y) + penalty / 2 * (model.weight**2).sum()).backward()
        optimizer.step()
        return model.weight.data.copy()

    a, b, unpenalized = (
        compute_updated_weight(0.5, 0),
        compute_updated_weight(0, 0.5),
        compute_updated_weight(0, 0),
    )
    assert np.allclose(a.data, b.data)
    assert_allclose(to_numpy(unpenalized - a), 1e-3 * 0.5, atol=2e-7)


def test_weight_decay_applies_only_to_its_param_group():
    model = DynamicFFN(1, 10, 4, 1)
    before = [to_numpy(p) for p in model.parameters()]
    optimizer = SGD(
        [{"params": model.weights(), "weight_decay": 0.01}, {"params": model.bias()}], lr=0.1
    )
    (model(anygrad.ones(2, 10)) * 0).sum().backward()
    optimizer.step()
    for parameter, old, factor in zip(
        model.parameters(), before, [0.999, 1, 0.999, 1], strict=True
    ):
        assert_allclose(to_numpy(parameter), old * factor, rtol=2e-7)


def make_regression_data():
    x = anygrad.randn(120, 200)
    return x, 0.05 + 0.01 * x.sum(1, keepdim=True) + anygrad.normal(0, 0.01, (120, 1))


@pytest.mark.backends("numpy")
def test_weight_decay_in_fit_reduces_norm_and_test_error():
    x, y = make_regression_data()
    norms, test_errors = [], []
    for decay in (0, 3):
        model = Linear(200, 1)
        groups = [{"params": model.weight, "weight_decay": decay}, {"params": model.bias}]
        fit_options = {
            "data": (x[:20], y[:20]),
            "validation_data": (x[20:], y[20:]),
            "batch_size": 1,
        }
        anygrad.fit(model, nn.L1Loss(), SGD(groups, lr=0.001), epochs=30, **fit_options)
        norms.append(model.weight.norm().item())
        test_errors.append(F.l1_loss(model(x[20:]), y[20:]).item())
    assert norms[1] < norms[0] / 2 and test_errors[1] < test_errors[0] / 2


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("penalty", "ranges"),
    [
        (0, [(0, 1e-6), (110, 307), (16.5, 21.3)]),
        (3, [(0.00017, 0.0017), (0.007, 0.020), (0.025, 0.076)]),
    ],
)
def test_manual_l2_training_loop_gives_expected_losses_and_norm(penalty, ranges):
    x, y = make_regression_data()
    w = anygrad.normal(1, 1, (200, 1), requires_grad=True)
    b = anygrad.zeros(1, requires_grad=True)

    def compute_loss(rows):
        return ((x[rows] @ w + b - y[rows]) ** 2 / 2).mean()

    for row in list(range(20)) * 100:
        (compute_loss(slice(row, row + 1)) + penalty * (w**2).sum() / 2).backward()
        with anygrad.no_grad():
            for p in (w, b):
                p -= 0.003 * p.grad
                p.zero_grad()
    results = compute_loss(slice(20)), compute_loss(slice(20, None)), w.norm()
    for result, (low, high) in zip(results, ranges, strict=True):
        assert low <= result.item() <= high


@parametrize_optimizers
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_l1_converges_to_the_soft_threshold_solution(name, options, is_compiled):
    w, center = nn.Parameter(Tensor([[1, 1], [-3, 0]])), Tensor([[0.3, 2], [0.3, -2]])
    optimizer = getattr(optim, name)([w], l1=0.5, **{"lr": 0.1} | options)
    step = make_train_step(optimizer, lambda: 0.5 * ((w - center) ** 2).sum(), is_compiled)
    for _ in range(300):
        step()
    assert w[:, 0].tolist() == [0, 0]
    assert_allclose(w[:, 1].tolist(), [1.5, -1.5], atol=1e-5)


def solve_lasso(x, y, l1, l2):
    """Minimize `mean((x @ w - y)**2) / 2` plus the penalties by coordinate descent."""
    w = np.zeros(x.shape[1])
    for j in list(range(len(w))) * 200:
        w[j] = 0
        negative_grad = np.mean(x[:, j] * (y - x @ w))
        w[j] = (
            np.sign(negative_grad) * max(abs(negative_grad) - l1, 0) / (np.mean(x[:, j] ** 2) + l2)
        )
    return w


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize(
    ("name", "options"), [*OPTIMIZERS, ("SGD", {"weight_decay": 0.5})], ids=str
)
def test_l1_converges_to_the_lasso_solution(name, options):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(60, 12)) + 0.5 * rng.normal(size=(60, 1))) * np.linspace(0.6, 1.4, 12)
    y = x[:, ::3] @ [2, -1, 0.5, -0.3] + 0.3 * rng.normal(size=60)
    expected = solve_lasso(x, y, 0.1, options.get("weight_decay", 0))
    assert 0 < np.count_nonzero(expected) < 10
    w = anygrad.randn(12, dtype=anygrad.float64, requires_grad=True)
    optimizer = getattr(optim, name)([w], l1=0.1, **{"lr": 0.05} | options)
    step = make_train_step(optimizer, lambda x, y: F.mse_loss(x @ w, y) / 2)
    batch = anygrad.tensor(x), anygrad.tensor(y)
    for _ in range(1500):
        step(*batch)
    assert_allclose(to_numpy(w), expected, rtol=1e-4, atol=0)


@parametrize_optimizers
def test_l1_preserves_zeros_under_noisy_gradients(name, options):
    w = nn.Parameter(anygrad.zeros(200))
    optimizer = getattr(optim, name)([w], l1=0.5, **options | {"lr": 0.01})
    for noise in np.random.default_rng(0).normal(size=(100, 200)):
        w.grad = w.detach() + noise
        optimizer.step()
    assert w.count_nonzero().item() == 0  # Soft thresholding alone leaves most nonzero.


@parametrize_optimizers
def test_l1_does_not_accumulate_while_lr_is_zero(name, options):
    w = nn.Parameter(Tensor([0, 1.5]))
    optimizer = getattr(optim, name)([w], l1=0.5, **options | {"lr": 0.0})
    step = make_train_step(optimizer, lambda center: 0.5 * ((w - center) ** 2).sum())
    for rate in [0.0] * 100 + [0.1]:
        optimizer.param_groups[0]["lr"] = rate
        step(Tensor([0.3, 2]))
    assert_allclose(w.tolist(), [0, 1.5], rtol=1e-4, atol=0)


def make_multi_target_data(row_count, feature_count, target_count, noise):
    """Return regression data whose targets all depend on every fourth feature."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, feature_count)) + 0.5 * rng.normal(size=(row_count, 1))
    x *= np.linspace(0.6, 1.4, feature_count)
    true_weight = rng.normal(size=(feature_count // 4, target_count)) * np.geomspace(
        1, 0.2, target_count
    )
    return x, x[:, ::4] @ true_weight + noise * rng.normal(size=(row_count, target_count))


@pytest.mark.backends("numpy", "cupy")
@parametrize_optimizers
@pytest.mark.parametrize(("l1", "decay"), [(0, 0), (0.1, 0.3)], ids=["alone", "with l1 and l2"])
def test_group_lasso_satisfies_kkt_conditions(name, options, l1, decay):
    if name == "AdamW":
        decay = 0  # Decoupled decay is not a term of the objective.
    x, y = make_multi_target_data(60, 12, 5, noise=0.3)
    w = anygrad.randn(5, 12, dtype=anygrad.float64, requires_grad=True)
    penalties = {"group_lasso": 0.4, "l1": l1, "weight_decay": decay}
    optimizer = getattr(optim, name)([w], **{"lr": 0.05} | options | penalties)
    step = make_train_step(optimizer, lambda x, y: (x @ w.T - y).square().sum() / 120)
    batch = anygrad.tensor(x), anygrad.tensor(y)
    for _ in range(1500):
        step(*batch)
    actual = to_numpy(w)
    negative_grad = (y - x @ actual.T).T @ x / 60 - decay * actual
    norms = np.linalg.norm(actual, axis=0)
    assert 0 < np.count_nonzero(norms) < 8
    soft_thresholded = np.sign(negative_grad) * np.maximum(abs(negative_grad) - l1, 0)
    assert np.all(np.linalg.norm(soft_thresholded[:, norms == 0], axis=0) <= 0.4)
    is_nonzero = norms > 0
    assert_allclose(
        soft_thresholded[:, is_nonzero],
        0.4 * actual[:, is_nonzero] / norms[is_nonzero],
        rtol=0,
        atol=1e-5,
    )
    assert np.array_equal(actual[:, is_nonzero] == 0, soft_thresholded[:, is_nonzero] == 0)


@pytest.mark.parametrize(("name", "options"), [OPTIMIZERS[1], OPTIMIZERS[4]], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("shape", "dim", "axes"),
    [
        ((4, 6), 0, 1),
        ((2, 4, 3), 1, (0, 2)),
        ((3, 2, 4), -1, (0, 1)),
        ((4,), 1, ()),
        ((4,), None, 0),
    ],
)
def test_group_lasso_shrinks_the_slices_along_its_dim(shape, dim, axes, name, options, is_compiled):
    center = np.random.default_rng(0).normal(size=shape)
    norms = np.sqrt(np.sum(center**2, axes, keepdims=True))
    scales = np.resize([3, 0.2, 2, 0.5], norms.shape)
    center *= scales / norms
    w = nn.Parameter(anygrad.ones(shape))
    optimizer = getattr(optim, name)([w], 0.1, group_lasso=1.0, group_lasso_dim=dim, **options)
    step = make_train_step(optimizer, lambda center: (w - center).square().sum() / 2, is_compiled)
    for _ in range(250):
        step(Tensor(center))
    assert_allclose(to_numpy(w), center * np.maximum(1 - 1 / scales, 0), rtol=2e-3, atol=0)


@pytest.mark.backends("numpy", "cupy")
@parametrize_optimizers
def test_group_lasso_recovers_the_support_under_minibatch_noise(name, options):
    x, y = map(Tensor, make_multi_target_data(1600, 20, 32, noise=1.0))
    layer = Linear(20, 32, bias=False)
    optimizer = getattr(optim, name)(layer.parameters(), **{"lr": 0.01} | options, group_lasso=0.7)
    step = make_train_step(optimizer, lambda x, y: (layer(x) - y).square().sum() / 32)
    batches = list(zip(x.split(16), y.split(16), strict=True))
    for count, batch in enumerate(batches * 12):
        step(*batch)
        if count > 1100:
            assert np.flatnonzero(to_numpy(layer.weight).any(0)).tolist() == [0, 4, 8, 12, 16]
    # The gradient of a single batch exceeds `group_lasso` in every slice.
    assert layer.weight.grad.norm(dim=0).min().item() > 0.7


@parametrize_optimizers
def test_group_lasso_does_not_accumulate_while_lr_is_zero(name, options):
    w = nn.Parameter(Tensor([[0, 1.2], [0, 1.6]]))
    optimizer = getattr(optim, name)([w], group_lasso=0.5, **options | {"lr": 0.0})
    step = make_train_step(optimizer, lambda center: 0.5 * ((w - center) ** 2).sum())
    for rate in [0.0] * 100 + [0.1]:
        optimizer.param_groups[0]["lr"] = rate
        step(Tensor([[0.3, 1.5], [0, 2]]))
    assert_allclose(w.tolist(), [[0, 1.2], [0, 1.6]], rtol=1e-4, atol=0)


@parametrize_optimizers
def test_group_lasso_shrinkage_is_bounded_for_zero_gradients(name, options):
    w = nn.Parameter(anygrad.ones(4, 2))
    optimizer = getattr(optim, name)([w], group_lasso=1e-3, **options | {"lr": 0.01})
    w.grad = anygrad.zeros(4, 2)
    optimizer.step()
    assert 0.9 < w.min().item() == w.max().item() < 1


@parametrize_optimizers
def test_nan_gradient_propagates_through_penalties(name, options):
    w = nn.Parameter(anygrad.ones(2, 2))
    optimizer = getattr(optim, name)([w], group_lasso=0.1, max_norm=1.0, **options)
    w.grad = Tensor([[np.nan, 1], [1, 1]])
    optimizer.step()
    assert w[0, 0].isnan().item()


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_group_lasso_state_tracks_dtype_device_and_dim_changes(name):
    layer = Linear(3, 2, bias=False)
    optimizer = getattr(optim, name)(layer.parameters(), group_lasso=0.1, l1=0.01)
    step = make_train_step(optimizer, lambda: layer.weight.sum(), is_compiled=False)
    for destination, dim in [(anygrad.float32, 1), (anygrad.float64, 1), ("cpu", 1), ("cpu", 0)]:
        layer.to(destination)
        optimizer.param_groups[0]["group_lasso_dim"] = dim
        step()
        norms = optimizer.state[layer.weight]["group_lasso_norm"]
        assert (norms.dtype, norms.device) == (layer.weight.dtype, layer.weight.device)
        assert_allclose(
            to_numpy(norms).ravel(), to_numpy(layer.weight.norm(dim=1 - dim)), rtol=1e-5
        )


@pytest.mark.backends("numpy", "cupy")
@pytest.mark.parametrize("dtype", [anygrad.float16, anygrad.bfloat16, anygrad.float32], ids=str)
def test_group_lasso_resumes_exactly(dtype):
    def make_training_state():
        w = nn.Parameter(anygrad.arange(6.0).reshape(2, 3).to(dtype))
        optimizer = SGD([w], 0.1, 0.5, group_lasso=3.0, l1=0.1, max_norm=5.0)
        return w, optimizer, make_train_step(optimizer, lambda: w.sin().sum(), is_compiled=False)

    (w, optimizer, step), (resumed_w, resumed, resumed_step) = (
        make_training_state(),
        make_training_state(),
    )
    step()
    resumed_w.assign(w)
    resumed.load_state_dict(optimizer.state_dict())
    for _ in range(3):
        step()
        resumed_step()
    assert resumed_w.tolist() == w.tolist() and w.dtype == dtype and w.any().item()
    applied_penalty = resumed.state[resumed_w]["group_lasso_spent"]
    assert applied_penalty.tolist() == optimizer.state[w]["group_lasso_spent"].tolist()


def test_load_state_dict_accepts_missing_penalty_options():
    w = nn.Parameter(Tensor([1, 2]))
    group = {"lr": 0.1, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "params": [0]}
    l1_state = {"l1_credit_above": Tensor([1, 0]), "l1_credit_below": Tensor([0, 0])}
    optimizer = SGD([w])
    optimizer.load_state_dict({"state": {0: l1_state}, "param_groups": [group | {"l1": 0.5}]})
    w.grad = anygrad.zeros(2)
    optimizer.step()
    assert_allclose(w.tolist(), [1 - 0.1 * (0.999 + 0.5), 1.95], rtol=1e-6)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adamax", "RMSprop", "Adagrad", "Adadelta"])
def test_changing_penalty_strength_does_not_recompile(name):
    def collect_results(wrap):
        w, results = nn.Parameter(anygrad.arange(12.0).reshape(3, 4) / 6), []
        optimizer = getattr(optim, name)([w], lr=0.01)

        @wrap
        def train_step():
            optimizer.zero_grad()
            w.cos().sum().backward()
            optimizer.step()
            return optimizer.penalty()

        for strength in np.geomspace(0.01, 2, 12):
            penalties = {"l1": strength / 4, "group_lasso": strength, "weight_decay": strength / 2}
            optimizer.param_groups[0].update(penalties, max_norm=4 - strength)
            results.append([train_step().item(), *w.flatten().tolist()])
        return results, train_step

    actual, train_step = collect_results(
        lambda train_step: anygrad.compile(train_step, fullgraph=True)
    )
    assert train_step.explain().startswith("9 calls replayed, 3 recorded")
    assert_allclose(actual, collect_results(lambda train_step: train_step)[0], rtol=1e-4, atol=1e-6)


@parametrize_optimizers
@pytest.mark.parametrize(("dim", "axis"), [(0, 1), (1, 0), (None, None)])
def test_max_norm_rescales_only_slices_above_the_limit(name, options, dim, axis):
    unconstrained, constrained = (
        nn.Parameter(Tensor([[3, 4, 0], [0.1, 0.2, 0], [0, 0, 0]])) for _ in "ab"
    )
    groups = [{"params": unconstrained, "max_norm": None}, {"params": constrained}]
    optimizer = getattr(optim, name)(groups, max_norm=2.5, max_norm_dim=dim, **options)
    make_train_step(
        optimizer, lambda: (unconstrained**2 + constrained**2).sum() / 100, is_compiled=False
    )()
    norms = np.linalg.norm(to_numpy(unconstrained), axis=axis, keepdims=True)
    assert norms.max() > 2.5
    assert_allclose(
        to_numpy(constrained), to_numpy(unconstrained) / np.maximum(norms / 2.5, 1), rtol=1e-6
    )


@eager_and_compiled
def test_penalty_equals_the_sum_of_active_loss_terms(mode):
    w, bias, frozen, decoupled = (nn.Parameter(Tensor([[3, 0], [-4, 1]])) for _ in range(4))
    frozen.requires_grad_(False)
    groups = [
        {"params": [w, w, frozen], "weight_decay": 0.1, "l1": 0.01, "group_lasso": 2.0},
        {"params": bias, "max_norm": 1.0},
        {"params": decoupled, "weight_decay": 9.0, "decoupled_weight_decay": True, "l1": 1.0},
    ]
    optimizer = optim.Adam(groups)
    penalty = mode(lambda: optimizer.penalty())()
    assert (penalty.shape, penalty.requires_grad, penalty.device) == ((), False, w.device)
    assert penalty.item() == pytest.approx(0.1 * 13 + 0.01 * 8 + 2 * 6 + 8)
    assert optim.AdamW([w]).penalty().item() == 0


@pytest.mark.backends("numpy", "cupy")
def test_the_penalty_of_half_precision_weights_does_not_overflow():
    w = nn.Parameter(anygrad.full((100, 100), 300.0, dtype=anygrad.float16))
    assert SGD([w], l1=1, weight_decay=2, group_lasso=1).penalty().item() == pytest.approx(9.033e8)
