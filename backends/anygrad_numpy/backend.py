"""The `Backend` implementation for NumPy arrays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Backend, BackendUnavailableError, Device
from anygrad.backend.base import LayoutCheck
from anygrad.backend.weight_layout import prefers_column_major
from anygrad.compiler.executable import Executable, UnsupportedGraphError
from anygrad.compiler.ir.graph import Graph, GraphNode
from anygrad_numpy.availability import find_native_code_failure
from anygrad_numpy.memory import allocate_aligned_like, raise_malloc_thresholds
from anygrad_numpy.namespace import NumpyNamespace


class NumpyBackend(Backend):
    """The CPU backend.

    Args:
        index: The device index, which must be 0.

    Raises:
        BackendUnavailableError: If `index` is not 0.
    """

    name = "numpy"

    def __init__(self, index: int) -> None:
        if index:
            raise BackendUnavailableError(
                f"there is no device cpu:{index}: the CPU device index must be 0; use 'cpu'"
            )
        raise_malloc_thresholds()
        super().__init__(NumpyNamespace(), Device("cpu"))

    def to_host(self, array: Array) -> NDArray[Any]:
        return array

    def from_host(self, array: NDArray[Any]) -> Array:
        return array

    def overlaps(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    def get_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def to_weight_layout(self, array: Array) -> Array:
        weight = allocate_aligned_like(array, "F" if prefers_column_major(array.shape) else "C")
        weight[...] = array
        return weight

    def build_layout_check(
        self, arrays: Sequence[Array], written: Sequence[Array]
    ) -> LayoutCheck | None:
        if find_native_code_failure():
            return None
        from anygrad_numpy.codegen.tensor_guard import build_layout_check

        return build_layout_check(arrays, written)

    def compile(self, graph: Graph) -> Executable:
        from anygrad.compiler.sparsity_dispatch import compile_with_sparsity_dispatch

        return compile_with_sparsity_dispatch(graph, partial(_build_native_executable, graph))


def _build_native_executable(graph: Graph, sparse_inputs: Collection[GraphNode]) -> Executable:
    if failure := find_native_code_failure():
        raise UnsupportedGraphError(f"this process ({failure})")
    from anygrad_numpy.codegen.executable import NativeExecutable

    return NativeExecutable(graph, sparse_inputs)
