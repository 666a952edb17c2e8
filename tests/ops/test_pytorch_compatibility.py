"""The PyTorch configuration, introspection and typed-tensor APIs."""

import types

import pytest

import anygrad


@pytest.fixture
def use_float64_default():
    anygrad.set_default_dtype(anygrad.float64)
    yield
    anygrad.set_default_dtype(anygrad.float32)


def test_default_dtype_applies_to_every_new_float_tensor(use_float64_default):
    tensors = [
        anygrad.tensor([0.1]), anygrad.Tensor([1]), anygrad.zeros(1), anygrad.rand(1),
        anygrad.randn(1), anygrad.eye(1), anygrad.arange(0.5), anygrad.linspace(0, 1, 2),
        anygrad.arange(2) / 2, anygrad.arange(2).sqrt(), anygrad.nn.Linear(1, 1).weight,
    ]  # fmt: skip
    assert {x.dtype for x in tensors} == {anygrad.get_default_dtype()} == {anygrad.float64}
    assert tensors[0].item() == 0.1
    assert anygrad.finfo().eps == 2**-52


def test_set_default_device_selects_the_backend(backend):
    original_device = anygrad.get_default_device()
    anygrad.set_default_device("cpu")
    assert anygrad.zeros(1).device == "cpu"
    anygrad.set_default_device(original_device)
    assert anygrad.get_backend() == backend


def test_finfo_and_iinfo_report_dtype_limits():
    assert (anygrad.finfo(anygrad.float16).max, anygrad.finfo().eps) == (65504, 2**-23)
    assert (anygrad.iinfo(anygrad.int8).min, anygrad.iinfo(anygrad.int64).max) == (-128, 2**63 - 1)


def test_typed_tensor_classes_support_construction_isinstance_and_conversion():
    labels = anygrad.LongTensor([2, 0])
    assert (labels.dtype, labels.tolist()) == (anygrad.int64, [2, 0])
    assert anygrad.FloatTensor(2, 3).shape == anygrad.FloatTensor(anygrad.Size([2, 3])).shape
    assert isinstance(labels, anygrad.LongTensor) and not isinstance(labels, anygrad.FloatTensor)
    assert labels.type(anygrad.FloatTensor).dtype is anygrad.float32
    assert labels.type("torch.DoubleTensor").dtype is anygrad.float64
    assert labels.float().type(labels.type()).dtype is anygrad.int64


def test_memory_format_and_pin_memory_preserve_values():
    x = anygrad.rand(1, 2, 3, 4)
    anygrad.set_float32_matmul_precision("medium")
    for result in (
        x.to(memory_format=anygrad.channels_last),
        x.contiguous(memory_format=anygrad.contiguous_format),
        x.clone(memory_format=anygrad.preserve_format),
        x.pin_memory(),
    ):
        assert result.equal(x)


def test_size_accessors_report_element_and_byte_counts():
    x = anygrad.zeros(2, 3, dtype=anygrad.int16)
    assert (x.nelement(), x.ndimension(), x.itemsize, x.nbytes) == (6, 2, 2, 12)


def test_inplace_view_ops_preserve_storage():
    x = anygrad.arange(6).reshape(2, 3)
    row = x[0]
    assert x.t_().unsqueeze_(0).transpose_(0, 1).squeeze_() is x
    row.zero_()
    assert x.tolist() == [[0, 3], [0, 4], [0, 5]]


def test_write_to_diagonal_view_updates_base_and_gradient():
    x = anygrad.ones(2, 3, requires_grad=True)
    y = x.clone()
    y.T.diagonal(-1).mul_(5)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [[1, 5, 1], [1, 1, 5]]


def test_inference_mode_disables_grad_as_context_manager_and_decorator():
    with anygrad.inference_mode():
        assert not anygrad.is_grad_enabled()
    with anygrad.inference_mode(False):
        assert anygrad.is_grad_enabled()
    for decorate in (anygrad.inference_mode, anygrad.inference_mode()):
        assert not decorate(anygrad.is_grad_enabled)()


def test_gpu_availability_queries_are_consistent():
    has_gpu = "cupy" in anygrad.available_backends()
    assert bool(anygrad.cuda.device_count()) == anygrad.accelerator.is_available() == has_gpu
    assert not anygrad.backends.mps.is_available()
    anygrad.cuda.manual_seed_all(7)
    assert anygrad.initial_seed() == (7 if has_gpu else 0)


def test_ops_submodules_are_not_exported():
    submodules = [x for x in vars(anygrad.ops).values() if isinstance(x, types.ModuleType)]
    submodules = [x for x in submodules if x.__name__.startswith("anygrad")]
    assert not [
        name for name, x in vars(anygrad).items() if any(x is submodule for submodule in submodules)
    ]
