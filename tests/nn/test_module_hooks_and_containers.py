"""Module hooks, member lookup by path, and the dict and parameter containers."""

import copy
import pickle

import pytest
from support import COMPILE_WARMUP_CALL_COUNT, compile_with_warmup

import anygrad
from anygrad import nn, tensor


class Scale(nn.Module):
    def __init__(self):
        self.factor = nn.Parameter(tensor(2.0))

    def forward(self, x, shift=0.0):
        return x * self.factor + shift


def add_one(module, args, output):
    return output + 1


def test_forward_hooks_run_in_order_and_replace_values_until_removed():
    layer, x = Scale(), tensor(1.0)
    pre_hook_handle = layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_hook(add_one)
    with layer.register_forward_hook(lambda module, args, y: y * 10 + args[0], prepend=True):
        assert layer(x).item() == 43
    pre_hook_handle.remove()
    pre_hook_handle.remove()
    assert (layer(x).item(), layer.forward(x).item()) == (3, 2)


def test_hooks_with_kwargs_receive_and_replace_kwargs():
    layer, calls = Scale(), []
    layer.register_forward_pre_hook(lambda m, args, kwargs: (args, {"shift": 5}), with_kwargs=True)
    layer.register_forward_hook(lambda m, args, kwargs, y: calls.append(kwargs), with_kwargs=True)
    assert (layer(tensor(1.0), shift=1).item(), calls) == (7, [{"shift": 5}])


def test_only_always_call_hook_runs_after_exception():
    layer, calls = Scale(), []
    layer.register_forward_hook(lambda module, args, y: calls.append("plain"))
    layer.register_forward_hook(lambda module, args, y: calls.append(y), always_call=True)
    with pytest.raises(TypeError, match="missing 1 required"):
        layer()
    assert calls == [None]


def test_module_used_as_hook_is_not_a_submodule():
    layer = Scale()
    layer.register_forward_hook(Scale())
    assert list(layer.state_dict()) == ["factor"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_module_has_independent_hooks(duplicate):
    layer, x = Scale(), tensor(1.0)
    layer.handle = layer.register_forward_hook(add_one)
    copied = duplicate(layer)
    assert copied(x).item() == 3
    copied.handle.remove()
    assert (layer(x).item(), copied(x).item()) == (3, 2)


def test_compiled_call_guards_hooks_and_their_closures():
    layer, x, offset = Scale(), tensor(1.0), 1.0
    forward = compile_with_warmup(layer)
    assert forward(x).item() == 2
    with layer.register_forward_hook(lambda module, args, y: y + offset):
        assert forward(x).item() == 3
        offset = 5.0
        assert forward(x).item() == 7
    assert forward(x).item() == 2


def test_backward_hooks_receive_and_replace_gradients():
    layer, x, calls = Scale(), tensor(3.0, requires_grad=True), []

    def negate_grad_input(module, grad_input, grad_output):
        calls.append((grad_input[0].item(), grad_input[1], grad_output[0].item()))
        return -grad_input[0], None

    layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10,))
    layer.register_full_backward_hook(negate_grad_input)
    (layer(x, 1.0).relu_() + x).backward()
    assert calls == [(20, None, 10)]
    assert (x.grad.item(), layer.factor.grad.item()) == (-19, 30)


def test_backward_hook_runs_on_each_compiled_call_without_input_grads():
    layer, calls = Scale(), []
    layer.register_full_backward_hook(lambda module, grad_input, _: calls.append(grad_input))
    step = anygrad.compile(lambda x: layer(x).backward())
    with pytest.warns(UserWarning, match="backward hook"):
        for _ in range(COMPILE_WARMUP_CALL_COUNT):
            step(tensor(1.0))
    assert calls == [(None,)] * COMPILE_WARMUP_CALL_COUNT


@pytest.mark.parametrize(
    ("result", "message"), [((), "tuple of length 1"), (([1.0, 1.0],), r"cannot replace .* \(2,\)")]
)
def test_backward_hook_with_mismatched_gradients_raises(result, message):
    layer = Scale()
    layer.register_full_backward_pre_hook(lambda module, grads: tuple(map(tensor, result)))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        layer(tensor(1.0)).backward()
    assert layer.factor.grad is None


def test_members_are_found_and_replaced_by_path():
    inner = nn.BatchNorm1d(2)
    net = nn.Sequential(nn.ModuleDict({"a": inner, "b": inner}))
    assert net.get_submodule("") is net and net.get_submodule("0.b") is inner
    assert net.get_parameter("0.b.weight") is inner.weight
    assert net.get_buffer("0.b.running_var") is inner.running_var
    net.set_submodule("0.a", replacement := Scale(), strict=True)
    assert net[0]["a"] is replacement
    for target, strict in (("0.c", True), ("0.b.weight", False), ("1.a", False)):
        with pytest.raises(AttributeError, match="has no submodule"):
            net.set_submodule(target, replacement, strict)


def test_module_dict_supports_ordered_mapping_operations():
    layers = nn.ModuleDict({"z": Scale(), "a": nn.ReLU()})
    layers["m"], layers.z = Scale(), (replacement := Scale())
    layers.update([("b", nn.Tanh())])
    assert list(layers) == list(layers.keys()) == ["z", "a", "m", "b"]
    assert layers["z"] is layers.z is replacement and "a" in layers
    assert list(layers.state_dict()) == ["z.factor", "m.factor"]
    assert isinstance(layers.pop("a"), nn.ReLU)
    del layers["b"]
    assert list(layers.items()) == list(layers.named_children())
    for invalid_items, error in (
        ({"ok": replacement, "a.b": replacement}, KeyError),
        ({"ok": replacement, "x": 1}, TypeError),
    ):
        with pytest.raises(error):
            layers.update(invalid_items)
    assert list(layers) == ["z", "m"]
    with pytest.raises(KeyError, match="absent"):
        layers["absent"]
    layers.clear()
    assert not layers


def test_parameter_containers_wrap_tensors_in_parameters():
    net = nn.Module()
    net.listed = nn.ParameterList([tensor([1.0]), parameter := nn.Parameter(tensor([2.0]))])
    net.named = nn.ParameterDict({"z": tensor([3.0]), "a": tensor([4.0])})
    net.listed.append(tensor([5.0]))
    net.named["z"] = tensor([6.0])
    assert {name: x.item() for name, x in net.named_parameters()} == {
        "listed.0": 1, "listed.1": 2, "listed.2": 5, "named.a": 4, "named.z": 6,
    }  # fmt: skip
    assert net.listed[1:][0] is parameter and list(net.named) == ["a", "z"]
    assert copy.deepcopy(net).double().named["a"].dtype is anygrad.float64
    with pytest.raises(TypeError, match="must be tensors, got ReLU"):
        net.listed.append(nn.ReLU())


def test_compiled_call_guards_container_items():
    shifts, layers = nn.ParameterList([tensor(1.0)]), nn.ModuleDict({"f": Scale()})
    forward = compile_with_warmup(lambda x: layers["f"](x) + shifts[0])
    assert forward(tensor(1.0)).item() == 3
    shifts[0] = tensor(5.0)
    assert forward(tensor(1.0)).item() == 7
    layers["f"] = nn.Identity()
    assert forward(tensor(1.0)).item() == 6


def test_sequential_addition_returns_new_container():
    first = nn.Sequential(Scale())
    assert (first + nn.Sequential(Scale()))(tensor(1.0)).item() == 4
    assert len(first) == 1
