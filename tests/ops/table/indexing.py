"""Cases for indexed reads and writes."""

import operator

import numpy as np
from ops.table.cases import (
    CUBE,
    INDEX_PAIRS,
    INDICES,
    INTEGERS,
    MASK,
    MATRIX,
    ROW_MASK,
    add_case,
    add_function_case,
    add_numpy_case,
    assign_to_copy,
    mutate_copy,
)

# Indexing: each key is read, and assigned both a number and a tensor.

BASIC_KEYS = {
    "integer": 1, "integers": (-1, 2, 0), "slices": np.s_[:, 1:, ::2], "ellipsis": np.s_[..., -2],
    "new-axes": np.s_[None, 0, :, None], "overrun": np.s_[:, -9:9], "numpy-integer": np.int64(1),
}  # fmt: skip
TENSOR_KEYS = {
    "repeats": (lambda i: np.s_[:, i], INDICES),
    "matrix": (lambda i: np.s_[..., i], INDEX_PAIRS),
    "adjacent": (lambda i: np.s_[:, i, i[0]], INDEX_PAIRS),
    "non-adjacent": (lambda i: np.s_[i, 1:, i], INDEX_PAIRS),
    "with-new-axes": (lambda i: np.s_[None, 1:, i, None], np.int32(INDICES)),
    "mask": (lambda c: np.s_[:, c], MASK),
    "row-mask": (lambda c: np.s_[:, c, 1:], ROW_MASK),
}


for name, key in BASIC_KEYS.items():
    shape = np.empty(CUBE)[key].shape
    add_numpy_case(f"__getitem__-{name}", lambda x, k=key: x[k], CUBE, view=True)
    add_numpy_case(
        f"__setitem__-{name}", lambda x, v, k=key: assign_to_copy(x, k, v), CUBE, shape[-1:]
    )
for name, (key, index) in TENSOR_KEYS.items():
    shape, is_mask = np.empty(CUBE)[key(index)].shape, index.dtype == bool
    add_numpy_case(
        f"__getitem__-{name}", lambda x, i, k=key: x[k(i)], CUBE, index, compiles=not is_mask
    )
    add_numpy_case(
        f"__setitem__-{name}-number", lambda x, i, k=key: assign_to_copy(x, k(i), 2), CUBE, index
    )
    add_numpy_case(
        f"__setitem__-{name}",
        lambda x, i, v, k=key: assign_to_copy(x, k(i), v),
        CUBE,
        index,
        shape,
        compiles=not is_mask,
        in_pytorch=is_mask,  # In PyTorch, every value for a duplicate index gets a gradient.
    )
add_numpy_case("__getitem__-lists", lambda x: x[[0, 1], :, [3, -1]], CUBE)
add_numpy_case("__getitem__-empty-list", lambda x: x[:, []], CUBE)
add_numpy_case("__getitem__-empty-slice", lambda x: x[2:1], CUBE)
add_numpy_case("__getitem__-array", lambda x: x[:, INDICES], CUBE)
add_numpy_case("__getitem__-true", lambda x: x[True], MATRIX)
add_numpy_case("__getitem__-true-and-list", lambda x: x[:, True, [2, 0]], CUBE)
add_numpy_case("__getitem__-0-d", lambda x, i: x[i], CUBE, np.array(1), view=True, compiles=False)
add_numpy_case(
    "__getitem__-mask-and-list", lambda x, c: x[c, [3, 0]], MATRIX, ROW_MASK, compiles=False
)
add_numpy_case("__setitem__-leading-ones", lambda x, v: assign_to_copy(x, 0, v), MATRIX, (1, 1, 4))
add_numpy_case(
    "__setitem__-overlap",
    lambda x: mutate_copy(x, lambda y: y.__setitem__(np.s_[1:], y[:-1])),
    MATRIX,
    in_pytorch=False,
)
add_numpy_case("__setitem__-mask-0-d", assign_to_copy, MATRIX, MASK, ())
add_numpy_case(
    "__iadd__-slice",
    lambda x, v: mutate_copy(x, lambda y: operator.iadd(y.T[1:3], v)),
    MATRIX,
    (3,),
)
add_case(
    "gather",
    lambda m, x, i: m.gather(x, 1, i),
    lambda x, i: np.take_along_axis(x[:2], i, 1),
    MATRIX,
    INDEX_PAIRS,
)
add_case(
    "index_select", lambda m, x, i: m.index_select(x, 1, i), lambda x, i: x[:, i], CUBE, INDICES[:3]
)
add_function_case("masked_select", lambda x, c: x[:, c].ravel(), MATRIX, MASK[0], compiles=False)
add_function_case("nonzero", np.argwhere, INTEGERS.reshape(2, 3, 2), compiles=False)

add_function_case("argwhere", np.argwhere, MASK, compiles=False)
add_function_case("take", np.take, MATRIX, INDICES)
add_function_case(
    "take_along_dim", lambda x, i: np.take_along_axis(x, i, 1), MATRIX, INDEX_PAIRS[:1], args=(1,)
)
add_function_case(
    "unravel_index", lambda i: np.unravel_index(i, CUBE), abs(INTEGERS[2]), args=(CUBE,)
)

# Scattering

ROW_INDICES, UNIQUE_INDICES, DUPLICATE_INDICES = (
    np.arange(2)[:, None],
    np.array([[3, 0], [1, 2]]),
    abs(INDICES),
)


def apply_ufunc_to_copy(ufunc, x, key, value):
    return mutate_copy(x, lambda y: ufunc.at(y, key, value))


def add_scatter_case(name, reference, *operands, args=(), variant=""):
    """Add cases for `name(input, 1, *operands)` and for its in-place method."""
    label = f"-{variant}" if variant else ""
    add_case(
        name + label, lambda m, x, *xs: getattr(m, name)(x, 1, *xs, *args), reference, *operands
    )
    if not variant:
        add_case(
            f"{name}_",
            lambda m, x, *xs: getattr(x.clone(), f"{name}_")(1, *xs, *args),
            reference,
            *operands,
        )


add_scatter_case(
    "scatter",
    lambda x, i, v: assign_to_copy(x, (ROW_INDICES, i), v),
    MATRIX,
    UNIQUE_INDICES,
    (2, 2),
)
add_scatter_case(
    "scatter",
    lambda x, i: assign_to_copy(x, (ROW_INDICES, i), True),
    MASK,
    INDEX_PAIRS,
    args=(True,),
    variant="number",
)
add_scatter_case(
    "scatter_add",
    lambda x, i, v: apply_ufunc_to_copy(np.add, x, (ROW_INDICES, i), v),
    MATRIX,
    INDEX_PAIRS,
    (2, 2),
)
for reduce, ufunc in {
    "sum": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}.items():
    add_scatter_case(
        "scatter_reduce",
        lambda x, i, v, f=ufunc: apply_ufunc_to_copy(f, x, (ROW_INDICES, i), v),
        MATRIX,
        INDEX_PAIRS,
        (2, 2),
        args=(reduce,),
        variant="" if reduce == "sum" else reduce,
    )
add_scatter_case(
    "index_add",
    lambda x, i, v: apply_ufunc_to_copy(np.add, x, np.s_[:, i], v),
    MATRIX,
    DUPLICATE_INDICES,
    MATRIX,
)
add_scatter_case(
    "index_copy",
    lambda x, i, v: assign_to_copy(x, np.s_[:, i], v),
    MATRIX,
    UNIQUE_INDICES[0],
    (3, 2),
)
add_scatter_case(
    "index_fill",
    lambda x, i: assign_to_copy(x, np.s_[:, i], 7),
    MATRIX,
    DUPLICATE_INDICES,
    args=(7,),
)
for name, accumulate in {"index_put": True, "index_put_": False}.items():
    add_case(
        name,
        lambda m, x, i, v, f=name, a=accumulate: getattr(x.clone(), f)((i,), v, a),
        lambda x, i, v, a=accumulate: (
            apply_ufunc_to_copy(np.add, x, i, v) if a else assign_to_copy(x, i, v)
        ),
        MATRIX,
        DUPLICATE_INDICES if accumulate else UNIQUE_INDICES[1],
        (4,),
    )
add_function_case(
    "masked_scatter", lambda x, c, v: assign_to_copy(x, c, v[: c.sum()]), MATRIX, MASK, (9,)
)
