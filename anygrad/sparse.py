"""Sparse matrices, for use as the left operand of a matmul."""

from anygrad.core.sparse import SparseTensor
from anygrad.ops import addmm, mm

__all__ = ["SparseTensor", "addmm", "mm"]
