"""View ops, which derive a view from a storage.

The array API leaves aliasing undefined, so each view op defines how to read the view, how to write
it back into its base, and its VJP. All three methods work on any namespace.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.namespace import SliceKey


@dataclass(slots=True, eq=False)
class Reshape:
    shape: Shape

    def apply_view(self, xp: Namespace, base: Array) -> Array:
        return xp.reshape(base, self.shape)

    def update_base(self, xp: Namespace, base: Array, value: Array) -> Array:
        return xp.reshape(value, base.shape)

    def compute_base_grad(self, xp: Namespace, grad: Array, base_shape: Shape) -> Array:
        return xp.reshape(grad, base_shape)


@dataclass(slots=True, eq=False)
class Permute:
    shape: Shape
    axes: Shape

    def apply_view(self, xp: Namespace, base: Array) -> Array:
        return xp.permute_dims(base, self.axes)

    def update_base(self, xp: Namespace, base: Array, value: Array) -> Array:
        return xp.permute_dims(value, invert_permutation(self.axes))

    def compute_base_grad(self, xp: Namespace, grad: Array, base_shape: Shape) -> Array:
        return xp.permute_dims(grad, invert_permutation(self.axes))


@dataclass(slots=True, eq=False)
class Slice:
    shape: Shape
    key: SliceKey

    def apply_view(self, xp: Namespace, base: Array) -> Array:
        return xp.get_slice(base, self.key)

    def update_base(self, xp: Namespace, base: Array, value: Array) -> Array:
        return xp.set_slice(base, value, self.key)

    def compute_base_grad(self, xp: Namespace, grad: Array, base_shape: Shape) -> Array:
        return xp.set_slice(xp.zeros(base_shape, dtype=grad.dtype), grad, self.key)


@dataclass(slots=True, eq=False)
class Expand:
    shape: Shape

    def apply_view(self, xp: Namespace, base: Array) -> Array:
        return xp.broadcast_to(base, self.shape)

    def update_base(self, xp: Namespace, base: Array, value: Array) -> Array:
        raise RuntimeError(
            "cannot write to a tensor from expand, unfold or diagonal; call .clone() first"
        )

    def compute_base_grad(self, xp: Namespace, grad: Array, base_shape: Shape) -> Array:
        return grad  # The engine undoes broadcasting.


ViewOp: TypeAlias = Reshape | Permute | Slice | Expand
ViewOps: TypeAlias = tuple[ViewOp, ...]


def invert_permutation(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def apply_view_ops(xp: Namespace, base: Array, view_ops: ViewOps) -> Array:
    for view_op in view_ops:
        base = view_op.apply_view(xp, base)
    return base


def scatter_into_base(xp: Namespace, base: Array, view_ops: ViewOps, value: Array) -> Array:
    """Return the value of `base` after `value` is written to the view `view_ops`."""
    bases = [base]
    for view_op in view_ops[:-1]:
        bases.append(view_op.apply_view(xp, bases[-1]))
    for view_op, view_base in zip(reversed(view_ops), reversed(bases), strict=False):
        value = view_op.update_base(xp, view_base, value)
    return value


def make_meta_array(base_shape: Shape, view_ops: ViewOps) -> Any:
    """Return an array with the strides that PyTorch gives this view. Never read its data."""
    strides = np.cumprod((1, *base_shape[:0:-1]))[::-1] if base_shape else ()
    base = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), base_shape, strides)
    return apply_view_ops(META_NAMESPACE, base, view_ops)


META_NAMESPACE = Namespace(np)
