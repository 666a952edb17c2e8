"""Cases for views, concatenation, casts and creation."""

import numpy as np
from ops.table.cases import (
    CUBE,
    INDICES,
    INTEGERS,
    MATRIX,
    POSITIVE,
    ROW_MASK,
    add_case,
    add_function_case,
    add_numpy_case,
    assign_to_copy,
    mutate_copy,
)

# Views

VIEWS = {
    "reshape": (lambda x: x.reshape(4, 6), ((4, -1),)),
    "flatten": (lambda x: x.reshape(2, 12), (1,)),
    "unflatten": (lambda x: x.reshape(2, 3, 2, 2), (-1, (2, -1))),
    "unsqueeze": (lambda x: x[:, :, None], (-2,)),
    "permute": (lambda x: x.transpose(2, 0, 1), ((2, 0, -2),)),
    "transpose": (lambda x: x.swapaxes(0, 2), (0, -1)),
    "movedim": (lambda x: np.moveaxis(x, 0, 2), (0, 2)),
    "broadcast_to": (lambda x: np.stack([x, x]), ((2, *CUBE),)),
    "narrow": (lambda x: x[:, :, 1:3], (2, -3, 2)),
    "select": (lambda x: x[:, 2], (1, -1)),
    "split": (lambda x: (x[..., :3], x[..., 3:]), (3, 2)),
    "chunk": (lambda x: (x[:, :2], x[:, 2:]), (2, 1)),
    "unbind": (tuple, ()),
}
for name, (reference, args) in VIEWS.items():
    add_function_case(name, reference, CUBE, args=args, view=True)
add_function_case(
    "split", lambda x: (x[:1], x[1:]), MATRIX, args=([1, 2],), variant="sizes", view=True
)
add_function_case("squeeze", np.squeeze, (1, 3, 1), view=True)
add_function_case("squeeze", lambda x: x[0], (1, 3, 1), args=((0, 1),), variant="dims", view=True)
add_function_case("flatten", np.ravel, (), variant="0-d", view=True)
add_function_case(
    "unflatten", lambda x: x.reshape(0, 2, 2), (0, 4), args=(1, (2, -1)), variant="empty"
)
add_function_case("t", np.transpose, MATRIX, view=True)
add_function_case(
    "broadcast_tensors", lambda *xs: tuple(np.broadcast_arrays(*xs)), (3, 1), (4,), view=True
)
add_numpy_case("T", lambda x: x.T, MATRIX, view=True)
add_numpy_case("mT", lambda x: x.mT, CUBE, view=True)
add_numpy_case("reshape-copies", lambda x: x.T.reshape(-1), MATRIX)
add_numpy_case("reshape-strided", lambda x: x[:, ::2].reshape(-1), MATRIX, view=True)
add_numpy_case("__iter__", tuple, MATRIX, view=True)
add_case("view", lambda m, x: x.view(-1, 2), lambda x: x.reshape(6, 2), MATRIX, view=True)
add_case("expand", lambda m, x: x.expand(2, -1, 4), lambda x: x + np.zeros(CUBE), (3, 1), view=True)
for name in ("view_as", "reshape_as", "expand_as"):
    add_case(
        name,
        lambda m, x, y, f=name: getattr(x, f)(y),
        lambda x, y: x[None],
        (3,),
        ROW_MASK[None],
        view=True,
    )
add_case("contiguous", lambda m, x: x.t().contiguous(), np.transpose, MATRIX)
add_case("contiguous-already", lambda m, x: x[1].contiguous(), lambda x: x[1], MATRIX, view=True)
add_case("detach", lambda m, x: x.detach(), np.copy, MATRIX, view=True, gradient=False)
add_case("data", lambda m, x: x.data, np.copy, MATRIX, view=True, gradient=False)

# Copies, concatenation and casts

add_function_case("clone", np.copy, MATRIX)
add_case("copy", lambda m, x: x.copy(), np.copy, MATRIX, in_pytorch=False)
add_function_case("flip", lambda x: x[::-1, :, ::-1], CUBE, args=((0, -1),))
add_function_case("tile", lambda x: np.tile(x, 2), MATRIX, args=((2,),))
add_case("repeat", lambda m, x: x.repeat(2, 1, 2), lambda x: np.tile(x, (2, 1, 2)), MATRIX)
add_case("repeat-once", lambda m, x: x.repeat(1, 1), np.copy, MATRIX)
add_case("cat", lambda m, *xs: m.cat(xs, -1), lambda *xs: np.hstack(xs), MATRIX, (3, 0), (3, 1))
add_case("cat-single", lambda m, x: m.cat([x]), np.copy, MATRIX)
add_case(
    "concat", lambda m, a, b: m.concat([a, b, a]), lambda a, b: np.r_[a, b, a], MATRIX, INTEGERS
)
add_case("stack", lambda m, *xs: m.stack(xs, 1), lambda *xs: np.stack(xs, 1), MATRIX, MATRIX)
add_case("stack-0-d", lambda m, *xs: m.stack(xs), lambda *xs: np.stack(xs), (), ())
CASTS = {"byte": "u1", "char": "i1", "short": "i2", "int": "i4", "long": "i8", "bool": "?"}
for name, code in CASTS.items():
    add_case(name, lambda m, x, f=name: getattr(x, f)(), lambda x, c=code: x.astype(c), POSITIVE)
add_case("float", lambda m, x: x.float(), np.float32, INTEGERS)
add_case("double", lambda m, x: (x.double() + 1e-12) > x, lambda x: x == x, INTEGERS)
add_case("to", lambda m, x: x.to(m.int32), np.int32, np.float32([-1.7, 2.9]))
add_case("to-copy", lambda m, x: x.to(x, copy=True), np.copy, MATRIX)
add_case("type", lambda m, x: x.type(m.int8), np.int8, INTEGERS)
add_case("type_as", lambda m, a, b: a.type_as(b) * b, np.multiply, INTEGERS, MATRIX)


# Shape manipulation

add_function_case("ravel", np.ravel, MATRIX, view=True)
add_function_case("roll", lambda x: np.roll(x, 5), MATRIX, args=(5,))
add_function_case(
    "roll", lambda x: np.roll(x, (1, -1), (0, 2)), CUBE, args=((1, -1), (0, 2)), variant="dims"
)
for name in ("fliplr", "flipud", "rot90"):
    add_function_case(name, getattr(np, name), MATRIX)
for name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    add_function_case(name, getattr(np, name), (3,), view=True)
for name in ("hstack", "vstack", "dstack", "column_stack"):
    add_case(
        name,
        lambda m, *xs, f=name: getattr(m, f)(xs),
        lambda *xs, f=name: getattr(np, f)(xs),
        (3,),
        (3,),
    )
for name in ("hsplit", "vsplit", "dsplit"):
    add_function_case(
        name, lambda x, f=name: tuple(getattr(np, f)(x, [1])), CUBE, args=([1],), view=True
    )
add_function_case("tensor_split", lambda x: tuple(np.array_split(x, 3)), (5,), args=(3,), view=True)
add_case(
    "meshgrid", lambda m, *xs: m.meshgrid(*xs, indexing="xy"), np.meshgrid, (2,), (3,), view=True
)
add_function_case("cartesian_prod", lambda a, b: np.c_[a.repeat(3), np.tile(b, 2)], (2,), (3,))
add_function_case("combinations", lambda x: x[np.array([[0, 1], [0, 2], [1, 2]])], (3,))
add_function_case("repeat_interleave", lambda x: x.repeat(2, 1), MATRIX, args=(2, 1))
add_function_case(
    "repeat_interleave", np.repeat, (4,), abs(INDICES), variant="counts", compiles=False
)
add_case(
    "repeat_interleave-sized",
    lambda m, x, n: x.repeat_interleave(n, output_size=5),
    np.repeat,
    (4,),
    abs(INDICES),
)
add_case(
    "unfold",
    lambda m, x: x.unfold(0, 3, 2),
    lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 0)[::2],
    (6, 2),
)

# Filling and creation

add_case(
    "zero_",
    lambda m, x: mutate_copy(x, lambda y: y[1].zero_()),
    lambda x: assign_to_copy(x, 1, 0),
    MATRIX,
)
add_case("fill_", lambda m, x, v: x.clone().fill_(v), lambda x, v: np.full(MATRIX, v), MATRIX, ())
add_case("copy_", lambda m, x, v: x.clone().copy_(v), lambda x, v: np.tile(v, (3, 1)), MATRIX, (4,))
add_case(
    "assign",
    lambda m, x, v: x.detach().clone().assign(v),
    lambda x, v: v,
    MATRIX,
    MATRIX,
    gradient=False,
    in_pytorch=False,
)
for name, value in {"zeros": 0, "ones": 1, "empty": 0, "full": 2.5}.items():
    args = (value,) if name == "full" else ()
    flags = {"gradient": False, "in_pytorch": name != "empty"}
    add_function_case(name, lambda v=value: np.full(MATRIX, v, "f4"), args=(MATRIX, *args), **flags)
    add_function_case(
        f"{name}_like", lambda x, v=value: np.full_like(x, v), MATRIX, args=args, **flags
    )
    add_case(
        f"new_{name}",
        lambda m, x, f=f"new_{name}", args=args: getattr(x, f)((2,), *args),
        lambda x, v=value: np.full(2, v, x.dtype),
        INTEGERS,
        **flags,
    )
add_case("new_tensor", lambda m, x: x.new_tensor([1.5, 2]), lambda x: np.array([1, 2]), INTEGERS)
add_function_case("tensor", lambda: np.float32([[1, 2.5]]), args=([[1, 2.5]],))
add_function_case("as_tensor", lambda: np.array([True, False]), args=([True, False],))
for args in [(4,), (5, -2, -3), (0, 1, 0.3), (2, 2)]:
    add_function_case("arange", lambda a=args: np.arange(*a), args=args, variant=str(args))
for args in [(-1, 2, 7), (1, 2, 1), (0, 1, 0)]:
    add_function_case("linspace", lambda a=args: np.linspace(*a), args=args, variant=str(args))
add_function_case("eye", lambda: np.eye(2, 3), args=(2, 3))
add_function_case("logspace", lambda: np.logspace(-1, 2, 4), args=(-1, 2, 4))
add_function_case("scalar_tensor", lambda: np.float32(2), args=(2,))
add_case("new", lambda m, x: x.new([1, 2]), lambda x: np.array([1, 2]), INTEGERS)
add_case(
    "fill_diagonal_",
    lambda m, x: x.clone().fill_diagonal_(2),
    lambda x: np.where(np.eye(3, 4), 2, x),
    MATRIX,
)
