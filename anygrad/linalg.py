"""Linear algebra, under the names of `torch.linalg`."""

from anygrad.ops.blas import matmul
from anygrad.ops.linalg import (
    cond,
    cross,
    diagonal,
    eigvalsh,
    lstsq,
    matrix_exp,
    matrix_norm,
    matrix_power,
    matrix_rank,
    multi_dot,
    norm,
    solve_triangular,
    svdvals,
    vander,
    vecdot,
    vector_norm,
)
from anygrad.ops.linalg_solvers import (
    LinAlgError,
    cholesky,
    det,
    eigh,
    inv,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
)

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv",
    "lstsq", "matmul", "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot",
    "norm", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "vander",
    "vecdot", "vector_norm",
]  # fmt: skip
