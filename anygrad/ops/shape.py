"""View ops, concatenation and splitting."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygrad.backend import Array, Namespace, Shape
from anygrad.backend.namespace import SliceKey
from anygrad.core import views
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op, VjpRule, apply_view_op
from anygrad.core.sparse import concat_sparse_rows
from anygrad.core.tensor import Size, Tensor, normalize_dim
from anygrad.core.views import Expand, Permute, Reshape, Slice
from anygrad.ops.convert import Operand, clone, convert_operand, promote_operands
from anygrad.ops.creation import Sizes, parse_sizes

__all__ = [
    "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t",
    "movedim", "broadcast_to", "broadcast_shapes", "broadcast_tensors", "narrow", "select", "split",
    "chunk", "unbind", "cat", "concat", "stack", "flip", "tile", "numel", "concatenate", "swapaxes",
    "swapdims", "moveaxis",
]  # fmt: skip


def numel(input: Operand) -> int:
    """Return the number of elements.

    Args:
        input: The input tensor.

    Returns:
        The product of the sizes of `input`.
    """
    return convert_operand(input).numel()


def view(input: Tensor, *shape: Sizes) -> Tensor:
    """Return a view of `input` with another shape.

    Args:
        input: The input tensor.
        *shape: The new shape, as separate integers or one sequence; one size may be -1.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If the element counts differ, or the result would require a copy.
    """
    target = _infer_shape(input._shape, parse_sizes(shape))
    if not can_view(input, target):
        raise ShapeError(
            f"cannot view shape {input._shape} as {target}, because the tensor is not contiguous; "
            "use .reshape(...)"
        )
    return apply_view_op(input, Reshape(target))


def reshape(input: Operand, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    """Return the elements of `input` in another shape.

    Args:
        input: The input tensor.
        *sizes: The new shape, as separate integers or one sequence; one size may be -1.
        shape: The new shape, as an alternative to `sizes`.

    Returns:
        A view if the strides allow one, as in PyTorch, and otherwise a copy.

    Raises:
        ShapeError: If the element counts differ.
    """
    x = convert_operand(input)
    target = _infer_shape(x._shape, parse_sizes(sizes if shape is None else (shape,)))
    return apply_view_op(x if can_view(x, target) else clone(x), Reshape(target))


def _infer_shape(input_shape: Shape, shape: Shape) -> Shape:
    """Return `shape` with its -1 inferred from the element count of `input_shape`."""
    numel, known_numel = math.prod(input_shape), math.prod(n for n in shape if n != -1)
    resolved = shape
    if shape.count(-1) == 1 and known_numel > 0:
        resolved = tuple(numel // known_numel if n == -1 else n for n in shape)
    if math.prod(resolved) != numel or min(resolved, default=0) < 0:
        raise ShapeError(
            f"cannot reshape shape {input_shape} to {shape}; the element counts must be equal, "
            "with at most one size of -1 and no other negative size"
        )
    return resolved


def can_view(x: Tensor, shape: Shape) -> bool:
    """Return whether `x` can be reshaped to `shape` without a copy."""
    if all(type(view_op) is Reshape for view_op in x._view_ops):
        return True
    try:
        views.make_meta_array(x._storage.array.shape, x._view_ops).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def make_read_only_view(copy: Tensor) -> Tensor:
    """Make `copy` read-only, for an op that returns a view in PyTorch.

    A write could not propagate to the base tensor, so it raises instead.
    """
    return apply_view_op(copy, Expand(copy._shape))


def contiguous(input: Tensor, memory_format: Any = None) -> Tensor:
    """Return `input` in row-major memory layout.

    Args:
        input: The input tensor.
        memory_format: Ignored; accepted for PyTorch compatibility.

    Returns:
        `input` itself if it is contiguous, and otherwise a copy.
    """
    return input if input.is_contiguous() else clone(input)


def flatten(input: Operand, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`, inclusive.

    Args:
        input: The input tensor.
        start_dim: The first dimension to merge.
        end_dim: The last dimension to merge.

    Returns:
        A view if possible, and otherwise a copy.

    Raises:
        ShapeError: If `start_dim` is after `end_dim`.
    """
    x = convert_operand(input)
    start, stop = normalize_dim(start_dim, x.ndim), normalize_dim(end_dim, x.ndim) + 1
    if start >= stop:
        raise ShapeError(
            f"flatten requires start_dim <= end_dim, got start_dim={start_dim} and "
            f"end_dim={end_dim}"
        )
    return reshape(x, *x._shape[:start], math.prod(x._shape[start:stop]), *x._shape[stop:])


def unflatten(input: Operand, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several.

    Args:
        input: The input tensor.
        dim: The dimension to split.
        sizes: The new sizes; one may be -1.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If the product of `sizes` is not the size of `dim`.
    """
    x = convert_operand(input)
    axis = _normalize_nonscalar_dim(x, dim)
    new_sizes = _infer_shape(x._shape[axis : axis + 1], parse_sizes((sizes,)))
    return reshape(x, (*x._shape[:axis], *new_sizes, *x._shape[axis + 1 :]))


def squeeze(input: Operand, dim: Sizes | None = None) -> Tensor:
    """Remove dimensions of size 1.

    Args:
        input: The input tensor.
        dim: The dimension or dimensions to remove if their size is 1; None selects all.

    Returns:
        A view of `input`.
    """
    x = convert_operand(input)
    axes = range(x.ndim) if dim is None else normalize_dims(dim, x.ndim)
    return apply_view_op(
        x, Reshape(tuple(n for i, n in enumerate(x._shape) if n != 1 or i not in axes))
    )


def unsqueeze(input: Operand, dim: int) -> Tensor:
    """Insert a dimension of size 1.

    Args:
        input: The input tensor.
        dim: The index of the new dimension in the result.

    Returns:
        A view of `input`.
    """
    x = convert_operand(input)
    axis = normalize_dim(dim, x.ndim + 1)
    return apply_view_op(x, Reshape((*x._shape[:axis], 1, *x._shape[axis:])))


def normalize_dims(dims: Sizes, ndim: int) -> Shape:
    """Return `dims` as a tuple of unique, non-negative axes."""
    axes = tuple(normalize_dim(dim, ndim) for dim in parse_sizes((dims,)))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"dimensions must be unique, but one appears twice in {dims}")
    return axes if ndim else ()


def permute(input: Operand, *positional_dims: Sizes, dims: Sizes | None = None) -> Tensor:
    """Reorder the dimensions.

    Args:
        input: The input tensor.
        *positional_dims: A permutation of the dimensions, as separate integers or one sequence.
        dims: The permutation, as a keyword argument.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If the dimensions are not a permutation.
    """
    x = convert_operand(input)
    axes = normalize_dims(parse_sizes(positional_dims) if dims is None else dims, x.ndim)
    if len(axes) != x.ndim:
        raise ShapeError(f"permute requires a permutation of {x.ndim} dimensions, got dims={axes}")
    return apply_view_op(x, Permute(tuple(x._shape[axis] for axis in axes), axes))


def transpose(input: Operand, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions.

    Args:
        input: The input tensor.
        dim0: The first dimension.
        dim1: The second dimension.

    Returns:
        A view of `input`.
    """
    x = convert_operand(input)
    a, b = normalize_dim(dim0, x.ndim), normalize_dim(dim1, x.ndim)
    return permute(x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


def t(input: Operand) -> Tensor:
    """Transpose a matrix. A 0-d or 1-d tensor keeps its shape.

    Args:
        input: The input tensor.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If `input` has more than 2 dimensions.
    """
    x = convert_operand(input)
    if x.ndim > 2:
        raise ShapeError(
            f"t() requires at most 2 dimensions, got shape {x._shape}; use .transpose(dim0, dim1)"
        )
    return transpose(x, 0, -1)


def movedim(input: Operand, source: Sizes, destination: Sizes) -> Tensor:
    """Move dimensions to new indices, keeping the order of the others.

    Args:
        input: The input tensor.
        source: The dimension or dimensions to move.
        destination: The index of each in the result.

    Returns:
        A view of `input`.
    """
    x = convert_operand(input)
    source_by_destination = dict(
        zip(normalize_dims(destination, x.ndim), normalize_dims(source, x.ndim), strict=True)
    )
    other_axes = (axis for axis in range(x.ndim) if axis not in source_by_destination.values())
    return permute(
        x,
        [
            source_by_destination[axis] if axis in source_by_destination else next(other_axes)
            for axis in range(x.ndim)
        ],
    )


def broadcast_shapes(*shapes: Sizes) -> Size:
    """Return the shape that `shapes` broadcast to.

    Args:
        *shapes: The input shapes.

    Returns:
        The broadcast shape.

    Raises:
        ShapeError: If the shapes are not broadcastable.
    """
    try:
        return Size(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ShapeError(
            f"cannot broadcast shapes {' and '.join(str(parse_sizes((s,))) for s in shapes)}"
        ) from None


def expand(input: Operand, *sizes: Sizes) -> Tensor:
    """Broadcast `input` to a larger shape without a copy.

    Args:
        input: The input tensor.
        *sizes: The new shape, as separate integers or one sequence; -1 keeps a size.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If `input` does not broadcast to the shape.
    """
    x, requested = convert_operand(input), parse_sizes(sizes)
    padded = (-1,) * (len(requested) - x.ndim) + x._shape
    shape = tuple(
        old_size if new_size == -1 else new_size
        for old_size, new_size in zip(padded, requested, strict=False)
    )
    is_valid = len(requested) >= x.ndim and min(shape, default=0) >= 0
    if not is_valid or any(
        old_size not in (-1, 1, new_size) for old_size, new_size in zip(padded, shape, strict=True)
    ):
        raise ShapeError(
            f"cannot expand a tensor of shape {x._shape} to {requested}; only dimensions of size 1 "
            "and new leading dimensions can be expanded"
        )
    return apply_view_op(x, Reshape(shape) if math.prod(shape) == x.numel() > 0 else Expand(shape))


def broadcast_to(input: Operand, size: Sizes) -> Tensor:
    """Broadcast `input` to `size` without a copy.

    Args:
        input: The input tensor.
        size: The new shape.

    Returns:
        A view of `input`.

    Raises:
        ShapeError: If `input` does not broadcast to `size`.
    """
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Broadcast tensors to a common shape.

    Args:
        *tensors: The input tensors.

    Returns:
        One view for each input.

    Raises:
        ShapeError: If the shapes are not broadcastable.
    """
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(expand(x, shape) for x in tensors)


def repeat(input: Operand, *repeats: Sizes) -> Tensor:
    """Tile `input` along each dimension.

    Args:
        input: The input tensor.
        *repeats: The count for each dimension; extra counts add leading dimensions.

    Returns:
        The tiled copy.

    Raises:
        ShapeError: If a count is negative, or there are fewer counts than dimensions.
    """
    x, counts = convert_operand(input), parse_sizes(repeats)
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise ShapeError(
            f"repeat requires a count >= 0 for each dimension of shape {x._shape}, got "
            f"repeats={counts}"
        )
    shape = (1,) * (len(counts) - x.ndim) + x._shape
    interleaved = reshape(x, [n for size in shape for n in (1, size)])
    expanded = expand(interleaved, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return reshape(clone(expanded), list(map(operator.mul, counts, shape)))


def tile(input: Operand, *dims: Sizes) -> Tensor:
    """Tile `input` along each dimension.

    Args:
        input: The input tensor.
        *dims: The count for each trailing dimension; missing leading counts are 1.

    Returns:
        The tiled copy.

    Raises:
        ShapeError: If a count is negative.
    """
    x, counts = convert_operand(input), parse_sizes(dims)
    return repeat(x, (1,) * (x.ndim - len(counts)) + counts)


def slice_tensor(x: Tensor, key: Sequence[int | slice]) -> Tensor:
    """Return the view `x[key]`, where `key` has integers and slices for the leading dimensions."""
    items: list[int | slice] = []
    shape = []
    for axis, (item, size) in enumerate(
        itertools.zip_longest(key, x._shape, fillvalue=slice(None))
    ):
        assert isinstance(size, int)
        if isinstance(item, slice):
            start, stop, step = item.indices(size)
            if step < 0:
                raise ValueError(f"a slice step must be positive, got {step}; use .flip(dims)")
            shape.append(len(range(start, stop, step)))
            items.append(slice(start, stop, step) if shape[-1] else slice(0, 0, 1))
        elif -size <= item < size:
            items.append(item % size)
        else:
            raise IndexError(f"index {item} is out of range for dimension {axis} of size {size}")
    return apply_view_op(x, Slice(tuple(shape), tuple(items)))


def _make_axis_key(axis: int, item: int | slice) -> SliceKey:
    return (slice(None),) * axis + (item,)


def _normalize_nonscalar_dim(x: Tensor, dim: int) -> int:
    if not x.ndim:
        raise ShapeError(
            f"dim={dim} is invalid for a 0-d tensor; the op requires at least 1 dimension"
        )
    return normalize_dim(dim, x.ndim)


def select(input: Operand, dim: int, index: int) -> Tensor:
    """Select the slice at `index` along `dim`, removing that dimension.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        index: The index; a negative value counts from the end.

    Returns:
        A view of `input`.

    Raises:
        IndexError: If `index` is out of range.
    """
    x = convert_operand(input)
    return slice_tensor(x, _make_axis_key(_normalize_nonscalar_dim(x, dim), operator.index(index)))


def narrow(input: Operand, dim: int, start: int, length: int) -> Tensor:
    """Select `length` consecutive slices from `start` along `dim`.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.
        start: The first index; a negative value counts from the end.
        length: The size of the result along `dim`.

    Returns:
        A view of `input`.

    Raises:
        IndexError: If the range exceeds the dimension.
    """
    x = convert_operand(input)
    axis = _normalize_nonscalar_dim(x, dim)
    first = start + x._shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= x._shape[axis]:
        raise IndexError(
            f"narrow: start={start} and length={length} are out of range for dimension {dim} of "
            f"shape {x._shape}"
        )
    return slice_tensor(x, _make_axis_key(axis, slice(first, first + length)))


def split(tensor: Operand, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Split `tensor` along `dim` into sections of given sizes.

    Args:
        tensor: The tensor to split.
        split_size_or_sections: One size for all sections (the last may be smaller), or a list of
            sizes.
        dim: The dimension to operate along.

    Returns:
        A tuple of views.

    Raises:
        ValueError: If the size is not positive.
        ShapeError: If the sizes do not sum to the size of `dim`.
    """
    x, sections = convert_operand(tensor), split_size_or_sections
    size = x._shape[_normalize_nonscalar_dim(x, dim)]
    if not isinstance(sections, Sequence):
        if sections <= 0 < size:
            raise ValueError(f"split requires a positive split size, got {sections}")
        sections = [min(sections, size - start) for start in range(0, size, sections or 1)] or [0]
    if sum(sections) != size:
        raise ShapeError(
            f"split sizes {list(sections)} must sum to {size}, the size of dimension {dim} of "
            f"shape {x._shape}"
        )
    starts = itertools.accumulate(sections, initial=0)
    return tuple(
        narrow(x, dim, start, length) for start, length in zip(starts, sections, strict=False)
    )


def chunk(input: Operand, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Split `input` along `dim` into equal chunks; the last may be smaller.

    Args:
        input: The input tensor.
        chunks: The maximum number of chunks.
        dim: The dimension to operate along.

    Returns:
        A tuple of views.

    Raises:
        ValueError: If `chunks` is not positive.
    """
    if chunks <= 0:
        raise ValueError(f"chunk requires chunks > 0, got {chunks}")
    x = convert_operand(input)
    size = x._shape[_normalize_nonscalar_dim(x, dim)]
    if not size:
        return split(x, [0] * chunks, dim)
    return split(x, (size + chunks - 1) // chunks, dim)


def unbind(input: Operand, dim: int = 0) -> tuple[Tensor, ...]:
    """Split `input` into its slices along `dim`, removing that dimension.

    Args:
        input: The input tensor.
        dim: The dimension to operate along.

    Returns:
        A tuple of views.
    """
    x = convert_operand(input)
    return tuple(select(x, dim, i) for i in range(x._shape[_normalize_nonscalar_dim(x, dim)]))


_cat = Op("cat", lambda xp, *inputs, axis: xp.concat(inputs, axis=axis))


def _make_cat_vjp_rule(start: int) -> VjpRule:
    def slice_grad(xp: Namespace, grad: Array, shape: Shape, axis: int) -> Array:
        starts = [start if i == axis else 0 for i in range(len(shape))]
        return xp.get_slice(
            grad, tuple(slice(a, a + n, 1) for a, n in zip(starts, shape, strict=True))
        )

    return VjpRule(slice_grad)


def cat(tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Concatenate tensors along an existing dimension.

    Args:
        tensors: The input tensors.
        dim: The dimension to operate along.
        axis: NumPy's name for `dim`.

    Returns:
        A new tensor with the promoted dtype.

    Raises:
        ValueError: If `tensors` is empty.
        ShapeError: If the shapes differ outside `dim`.
    """
    if not len(tensors):
        raise ValueError("cat requires at least one tensor, got an empty sequence")
    inputs = promote_operands("cat", *tensors)
    # As in PyTorch, a tensor of shape (0,) is compatible with any shape.
    inputs = [x for x in inputs if x._shape != (0,)] or inputs
    cat_axis = _normalize_nonscalar_dim(inputs[0], dim if axis is None else axis)
    if cat_axis == 0 and _are_sparse(inputs, ndim=2):
        return concat_sparse_rows(inputs)
    result = _cat(*inputs, axis=cat_axis)
    if context.grad_enabled:
        starts = itertools.accumulate((x._shape[cat_axis] for x in inputs), initial=0)
        _cat.record_node(
            result,
            tuple(inputs),
            {"axis": cat_axis},
            [_make_cat_vjp_rule(start) for start in starts],
        )
    return result


concat, concatenate = cat, cat
swapaxes, swapdims, moveaxis = transpose, transpose, movedim


def stack(tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Stack tensors of equal shape along a new dimension.

    Args:
        tensors: The input tensors.
        dim: The index of the new dimension in the result.
        axis: NumPy's name for `dim`.

    Returns:
        A new tensor with the promoted dtype.

    Raises:
        ValueError: If `tensors` is empty.
        ShapeError: If the shapes differ.
    """
    if not len(tensors):
        raise ValueError("stack requires at least one tensor, got an empty sequence")
    inputs, dim = promote_operands("stack", *tensors), dim if axis is None else axis
    for tensor in inputs:
        if tensor._shape != inputs[0]._shape:
            raise ShapeError(
                f"stack requires equal shapes, got {inputs[0]._shape} and {tensor._shape}"
            )
    if dim == 0 and _are_sparse(inputs, ndim=1):
        return concat_sparse_rows(inputs)
    return cat([unsqueeze(tensor, dim) for tensor in inputs], dim)


def _are_sparse(inputs: list[Tensor], ndim: int) -> bool:
    return all(tensor.is_sparse and tensor.ndim == ndim for tensor in inputs)


_flip = Op(
    "flip",
    lambda xp, x, *, axis: xp.copy(xp.flip(x, axis=axis)),
    lambda xp, grad, axis: xp.flip(grad, axis=axis),
)


def flip(input: Operand, *positional_dims: Sizes, dims: Sizes | None = None) -> Tensor:
    """Reverse the order of the elements along the given dimensions.

    Args:
        input: The input tensor.
        *positional_dims: The dimensions, as separate integers or one sequence.
        dims: The dimensions, as a keyword argument.

    Returns:
        A copy with the shape of `input`.
    """
    x = convert_operand(input)
    axes = normalize_dims(parse_sizes(positional_dims) if dims is None else dims, x.ndim)
    return _flip(x, axis=axes) if axes else clone(x)
