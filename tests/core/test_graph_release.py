"""The backward pass frees saved tensors incrementally."""

import weakref

import pytest

import anygrad


def test_backward_frees_each_saved_tensor_after_its_last_use():
    x = anygrad.randn(3, requires_grad=True)
    hidden = x.exp()
    downstream = hidden.sin()
    loss, storage, was_alive = downstream.sin().sum(), weakref.ref(downstream._storage), []
    hidden.register_hook(lambda _: was_alive.append(storage() is not None))
    del downstream
    loss.backward()
    assert was_alive == [False]


def test_failed_backward_is_repeatable_only_with_retain_graph():
    x = anygrad.zeros(3, requires_grad=True)
    hidden = x.exp()
    loss, handle = hidden.square().sum(), hidden.register_hook(lambda _: 1 / 0)
    for retain_graph in (True, False):
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=retain_graph)
    handle.remove()
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()
    assert x.grad is None
