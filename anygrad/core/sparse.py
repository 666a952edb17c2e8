"""`SparseTensor`: a CSR matrix for use as the left operand of a matmul."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Backend, DType, Shape, resolve_backend
from anygrad.core.context import abort_trace
from anygrad.core.errors import ShapeError
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage

_MAX_SIZE = 2**30  # Maximum row, column and non-zero count, so that indices fit in int32.
_MIN_CAPACITY = 4096


class HostCsr(NamedTuple):
    """A CSR matrix in NumPy arrays."""

    row_lengths: NDArray[Any]
    col_indices: NDArray[Any]
    values: NDArray[Any]


class SparseTensor(Tensor):
    """A sparse floating-point matrix, or a single sparse row.

    It can be the input of `Linear` or the left operand of `@`. It also supports row indexing,
    `.to()` and `.to_dense()`. Create one with `sparse_coo_tensor`, `sparse_csr_tensor`,
    `Tensor.to_sparse`, or `tensor` on a SciPy matrix.
    """

    # Each row is a range of `_col_indices` and `_values`. A batch only needs new ranges, so its
    # array shapes are independent of its non-zero count, and compiled functions do not retrace.
    __slots__ = (
        "_row_ranges",
        "_host_row_ranges",
        "_col_indices",
        "_values",
        "_capacity",
        "_mean_row_length",
        "_is_packed",
    )
    _row_ranges: Tensor
    _host_row_ranges: NDArray[np.int32]
    _col_indices: Tensor
    _values: Tensor
    _capacity: int  # At least the number of non-zeros.
    _mean_row_length: float  # Over all rows that share the arrays.
    _is_packed: bool  # The rows are contiguous from index 0, and the arrays are not shared.
    is_sparse = True
    COMPONENT_NAMES = ("_row_ranges", "_col_indices", "_values")

    def __init__(self, csr: HostCsr, shape: Shape, dtype: DType, backend: Backend) -> None:
        self._requires_grad, self._shape = False, tuple(map(int, shape))
        self._node = self._grad = self._base = self._hooks = None
        _validate_csr(csr, self._shape, dtype)
        self._pack_rows(csr, dtype, backend)

    def _pack_rows(self, csr: HostCsr, dtype: DType, backend: Backend) -> None:
        abort_trace("creates a sparse tensor; create it outside, and pass it as an argument")
        backend.get_native_dtype(dtype)
        count, ends = len(csr.values), np.cumsum(csr.row_lengths)
        self._capacity, self._is_packed = _compute_capacity(count), True
        self._mean_row_length = count / max(len(ends), 1)
        col_indices = np.zeros(self._capacity, np.int32)
        values = np.zeros(self._capacity, dtype.name)
        with np.errstate(over="ignore"):
            col_indices[:count], values[:count] = csr.col_indices, csr.values
        self._col_indices = _from_host_array(backend, col_indices)
        self._values = _from_host_array(backend, values)
        self._storage = self._values._storage
        self._set_row_ranges(np.stack([ends - csr.row_lengths, ends], axis=1).astype(np.int32))

    def _set_row_ranges(self, row_ranges: NDArray[np.int32]) -> None:
        self._host_row_ranges = row_ranges
        self._row_ranges = _from_host_array(self.backend, row_ranges)

    def _raise_unsupported(self, *_: object) -> NoReturn:
        raise TypeError(
            "a sparse tensor can only be the input of Linear or the left operand of @, and cannot "
            "require a gradient; for other operations, call .to_dense() first"
        )

    # Every op on dense tensors reads one of these.
    _array = _view_ops = array = property(_raise_unsupported)

    @property
    def requires_grad(self) -> bool:
        """Always False. Setting it to True raises `TypeError`."""
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value:
            self._raise_unsupported()

    def _make_alias(self, values: Tensor | None = None) -> Self:
        """Return a tensor that shares this one's indices, and its values unless given `values`."""
        result = Tensor.__new__(type(self))
        for name in (*SparseTensor.__slots__, "_shape", "_requires_grad"):
            setattr(result, name, getattr(self, name))
        result._node = result._grad = result._base = result._hooks = None
        result._values = self._values if values is None else values
        result._storage = result._values._storage
        return result

    def _select_rows(self, row_indices: NDArray[Any]) -> Self:
        """Return the rows at `row_indices`, which must be in range, without copying values."""
        abort_trace("indexes a sparse tensor; index it outside, and pass the rows as an argument")
        result, row_ranges = self._make_alias(), self._host_row_ranges.take(row_indices, axis=0)
        count = int((row_ranges[:, 1] - row_ranges[:, 0]).sum())
        _check_size(count)
        # Reserve 1.5 times the expected non-zero count, so that most batches have equal capacity.
        result._capacity = _compute_capacity(
            max(count, int(1.5 * len(row_ranges) * self._mean_row_length))
        )
        result._shape, result._is_packed = (len(row_ranges), self._shape[-1]), False
        result._set_row_ranges(row_ranges)
        return result

    def _to_host_csr(self) -> HostCsr:
        starts, ends = self._host_row_ranges.T
        lengths, nnz = ends - starts, self._nnz()
        col_indices, values = self._col_indices._to_host_array(), self._values._to_host_array()
        if self._is_packed:
            return HostCsr(lengths, col_indices[:nnz], values[:nnz])
        indices = np.arange(nnz) + np.repeat(ends - np.cumsum(lengths), lengths)
        return HostCsr(lengths, col_indices[indices], values[indices])

    def _make_copy(self, dtype: DType, backend: Backend) -> SparseTensor:
        return SparseTensor(self._to_host_csr(), self._shape, dtype, backend)

    def _nnz(self) -> int:
        abort_trace("counts the non-zeros of a sparse tensor")
        return int(np.diff(self._host_row_ranges).sum())

    def __getitem__(self, key: Any) -> Tensor:
        key, *rest = key if type(key) is tuple and key else (key,)
        is_full_slice = [x is ... or (type(x) is slice and x == slice(None)) for x in rest]
        if self.ndim != 2 or is_full_slice not in ([], [True]) or key is None:
            raise IndexError(
                "a sparse tensor supports indexing only whole rows of a matrix, got an index of "
                f"length {1 + len(rest)} for shape {self._shape}; call .to_dense() first"
            )
        if isinstance(key, slice):
            return self._select_rows(np.arange(*key.indices(len(self))))
        row_indices = np.asarray(key._to_host_array() if isinstance(key, Tensor) else key)
        if row_indices.dtype == bool and row_indices.shape == self._shape[:1]:
            row_indices = np.flatnonzero(row_indices)
        if row_indices.ndim > 1 or (row_indices.size and row_indices.dtype.kind not in "iu"):
            raise IndexError(
                "a sparse row index must be integers, a slice or a mask of shape "
                f"{self._shape[:1]}, got {row_indices.dtype} values of shape {row_indices.shape}"
            )
        invalid = row_indices[(row_indices < -len(self)) | (row_indices >= len(self))]
        if invalid.size:
            raise IndexError(f"index {invalid[0]} is out of range for {len(self)} sparse rows")
        result = self._select_rows(row_indices.astype(np.int64).reshape(-1))
        result._shape = (*row_indices.shape, self._shape[1])
        return result

    def values(self) -> Tensor:
        """Return the non-zero values in row order, as a view of this tensor's memory."""
        if not self._is_packed:
            self._pack_rows(self._to_host_csr(), self.dtype, self.backend)
        return self._values[: self._nnz()]

    def col_indices(self) -> Tensor:
        """Return the column index of each non-zero, as int64."""
        return _from_host_array(self.backend, self._to_host_csr().col_indices.astype(np.int64))

    def crow_indices(self) -> Tensor:
        """Return the CSR row pointers: each row's start offset, then the non-zero count."""
        return _from_host_array(
            self.backend, np.cumsum([0, *self._to_host_csr().row_lengths], dtype=np.int64)
        )

    def indices(self) -> Tensor:
        """Return the COO indices of the non-zeros, with shape `(ndim, nnz)`."""
        return _from_host_array(
            self.backend, np.stack(_to_coo_indices(self._to_host_csr())[-self.ndim :])
        )

    def to_dense(self) -> Tensor:
        """Return a dense copy."""
        csr = self._to_host_csr()
        dense = np.zeros((len(csr.row_lengths), self._shape[-1]), csr.values.dtype)
        dense[_to_coo_indices(csr)] = csr.values
        return _from_host_array(self.backend, dense.reshape(self._shape))

    def detach(self) -> Self:
        """Return this tensor, which is already coalesced, in CSR format and without history."""
        return self

    coalesce = to_sparse = to_sparse_csr = contiguous = __copy__ = detach

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._make_copy(self.dtype, self.backend)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return SparseTensor, (self._to_host_csr(), self._shape, self.dtype, self.backend)

    def __repr__(self) -> str:
        suffix = "" if self.device.type == "cpu" else f", device='{self.device}'"
        return f"sparse_tensor(size={self._shape}, nnz={self._nnz()}, dtype={self.dtype}{suffix})"


def is_scipy_sparse(value: Any) -> bool:
    scipy_sparse = sys.modules.get("scipy.sparse")  # No instance exists before the import.
    return scipy_sparse is not None and scipy_sparse.issparse(value)


def from_scipy(matrix: Any, dtype: DType, backend: Backend | None = None) -> SparseTensor:
    """Return a copy of a SciPy sparse matrix or array of any format."""
    _check_shape(matrix.shape)
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"a SciPy sparse matrix must have a real dtype, got {matrix.dtype}")
    csr = (matrix if matrix.ndim == 2 else matrix.reshape((1, -1))).tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    host_csr = HostCsr(np.diff(csr.indptr), csr.indices[: csr.nnz], csr.data[: csr.nnz])
    return SparseTensor(host_csr, matrix.shape, dtype, backend or resolve_backend(None))


def concat_sparse_rows(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenate the rows of `tensors` into one matrix."""
    first = tensors[0]
    if len(column_counts := {tensor._shape[-1] for tensor in tensors}) > 1:
        raise ShapeError(
            f"sparse tensors must have equal column counts, got {sorted(column_counts)}"
        )
    csr = HostCsr(
        *map(np.concatenate, zip(*(tensor._to_host_csr() for tensor in tensors), strict=True))
    )
    return SparseTensor(csr, (len(csr.row_lengths), first._shape[-1]), first.dtype, first.backend)


def _validate_csr(csr: HostCsr, shape: Shape, dtype: DType) -> None:
    """Validate `csr`. Generated code does not check its indices, so they must not change later."""
    _check_shape(shape)
    _check_size(len(csr.values))
    if not dtype.is_floating_point:
        raise TypeError(
            f"a sparse tensor requires a floating-point dtype, got {dtype}; call .to_dense() first"
        )
    if (
        len(csr.row_lengths) != (shape[0] if len(shape) == 2 else 1)
        or csr.row_lengths.min(initial=0) < 0
        or not csr.row_lengths.sum() == len(csr.col_indices) == len(csr.values)
    ):
        raise ValueError(
            f"the CSR row pointers are inconsistent with {len(csr.values)} values and shape {shape}"
        )
    if len(csr.col_indices) == 0:
        return
    for column in (csr.col_indices.min(), csr.col_indices.max()):
        if not 0 <= column < shape[-1]:
            raise IndexError(f"column {column} is out of range for a sparse tensor of size {shape}")


def _check_shape(shape: Shape) -> None:
    if len(shape) not in (1, 2):
        raise ShapeError(f"a sparse tensor must have 1 or 2 dimensions, got shape {tuple(shape)}")
    _check_size(max(shape))


def _check_size(count: int) -> None:
    if count > _MAX_SIZE:
        raise ValueError(
            f"a sparse tensor supports at most {_MAX_SIZE:,} rows, columns and non-zeros, got "
            f"{count:,}; split it into smaller tensors"
        )


def _compute_capacity(count: int) -> int:
    """Round `count` up to a power of two, which limits the number of recompilations."""
    return max(1 << (count - 1).bit_length(), _MIN_CAPACITY)


def _to_coo_indices(csr: HostCsr) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.repeat(np.arange(len(csr.row_lengths)), csr.row_lengths), csr.col_indices


def _from_host_array(backend: Backend, array: NDArray[Any]) -> Tensor:
    return wrap_storage(make_storage(backend, backend.from_host(array)))
