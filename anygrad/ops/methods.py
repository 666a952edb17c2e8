"""The methods and operators of `Tensor`, which are attached to it when this module is imported."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anygrad.backend import Device, DeviceLike, DType, dtypes, resolve_backend
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, make_view_tensor, wrap_storage
from anygrad.ops import (
    autograd,
    convert,
    creation,
    logic,
    mutation,
    random,
    shape,
    sparse,
    special,
    type_info,
)
from anygrad.ops.convert import Operand
from anygrad.ops.operators import Operators

Method = Callable[..., Tensor]

_CAST_DOCSTRING = """Cast this tensor to {dtype}.

Args:
    memory_format: Ignored; accepted for PyTorch compatibility.

Returns:
    The cast tensor, or this tensor if it already has that dtype.
"""
_FACTORY_DOCSTRING = """Call `anygrad.{name}` with this tensor's dtype and device as the defaults.

Args:
    *args: The positional arguments of `anygrad.{name}`.
    dtype: The dtype of the result; this tensor's by default.
    device: The device of the result; this tensor's by default.
    **kwargs: The other keyword arguments of `anygrad.{name}`.

Returns:
    The new tensor.
"""
_INPLACE_VIEW_DOCSTRING = """Apply `{name}` in place, keeping the storage and clearing `.grad`.

Args:
    *args, **kwargs: The arguments of `{name}` after `input`, if any.

Returns:
    This tensor.

Raises:
    RuntimeError: If this tensor requires a gradient, unless it is a leaf under `no_grad`.
"""


def _get_ndim(self: Any) -> int:
    """Return the number of dimensions.

    Returns:
        The value of `ndim`.
    """
    return self.ndim


def _make_cast_method(dtype: DType) -> Method:
    def cast_to_dtype(self: Tensor, memory_format: Any = None) -> Tensor:
        return convert.cast_tensor(self, dtype)

    cast_to_dtype.__doc__ = _CAST_DOCSTRING.format(dtype=dtype.name)
    return cast_to_dtype


def _make_factory_method(factory: Method) -> Method:
    def create_tensor(
        self: Tensor, *args: Any, dtype: Any = None, device: Any = None, **kwargs: Any
    ) -> Tensor:
        device = self.backend if device is None else device
        return factory(*args, dtype=dtype or self.dtype, device=device, **kwargs)

    create_tensor.__doc__ = _FACTORY_DOCSTRING.format(name=factory.__name__)
    return create_tensor


def _make_inplace_view_method(view_function: Method) -> Method:
    """Return a method that replaces the tensor's data with the view from `view_function`."""

    def apply_view_inplace(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.requires_grad and (context.grad_enabled or not self.is_leaf):
            name = view_function.__name__
            raise RuntimeError(
                f"{name}_ does not support a tensor that requires a gradient; use x = x.{name}(...)"
            )
        self.data, self.grad = view_function(self.detach(), *args, **kwargs), None
        return self

    apply_view_inplace.__doc__ = _INPLACE_VIEW_DOCSTRING.format(name=view_function.__name__)
    return apply_view_inplace


def _rebuild_tensor(
    cls: type[Tensor], values: Any, device: str, requires_grad: builtins.bool
) -> Tensor:
    tensor, backend = cls.__new__(cls), resolve_backend(device)
    tensor._init_from_tensor(
        wrap_storage(make_storage(backend, backend.from_host(np.array(values))))
    )
    return tensor.requires_grad_(requires_grad)


class TensorMethods(Operators):
    """The `Tensor` methods that are not a tensor function under the same name."""

    def __init__(
        self: Any, *data: Any, device: DeviceLike = None, requires_grad: builtins.bool = False
    ) -> None:
        """Create a tensor with the default float dtype.

        Args:
            *data: The sizes of a tensor of zeros, or one array or sequence to copy.
            device: The device of the result; None selects the default.
            requires_grad: Whether to record operations on the tensor.
        """
        self._init_from_tensor(
            creation.from_sizes_or_data(data, convert.get_default_float_dtype(), device)
        )
        self.requires_grad = requires_grad

    def __repr__(self: Any) -> str:
        values = np.array2string(
            self._to_host_array(), precision=4, separator=", ", prefix="tensor("
        )
        suffixes = [f"size={self._shape}"] if not self.numel() and self.ndim != 1 else []
        if self.device.type != "cpu":
            suffixes.append(f"device='{self.device}'")
        if self.dtype not in dtypes.DEFAULT_DTYPES.values():
            suffixes.append(f"dtype={self.dtype}")
        if self.requires_grad:
            suffixes.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join([values, *suffixes])})"

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return (
            _rebuild_tensor,
            (type(self), self._to_host_array(), str(self.device), self.requires_grad),
            vars(self),
        )

    def __copy__(self: Any) -> Tensor:
        return self._make_leaf_like(self)

    def __deepcopy__(self: Any, memo: dict[builtins.int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "only a leaf tensor can be deep-copied, got a tensor with a grad_fn; use "
                ".detach() or .clone()"
            )
        if context.tracer is not None:
            context.tracer.track_tensor(self)
        # Copies of tensors that share storage also share storage.
        if id(self._storage) not in memo:
            memo[id(self._storage)] = wrap_storage(self._storage).clone()._storage
        result = memo[id(self)] = self._make_leaf_like(
            make_view_tensor(memo[id(self._storage)], self._view_ops)
        )
        result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def _make_leaf_like(self: Any, values: Tensor) -> Tensor:
        result = Tensor.__new__(type(self))
        result._init_from_tensor(values)
        return result.requires_grad_(self.requires_grad)

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __contains__(self: Any, value: Operand) -> builtins.bool:
        return builtins.bool((self == value).any())

    def backward(
        self: Any,
        gradient: Operand = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: autograd.Tensors | None = None,
    ) -> None:
        """Accumulate the gradient of this tensor into the `.grad` of each leaf.

        Args:
            gradient: The gradient of this tensor; it may be None if the tensor has one element.
            retain_graph: Whether to keep the graph for another pass; `create_graph` by default.
            create_graph: Whether to record the backward pass, for higher-order derivatives.
            inputs: The tensors to accumulate into; all leaves by default.

        Raises:
            RuntimeError: If this tensor does not require a gradient.
            ShapeError: If a required `gradient` is missing or has the wrong shape.
        """
        autograd.backward([self], [gradient], retain_graph, create_graph, inputs)

    def detach_(self: Any) -> Tensor:
        """Detach this tensor from the autograd graph, in place.

        Returns:
            This tensor.
        """
        if context.tracer is not None:
            context.tracer.track_tensor(self)
        self._requires_grad, self._node, self._base = False, None, None
        return self

    def cpu(self: Any, memory_format: Any = None) -> Tensor:
        """Move this tensor to the CPU.

        Args:
            memory_format: Ignored; accepted for PyTorch compatibility.

        Returns:
            A copy, or this tensor if it is already on the CPU.
        """
        return self.to("cpu")

    def cuda(
        self: Any,
        device: builtins.int | str | Device | None = None,
        non_blocking: builtins.bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """Move this tensor to a GPU.

        Args:
            device: The GPU or its index; None selects the default GPU.
            non_blocking: Ignored; accepted for PyTorch compatibility.
            memory_format: Ignored; accepted for PyTorch compatibility.

        Returns:
            A copy, or this tensor if it is already on that GPU.
        """
        return self.to("cuda" if device is None else device)

    def to_dense(self: Any) -> Tensor:
        """Return this tensor, which is already dense.

        Returns:
            This tensor, without a copy.
        """
        return self

    def pin_memory(self: Any) -> Tensor:
        """Do nothing; provided for PyTorch compatibility.

        Returns:
            This tensor.
        """
        return self

    def new(self: Any, *data: Any) -> Tensor:
        """Create a tensor with this tensor's dtype and device.

        Args:
            *data: The sizes of a tensor of zeros, or one array or sequence to copy.

        Returns:
            The new tensor.
        """
        return creation.from_sizes_or_data(data, self.dtype, self.backend)

    def polygamma(self: Any, n: builtins.int) -> Tensor:
        """Return the `n`th derivative of `digamma`, elementwise.

        Args:
            n: The order of the derivative.

        Returns:
            A floating-point tensor with this tensor's shape.

        Raises:
            ValueError: If `n` is negative.
        """
        return special.polygamma(n, self)

    @property
    def is_cpu(self: Any) -> builtins.bool:
        """Whether this tensor is on the CPU."""
        return self.device.type == "cpu"

    def get_device(self: Any) -> builtins.int:
        """Return the device index.

        Returns:
            The index of the GPU, or -1 on the CPU.
        """
        return (self.device.index or 0) if self.is_cuda else -1

    @property
    def itemsize(self: Any) -> builtins.int:
        """The size of one element, in bytes."""
        return self.element_size()

    @property
    def nbytes(self: Any) -> builtins.int:
        """The size of all elements, in bytes."""
        return self.numel() * self.element_size()

    def type_as(self: Any, other: Tensor) -> Tensor:
        """Convert this tensor to the dtype and device of `other`.

        Args:
            other: The tensor to match.

        Returns:
            A copy, or this tensor if it already matches.
        """
        return self.to(other)

    def view_as(self: Any, other: Tensor) -> Tensor:
        """Return `self.view(other.shape)`.

        Args:
            other: The tensor that provides the shape.

        Returns:
            A view of this tensor.

        Raises:
            ShapeError: If the element counts differ, or the result would require a copy.
        """
        return shape.view(self, other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        """Return `self.reshape(other.shape)`.

        Args:
            other: The tensor that provides the shape.

        Returns:
            A view if possible, and otherwise a copy.

        Raises:
            ShapeError: If the element counts differ.
        """
        return shape.reshape(self, other.shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        """Return `self.expand(other.shape)`.

        Args:
            other: The tensor that provides the shape.

        Returns:
            A view of this tensor.

        Raises:
            ShapeError: If this tensor does not broadcast to that shape.
        """
        return shape.expand(self, other.shape)

    def where(self: Any, condition: Operand, other: Operand) -> Tensor:
        """Select this tensor where `condition` is true, and `other` elsewhere.

        Args:
            condition: A bool tensor.
            other: The values where `condition` is false, a tensor or a number.

        Returns:
            A tensor with the broadcast shape and the promoted dtype.

        Raises:
            TypeError: If `condition` is not bool.
        """
        return logic.where(condition, self, other)

    @property
    def T(self: Any) -> Tensor:
        """A view with the dimensions reversed."""
        return shape.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self: Any) -> Tensor:
        """A view with the last two dimensions swapped."""
        return shape.transpose(self, -2, -1)

    def zero_(self: Any) -> Tensor:
        """Fill this tensor with zeros.

        Returns:
            This tensor.
        """
        return mutation.copy_(self, 0)

    def fill_(self: Any, value: Operand) -> Tensor:
        """Fill this tensor with `value`.

        Args:
            value: A number or a 0-d tensor.

        Returns:
            This tensor.

        Raises:
            OverflowError: If `value` is out of range for the dtype.
        """
        return mutation.copy_(self, value)

    def fill_diagonal_(self: Any, fill_value: Operand) -> Tensor:
        """Fill the main diagonal with `fill_value`.

        Args:
            fill_value: The value of the diagonal elements.

        Returns:
            This tensor.

        Raises:
            ShapeError: If there are fewer than 2 dimensions, or more than 2 of unequal size.
        """
        if self.ndim < 2 or (self.ndim > 2 and len(set(self._shape)) > 1):
            raise ShapeError(
                "fill_diagonal_ requires a matrix, or more dimensions of equal size, got shape "
                f"{self._shape}"
            )
        index = creation.arange(builtins.min(self._shape), device=self.backend)
        self[(index,) * self.ndim] = fill_value
        return self

    def random_(
        self: Any,
        low: builtins.int,
        to: builtins.int | None = None,
        *,
        generator: random.Generator | None = None,
    ) -> Tensor:
        """Fill this tensor with uniform random integers in `[low, to)`.

        Args:
            low: The lower bound, or the exclusive upper bound if `to` is None.
            to: The exclusive upper bound.
            generator: The random generator; None selects the default.

        Returns:
            This tensor.

        Raises:
            ValueError: If the range is empty or the dtype cannot represent it.
        """
        return mutation.copy_(self, random.randint_like(self, low, to, generator=generator))

    def exponential_(
        self: Any, lambd: builtins.float = 1, *, generator: random.Generator | None = None
    ) -> Tensor:
        """Fill this tensor with samples from an exponential distribution.

        Args:
            lambd: The rate.
            generator: The random generator; None selects the default.

        Returns:
            This tensor.

        Raises:
            ValueError: If `lambd` is not positive.
        """
        if not lambd > 0:
            raise ValueError(f"exponential_ requires lambd > 0, got lambd={lambd}")
        return mutation.copy_(self, random.sample_exponential(self, generator) / lambd)

    def uniform_(
        self: Any,
        a: builtins.float = 0,
        b: builtins.float = 1,
        *,
        generator: random.Generator | None = None,
    ) -> Tensor:
        """Fill this tensor with uniform samples from `[a, b)`.

        Args:
            a: The lower bound.
            b: The upper bound.
            generator: The random generator; None selects the default.

        Returns:
            This tensor.

        Raises:
            ValueError: If `a > b`.
        """
        if not a <= b:
            raise ValueError(f"uniform_ requires a <= b, got a={a} and b={b}")
        return mutation.copy_(self, random.rand_like(self, generator=generator) * (b - a) + a)

    def normal_(
        self: Any,
        mean: builtins.float = 0,
        std: builtins.float = 1,
        *,
        generator: random.Generator | None = None,
    ) -> Tensor:
        """Fill this tensor with samples from a normal distribution.

        Args:
            mean: The mean.
            std: The standard deviation.
            generator: The random generator; None selects the default.

        Returns:
            This tensor.

        Raises:
            ValueError: If `std` is negative.
        """
        samples = random.normal(
            mean, std, self.shape, generator=generator, dtype=self.dtype, device=self.backend
        )
        return mutation.copy_(self, samples)

    def bernoulli_(
        self: Any, p: Operand = 0.5, *, generator: random.Generator | None = None
    ) -> Tensor:
        """Fill this tensor with Bernoulli samples.

        Args:
            p: The probability of 1, a number or a tensor that broadcasts to this tensor.
            generator: The random generator; None selects the default.

        Returns:
            This tensor.

        Raises:
            ValueError: If a probability is outside `[0, 1]`.
        """
        probabilities = convert.convert_operand(p, self).expand(self.shape)
        return mutation.copy_(self, random.bernoulli(probabilities, generator=generator))

    is_sparse = False
    to_sparse = to_sparse_csr = sparse.to_sparse
    squeeze_ = _make_inplace_view_method(shape.squeeze)
    unsqueeze_ = _make_inplace_view_method(shape.unsqueeze)
    transpose_ = _make_inplace_view_method(shape.transpose)
    t_ = _make_inplace_view_method(shape.t)
    type, is_complex = type_info.get_or_convert_type, type_info.is_complex
    nelement, ndimension = shape.numel, _get_ndim
    retain_grad = autograd.retain_grad
    to, clone, copy = convert.to, convert.clone, convert.clone
    copy_, assign = mutation.copy_, mutation.assign
    new_zeros = _make_factory_method(creation.zeros)
    new_ones = _make_factory_method(creation.ones)
    new_empty = _make_factory_method(creation.empty)
    new_full = _make_factory_method(creation.full)
    new_tensor = _make_factory_method(creation.tensor)

    bfloat16 = _make_cast_method(dtypes.bfloat16)
    half, float, double = map(_make_cast_method, (dtypes.float16, dtypes.float32, dtypes.float64))
    byte, short, int = map(_make_cast_method, (dtypes.uint8, dtypes.int16, dtypes.int32))
    char, long, bool = map(_make_cast_method, (dtypes.int8, dtypes.int64, dtypes.bool))


for _base_class in TensorMethods.__mro__[:-1]:
    for _name, _member in vars(_base_class).items():
        if _name not in vars(Tensor):
            setattr(Tensor, _name, _member)
