"""The op registry: one `OpDef` for each op that a graph may contain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from anygrad.backend import Array, Namespace, Shape
from anygrad.compiler.ir import shapes


class Tag(Flag):
    """The properties of an op that passes depend on."""

    NONE = 0
    LEAF = auto()  # Not an array call: the executor supplies its value.
    PRIMITIVE = auto()  # A method of `Namespace` that is traced as one node, not through its body.
    VIEW = auto()  # Changes only the offset and strides of its first operand, if they allow it.
    OVERLAPPING_VIEW = auto()  # Like `VIEW`, but a copy of the result may exceed its source.
    MAY_ALIAS = auto()  # Not a view for the compiler, but its array may share memory.
    POINTWISE = auto()  # Each element depends on the same element of the broadcast operands.
    SCALAR = auto()  # A pointwise op that is also an `Expr` op, which code generators implement.
    PREDICATE = auto()  # A scalar op whose result is boolean.
    EXPENSIVE = auto()  # A scalar op that costs about ten additions.
    REDUCTION = auto()  # Removes the axes in its `axis` argument.
    ALONG_AXIS = auto()  # Combines or moves elements only along its `axis` argument.
    SIDE_EFFECT = auto()  # Runs even if its result is unused.
    COLLECTIVE = auto()  # Reaches other ranks, so equal nodes must not be merged.
    DYNAMIC_SHAPE = auto()  # Its shape depends on values, so it cannot be in a graph.


@dataclass(frozen=True)
class OpDef:
    """The definition of the op `xp.<name>`.

    Attributes:
        name: The function's name in the array namespace.
        tags: Its properties.
        infer_shape: Takes the op's arguments, so its signature declares them. It returns the shape
            of the result, or a list of shapes for a multi-output op.
        decompose: If set, it takes a namespace and the op's arguments, and is traced instead.
    """

    name: str
    tags: Tag
    infer_shape: Callable[..., Shape | list[Shape]] | None
    decompose: Callable[..., Array] | None = None


OP_DEFS: dict[str, OpDef] = {}


def get_op_def(name: str) -> OpDef:
    if name not in OP_DEFS:
        raise KeyError(f"the op {name!r} has no OpDef; define it in anygrad/compiler/ir/ops.py")
    return OP_DEFS[name]


def select_ops(tags: Tag) -> frozenset[str]:
    """Return the names of the ops that have any of `tags`."""
    return frozenset(name for name, op_def in OP_DEFS.items() if op_def.tags & tags)


def _define_ops(
    names: str,
    tags: Tag,
    infer_shape: Callable[..., Shape | list[Shape]] | None,
    decompose: Callable[..., Array] | None = None,
) -> None:
    for name in names.split():
        assert name not in OP_DEFS, name
        OP_DEFS[name] = OpDef(name, tags, infer_shape, decompose)


def _decompose_expand_dims(xp: Namespace, x: Array, axis: int | Shape = 0) -> Array:
    return xp.reshape(x, shapes.infer_expand_dims(x, axis))


def _decompose_stack(xp: Namespace, arrays: Any, axis: int = 0) -> Array:
    return xp.concat([xp.expand_dims(x, axis) for x in arrays], axis=axis % (arrays[0].ndim + 1))


_SCALAR = Tag.POINTWISE | Tag.SCALAR
_EXPENSIVE, _PREDICATE = _SCALAR | Tag.EXPENSIVE, _SCALAR | Tag.PREDICATE
_REDUCTION = Tag.REDUCTION | Tag.ALONG_AXIS

# Leaves and structure. The tracer sets the shape of an `input`.
_define_ops("input", Tag.LEAF | Tag.MAY_ALIAS, None)
_define_ops("constant", Tag.LEAF | Tag.MAY_ALIAS, lambda array: array.shape)
_define_ops("scalar", Tag.LEAF, lambda name: ())
_define_ops("get_result", Tag.MAY_ALIAS, lambda call, index: call.result_types[index].shape)
_define_ops("after", Tag.MAY_ALIAS, lambda x, dependency: x.shape)

# Creation
_define_ops("full", Tag.NONE, lambda shape, fill_value, dtype=None: shapes.to_shape(shape))
_define_ops("empty ones", Tag.NONE, lambda shape, dtype=None: shapes.to_shape(shape))
_define_ops("arange", Tag.NONE, shapes.infer_arange)
_define_ops("eye", Tag.NONE, shapes.infer_eye)
_define_ops("uniform", Tag.PRIMITIVE, lambda key, counter, shape, dtype: shape)
_define_ops("asarray", Tag.MAY_ALIAS, lambda x, dtype=None, copy=None: shapes.get_shape(x))

# Pointwise ops
_define_ops("negative abs sign bitwise_invert floor ceil trunc round", _SCALAR, shapes.infer_unary)
_define_ops("add subtract multiply maximum minimum", _SCALAR, shapes.infer_binary)
_define_ops("bitwise_and bitwise_or bitwise_xor", _SCALAR, shapes.infer_binary)
_define_ops("where", _SCALAR, lambda condition, x, y: shapes.broadcast_operands(condition, x, y))
_define_ops("isnan isinf isfinite", _PREDICATE, shapes.infer_unary)
_define_ops("less less_equal greater greater_equal", _PREDICATE, shapes.infer_binary)
_define_ops("equal not_equal", _PREDICATE, shapes.infer_binary)
_define_ops("sqrt exp expm1 log log1p log2 log10 sin cos tan", _EXPENSIVE, shapes.infer_unary)
_define_ops("asin acos atan sinh cosh tanh asinh acosh atanh", _EXPENSIVE, shapes.infer_unary)
_define_ops("erf", _EXPENSIVE | Tag.PRIMITIVE, shapes.infer_unary)
_define_ops("divide floor_divide remainder pow", _EXPENSIVE, shapes.infer_binary)
_define_ops("atan2 hypot copysign", _EXPENSIVE, shapes.infer_binary)
_define_ops("astype", Tag.POINTWISE, lambda x, dtype: x.shape)
_define_ops("square", Tag.POINTWISE, shapes.infer_unary, lambda xp, x: x * x)
_define_ops("logical_not positive reciprocal signbit", Tag.POINTWISE, shapes.infer_unary)
_define_ops("logical_and logical_or logical_xor logaddexp", Tag.POINTWISE, shapes.infer_binary)
_define_ops("bitwise_left_shift bitwise_right_shift nextafter", Tag.POINTWISE, shapes.infer_binary)
_define_ops("clip", Tag.POINTWISE, shapes.infer_clip)
_define_ops("ones_like", Tag.POINTWISE, lambda x, dtype=None: x.shape)
_define_ops("full_like", Tag.POINTWISE, lambda x, fill_value, dtype=None: x.shape)
_define_ops("check", Tag.POINTWISE | Tag.PRIMITIVE | Tag.SIDE_EFFECT, lambda x, bounds: x.shape)

# Views
_define_ops("reshape", Tag.VIEW, shapes.infer_reshape)
_define_ops("permute_dims", Tag.VIEW, lambda x, axes: tuple(x.shape[axis] for axis in axes))
_define_ops("broadcast_to", Tag.VIEW, lambda x, shape: shapes.broadcast_shapes(x.shape, shape))
_define_ops("get_slice", Tag.VIEW | Tag.PRIMITIVE, shapes.infer_get_slice)
_define_ops("flip", Tag.VIEW | Tag.ALONG_AXIS, lambda x, axis=None: x.shape)
_define_ops("windows", Tag.OVERLAPPING_VIEW | Tag.PRIMITIVE, shapes.infer_windows)
_define_ops("expand_dims", Tag.MAY_ALIAS, shapes.infer_expand_dims, _decompose_expand_dims)
_define_ops(
    "squeeze",
    Tag.MAY_ALIAS,
    shapes.infer_reduction,
    lambda xp, x, axis: xp.reshape(x, shapes.infer_reduction(x, axis)),
)
_define_ops(
    "matrix_transpose",
    Tag.MAY_ALIAS,
    lambda x: (*x.shape[:-2], x.shape[-1], x.shape[-2]),
    lambda xp, x: x.mT,
)

# Data movement
_define_ops("set_slice", Tag.PRIMITIVE, shapes.infer_set_slice)
_define_ops("concat", Tag.ALONG_AXIS, shapes.infer_concat)
_define_ops("stack", Tag.NONE, shapes.infer_stack, _decompose_stack)
_define_ops("take", Tag.NONE, shapes.infer_take)
_define_ops("take_along_axis", Tag.ALONG_AXIS, shapes.infer_take_along_axis)
_define_ops("scatter", Tag.PRIMITIVE, shapes.infer_scatter)
_define_ops("overlap_add", Tag.PRIMITIVE, shapes.infer_overlap_add)
_define_ops("tril triu", Tag.NONE, lambda x, k=0: x.shape)

# Reductions, scans and sorting
_define_ops("max min sum prod any all argmax argmin", _REDUCTION, shapes.infer_reduction)
_define_ops("cumulative_sum cumulative_prod", Tag.ALONG_AXIS, lambda x, axis=None: x.shape)
_define_ops("sort argsort", Tag.ALONG_AXIS, lambda x, axis=-1, stable=True: x.shape)
_define_ops("searchsorted", Tag.NONE, lambda sequence, values, side="left": values.shape)
_define_ops("nonzero repeat unique_all unique_counts", Tag.DYNAMIC_SHAPE, None)
_define_ops("unique_inverse unique_values", Tag.DYNAMIC_SHAPE, None)

# Matmuls and calls
_define_ops("matmul", Tag.NONE, shapes.infer_matmul)
_define_ops("sparse_product", Tag.PRIMITIVE, shapes.infer_sparse_product)
_define_ops("extern", Tag.NONE, lambda op, *operands: list(op.result_shapes))
_define_ops("matrix_exp", Tag.PRIMITIVE, lambda x: x.shape)
_define_ops("call_solver", Tag.NONE, shapes.infer_solver)
_define_ops(
    "exchange", Tag.PRIMITIVE | Tag.SIDE_EFFECT | Tag.COLLECTIVE, lambda x, collective: x.shape
)

LEAF_OPS = select_ops(Tag.LEAF)
VIEW_OPS = select_ops(Tag.VIEW)
SIDE_EFFECT_OPS = select_ops(Tag.SIDE_EFFECT)
COLLECTIVE_OPS = select_ops(Tag.COLLECTIVE)
