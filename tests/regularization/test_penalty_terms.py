"""The differentiable penalty terms, and the parameter groups with the equivalent options."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn, optim
from anygrad.regularization import elastic_net, group_lasso, l1, l2, parameter_groups, sparsity

WEIGHT = [[3.0, 0, 0], [-4, 0, 2]]
SIGNS = [[1, 0, 0], [-1, 0, 1]]


@eager_and_compiled
@pytest.mark.parametrize(
    ("term", "options", "value", "gradient"),
    [
        (l1, {}, 9, SIGNS),
        (l2, {}, 14.5, WEIGHT),
        (elastic_net, {"l1_ratio": 0.25}, 13.125, 0.25 * np.array(SIGNS) + 0.75 * np.array(WEIGHT)),
        (group_lasso, {}, 7, [[0.6, 0, 0], [-0.8, 0, 1]]),
        (group_lasso, {"by": "units"}, 3 + 20**0.5, np.array(WEIGHT) / [[3], [20**0.5]]),
        (group_lasso, {"by": None}, 29**0.5, np.array(WEIGHT) / 29**0.5),
    ],
)
def test_penalty_values_and_gradients_are_correct_with_zero_weights(
    mode, term, options, value, gradient
):
    layer = nn.Linear(3, 2)
    layer.weight.assign(WEIGHT)

    def backpropagate_penalty():
        layer.zero_grad()
        penalty = term(layer, 0.5, **options)
        penalty.backward()
        return penalty.detach()

    assert mode(backpropagate_penalty)().item() == pytest.approx(value / 2)
    assert_allclose(to_numpy(layer.weight.grad), np.divide(gradient, 2), rtol=1e-6, atol=0)
    assert layer.bias.grad is None


@pytest.mark.parametrize("term", [l1, l2, elastic_net, group_lasso])
def test_second_derivatives_pass_gradgradcheck_and_are_finite_at_zero(term):
    w = anygrad.randn(2, 3, 2, dtype=anygrad.float64, requires_grad=True)
    assert anygrad.autograd.gradgradcheck(term, (w,))
    zero = anygrad.zeros(2, 3, requires_grad=True)
    (first,) = anygrad.autograd.grad(term(zero) + zero.square().sum(), zero, create_graph=True)
    (second,) = anygrad.autograd.grad(first.sum(), zero)
    assert not first.any().item() and second.isfinite().all().item()


def test_l1_deduplicates_tied_weights_and_accepts_tensor_strength():
    w, strength = Tensor(WEIGHT), anygrad.tensor(2.0, requires_grad=True)
    l1([w, w], strength).backward()
    assert (strength.grad.item(), l1(w).item(), l1([]).item()) == (9, 9, 0)


def make_mixed_model():
    layers = [nn.Embedding(5, 3), nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 2, 3)]
    return nn.Sequential(*layers, nn.Conv1d(2, 2, 3, groups=2), nn.LayerNorm(2), nn.Linear(2, 6))


@pytest.mark.parametrize("by", ["inputs", "units"])
def test_loss_terms_equal_optimizer_penalty(by):
    model = make_mixed_model()
    groups = parameter_groups(model, by=by, weight_decay=0.1, l1=0.2, group_lasso=0.3)
    terms = l2(model, 0.1) + l1(model, 0.2) + group_lasso(model, 0.3, by)
    assert optim.SGD(groups).penalty().item() == pytest.approx(terms.item())


@pytest.mark.parametrize(
    ("make_layer", "inputs_dim", "units_dim"),
    [
        (lambda: nn.Linear(3, 4), 1, 0),
        (lambda: nn.Embedding(3, 4), 0, 1),
        (lambda: nn.Conv2d(3, 4, 2), 1, 0),
        (lambda: nn.Conv2d(3, 3, 2, groups=3), 0, 0),
        (lambda: nn.ConvTranspose1d(3, 4, 2), 0, 1),
    ],
    ids=["linear", "embedding", "convolution", "depthwise", "transposed"],
)
@pytest.mark.parametrize("by", ["inputs", "units"])
def test_group_lasso_zeroes_the_slices_selected_by_the_by_argument(
    make_layer, inputs_dim, units_dim, by
):
    layer = make_layer()
    nn.init.ones_(layer.weight)
    layer.weight.detach().select(inputs_dim if by == "inputs" else units_dim, 1).fill_(0.01)
    layer.weight.grad = anygrad.zeros_like(layer.weight)
    optim.SGD(parameter_groups(layer, by=by), lr=1.0, group_lasso=0.1).step()
    kept, total = getattr(sparsity(layer).layers["weight"], by)
    assert kept == total - 1


def test_parameter_groups_apply_optimizer_penalties_to_weights_only():
    model = make_mixed_model()
    optimizer = optim.AdamW(parameter_groups(model, l1=0.1), weight_decay=0.2, max_norm=3.0)
    options_by_parameter = {
        parameter: tuple(group[name] for name in ("l1", "weight_decay", "max_norm", "max_norm_dim"))
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert [options_by_parameter[w] for w in model.weights()] == [
        (0.1, 0.2, 3, dim) for dim in (0, 0, 1, 0, 0)
    ]
    assert {options_by_parameter[bias] for bias in model.biases()} == {(0, 0, None, 0)}


def test_grouped_convolution_rejects_only_group_lasso_by_inputs():
    layer = nn.Conv1d(4, 4, 1, groups=2)
    assert parameter_groups(layer, l1=0.1)[0]["l1"] == 0.1
    assert parameter_groups(layer, by="units", group_lasso=0.1)[0]["group_lasso_dim"] == 0
    with pytest.raises(ValueError, match="weight is a convolution with groups=2"):
        parameter_groups(layer, group_lasso=0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: l1(layer, -1), ValueError, "strength must be 0 or more"),
        (lambda layer: l2([layer]), TypeError, "module or tensors, got Linear"),
        (lambda layer: l2(iter([])), ValueError, "exhausted"),
        (lambda layer: elastic_net(layer, 1, 1.5), ValueError, "l1_ratio"),
        (lambda layer: group_lasso(layer, by="rows"), ValueError, "'inputs' or 'units'"),
        (lambda layer: group_lasso(layer, by=2), ValueError, r"\(2, 3\) along dim 2"),
        (lambda layer: parameter_groups(layer, l2=1), TypeError, "'l2'"),
        (lambda layer: parameter_groups(layer.weights()), TypeError, "Module, got list"),
    ],
)
def test_invalid_penalty_arguments_raise_descriptive_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Linear(3, 2))
