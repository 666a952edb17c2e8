"""Cases for reductions, scans, sorting and statistics."""

import numpy as np
from ops.table.cases import (
    CUBE,
    DIVISORS,
    INDICES,
    INF,
    INTEGERS,
    MASK,
    MATRIX,
    NAN,
    add_case,
    add_function_case,
    add_numpy_case,
)

import anygrad

# Reductions

REDUCTIONS = {
    "sum": np.sum, "mean": np.mean, "amax": np.max, "amin": np.min,
    "var": lambda x, **k: np.var(x, ddof=1, **k), "std": lambda x, **k: np.std(x, ddof=1, **k),
    "norm": np.linalg.vector_norm, "logsumexp": lambda x, **k: np.log(np.exp(x).sum(**k)),
    "any": np.any, "all": np.all, "prod": np.prod, "argmax": np.argmax, "argmin": np.argmin,
}  # fmt: skip
for name, reference in REDUCTIONS.items():
    operand = MASK.reshape(2, 3, 2) if name in ("any", "all") else CUBE
    if name != "logsumexp":
        add_function_case(name, reference, operand)
    takes_single_dim = name in ("prod", "argmax", "argmin")
    for dim, keepdim in [(-1, False), (1 if takes_single_dim else (0, 2), True)]:
        add_case(
            f"{name}-{dim}",
            lambda m, x, f=name, d=dim, k=keepdim: getattr(m, f)(x, dim=d, keepdim=k),
            lambda x, f=reference, d=dim, k=keepdim: f(x, axis=d, keepdims=k),
            operand,
            extremes=dim == -1 and operand is CUBE,
        )
for name in ("sum", "mean", "prod", "amax", "logsumexp", "cumsum"):
    add_function_case(name, lambda x: x, (), args=(0,), variant="0-d")
for name in ("sum", "prod", "logsumexp"):
    add_function_case(
        name, lambda x, f=REDUCTIONS[name]: f(x, axis=0), (0, 2), args=(0,), variant="empty"
    )
add_function_case("sum", np.sum, MASK, variant="booleans")
add_function_case("sum", np.sum, np.int8(abs(INTEGERS) // 2) + 60, variant="int8")
add_function_case(
    "prod", lambda x: x.prod(1), np.float64(INTEGERS * MASK), args=(1,), variant="zeros"
)
add_numpy_case("sum-numpy-aliases", lambda x: x.sum(axis=1, keepdims=True), CUBE)
add_case("mean-dtype", lambda m, x: x.mean(dtype=m.float32), np.mean, INTEGERS)
add_case("var-biased", lambda m, x: x.var(0, unbiased=False), lambda x: x.var(0), MATRIX)
add_case("std-correction", lambda m, x: x.std(1, correction=2), lambda x: x.std(1, ddof=2), MATRIX)
for order in (1, 3, 0.5, -1, INF, -INF):
    add_function_case(
        "norm",
        lambda x, p=order: np.linalg.norm(x, p, 1),
        MATRIX,
        args=(order, 1),
        variant=f"p={order}",
    )
add_function_case(
    "norm", lambda x: np.linalg.norm(x, 0), np.float32([0, NAN, 2]), args=(0,), variant="p=0"
)
for name in ("max", "min"):
    extremum, arg_extremum = getattr(np, name), getattr(np, f"arg{name}")
    add_function_case(name, extremum, CUBE)
    add_function_case(name, getattr(np, f"{name}imum"), MATRIX, (4,), variant="pairs")
    for variant, operand in {"dim": CUBE, "ties": INTEGERS // 4, "booleans": MASK}.items():
        add_function_case(
            name,
            lambda x, f=extremum, g=arg_extremum: (f(x, 1), g(x, 1)),
            operand,
            args=(1,),
            variant=variant,
            extremes=operand is CUBE,
        )
add_function_case("count_nonzero", lambda x: np.count_nonzero(x, 0), INTEGERS, args=(0,))
add_function_case("cumsum", lambda x: x.cumsum(1), CUBE, args=(1,), extremes=True)
add_function_case("cumsum", lambda x: x.cumsum(0), MASK, args=(0,), variant="booleans")


def compute_softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


add_function_case("softmax", compute_softmax, CUBE, args=(1,), extremes=True)
add_function_case(
    "log_softmax", lambda x: np.log(compute_softmax(x)), MATRIX, args=(-1,), extremes=True
)


# Scans


def compute_cumulative_extremum(x, extremum_ufunc):
    extremum = extremum_ufunc.accumulate(x, 1)
    return extremum, np.maximum.accumulate((x == extremum) * np.arange(x.shape[1]), 1)


add_function_case("cumprod", lambda x: x.cumprod(1), (2, 5), args=(1,))
add_function_case(
    "cumprod", lambda x: x.cumprod(1), INTEGERS * MASK / 4, args=(1,), variant="zeros"
)
add_function_case(
    "logcumsumexp", lambda x: np.logaddexp.accumulate(x, 1), MATRIX, args=(1,), extremes=True
)
for name, extremum_ufunc in {"cummax": np.maximum, "cummin": np.minimum}.items():
    add_function_case(
        name,
        lambda x, f=extremum_ufunc: compute_cumulative_extremum(x, f),
        MATRIX,
        args=(1,),
        extremes=True,
    )
    add_function_case(
        name,
        lambda x, f=extremum_ufunc: compute_cumulative_extremum(x, f),
        INTEGERS // 4,
        args=(1,),
        variant="ties",
    )
add_function_case("diff", lambda x: np.diff(x, 2), MATRIX, args=(2,))
add_function_case("trapezoid", np.trapezoid, MATRIX, (4,))
add_function_case("cumulative_trapezoid", lambda y: (y[1:] + y[:-1]).cumsum() / 2, (5,))

# Sorting and statistics


def sort_with_indices(x, key, sign=1):
    order = np.argsort(sign * x, stable=True)[key]
    return np.take_along_axis(x, order, -1), order


def select_rank(x, rank):
    return tuple(y[:, 0] for y in sort_with_indices(x, np.s_[:, rank : rank + 1]))


VALUES_WITH_NAN = np.array([[1.5, NAN, -2, 4], [NAN, 3, NAN, 0.5]])
add_function_case("sort", lambda x: sort_with_indices(x, ...), MATRIX)
add_function_case(
    "sort",
    lambda x: sort_with_indices(x, ..., -1),
    INTEGERS // 4,
    args=(1, True),
    variant="descending",
)
add_function_case("argsort", lambda x: x.argsort(0), (4, 3), args=(0,))
add_function_case("msort", lambda x: np.sort(x, 0), MATRIX)
add_function_case("topk", lambda x: sort_with_indices(x, np.s_[:, :2], -1), MATRIX, args=(2,))
add_function_case("kthvalue", lambda x: select_rank(x, 2), MATRIX, args=(3,))
add_function_case("median", np.median, (3, 5))
add_function_case(
    "median", lambda x: select_rank(x, 1), MATRIX, args=(1,), variant="dim", extremes=True
)
add_function_case("nanmedian", lambda x: np.float32(1.5), np.float32(VALUES_WITH_NAN))
add_function_case("mode", lambda x: (np.array([2]), np.array([3])), np.array([[5, 2, 5, 2, 1]]))
add_function_case("quantile", lambda x: np.quantile(x, 0.3, 1), MATRIX, args=(0.3, 1))
add_function_case("quantile", np.quantile, MATRIX, np.array([0.25, 0.875]), variant="several")
add_function_case(
    "nanquantile", lambda x: np.nanquantile(x, 0.25, 1), VALUES_WITH_NAN, args=(0.25, 1)
)
add_function_case("nansum", lambda x: np.nansum(x, 1), VALUES_WITH_NAN, args=(1,))
add_function_case("nanmean", lambda x: np.nanmean(x, 1), VALUES_WITH_NAN, args=(1,))
add_case(
    "aminmax",
    # PyTorch 2.11 has no gradient for `aminmax`, so it runs `amin` and `amax` instead.
    lambda m, x: m.aminmax(x) if m is anygrad else (x.amin(), x.amax()),
    lambda x: (x.min(), x.max()),
    MATRIX,
)
add_function_case("var_mean", lambda x: (x.var(1, ddof=1), x.mean(1)), MATRIX, args=(1,))
add_function_case("std_mean", lambda x: (x.std(), x.mean()), MATRIX, args=(False,))
add_function_case("cov", np.cov, MATRIX)
add_function_case("corrcoef", np.corrcoef, MATRIX)
add_function_case("searchsorted", np.searchsorted, np.array([-3, 1, 1, 2, 7]), INTEGERS)
add_case(
    "bucketize",
    lambda m, x, edges: m.bucketize(x, edges, right=True),
    np.digitize,
    INTEGERS,
    np.array([-3, 1, 2]),
)
add_function_case("isin", np.isin, INTEGERS, DIVISORS)
add_function_case(
    "unique",
    lambda x: np.unique(x, return_inverse=True, return_counts=True),
    INTEGERS // 4,
    args=(True, True, True),
    compiles=False,
)
add_function_case(
    "unique",
    lambda x: np.unique(x, axis=1),
    MASK[:2] * 1,
    args=(True, False, False, 1),
    variant="dim",
    compiles=False,
)
add_function_case(
    "unique_consecutive", lambda x: x[[0, 2, 3]], np.array([4, 4, 1, 4]), compiles=False
)
add_function_case("bincount", np.bincount, abs(INDICES), compiles=False)
add_function_case(
    "histc", lambda x: np.float32(np.histogram(x, 3)[0]), np.float32(abs(DIVISORS)), args=(3,)
)
add_function_case("dist", lambda a, b: np.linalg.norm(a - b), MATRIX, (4,))
for count in (2, 26):
    add_function_case(
        "cdist",
        lambda a, b: np.linalg.norm(a[:, None] - b, axis=-1),
        (1, 4),
        (count, 4),
        variant=str(count),
    )
add_function_case(
    "renorm",
    lambda x: x * np.minimum(1, 2 / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-7)),
    MATRIX,
    args=(2, 0, 2),
)
