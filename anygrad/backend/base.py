"""The interface that a backend package implements."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from operator import setitem
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import bfloat16, dtypes, solvers
from anygrad.backend.collectives import Collectives
from anygrad.backend.devices import Device
from anygrad.backend.namespace import Array, Namespace

if TYPE_CHECKING:
    from anygrad.compiler.executable import Executable
    from anygrad.compiler.ir.graph import Graph

T = TypeVar("T")

with np.errstate(all="ignore"):
    # NumPy keeps its error state in a context variable. Entering a copy of this context
    # costs a tenth of entering `errstate`.
    IGNORE_FP_ERRORS_CONTEXT = contextvars.copy_context()


class BackendUnavailableError(RuntimeError):
    """The backend is known, but its library or its hardware is missing."""


class IncompatibleBackendError(BackendUnavailableError):
    """The backend's library and its hardware are both present, but do not work together."""


class OutOfMemoryError(RuntimeError):
    """A device allocation failed. The device remains usable for smaller allocations."""


class MemoryStats(NamedTuple):
    """Byte counts: currently allocated, peak since the last reset, and reserved by the pool."""

    allocated: int = 0
    peak: int = 0
    reserved: int = 0


class LayoutCheck(NamedTuple):
    """A fast guard on array layouts.

    `has_mismatch((*leading_args, *arrays))` is false only if `arrays` match those that the check
    was built for.
    """

    has_mismatch: Callable[[tuple[Any, ...]], bool]
    leading_args: tuple[Any, ...]
    keep_alive: object


class Backend:
    """One array library on one device.

    A subclass takes the device's index, passes a namespace to this constructor, and defines
    `to_host`. Every other method has a default that uses only the array API.

    Args:
        xp: The namespace that ops run on.
        device: The device that holds the arrays.
    """

    name: ClassVar[str]
    accumulates_bfloat16_in_float32: ClassVar[bool] = False
    supports_bfloat16_matmul = True

    set_item: Callable[[Array, Any, Array], None] = staticmethod(setitem)
    """`target[key] = value`, even where the two overlap."""

    def __init__(self, xp: Namespace, device: Device) -> None:
        self.xp = xp
        self.device = device
        vars(xp)["call_solver"] = partial(solvers.call_solver, self)
        empty_arrays = {
            dtype: xp.empty((0,), dtype=getattr(xp, name))
            for name, dtype in dtypes.DTYPES_BY_NAME.items()
            if hasattr(xp, name)
        }
        self.array_type: type = type(empty_arrays[dtypes.float32])
        self.dtypes_by_native = {array.dtype: dtype for dtype, array in empty_arrays.items()}
        self._native_dtypes = {dtype: native for native, dtype in self.dtypes_by_native.items()}

    def get_native_dtype(self, dtype: dtypes.DType) -> Any:
        """Return the array library's equivalent of `dtype`, registering bfloat16 on first use.

        Args:
            dtype: An anygrad dtype.

        Raises:
            TypeError: If this backend does not support `dtype`.
        """
        if dtype not in self._native_dtypes:
            # A library that uses NumPy dtypes also supports the extension dtypes of ml_dtypes.
            uses_numpy_dtypes = isinstance(self._native_dtypes[dtypes.float32], np.dtype)
            if dtype is not dtypes.bfloat16 or not uses_numpy_dtypes:
                raise TypeError(
                    f"the {self.name} backend does not support {dtype.name}; use float32"
                )
            native = np.dtype(bfloat16.import_ml_dtypes().bfloat16)
            vars(self.xp)[dtype.name] = native
            if not self.accumulates_bfloat16_in_float32:
                bfloat16.install_float32_accumulation(self.xp, "sum", "matmul", "scatter")
            self.dtypes_by_native[native], self._native_dtypes[dtype] = dtype, native
        return self._native_dtypes[dtype]

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run array code on this device, with floating-point warnings suppressed.

        Args:
            function: The function to call.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The result of `function`.
        """
        return IGNORE_FP_ERRORS_CONTEXT.copy().run(function, *args, **kwargs)

    if not TYPE_CHECKING:  # Equivalent, but avoids packing the arguments twice on every op.
        call = property(lambda self: IGNORE_FP_ERRORS_CONTEXT.copy().run, doc=call.__doc__)

    def to_host(self, array: Array) -> NDArray[Any]:
        """Return `array` as a NumPy array, which shares memory only on a host device.

        Args:
            array: An array of this backend.
        """
        raise NotImplementedError

    def from_host(self, array: NDArray[Any]) -> Array:
        """Return `array` on this device. A host backend may share its memory.

        Args:
            array: A NumPy array.
        """
        return self.call(self.xp.asarray, array, copy=True)

    def overlaps(self, a: Array, b: Array) -> bool:
        """Return whether two arrays may share memory. It must be exact for a view and its base.

        Args:
            a: An array of this backend.
            b: Another array of this backend.
        """
        return False

    def get_strides(self, array: Array) -> tuple[int, ...] | None:
        """Return the strides in elements, or None if arrays have no `strides` in bytes.

        Args:
            array: An array of this backend.
        """
        return None

    def to_weight_layout(self, array: Array) -> Array:
        """Return a weight in the memory order that is fastest for this backend's matmul.

        Args:
            array: A weight of shape `(out, in)`.
        """
        return array

    def synchronize(self) -> None:
        """Wait for queued work, and raise any asynchronous error."""

    def call_linalg(self, name: str, *arrays: Array, **options: Any) -> Any:
        """Call a function of the array API's `linalg` extension, and return its result.

        Args:
            name: The function's name.
            *arrays: Its operands.
            **options: Its keyword arguments.

        Raises:
            numpy.linalg.LinAlgError: If the array library reports a failed factorization.
        """
        from array_api_compat import array_namespace  # Slow to import, and seldom needed.

        return self.call(getattr(array_namespace(*arrays).linalg, name), *arrays, **options)

    def get_memory_stats(self) -> MemoryStats:
        """Return the device's memory usage, or zeros if the backend does not track it."""
        return MemoryStats()

    def reset_peak_memory(self) -> None:
        """Reset the peak memory usage to the current allocation."""

    def release_memory(self) -> None:
        """Release cached memory that no array uses to the device."""

    def compile(self, graph: Graph) -> Executable | None:
        """Compile a traced graph.

        Args:
            graph: A `Graph`; see `anygrad.compiler`.

        Returns:
            An `Executable`, or None to use the interpreter fallback.
        """
        return None

    def collectives(self, communicator: Any) -> Collectives:
        """Return the collectives for this device's arrays. All ranks must call this together.

        Args:
            communicator: An mpi4py communicator.
        """
        return Collectives(self, communicator)

    def build_layout_check(
        self, arrays: Sequence[Array], mutated_arrays: Sequence[Array]
    ) -> LayoutCheck | None:
        """Build a fast guard on dtypes, shapes, strides and aliasing.

        Args:
            arrays: The arrays whose layouts later calls must match.
            mutated_arrays: The arrays that none of them may overlap.

        Returns:
            The guard, or None if this backend has none.
        """
        return None
