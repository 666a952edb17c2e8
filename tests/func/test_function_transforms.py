"""The function transforms return the expected values, and compose."""

import numpy as np
import pytest
from support import eager_and_compiled, to_numpy

import anygrad
import anygrad.nn.functional as F
from anygrad import autograd, func, nn, tensor
from anygrad.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap


def assert_close(actual, expected):
    expected = to_numpy(expected) if isinstance(expected, anygrad.Tensor) else np.array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-5, atol=1e-6)


def make_float64_leaf(*shape):
    return anygrad.randn(*shape, dtype=anygrad.float64, requires_grad=True)


@eager_and_compiled
def test_grad_and_value_supports_pytrees_and_aux(mode):
    def compute_loss(params, scale):
        product = params["a"] * params["b"][0]
        return product * scale, product

    params = {"a": tensor(2.0), "b": [tensor(3.0), tensor(1.0)]}
    (grads, scale_grad), (value, aux) = mode(func.grad_and_value(compute_loss, (0, 1), True))(
        params, tensor(10.0)
    )
    results = [grads["a"], *grads["b"], scale_grad, value, aux]
    assert [x.item() for x in results] == [30, 20, 0, 6, 60, 6]
    assert not any(x.requires_grad for x in (*results, params["a"]))


def test_nested_derivatives_avoid_perturbation_confusion():
    x = tensor(2.0)
    third = grad(grad(grad(lambda x: x**4)))(x)
    assert (third.item(), third.requires_grad) == (48, False)
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(x).item() == 1
    assert grad(lambda x: jvp(lambda y: x * y * y, (x,), (x,))[1])(x).item() == 24
    with anygrad.no_grad():
        assert grad(grad(lambda x: x**3))(x).item() == 12


def test_backward_differentiates_through_func_grad():
    x, w = tensor(2.0, requires_grad=True), tensor(3.0, requires_grad=True)
    grad(lambda x: w * x**3)(x).backward()
    assert (x.grad.item(), w.grad.item()) == (36, 12)


def test_transforms_apply_to_a_compiled_function():
    cube, x = anygrad.compile(lambda x: (x**3).sum(), fullgraph=True), tensor([1.0, 2.0])
    for _ in range(5):
        assert_close(grad(cube)(x), [3, 12])
        assert_close(jacrev(grad(cube))(x), [[6, 0], [0, 12]])
        assert_close(vmap(cube)(x), [1, 8])


def test_vjp_and_jvp_return_analytic_values():
    x, y = tensor([1.0, 2.0]), tensor([3.0, 4.0])
    (product, _), pullback = vjp(lambda x, y: (x * y, x), x, y)
    assert (product.tolist(), product.requires_grad) == ([3, 8], False)
    for _ in range(2):
        assert [g.tolist() for g in pullback((x, y))] == [[6, 12], [1, 4]]
    _, tangents = jvp(lambda x: (x * x, y, x), (x,), (y,))
    assert [t.tolist() for t in tangents] == [[6, 16], [0, 0], [3, 4]]
    assert jvp(anygrad.sqrt, (tensor(0.0),), (tensor(1.0),))[1].item() == np.inf


@eager_and_compiled
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd, lambda f, n: jacrev(f, n, chunk_size=2)])
def test_jacrev_and_jacfwd_return_analytic_jacobians(jacobian, mode):
    w, x = anygrad.rand(2, 3), anygrad.rand(3)
    result = mode(jacobian(lambda w, x: {"y": w @ x, "s": x.square().sum()}, (0, 1)))(w, x)
    assert_close(result["y"][0], np.eye(2)[:, :, None] * to_numpy(x))
    assert_close(result["y"][1], w)
    assert_close(result["s"][0], np.zeros((2, 3)))
    assert_close(result["s"][1], 2 * x)


@eager_and_compiled
@pytest.mark.parametrize(
    "second_derivative", [hessian, lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))]
)
def test_vmap_of_hessian_returns_per_example_hessians(second_derivative, mode):
    x = tensor([[1.0, 2.0], [3.0, 4.0]])
    result = mode(vmap(second_derivative(lambda x: x[0] ** 2 * x[1])))(x)
    assert_close(result, [[[4, 2], [2, 0]], [[8, 6], [6, 0]]])


def test_vmap_supports_in_dims_out_dims_and_nesting():
    x, y = anygrad.rand(3, 4), anygrad.rand(5, 3)
    assert_close(vmap(vmap(anygrad.dot, (None, 0)), (1, None), 1)(x, y), y @ x)
    out = vmap(lambda d, k: {"a": d["x"] * k, "b": y, "c": y}, ({"x": -1}, None),
               {"a": -1, "b": 0, "c": None})({"x": x}, 2)  # fmt: skip
    assert_close(out["a"], x * 2)
    assert_close(out["b"], y.expand(4, 5, 3))
    assert out["c"] is y
    assert vmap(anygrad.sum)(anygrad.ones(0, 3)).shape == (0,)


def test_vmap_runs_once_and_loops_only_without_a_rule(monkeypatch):
    x, calls = anygrad.rand(7, 2), []
    exp = x.backend.xp.exp
    monkeypatch.setattr(x.backend.xp, "exp", lambda a: calls.append(a.shape) or exp(a))
    vectorized = vmap(anygrad.exp)(x)
    monkeypatch.delitem(func.batching_rules._BATCHING_RULES, "exp")
    assert_close(vmap(anygrad.exp)(x), vectorized)
    assert calls == [(7, 2)] + [(2,)] * 7


def test_vmap_passes_gradcheck_and_gradgradcheck():
    def apply_nested_vmap(x, w):
        shared = w.sin()
        return vmap(lambda row: (vmap(lambda v: (v * w).tanh())(row) @ shared, shared * 2))(x)

    inputs = make_float64_leaf(2, 2), make_float64_leaf(2)
    assert autograd.gradcheck(apply_nested_vmap, inputs) and autograd.gradgradcheck(
        apply_nested_vmap, inputs
    )
    assert autograd.gradcheck(vmap(jacrev(lambda x, w: (x * w).sin()), (0, None)), inputs)


@eager_and_compiled
def test_vmap_supports_batched_indices(mode):
    table, rows = anygrad.rand(3, 2), tensor([2, 0, 2])
    assert_close(mode(vmap(lambda i: table[i]))(rows), table[rows])
    compute_index_grads = vmap(grad(lambda x, i: x[i]))
    assert_close(mode(compute_index_grads)(anygrad.rand(3, 3), rows), np.eye(3)[[2, 0, 2]])
    with pytest.raises(IndexError, match="index 3"):
        compute_index_grads(anygrad.rand(3, 3), rows + 1)


def test_linalg_solvers_support_vmap():
    a, b = anygrad.rand(2, 3, 2, 2) + 2 * anygrad.eye(2), anygrad.rand(2)
    assert_close(vmap(vmap(grad(anygrad.linalg.det)))(a), grad(lambda a: a.det().sum())(a))
    assert_close(vmap(anygrad.linalg.solve, (0, None))(a[0], b), anygrad.linalg.inv(a[0]) @ b)


def test_detach_stops_gradients_under_vmap():
    x = tensor([2.0, 3.0], requires_grad=True)
    vmap(lambda v: v * v.detach())(x).sum().backward()
    assert x.grad.tolist() == [2, 3]


@eager_and_compiled
def test_inplace_writes_under_vmap_give_correct_values_and_gradients(mode):
    def write_elements(v):
        out = anygrad.zeros(3)
        tail = out[1:]
        out[1] = v
        out[2] += v * v
        return tail

    x = tensor([2.0, 3.0])
    assert_close(mode(vmap(write_elements))(x), [[2, 4], [3, 9]])
    assert_close(mode(grad(lambda x: vmap(write_elements)(x).sum()))(x), [5, 7])


def test_inplace_op_under_vmap_mutates_the_input():
    x = anygrad.ones(2, 2)
    vmap(lambda column: column[0].mul_(3), 1)(x)
    assert x.tolist() == [[3, 3], [1, 1]]


def test_vmap_randomness_option_controls_per_example_samples():
    def sample_batches(randomness, wrap=lambda f: f, **options):
        anygrad.manual_seed(1)
        sample = wrap(vmap(lambda x: x + anygrad.rand(2), randomness=randomness, **options))
        return np.stack([to_numpy(sample(anygrad.zeros(3))) for _ in range(5)])

    assert len(np.unique(sample_batches("different"))) == 30
    assert len(np.unique(sample_batches("same", chunk_size=2))) == 10
    np.testing.assert_array_equal(
        sample_batches("different", anygrad.compile(fullgraph=True)), sample_batches("different")
    )
    with pytest.raises(RuntimeError, match="randomness="):
        sample_batches("error")


def test_unsupported_transform_usage_raises():
    x, shared, escaped = anygrad.ones(2, 3), anygrad.zeros(3), []
    w = anygrad.ones(3, requires_grad=True)
    for function, message in [
        (lambda v: v * v[0].item(), "values of a batched tensor"),
        (lambda v: v[v > 0], "shape depends"),
        (lambda v: shared.add_(v), "in place to an unbatched tensor"),
        (lambda v: (v @ w).backward(), "func.grad"),
        (lambda v: v.mul_(w), "clone"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            vmap(function)(x)
    assert shared.tolist() == [0, 0, 0] and w.grad is None
    vmap(lambda v: escaped.append(v * 2) or v)(x)
    with pytest.raises(RuntimeError, match="outside the mapped function"):
        escaped[0] + 1
    with pytest.raises(ValueError, match=r"sizes \[2, 3\]"):
        vmap(anygrad.add)(x, shared)
    with pytest.raises(ValueError, match="in_dims must have the structure"):
        vmap(anygrad.add, (0,))(x, x)
    with pytest.raises(RuntimeError, match="0-d tensor"):
        grad(anygrad.exp)(x)


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.ReLU(), nn.Linear(5, 3)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(18, 3),
    ),
}  # fmt: skip


@eager_and_compiled
@pytest.mark.parametrize("name", MODELS)
def test_per_sample_gradients_match_a_loop(name, mode):
    model, x, y = MODELS[name](), anygrad.randn(4, 1, 6, 6), tensor([0, 2, 1, 2])
    params = {key: p.detach() for key, p in model.named_parameters()}

    def compute_loss(params, x, y):
        return F.cross_entropy(functional_call(model, params, x[None]), y[None])

    grads = mode(vmap(grad(compute_loss), (None, 0, 0)))(params, x, y)
    for i in range(4):
        example_loss = F.cross_entropy(model(x[i : i + 1]), y[i : i + 1])
        for key, expected in zip(
            params, autograd.grad(example_loss, model.parameters()), strict=True
        ):
            assert_close(grads[key][i], expected)


@eager_and_compiled
def test_ensemble_gradients_match_individual_models(mode):
    models, x = [nn.Linear(2, 1) for _ in range(3)], anygrad.rand(4, 2)
    params, buffers = func.stack_module_state(models)

    @mode
    def train_step():
        params["weight"].grad = params["bias"].grad = None
        loss = vmap(lambda *state: functional_call(models[0], state, x))(params, buffers)
        loss = loss.square().sum()
        loss.backward()
        return loss

    train_step()
    for model, actual in zip(models, params["weight"].grad, strict=True):
        assert_close(actual, autograd.grad(model(x).square().sum(), model.weight)[0])


class TiedWeights(nn.Module):
    def __init__(self):
        self.a = self.b = nn.Parameter(tensor(1.0))
        self.rest = [nn.Parameter(tensor(1.0))]
        self.register_buffer("calls", tensor(0))

    def forward(self, x):
        self.calls += 1
        assert len(list(self.parameters())) >= 2
        return self.a * x + self.b + 100 * self.rest[0]


def test_functional_call_respects_tied_weights_and_restores_the_module():
    model, two, calls = TiedWeights(), tensor(2.0), tensor(5)
    before = dict(vars(model))
    assert functional_call(model, ({"a": two}, {"rest.0": two, "calls": calls}), 10).item() == 222
    assert functional_call(model, {"a": two, "calls": calls}, 10, tie_weights=False).item() == 121
    with pytest.raises(TypeError):
        functional_call(model, {"a": two})
    with pytest.raises(ValueError, match="a and b are tied"):
        functional_call(model, {"a": two, "b": two + 1}, 10)
    with pytest.raises(RuntimeError, match=r"\['calls', 'rest.0'\]; unexpected keys \['c'\]"):
        functional_call(model, {"a": two, "c": two}, 10, strict=True)
    assert all(vars(model)[name] is value for name, value in before.items())
    assert (calls.item(), model.calls.item()) == (7, 0)
