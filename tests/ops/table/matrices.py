"""Cases for matrix products, diagonals and linear algebra."""

import math

import numpy as np
from ops.table.cases import (
    CUBE,
    DIVISORS,
    INF,
    INTEGERS,
    MASK,
    MATRIX,
    add_case,
    add_function_case,
    add_numpy_case,
    make_uniform_sampler,
)

# Matrix products

MATMUL_SHAPES = [
    ((4,), (4,)), (MATRIX, (4,)), ((3,), MATRIX), (MATRIX, (4, 2)), (CUBE, (4, 2)), (CUBE, (4,)),
    ((3,), CUBE), ((2, 3), CUBE), ((2, 1, 2, 3), CUBE), ((3, 0), (0, 2)),
]  # fmt: skip
for lhs_shape, rhs_shape in MATMUL_SHAPES:
    add_function_case("matmul", np.matmul, lhs_shape, rhs_shape, variant=f"{lhs_shape}{rhs_shape}")
add_function_case("matmul", np.matmul, INTEGERS, DIVISORS, variant="integers")
add_numpy_case("__matmul__", lambda a: a @ a.T, MATRIX)
add_case(
    "__rmatmul__",
    lambda m, x: np.eye(3)[::-1] @ x,
    lambda x: x[::-1],
    MATRIX,
    in_pytorch=False,
)
add_function_case("mm", np.matmul, MATRIX, (4, 2), extremes=True)
add_function_case("bmm", np.matmul, CUBE, (2, 4, 1))
add_function_case("mv", np.matmul, MATRIX, (4,))
add_function_case("dot", np.dot, (4,), (4,))
add_function_case("outer", np.outer, (3,), (4,))
for shapes in [(MATRIX, (2, 4), (2,)), (CUBE, (2, 4)), ((4,), (2, 4), (2,)), (MATRIX, (4,))]:
    add_case(
        f"linear-{shapes}",
        lambda m, *xs: m.nn.functional.linear(*xs),
        lambda x, weight, bias=0: x @ weight.T + bias,
        *shapes,
    )


add_function_case("addmm", lambda x, a, b: x + a @ b, (3, 2), MATRIX, (4, 2))
add_function_case("addmv", lambda x, a, b: x + a @ b, (3,), MATRIX, (4,))
add_function_case("addr", lambda x, a, b: x + np.outer(a, b), MATRIX, (3,), (4,))
add_function_case("baddbmm", lambda x, a, b: x + a @ b, (2, 3, 1), CUBE, (2, 4, 1))
add_function_case("addbmm", lambda x, a, b: x + (a @ b).sum(0), (3, 1), CUBE, (2, 4, 1))
add_function_case("kron", np.kron, (2, 2), (3,))
add_function_case("cross", np.cross, (2, 3), (2, 3), args=(1,))
add_function_case("inner", np.inner, MATRIX, (2, 4))
add_function_case("tensordot", np.tensordot, CUBE, (3, 4, 2))
EQUATIONS = {
    "bij,bkj->bik": (CUBE, (2, 2, 4)), "ii": ((3, 3),), "...j,j": (CUBE, (4,)), "ba": (MATRIX,),
    "i,ij,j->": ((3,), MATRIX, (4,)), "iji,k->kj": ((2, 3, 2), (2,)), "ij,ij->i": ((3, 1), MATRIX),
}  # fmt: skip
for equation, shapes in EQUATIONS.items():
    add_case(
        f"einsum-{equation}",
        lambda m, *xs, e=equation: m.einsum(e, *xs),
        lambda *xs, e=equation: np.einsum(e, *xs),
        *shapes,
        view=equation == "ba",
    )

# Diagonals

add_function_case("tril", np.tril, CUBE)
add_function_case("triu", lambda x: np.triu(x, 1), MATRIX, args=(1,))
add_function_case("tril", np.tril, MASK, variant="booleans")
for name in ("tril_indices", "triu_indices"):
    add_function_case(name, lambda f=name: np.array(getattr(np, f)(3, 1, 4)), args=(3, 4, 1))
add_function_case("diagonal", lambda x: x.diagonal(1, 2, 1), CUBE, args=(1, 2, 1), view=True)
add_function_case(
    "diagonal", lambda x: x.diagonal(-1, 0, 2), CUBE, args=(-1, 0, 2), variant="non-adjacent"
)
add_function_case("diag", lambda x: np.diag(x, -1), (3,), args=(-1,))
add_function_case("diag", np.diag, MATRIX, variant="matrix")
add_function_case("diagflat", np.diagflat, (2, 2))
add_function_case("diag_embed", lambda x: x[..., None] * np.eye(4), MATRIX)
add_function_case("trace", np.trace, MATRIX)
add_function_case(
    "block_diag", lambda a, b: np.block([[a, 0 * a[:, :1]], [0 * a[:1], b]]), MATRIX, (1,)
)

# Linear algebra

SQUARE_MATRICES = np.random.default_rng(0).integers(-32, 32, (2, 3, 3)) / 64 + 2 * np.eye(3)
SINGULAR = np.array([[1.0, 2], [2, 4]])


def add_gram_case(name, call, reference):
    """Add a case for a function of the symmetric positive definite matrices `x @ x.mT`."""
    add_case(
        name,
        lambda m, x: call(m, x @ x.mT),
        lambda x: reference(x @ x.mT),
        SQUARE_MATRICES,
    )


def drop_signs(outputs):
    return tuple(map(abs, outputs))


def compute_matrix_exp(x):
    return sum(np.linalg.matrix_power(x, k) / float(math.factorial(k)) for k in range(40))


add_function_case("inverse", np.linalg.inv, SQUARE_MATRICES)
add_function_case("det", np.linalg.det, SQUARE_MATRICES)
add_function_case("slogdet", np.linalg.slogdet, SQUARE_MATRICES)
add_function_case("logdet", lambda x: np.log(np.linalg.det(x)), SQUARE_MATRICES)
add_function_case("linalg.solve", np.linalg.solve, SQUARE_MATRICES, (3, 2))
add_function_case("linalg.solve", np.linalg.solve, SQUARE_MATRICES, (3,), variant="vector")
add_function_case("pinverse", np.linalg.pinv, MATRIX)
add_function_case("linalg.pinv", np.linalg.pinv, (4, 2))
add_function_case("linalg.svdvals", np.linalg.svdvals, CUBE)
add_function_case("linalg.matrix_rank", np.linalg.matrix_rank, np.float32(SINGULAR))
add_function_case("linalg.cond", np.linalg.cond, SQUARE_MATRICES)
add_function_case("matrix_exp", compute_matrix_exp, make_uniform_sampler(-0.5, 0.5, 3, 3))
add_function_case(
    "matrix_power",
    lambda x: np.linalg.matrix_power(x, -2),
    SQUARE_MATRICES,
    args=(-2,),
    variant="-2",
)
add_function_case(
    "matrix_power",
    lambda x: np.linalg.matrix_power(x, 5),
    make_uniform_sampler(-1, 1, 3, 3),
    args=(5,),
)
add_gram_case("linalg.cholesky", lambda m, x: m.linalg.cholesky(x), np.linalg.cholesky)
add_gram_case("linalg.eigvalsh", lambda m, x: m.linalg.eigvalsh(x), np.linalg.eigvalsh)
add_gram_case(
    "cholesky_inverse", lambda m, x: m.cholesky_inverse(m.linalg.cholesky(x)), np.linalg.inv
)
add_gram_case(
    "cholesky_solve",
    lambda m, x: m.cholesky_solve(x[0], m.linalg.cholesky(x)),
    lambda x: np.linalg.solve(x, x[0]),
)
add_case(
    "linalg.eigh",
    lambda m, x: drop_signs(m.linalg.eigh(x + x.mT)),
    lambda x: drop_signs(np.linalg.eigh(x + x.mT)),
    (3, 3),
)
for shape in [(3, 2), (2, 3)]:
    for name, option in {"svd": False, "qr": "reduced"}.items():
        add_case(
            f"linalg.{name}-{shape}",
            lambda m, x, f=name, o=option: drop_signs(getattr(m.linalg, f)(x, o)),
            lambda x, f=name, o=option: drop_signs(getattr(np.linalg, f)(x, o)),
            shape,
        )
add_case(
    "linalg.solve_triangular",
    lambda m, a, b: m.linalg.solve_triangular(a, b, upper=True),
    lambda a, b: np.linalg.solve(np.triu(a), b),
    SQUARE_MATRICES,
    (3, 2),
)
add_case(
    "linalg.lstsq",
    lambda m, a, b: m.linalg.lstsq(a, b).solution,
    lambda a, b: np.linalg.lstsq(a, b)[0],
    (5, 2),
    (5,),
)
for order in ("fro", "nuc", 1, -INF, 2):
    add_function_case(
        "linalg.matrix_norm",
        lambda x, p=order: np.linalg.matrix_norm(x, ord=p),
        CUBE,
        args=(order,),
        variant=str(order),
    )
add_function_case("linalg.norm", lambda x: np.linalg.norm(x, 1), MATRIX, args=(1,))
add_function_case("linalg.vector_norm", lambda x: abs(x).sum(), MATRIX, args=(1,))
add_function_case("linalg.cross", np.cross, (3, 3), (3, 3))
add_function_case("linalg.vecdot", np.vecdot, MATRIX, (4,))
add_function_case("linalg.diagonal", np.linalg.diagonal, CUBE, view=True)
add_function_case("linalg.vander", lambda x: np.vander(x, increasing=True), (3,))
add_case(
    "linalg.multi_dot",
    lambda m, *xs: m.linalg.multi_dot(xs),
    lambda a, b, c: a @ b @ c,
    (3,),
    MATRIX,
    (4, 2),
)
