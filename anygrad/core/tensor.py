"""`Tensor`: a view of a storage, plus autograd metadata. `anygrad.ops` adds the math methods."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Backend, Device, DeviceLike, DType, Shape
from anygrad.core import dlpack, views
from anygrad.core.context import abort_trace, context
from anygrad.core.errors import ShapeError
from anygrad.core.hooks import Hooks, RemovableHandle
from anygrad.core.storage import Storage
from anygrad.core.view_simplification import MAX_VIEW_OP_COUNT, simplify_view_ops
from anygrad.core.views import Reshape, ViewOps

if TYPE_CHECKING:
    from anygrad.core.op import GradTarget, Node
    from anygrad.ops.methods import TensorMethods
else:
    TensorMethods = object  # `anygrad.ops.methods` attaches the methods at import time.


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        """Return the product of the sizes."""
        return math.prod(self)

    def __repr__(self) -> str:
        return f"anygrad.Size({list(self)})"


class DeferredGrad:
    """A gradient from a compiled call, which is fetched when `.grad` is first read."""

    __slots__ = ("fetch_grad",)

    def __init__(self, fetch_grad: Callable[[], Tensor | None]) -> None:
        self.fetch_grad = fetch_grad


class Tensor(TensorMethods):
    """An n-dimensional array with automatic differentiation.

    `Tensor(data)` copies `data` as float32, and `Tensor(*sizes)` allocates that shape.
    `anygrad.tensor(data)` infers the dtype.
    """

    __slots__ = (
        "_storage", "_view_ops", "_array", "_shape", "_requires_grad", "_node", "_grad", "_base",
        "_hooks", "__dict__", "__weakref__",
    )  # fmt: skip
    _storage: Storage
    _view_ops: ViewOps
    _array: Array | None  # Cached values, if the backend array aliases the storage.
    _shape: Shape
    _requires_grad: bool
    _node: Node | None
    _grad: Tensor | DeferredGrad | None
    _base: ViewBase | None
    _hooks: Hooks | None

    __array_priority__ = 1000  # Makes `ndarray * tensor` dispatch to `Tensor`.
    __pandas_priority__ = 5000  # Likewise for `dataframe * tensor`.

    def _init_from_tensor(self, other: Tensor) -> None:
        """Initialize this tensor as a leaf that shares `other`'s storage."""
        if context.tracer is not None:
            context.tracer.track_intermediate(self)
        self._share_storage(other)
        self._requires_grad = False
        self._node = self._grad = self._base = self._hooks = None

    def _share_storage(self, other: Tensor) -> None:
        if context.tracer is not None:
            context.tracer.track_tensor(other)
        self._storage, self._view_ops = other._storage, other._view_ops
        self._array, self._shape = other._array, other._shape

    def _simplify_view_ops(self, prefix_length: int) -> None:
        """Simplify a new tensor's view ops, preserving `prefix_length` ops or a graph input's."""
        storage, view_ops = self._storage, self._view_ops
        if context.tracer is not None and (
            input_alias := context.tracer.find_input_alias(storage, view_ops)
        ):
            prefix_length = max(prefix_length, len(input_alias.view_ops))
        if len(view_ops) - prefix_length > MAX_VIEW_OP_COUNT:
            self._view_ops = simplify_view_ops(storage.array.shape, view_ops, prefix_length)

    def _read_array(self) -> Array:
        """Return the values, as an array of the active tracer's namespace if there is one."""
        if context.tracer is not None:
            context.tracer.track_tensor(self)
        elif self._array is not None:
            return self._array
        return self._storage.read_view(self._view_ops)

    def _get_grad_target(self) -> GradTarget | None:
        """Return this tensor's node, itself if it is a leaf that requires a gradient, or None."""
        if self._base is not None:
            self._base.rebase_history(self)
        if self._node is not None:
            return self._node
        return self if self._requires_grad else None

    def _transfer_retain_grad(self, previous_node: Node | None) -> None:
        """Move `retain_grad` from the node that an in-place op replaced to the new node."""
        if previous_node is not None and self._node is not None:
            self._node.retained_tensor, previous_node.retained_tensor = (
                previous_node.retained_tensor,
                None,
            )

    def _has_same_spec(self, other: Any) -> bool:
        return (
            isinstance(other, Tensor)
            and other._shape == self._shape
            and other._storage.dtype is self._storage.dtype
            and other._storage.backend is self._storage.backend
        )

    def _format_spec(self: Any) -> str:
        """Return the dtype, shape and device for an error message, or the type of a non-tensor."""
        if not isinstance(self, Tensor):
            return f"a {type(self).__name__}"
        return f"a {self.dtype.name} tensor of shape {self._shape} on {self.device}"

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._storage.dtype

    @property
    def backend(self) -> Backend:
        """The backend that owns the storage."""
        return self._storage.backend

    @property
    def device(self) -> Device:
        """The device that holds the storage."""
        return self._storage.backend.device

    @property
    def is_cuda(self) -> bool:
        """Whether the tensor is on a GPU."""
        return self.device.type == "cuda"

    @overload
    def size(self) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """Return the shape, or the size of one dimension.

        Args:
            dim: The dimension, or None for the whole shape.

        Raises:
            IndexError: If `dim` is out of range.
        """
        return self.shape if dim is None else self._shape[normalize_dim(dim, self.ndim)]

    def dim(self) -> int:
        """Return the number of dimensions."""
        return len(self._shape)

    def numel(self) -> int:
        """Return the number of elements."""
        return math.prod(self._shape)

    def element_size(self) -> int:
        """Return the size of one element in bytes."""
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Return whether the dtype is a floating-point type."""
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        """Return whether the view is row-major, regardless of the backend's memory order."""
        if all(type(view_op) is Reshape for view_op in self._view_ops):
            return True
        return views.make_meta_array(self._storage.array.shape, self._view_ops).flags.c_contiguous

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of a 0-d tensor; use .item() for its value")
        return self._shape[0]

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records operations on this tensor."""
        return self._get_grad_target() is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if context.tracer is not None:
            context.tracer.track_tensor(self)
        if not self.is_leaf:
            if not value:
                raise RuntimeError(
                    "requires_grad=False can be set on only a leaf tensor; use .detach()"
                )
        elif value and not self.is_floating_point():
            raise RuntimeError(
                f"requires_grad=True requires a floating-point dtype, got {self.dtype}; use "
                ".float()"
            )
        else:
            self._requires_grad = bool(value)
            if value:
                self._base = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` in place.

        Args:
            requires_grad: Whether autograd records operations on this tensor.

        Returns:
            This tensor.

        Raises:
            RuntimeError: If it is enabled on a non-float tensor, or disabled on a non-leaf.
        """
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The autograd node that produced this tensor, or None for a leaf."""
        self._get_grad_target()
        return self._node

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor has no `grad_fn`."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The accumulated gradient, or None. It has this tensor's shape, dtype and device."""
        grad = self._grad
        if isinstance(grad, DeferredGrad):
            grad = self._grad = grad.fetch_grad()
        if context.tracer is not None:
            context.tracer.read_grad(self)
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not self._has_same_spec(value):
            raise ShapeError(
                f"cannot use {Tensor._format_spec(value)} as the grad of {self._format_spec()}"
            )
        if context.tracer is not None:
            context.tracer.write_grad(self)
        self._grad = value

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradient.

        Args:
            set_to_none: Whether to set `.grad` to None, instead of filling it with zeros.
        """
        if set_to_none:
            if context.tracer is not None:
                context.tracer.write_grad(self)
            self._grad = None
        elif self.grad is not None:
            self.grad.detach_().zero_()

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        """Register a hook that runs on each gradient of this tensor.

        Args:
            hook: Called as `hook(grad)`. A result other than None replaces `grad`.

        Returns:
            A handle whose `remove()` unregisters the hook.

        Raises:
            RuntimeError: If this tensor requires no gradient.
            TypeError: If `hook` is not callable.
        """
        target = self._get_grad_target()
        if target is None:
            raise RuntimeError(
                "cannot register a hook on a tensor that requires no gradient; call "
                ".requires_grad_() first"
            )
        if not callable(hook):
            raise TypeError(f"hook must be callable, got {type(hook).__name__}")
        if target._hooks is None:
            target._hooks = Hooks()
        return RemovableHandle(target._hooks, hook, is_on_leaf=target is self)

    def detach(self) -> Tensor:
        """Return a tensor that shares this one's storage and requires no gradient."""
        result = Tensor.__new__(Tensor)
        result._init_from_tensor(self)
        if len(self._view_ops) > MAX_VIEW_OP_COUNT:
            result._simplify_view_ops(0)
        return result

    @property
    def data(self) -> Tensor:
        """A detached alias. Assigning a tensor to it rebinds this tensor's storage."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(
                f".data must be a Tensor, got {type(value).__name__}; use .assign(value)"
            )
        if self.requires_grad and not value.is_floating_point():
            raise RuntimeError(
                f".data must have a floating-point dtype if requires_grad=True, got {value.dtype}"
            )
        if context.tracer is not None:
            context.tracer.track_tensor(self)
        if value._storage is not self._storage or value._view_ops is not self._view_ops:
            self._share_storage(value)
            self._base = None

    @property
    def array(self) -> Array:
        """The backend's native array, which shares this tensor's memory."""
        abort_trace("reads a tensor's values in Python")
        if self._array is None or not self._storage.is_physical:
            return self._storage.get_view_array(self._view_ops)
        return self._array

    def _to_host_array(self) -> NDArray[Any]:
        return self.backend.to_host(self.array)

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        """Return the values as a NumPy array, which shares memory only on the CPU.

        Args:
            force: Whether to allow a tensor that requires a gradient while grad mode is enabled.

        Raises:
            RuntimeError: If a gradient is being recorded and `force` is False.
        """
        if self.requires_grad and context.grad_enabled and not force:
            raise RuntimeError(
                "cannot convert a tensor that requires a gradient to NumPy; use .detach().numpy()"
            )
        return self._to_host_array().view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """Return `anygrad.array_api`, which makes array API code differentiable."""
        namespace = importlib.import_module("anygrad.array_api")
        if api_version is not None and api_version not in namespace._API_VERSIONS:
            raise ValueError(
                f"api_version must be in {namespace._API_VERSIONS}, got {api_version!r}"
            )
        return namespace

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """Return this tensor on `device`. This is the array API's form of `to`.

        Args:
            device: The target device.
            stream: Must be None.

        Raises:
            ValueError: If `stream` is not None.
        """
        if stream is not None:
            raise ValueError(f"to_device requires stream=None, got {stream!r}")
        return self.to(device)

    def __dlpack__(self, /, **options: Any) -> Any:
        """Export this tensor's memory as a DLPack capsule, or a copy if a stride is negative."""
        if self.requires_grad:
            raise BufferError("cannot export a tensor that requires a gradient; use .detach()")
        return self.backend.call(dlpack.export_array, self.backend, self.array, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def tolist(self) -> Any:
        """Return the values as nested Python lists, or as a number for a 0-d tensor."""
        return self._to_host_array().tolist()

    def item(self) -> float:
        """Return the only element as a Python float, int or bool.

        For type checkers, use `int(tensor)` to get an index.

        Raises:
            RuntimeError: If the tensor does not have exactly one element.
        """
        if self.numel() != 1:
            raise ShapeError(
                "conversion to a Python scalar requires exactly one element, got shape "
                f"{self._shape}; reduce the tensor first, for example with .mean(), .any() or "
                ".all()"
            )
        return self._to_host_array().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(
                f"an index must be an integer tensor with one element, got {self._format_spec()}"
            )
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self._shape else repr(self)


class ViewBase:
    """Links a view to its base tensor, whose history an in-place op can replace.

    A view that `no_grad` excluded from its base's tape has `is_tracked=False`, and is never
    rebased.
    """

    __slots__ = ("tensor", "storage", "view_ops", "grad_target", "is_tracked")

    def __init__(self, tensor: Tensor, is_tracked: bool = True) -> None:
        self.tensor, self.storage, self.view_ops = tensor, tensor._storage, tensor._view_ops
        self.grad_target, self.is_tracked = tensor._get_grad_target(), is_tracked

    def get_relative_view_ops(self, view: Tensor) -> ViewOps | None:
        """Return the view ops from the base to `view`, or None if the base's `.data` changed."""
        is_current = self.tensor._storage is self.storage and self.tensor._view_ops is self.view_ops
        return view._view_ops[len(self.view_ops) :] if is_current else None

    def rebase_history(self, view: Tensor) -> None:
        target = self.tensor._get_grad_target()
        if target is self.grad_target or not self.is_tracked:
            return
        if target is None:  # The base was detached or frozen, so the view keeps its history.
            view._base = None
            return
        from anygrad.core.op import make_view_node

        self.grad_target, view_ops = target, self.get_relative_view_ops(view)
        if view_ops is not None:
            previous_node = view._node
            view._node, view._requires_grad = make_view_node(self.tensor, view_ops), True
            view._transfer_retain_grad(previous_node)


def wrap_storage(storage: Storage) -> Tensor:
    """Return a leaf tensor that covers all of `storage`."""
    tensor = _new_object(Tensor)
    tensor._storage = storage
    array = storage.array
    tensor._array = array if storage.is_physical else None
    tensor._shape = array.shape
    tensor._view_ops = ()
    tensor._requires_grad = False
    tensor._node = tensor._grad = tensor._base = tensor._hooks = None
    return tensor


def wrap_array(array: Array, backend: Backend) -> Tensor:
    """Return `wrap_storage(make_eager_storage(backend, array))`, inlined for eager dispatch."""
    if type(array) is not backend.array_type:
        array = backend.xp.asarray(array)  # NumPy returns scalars instead of 0-d arrays.
    tensor, storage = _new_object(Tensor), _new_object(Storage)
    storage.array, storage.backend, storage.version = array, backend, 0
    storage.dtype = backend.dtypes_by_native[array.dtype]
    tensor._storage, tensor._array, tensor._shape = storage, array, array.shape
    tensor._view_ops, tensor._requires_grad = (), False
    tensor._node = tensor._grad = tensor._base = tensor._hooks = None
    return tensor


def make_view_tensor(storage: Storage, view_ops: ViewOps) -> Tensor:
    """Return a leaf tensor on the view `view_ops` of `storage`."""
    tensor = wrap_storage(storage)
    if context.tracer is not None:
        context.tracer.track_intermediate(tensor)
    if view_ops:
        tensor._view_ops, tensor._shape, tensor._array = view_ops, view_ops[-1].shape, None
    return tensor


def normalize_dim(dim: int, ndim: int) -> int:
    """Return `dim` as a non-negative index. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    bound = ndim or 1
    if not -bound <= dim < bound:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return int(dim) % bound


_new_object = object.__new__
