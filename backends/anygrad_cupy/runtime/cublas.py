"""cuBLAS through a separate handle, because CuPy rejects cuBLAS calls during graph capture."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from anygrad.compiler.ir.expr import Buffer
from anygrad_cupy.codegen.gemm import Gemm, Matrix

WORKSPACE_BYTES = 32 * 2**20  # NVIDIA's recommendation for Hopper.
# The type of alpha and beta, the cudaDataType and the cublasComputeType_t, by dtype.
_TYPES: dict[str, tuple[Any, int, int]] = {
    "float16": (c_float, 2, 68),
    "bfloat16": (c_float, 14, 68),
    "float32": (c_float, 0, 68),
    "float64": (c_double, 1, 70),
}
_COMPUTE_32F_FAST_TF32 = 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


class Cublas:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = c_void_p()
        self._call_library("cublasCreate_v2", byref(self._handle))
        self._call_library("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def _call_library(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise RuntimeError(f"{name} failed with cuBLAS status {status}")

    def set_stream_and_workspace(self, stream: int, workspace: int) -> None:
        # Set the stream first, because that resets the workspace.
        self._call_library("cublasSetStream_v2", self._handle, c_void_p(stream))
        self._call_library(
            "cublasSetWorkspace_v2", self._handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES)
        )

    def launch_gemm(self, gemm: Gemm, get_address: Callable[[Buffer], int]) -> None:
        dtype = gemm.c.buffer.dtype
        scalar_type, data_type, compute_type = _TYPES[dtype.name]

        # An unbatched matmul uses cublasGemmEx, as in PyTorch, so that it selects the same kernel.
        is_unbatched = gemm.batch_count == 1 and gemm.pointer_array is None
        if gemm.pointer_array is not None:
            variant = "Batched"
        else:
            variant = "" if is_unbatched else "StridedBatched"

        def make_matrix_args(matrix: Matrix, matrix_index: int) -> tuple[Any, ...]:
            if gemm.pointer_array is not None:
                pointer = c_void_p(
                    get_address(gemm.pointer_array) + 8 * gemm.batch_count * matrix_index
                )
                return pointer, data_type, matrix.leading_dimension
            pointer = c_void_p(get_address(matrix.buffer) + matrix.offset * dtype.itemsize)
            stride = [] if is_unbatched else [c_longlong(matrix.batch_stride or 0)]
            return pointer, data_type, matrix.leading_dimension, *stride

        self._call_library(
            f"cublasGemm{variant}Ex",
            self._handle,
            *map(c_int, (gemm.a.is_transposed, gemm.b.is_transposed, gemm.m, gemm.n, gemm.k)),
            byref(scalar_type(1)),
            *make_matrix_args(gemm.a, 0),
            *make_matrix_args(gemm.b, 1),
            byref(scalar_type(0)),
            *make_matrix_args(gemm.c, 2),
            *([] if is_unbatched else [gemm.batch_count]),
            _COMPUTE_32F_FAST_TF32 if gemm.allows_tf32 else compute_type,
            _DEFAULT_ALGORITHM,
        )
