"""Bugs that users commonly report in autograd libraries, each with the correct result."""

import gc
import math
import threading
import weakref

import numpy as np
import pytest
from support import COMPILE_WARMUP_CALL_COUNT, eager_and_compiled

import anygrad
from anygrad import nn
from anygrad.nn import functional as F
from anygrad.optim import SGD
from anygrad.optim.lr_scheduler import StepLR

INF = math.inf


def make_leaf(data):
    return anygrad.tensor(data, dtype=anygrad.float32, requires_grad=True)


def compute_value_and_grads(mode, function, *leaves):
    """Return the value of `function`, then each leaf's gradient after `.sum().backward()`."""

    @mode
    def run_backward(*leaves):
        for leaf in leaves:
            leaf.grad = None
        result = function(*leaves)
        result.sum().backward()
        return result.detach()

    return [x.tolist() for x in (run_backward(*leaves), *(leaf.grad for leaf in leaves))]


def run_optimizer_step(mode, optimizer, parameter, start):
    """Return the parameter's value after one optimizer step from `start` with a gradient of 1."""

    @mode
    def apply_step(start):
        parameter.assign(start)
        optimizer.zero_grad()
        parameter.sum().backward()
        optimizer.step()

    apply_step(anygrad.tensor(start))
    return parameter.item()


# Behavior that matches PyTorch


@eager_and_compiled
def test_gradients_do_not_share_storage(mode):
    def run_first_backward(a, b):
        (a + b).sum().backward()
        return 3 * a

    assert compute_value_and_grads(mode, run_first_backward, make_leaf([1, 2]), make_leaf([3, 4]))[
        1:
    ] == [[4, 4], [1, 1]]


@eager_and_compiled
def test_reused_value_accumulates_all_gradients(mode):
    assert compute_value_and_grads(mode, lambda x: (h := 3 * x) * h + h, make_leaf(2)) == [42, 39]


@pytest.mark.backends("numpy")
def test_deep_graph_is_differentiated_and_freed_without_recursion():
    y = x = make_leaf(0)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


@pytest.mark.parametrize("backward", [False, True])
def test_unreferenced_graph_is_freed_without_garbage_collection(backward):
    x = make_leaf([1, 2])
    gc.disable()
    try:
        hidden = x.exp()
        hidden.retain_grad()
        written = hidden * hidden
        written[:1].mul_(hidden[1:])
        loss = written.softmax(0).sum()
        if backward:
            loss.backward()
        storage_refs = [weakref.ref(tensor._storage) for tensor in (hidden, written, loss)]
        del hidden, written, loss
        assert [storage() for storage in storage_refs] == [None] * 3
    finally:
        gc.enable()


@eager_and_compiled
def test_mutating_a_saved_output_raises(mode):
    def mutate_saved_output(x):
        y = x.exp()
        y += 1
        return y

    with pytest.raises(RuntimeError, match="changed in place"):
        compute_value_and_grads(mode, mutate_saved_output, make_leaf([0]))


@eager_and_compiled
def test_rejected_inplace_op_does_not_modify_the_leaf(mode):
    a = make_leaf([1, 2])
    with pytest.raises(RuntimeError, match="leaf"):
        mode(lambda a: a.add_(1))(a)
    assert a.tolist() == [1, 2]


@eager_and_compiled
def test_second_derivative_is_correct_where_the_first_is_zero(mode):
    def compute_derivative(x):
        return anygrad.autograd.grad((x.sqrt() - 2) ** 2, x, create_graph=True)[0]

    assert compute_value_and_grads(mode, compute_derivative, make_leaf(4)) == [0, 0.125]


def test_no_grad_is_thread_local():
    x, results = make_leaf(1), []
    with anygrad.no_grad():
        thread = threading.Thread(target=lambda: results.append(x * 2))
        thread.start()
        thread.join()
        assert not (x * 2).requires_grad
    assert results[0].requires_grad


@eager_and_compiled
@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i),
        lambda x, i: F.embedding(i, x.unsqueeze(1)),
    ],
    ids=["index", "gather", "index_select", "embedding"],
)
def test_repeated_indices_accumulate_gradients(mode, select):
    index = anygrad.tensor([2, 0, 2, 2])
    assert compute_value_and_grads(mode, lambda x: select(x, index), make_leaf([1, 2, 3]))[1] == [
        1,
        0,
        3,
    ]


@eager_and_compiled
def test_embedding_accumulates_gradients_of_repeated_indices(mode):
    layer, index = nn.Embedding(3, 1), anygrad.tensor([2, 0, 2, 2])
    assert compute_value_and_grads(mode, lambda _: layer(index), layer.weight)[1] == [[1], [0], [3]]


@eager_and_compiled
def test_gradients_are_summed_over_broadcast_dimensions(mode):
    results = compute_value_and_grads(
        mode, anygrad.mul, make_leaf([[1], [2]]), make_leaf([10, 20, 30])
    )
    assert results[1:] == [[[60], [60]], [3, 3, 3]]


@eager_and_compiled
@pytest.mark.parametrize("function", [lambda x: x / np.sqrt(2), anygrad.max, anygrad.mean])
def test_float32_input_gives_float32_output_and_gradient(mode, function):
    x = make_leaf([1, 2])
    compute_value_and_grads(mode, function, x)
    assert mode(function)(x).dtype is x.grad.dtype is anygrad.float32


@eager_and_compiled
def test_max_splits_the_gradient_among_ties(mode):
    assert compute_value_and_grads(mode, anygrad.max, make_leaf([4, 4, 1]))[1] == [0.5, 0.5, 0]
    assert compute_value_and_grads(mode, lambda x: anygrad.maximum(x, x), make_leaf(3))[1] == 1


@eager_and_compiled
def test_norm_and_std_have_zero_gradients_at_nondifferentiable_points(mode):
    assert compute_value_and_grads(mode, anygrad.norm, make_leaf([0, 0])) == [0, [0, 0]]
    assert compute_value_and_grads(mode, anygrad.std, make_leaf([5, 5, 5])) == [0, [0, 0, 0]]
    assert compute_value_and_grads(mode, anygrad.std, make_leaf([0.1] * 7)) == [0, [0] * 7]


@eager_and_compiled
def test_sigmoid_and_softplus_saturate_without_overflow(mode):
    assert compute_value_and_grads(mode, anygrad.sigmoid, make_leaf([-200, 200])) == [
        [0, 1],
        [0, 0],
    ]
    assert compute_value_and_grads(mode, F.softplus, make_leaf([-200, 200])) == [[0, 200], [0, 1]]


@eager_and_compiled
@pytest.mark.parametrize("label", [-1, 3])
def test_out_of_range_label_error_includes_the_label(mode, label):
    loss, logits = mode(F.cross_entropy), anygrad.zeros(2, 3)
    loss(logits, anygrad.tensor([0, 2]))
    with pytest.raises(IndexError, match=f" {label} "):
        loss(logits, anygrad.tensor([0, label])).item()


@eager_and_compiled
def test_batch_norm_rejects_a_single_training_row_and_preserves_statistics(mode):
    layer = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match="drop_last"):
        mode(layer)(make_leaf([[3, 4]]))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 0]
    assert mode(layer.eval())(make_leaf([[3, 4]])).tolist() == [pytest.approx([3, 4], rel=1e-5)]


@eager_and_compiled
def test_weight_decay_does_not_modify_the_gradient(mode):
    p = make_leaf(2)
    assert run_optimizer_step(mode, SGD([p], lr=0.1, weight_decay=0.5), p, 2.0) == pytest.approx(
        1.8
    )
    assert p.grad.item() == 1


# Intentional differences from PyTorch


@eager_and_compiled
@pytest.mark.parametrize(
    "loss",
    [
        *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
        *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss),
        *(F.hinge_embedding_loss, F.multilabel_soft_margin_loss),
        lambda x, y: F.gaussian_nll_loss(x, y, 1.0),
        lambda x, y: F.margin_ranking_loss(x, 2 * x, y),
    ],
)
def test_elementwise_loss_rejects_broadcasting(mode, loss):
    column = anygrad.full((3, 1), 0.5)
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        mode(loss)(column, column[:, 0])
    assert mode(loss)(column, 0.5).item() == pytest.approx(loss(column, column).item())


def test_misspelled_group_key_is_rejected_and_custom_key_is_preserved():
    with pytest.raises(ValueError, match="weight_decay"):
        SGD([{"params": [make_leaf(1)], "weight_deacy": 0.1}])
    assert SGD([{"params": [make_leaf(1)], "name": "head"}]).param_groups[0]["name"] == "head"


@pytest.mark.parametrize("option", ["lr", "weight_decay", "l1"])
def test_negative_optimizer_option_is_rejected(option):
    with pytest.raises(ValueError, match=option):
        SGD([make_leaf(1)], **{option: -0.1})
    with pytest.raises(ValueError, match=option):
        SGD([{"params": [make_leaf(1)], option: -0.1}])


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_negative_clipping_threshold_is_rejected(clip):
    p = make_leaf(2)
    p.backward()
    with pytest.raises(ValueError, match="-1"):
        clip([p], -1.0)
    assert p.grad.item() == 1


@eager_and_compiled
def test_duplicate_parameter_is_clipped_once(mode):
    @mode
    def clip_gradients(p):
        p.grad = None
        (p.square().sum() / 2).backward()
        return nn.utils.clip_grad_norm_([p, p], 1.0)

    p = make_leaf([3, 4])
    assert clip_gradients(p).item() == pytest.approx(5)
    assert p.grad.tolist() == pytest.approx([0.6, 0.8])


@eager_and_compiled
def test_duplicate_parameter_is_updated_and_decayed_once(mode):
    p = make_leaf(2)
    assert run_optimizer_step(mode, SGD([p, p], lr=0.1, weight_decay=0.5), p, 2.0) == pytest.approx(
        1.8
    )


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert len(list(model.parameters())) == len(list(model.weights())) == 1


def test_exhausted_generator_is_rejected_and_empty_list_is_accepted():
    parameters = nn.Linear(1, 1).parameters()
    SGD([{"params": parameters}, {"params": []}])
    with pytest.raises(ValueError, match="exhausted"):
        SGD([{"params": [make_leaf(1)]}, {"params": parameters}])


@eager_and_compiled
def test_frozen_parameter_with_a_zeroed_gradient_is_not_updated(mode):
    p = make_leaf(2)
    optimizer = SGD([p], lr=0.1, weight_decay=0.5)
    p.backward()
    optimizer.zero_grad(set_to_none=False)
    p.requires_grad_(False)
    mode(lambda: optimizer.step())()
    assert p.item() == 2


def test_modules_in_builtin_containers_are_registered():
    model = nn.Module()
    model.layers, model.pair = [nn.Linear(1, 1, False)], (nn.Linear(1, 1, False),)
    model.heads = {"a": nn.Linear(1, 1, False)}
    assert list(model.state_dict()) == ["layers.0.weight", "pair.0.weight", "heads.a.weight"]
    model.first = model.layers[0]
    assert set(model.state_dict()) == {"first.weight", "pair.0.weight", "heads.a.weight"}


@eager_and_compiled
def test_load_state_dict_does_not_alias_momentum_buffers(mode):
    p, q = make_leaf(0), make_leaf(0)
    a, b = (SGD([x], lr=1, momentum=0.5) for x in (p, q))
    run_optimizer_step(lambda step: step, a, p, 0.0)
    b.load_state_dict(a.state_dict())
    run_optimizer_step(mode, a, p, 0.0)
    assert run_optimizer_step(lambda step: step, b, q, 0.0) == -1.5


def test_scheduler_load_state_dict_restores_the_learning_rate():
    optimizers = [SGD([make_leaf(1)], lr=1.0) for _ in range(2)]
    first, second = (StepLR(optimizer, 1, 0.5) for optimizer in optimizers)
    for _ in range(2):
        optimizers[0].step()
        first.step()
    second.load_state_dict(first.state_dict())
    assert optimizers[1].param_groups[0]["lr"] == 0.25


@eager_and_compiled
def test_ndarray_left_operand_returns_a_tensor(mode):
    multiply, x = mode(lambda raw, x: raw * x), make_leaf([1, 2])
    multiply(np.float32([3, 4]), x).sum().backward()
    assert x.grad.tolist() == [3, 4]


@pytest.mark.parametrize("wrap", [lambda f: f, anygrad.compile], ids=["eager", "compiled"])
def test_overwriting_an_ndarray_operand_does_not_change_the_gradient(wrap):
    multiply = wrap(lambda x, raw: x * raw)
    for _ in range(COMPILE_WARMUP_CALL_COUNT):
        x, raw = make_leaf([1, 2]), np.float32([3, 4])
        y = multiply(x, raw)
        raw[:] = 0
        y.sum().backward()
        assert x.grad.tolist() == [3, 4]


@eager_and_compiled
def test_setitem_with_duplicate_indices_uses_the_last_value(mode):
    def write_duplicate_indices(value):
        z = anygrad.zeros(1)
        z[[0, 0]] = value
        return z

    assert compute_value_and_grads(mode, write_duplicate_indices, make_leaf([5, 7])) == [
        [7],
        [0, 1],
    ]


@eager_and_compiled
def test_masked_logit_with_zero_target_probability_adds_no_loss(mode):
    target = anygrad.tensor([[1.0, 0, 0]])
    loss, grad = compute_value_and_grads(
        mode, lambda x: F.cross_entropy(x, target), make_leaf([[0, 0, -INF]])
    )
    assert loss == pytest.approx(0.693147)
    assert grad[0] == pytest.approx([-0.5, 0.5, 0])


@eager_and_compiled
def test_cross_entropy_is_zero_with_every_label_ignored(mode):
    labels = anygrad.tensor([-100])
    assert compute_value_and_grads(
        mode, lambda x: F.cross_entropy(x, labels), make_leaf([[1, 2]])
    ) == [0, [[0, 0]]]


@eager_and_compiled
def test_logsumexp_of_negative_infinities_has_a_zero_gradient(mode):
    assert compute_value_and_grads(mode, lambda x: x.logsumexp(0), make_leaf([-INF, -INF])) == [
        -INF,
        [0, 0],
    ]


@eager_and_compiled
@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (anygrad.sqrt, 0.25),
        (anygrad.log, 0.25),
        (lambda x: 1 / x, -0.0625),
        (lambda x: x / x, 0),
        (lambda x: x**1.5, 3),
        (lambda x: x**-1, -0.0625),
        (lambda x: x**x, 256 * (math.log(4) + 1)),
        (lambda x: (x.sqrt() - 1).abs(), 0.25),
    ],
)
def test_unselected_where_branch_gives_no_nan_gradient(mode, function, derivative):
    results = compute_value_and_grads(
        mode, lambda x: anygrad.where(x > 0, function(x), 0), make_leaf([-9, 0, 4])
    )
    assert results[1] == pytest.approx([0, 0, derivative])


@eager_and_compiled
@pytest.mark.parametrize("function", [lambda x: x / 0, lambda x: x * -INF])
def test_nonfinite_unselected_where_branch_gives_no_nan_gradient(mode, function):
    x = make_leaf([1, 2])
    compute_value_and_grads(mode, lambda x: anygrad.where(x > 0, x, function(x)), x)
    assert x.grad.tolist() == [1, 1]


def test_optimizer_does_not_write_defaults_into_input_groups():
    groups = [{"params": [make_leaf(1)]}]
    SGD(groups, lr=0.01)
    assert SGD(groups, lr=0.5).param_groups[0]["lr"] == 0.5
    assert list(groups[0]) == ["params"]
