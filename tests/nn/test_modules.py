"""Traversal, saving, loading, conversion and copying of module members."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import eager_and_compiled, to_numpy

import anygrad
from anygrad import Tensor, nn, optim
from anygrad.models import DynamicFFN


def build_model(library):
    class Net(library.nn.Module):
        def __init__(self):
            super().__init__()
            layers = library.nn
            self.first = layers.Linear(2, 3)
            self.register_buffer("count", library.tensor([7]))
            self.scale = layers.Parameter(library.ones(3))
            self.rest = layers.Sequential(layers.Tanh(), layers.Linear(3, 2, bias=False))
            self.again = self.first
            self.register_buffer("shift", library.ones(3), persistent=False)

        def forward(self, x):
            return self.rest(self.again(x) * self.scale + self.shift)

    return Net()


def get_names(named_members):
    return [name for name, _ in named_members]


def snapshot_state(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


def test_traversal_deduplicates_members_and_state_dict_lists_all_aliases():
    net = build_model(anygrad)
    assert get_names(net.named_parameters()) == [
        "scale",
        "first.weight",
        "first.bias",
        "rest.1.weight",
    ]
    assert get_names(net.named_parameters("net", recurse=False)) == ["net.scale"]
    assert get_names(net.named_modules()) == ["", "first", "rest", "rest.0", "rest.1"]
    assert get_names(net.named_children()) == ["first", "rest"]
    assert get_names(net.named_buffers()) == ["count", "shift"]
    assert list(net.state_dict()) == [
        "scale", "count", "first.weight", "first.bias", "rest.1.weight", "again.weight",
        "again.bias",
    ]  # fmt: skip


def test_loaded_pytorch_state_dict_reproduces_outputs():
    torch = pytest.importorskip("torch")
    model, torch_model = build_model(anygrad), build_model(torch)
    assert list(model.state_dict()) == list(torch_model.state_dict())
    assert repr(model) == repr(torch_model)
    model.load_state_dict({name: value.numpy() for name, value in torch_model.state_dict().items()})
    assert_allclose(model(anygrad.eye(2)).tolist(), torch_model(torch.eye(2)).tolist(), atol=1e-6)


def test_members_in_builtin_containers_are_found_without_super_init():
    class Net(nn.Module):
        def __init__(self):
            self.layers = [nn.Linear(1, 1, False), {"deep": (nn.Linear(1, 1, False),)}]
            self.last = self.layers[0]

    assert list(Net().state_dict()) == ["layers.1.deep.0.weight", "last.weight"]


@pytest.mark.parametrize("wrap", [lambda parent: parent, lambda parent: [parent]])
def test_traversal_terminates_on_parent_reference_cycle(wrap):
    net, visited = nn.Sequential(nn.Linear(1, 1), nn.Dropout()), []
    net[0].owner = wrap(net)
    net.eval().apply(visited.append)
    assert visited == [net[0], net[1], net]
    assert not any(module.training for module in visited)
    assert list(net.state_dict()) == ["0.weight", "0.bias"]
    assert "Dropout" in repr(net)


def test_train_calls_child_override():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    net = nn.Sequential(Frozen(), nn.Dropout()).train()
    assert [module.training for module in net] == [False, True]


def test_zero_grad_resets_grads_and_requires_grad_freezes_parameters():
    net = build_model(anygrad)
    net(anygrad.eye(2)).sum().backward()
    net.zero_grad(set_to_none=False)
    assert net.scale.grad.tolist() == [0, 0, 0]
    net.zero_grad()
    assert all(parameter.grad is None for parameter in net.parameters())
    assert not net.requires_grad_(False)(anygrad.eye(2)).requires_grad


@pytest.mark.parametrize(
    ("class_name", "name", "shape", "is_weight"),
    [
        ("Net", "kernel", (2, 2), True),
        ("Net", "w", (2,), True),
        ("Net", "b", (2, 2), True),
        ("Net", "b1", (1, 2), False),
        ("Net", "position_bias", (2, 2), False),
        ("LayerNorm", "weight", (2,), False),
        ("BatchNorm1d", "weight", (2,), False),
        ("NormalRegression", "weight", (2,), True),
    ],
)
def test_weights_and_biases_partition_parameters(class_name, name, shape, is_weight):
    module = type(class_name, (nn.Module,), {})()
    setattr(module, name, nn.Parameter(anygrad.ones(shape)))
    assert (len(module.weights()), len(module.biases())) == (is_weight, not is_weight)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state.pop("first.bias"), "missing keys.*first.bias"),
        (lambda state: state.update(extra=np.ones(1)), "unexpected keys.*extra"),
        (lambda state: state.update({"again.bias": np.ones(1)}), r"again.bias.*\(1,\).*\(3,\)"),
    ],
)
def test_failed_load_state_dict_leaves_state_unchanged(corrupt, message):
    net, state = build_model(anygrad), build_model(anygrad).state_dict()
    before = snapshot_state(net)
    corrupt(state)
    with pytest.raises(RuntimeError, match=message):
        net.load_state_dict(state)
    assert snapshot_state(net) == before


def test_load_state_dict_copies_aliased_values_in_place():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before, weight, state = snapshot_state(net), net[0].weight, net.state_dict()
    swapped = {"0.weight": state["1.weight"], "1.weight": state["0.weight"], "extra": 1}
    assert net.load_state_dict(swapped, strict=False) == (["0.bias", "1.bias"], ["extra"])
    assert (weight.tolist(), net[1].weight.tolist()) == (before["1.weight"], before["0.weight"])


def test_to_casts_floats_and_keeps_existing_optimizer_valid():
    net = build_model(anygrad)
    optimizer = optim.SGD(net.parameters(), lr=1)
    net(anygrad.eye(2)).sum().backward()
    assert net.double() is net
    assert {x.dtype for x in (net.scale, net.scale.grad, net.shift)} == {anygrad.float64}
    assert net.count.dtype is anygrad.int64
    optimizer.step()
    assert net.scale.equal(1 - net.scale.grad)


def test_to_moves_between_devices():
    net, x = build_model(anygrad), anygrad.eye(2)
    expected = to_numpy(net(x))
    assert_allclose(to_numpy(net.cpu()(x.cpu())), expected, atol=1e-6)
    assert_allclose(to_numpy(net.to(x.device)(x)), expected, atol=1e-6)


def test_to_does_not_mutate_registered_buffer_tensor():
    weight = Tensor([1, 2])
    assert nn.CrossEntropyLoss(weight).double().weight.dtype is anygrad.float64
    assert weight.dtype is anygrad.float32


def test_a_parameter_registered_as_a_buffer_is_not_trained():
    module = nn.Module()
    module.register_buffer("start", nn.Parameter(Tensor([1])))
    assert (list(module.parameters()), list(module.state_dict())) == ([], ["start"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_is_independent_and_preserves_tied_weights_and_modes(duplicate):
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), DynamicFFN(1, 2, 2, 2)).eval()
    net[2].layers[0].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    copied, before = duplicate(net), snapshot_state(net)
    assert snapshot_state(copied) == before
    assert copied[2].layers[0].weight is copied[0].weight
    assert not copied[1].training and not copied[0].bias.requires_grad
    nn.init.zeros_(copied[0].weight)
    assert snapshot_state(net) == before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: setattr(net, "scale", net.scale * 2), TypeError, "nn.Parameter"),
        (lambda net: setattr(net, "count", 3), TypeError, "buffer 'count'"),
        (lambda net: net.register_buffer("scale", Tensor([1])), TypeError, "parameter 'scale'"),
        (lambda net: net.register_buffer("first.bias", Tensor([1])), KeyError, "first.bias"),
        (lambda net: net.register_parameter("w", Tensor([1])), TypeError, "Parameter"),
        (lambda net: net.add_module("act", nn.ReLU), TypeError, "Module"),
        (lambda net: net.add_module("training", nn.ReLU()), KeyError, "attribute of Module"),
        (lambda net: net.rest.extend([nn.Linear(1, 1), nn.ReLU]), TypeError, "instantiate a class"),
        (lambda net: net.load_state_dict(net), TypeError, "state_dict"),
        (lambda net: net.to(anygrad.int64), TypeError, "float"),
        (lambda net: net.train([1]), TypeError, "True or False"),
        (lambda net: net(anygrad.ones(4, 5)), RuntimeError, "in_features"),
        (lambda net: nn.ModuleList()(1), NotImplementedError, "forward"),
        (lambda net: DynamicFFN(4, 10, 4, 1), ValueError, "fewer layers"),
    ],
)
def test_invalid_call_raises_and_leaves_state_unchanged(call, error, message):
    net = build_model(anygrad)
    before = snapshot_state(net)
    with pytest.raises(error, match=message):
        call(net)
    assert snapshot_state(net) == before


def build_three_layer_container(library, class_name="Sequential"):
    layers = [library.nn.Linear(1, width) for width in (1, 2, 3)]
    return (
        library.nn.Sequential(*layers)
        if class_name == "Sequential"
        else library.nn.ModuleList(layers)
    )


def get_widths(container):
    return {name: layer.out_features for name, layer in container.named_children()}


EDITS = [
    (lambda net, layer: net.append(layer), {"0": 1, "1": 2, "2": 3, "3": 9}),
    (lambda net, layer: net.insert(1, layer), {"0": 1, "1": 9, "2": 2, "3": 3}),
    (lambda net, layer: net.pop(0), {"0": 2, "1": 3}),
    (lambda net, layer: net.__setitem__(-1, layer), {"0": 1, "1": 2, "2": 9}),
    (lambda net, layer: setattr(net, "1", layer), {"0": 1, "1": 9, "2": 3}),
    (lambda net, layer: net.add_module("0", layer), {"0": 9, "1": 2, "2": 3}),
    (lambda net, layer: net.add_module("head", layer), {"0": 1, "1": 2, "2": 3, "head": 9}),
    (lambda net, layer: delattr(net, "1"), {"0": 1, "2": 3}),
]


@pytest.mark.parametrize("class_name", ["Sequential", "ModuleList"])
@pytest.mark.parametrize("library", ["anygrad", "torch"])
def test_container_item_names_match_pytorch(library, class_name):
    library = pytest.importorskip(library)
    for edit, expected in EDITS:
        net = build_three_layer_container(library, class_name)
        edit(net, library.nn.Linear(1, 9))
        assert get_widths(net) == expected
        assert [layer.out_features for layer in net] == list(expected.values())
    tail = build_three_layer_container(library, class_name)[1:]
    assert get_widths(tail) == (
        {"1": 2, "2": 3} if class_name == "Sequential" else {"0": 2, "1": 3}
    )


def test_append_assigns_unused_name():
    assert get_widths(build_three_layer_container(anygrad)[1:].append(nn.Linear(1, 9))) == {
        "1": 2,
        "2": 3,
        "3": 9,
    }


def test_sequential_accepts_named_modules_and_numpy_input():
    net = nn.Sequential({"flat": nn.Flatten(), "same": nn.Identity(5), "out": nn.Linear(6, 1)})
    result = net(np.ones((4, 2, 3)))
    assert (result.shape, result.dtype) == ((4, 1), anygrad.float32)
    assert_allclose(to_numpy(result), (net.out.weight.sum() + net.out.bias).item(), atol=1e-6)


def test_dynamic_ffn_halves_its_widths():
    model = DynamicFFN(4, 10, 128, 1)
    assert [w.shape for w in model.weights()] == [(128, 10), (64, 128), (32, 64), (16, 32), (1, 16)]
    assert [len(bias) for bias in model.bias()] == [128, 64, 32, 16, 1]
    expected = x = np.random.default_rng(0).normal(size=(5, 10))
    for weight, bias in zip(model.weights(), model.bias(), strict=True):
        scores = expected @ to_numpy(weight).T + to_numpy(bias)
        expected = np.maximum(scores, 0)
    assert_allclose(to_numpy(model(x)), scores, atol=1e-6)


WIDE_SHAPE = (16, 4096)


@pytest.mark.backends("numpy")
def test_wide_weight_stays_column_major_after_load_and_copy():
    layer = nn.Linear(*WIDE_SHAPE[::-1])
    layer.load_state_dict({"weight": np.ones(WIDE_SHAPE), "bias": np.ones(16)})
    for variant in (layer, copy.deepcopy(layer).double(), pickle.loads(pickle.dumps(layer))):
        assert variant.weight.array.flags.f_contiguous


def test_column_major_weight_behaves_as_contiguous():
    layer = nn.Linear(*WIDE_SHAPE[::-1])
    anygrad.manual_seed(0)
    assert layer.weight.equal(nn.init.uniform_(anygrad.empty(WIDE_SHAPE), -1 / 64, 1 / 64))
    ramp = np.arange(16 * 4096, dtype=np.float32)
    layer.weight.data.view(-1).copy_(ramp)
    for weight in (layer.weight, layer.state_dict()["weight"], layer.weight.clone()):
        assert weight.shape == WIDE_SHAPE and weight.is_contiguous()
        assert np.array_equal(to_numpy(weight), ramp.reshape(WIDE_SHAPE))
        assert np.array_equal(to_numpy(weight.view(64, -1)), ramp.reshape(64, -1))
    flat = layer.weight.data.view(-1)
    layer.weight.data[0, 1] = -1
    assert flat[:3].tolist() == [0, -1, 2]


@eager_and_compiled
def test_column_major_weight_grad_matches_reference(mode):
    layer, x = nn.Linear(*WIDE_SHAPE[::-1]), anygrad.randn(2, 3, 4096)
    scale = anygrad.arange(16.0)

    def compute_weight_grad(x):
        layer.zero_grad()
        (layer(x) * scale).sum().backward()
        return layer.weight.grad.view(-1)

    expected = np.outer(np.arange(16), to_numpy(x).sum((0, 1), dtype=np.float64))
    assert_allclose(to_numpy(mode(compute_weight_grad)(x)), expected.ravel(), atol=5e-5)
