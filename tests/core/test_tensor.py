"""Tensor construction, interoperation with raw values, printing and copying."""

import copy
import operator
import pickle

import numpy as np
import pytest

import anygrad
from anygrad import Tensor, nn


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (True, "bool"), ([1, True], "int64"), ([[1, 2.5]], "float32"), ([], "float32"),
        (range(3), "int64"), (np.zeros(2), "float64"), (np.float64(1), "float64"),
        ([np.zeros(2), np.ones(2)], "float64"), ([1.0, np.float64(2)], "float64"),
        ([np.float32(1), 2.0], "float32"), (np.zeros(2, ">i4"), "int32"),
    ],
)  # fmt: skip
def test_tensor_infers_the_dtype_and_the_constructor_uses_float32(data, name):
    assert anygrad.tensor(data).dtype.name == name
    assert Tensor(data).dtype is anygrad.float32
    assert anygrad.tensor(data).tolist() == Tensor(data).tolist() == np.asarray(data).tolist()


def test_constructor_interprets_integers_and_size_as_a_shape():
    assert Tensor(2, 3).shape == Tensor(anygrad.ones(2, 3).shape).shape == (2, 3)
    assert Tensor().shape == (0,)


def test_python_floats_convert_to_float64_without_precision_loss():
    assert anygrad.tensor([0.1], dtype=anygrad.float64).item() == 0.1
    assert (anygrad.zeros(1).double() + [0.1]).item() == 0.1  # noqa: RUF005


def test_only_the_documented_conversions_share_memory(backend):
    array = np.zeros(2, np.float32)
    copies = [anygrad.tensor(array), Tensor(array), nn.Parameter(array), anygrad.reshape(array, 2)]
    aliases = [anygrad.from_numpy(array), anygrad.as_tensor(array)]
    array[0] = 1
    assert [x.tolist() for x in copies] == [[0, 0]] * 4
    assert [x.tolist() for x in aliases] == [[backend == "numpy", 0]] * 2
    copies[0].numpy()[1] = np.asarray(copies[0])[0] = 1
    assert copies[0].tolist() == [backend == "numpy"] * 2


def test_from_numpy_of_a_read_only_array_is_writable():
    assert anygrad.from_numpy(np.broadcast_to(1.0, 2)).add_(1).tolist() == [2, 2]


def test_numpy_raises_while_recording_gradients():
    x = anygrad.ones(1, requires_grad=True)
    for convert in (Tensor.numpy, np.asarray):
        with pytest.raises(RuntimeError, match="detach"):
            convert(x)
    with anygrad.no_grad():
        assert x.numpy().tolist() == [1]


@pytest.mark.parametrize("container", ["list", "array", "series", "dataframe"])
@pytest.mark.parametrize(
    "binary_op", [operator.sub, operator.truediv, operator.matmul, operator.lt]
)
def test_raw_value_is_accepted_as_either_operand(container, binary_op):
    array = np.array([[1.0, 2.0], [4.0, 8.0]]) if container == "dataframe" else np.array([1.0, 4.0])
    if container in ("series", "dataframe"):
        pandas = pytest.importorskip("pandas")
        raw = (pandas.Series if container == "series" else pandas.DataFrame)(array)
    else:
        raw = array.tolist() if container == "list" else array
    x, x_array = anygrad.tensor([2.0, 4.0], requires_grad=True), np.array([2.0, 4.0])
    pairs = [(binary_op(x, raw), binary_op(x_array, array))]
    if binary_op is not operator.matmul or container in (
        "list",
        "array",
    ):  # pandas never defers `@`.
        pairs.append((binary_op(raw, x), binary_op(array, x_array)))
    for actual, expected in pairs:
        assert actual.tolist() == expected.tolist() and actual.device == x.device
        assert actual.dtype is (anygrad.float32 if actual.requires_grad else anygrad.bool)


def test_mixed_dtype_dataframe_converts_to_float():
    dataframe = pytest.importorskip("pandas").DataFrame({"flag": [True, False], "size": [1.5, 2]})
    assert Tensor(dataframe).tolist() == [[1, 1.5], [0, 2]]


def test_masked_array_is_rejected():
    with pytest.raises(TypeError, match="filled"):
        anygrad.tensor(np.ma.masked_invalid([1, np.nan]))


def test_tensor_implements_python_protocols():
    x = anygrad.tensor([[1.5, 2.0]])
    assert (len(x), x.size(-1), x.dim(), anygrad.numel(x), x.shape.numel()) == (1, 2, 2, 2, 2)
    assert (float(x[0, 0]), int(x[0, 0]), f"{x[0, 0]:.2f}", f"{x[0, 0]}") == (1.5, 1, "1.50", "1.5")
    assert 2 in x and 3 not in x and x not in (None, "auto") and {x: 1}[x] == 1
    assert "abc"[anygrad.tensor(1)] == "b"
    assert anygrad.is_tensor(x) and anygrad.broadcast_shapes((2, 1), (3,)) == (2, 3)
    with pytest.raises(TypeError, match="0-d"):
        iter(x.sum())


def test_empty_reductions_return_identity_or_nan():
    empty = anygrad.zeros(0, 2, requires_grad=True)
    assert (empty.sum().item(), empty.all().item(), empty.any().item()) == (0, True, False)
    assert empty.mean().isnan() and empty.var().isnan()
    empty.prod().backward()
    assert empty.grad.shape == (0, 2)


@pytest.mark.backends("numpy")
def test_repr_shows_values_and_non_default_attributes():
    x = anygrad.tensor([[1.0, 2.5], [3.0, 4.0]], requires_grad=True)
    assert repr(x) == "tensor([[1. , 2.5],\n        [3. , 4. ]], requires_grad=True)"
    assert repr(x.sum()) == "tensor(10.5, grad_fn=<sum>)"
    assert repr(x[0].int()) == "tensor([1, 2], dtype=anygrad.int32)"
    assert repr(anygrad.zeros(0, 2)) == "tensor([], size=(0, 2))"
    assert repr(x.shape) == "anygrad.Size([2, 2])"
    assert len(repr(anygrad.zeros(500, 500))) < 500


@pytest.mark.backends("strict", "cupy")
def test_repr_includes_a_non_cpu_device():
    x = anygrad.tensor([True])
    assert repr(x) == f"tensor([ True], device='{x.device}')"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deepcopy_and_pickle_give_an_equal_independent_tensor(duplicate):
    original = nn.Parameter(anygrad.arange(6.0).double().view(2, 3).T[1:])
    original.tag = "head"
    first, second = duplicate([original, original])
    assert first is second and type(first) is nn.Parameter and first.requires_grad
    assert (first.dtype, first.device, first.tag) == (anygrad.float64, original.device, "head")
    first.data.add_(1)
    assert (first.tolist(), original.tolist()) == ([[2, 5], [3, 6]], [[1, 4], [2, 5]])


def test_deepcopy_preserves_gradients_and_aliasing():
    x = anygrad.ones(2, requires_grad=True)
    x.sum().backward()
    base, view = copy.deepcopy([x, x.data[1:]])
    view.zero_()
    assert (base.tolist(), x.tolist()) == ([1, 0], [1, 1])
    assert base.grad.tolist() == [1, 1] and base.grad is not x.grad
    with pytest.raises(RuntimeError, match="only a leaf"):
        copy.deepcopy(x * 2)
