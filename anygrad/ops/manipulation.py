"""Concatenation, splitting, repetition and rotation, composed from the ops in `shape`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor, normalize_dim
from anygrad.ops.convert import Operand, clone, convert_operand, convert_operands, is_number
from anygrad.ops.creation import Sizes, arange, parse_sizes
from anygrad.ops.indexing import (
    check_condition,
    normalize_indices,
    take as take_slices,
    unravel_flat_index,
)
from anygrad.ops.shape import broadcast_tensors, cat, expand, normalize_dims, stack, unsqueeze
from anygrad.ops.sorting import searchsorted

__all__ = [
    "repeat_interleave", "ravel", "take", "roll", "fliplr", "flipud", "rot90", "atleast_1d",
    "atleast_2d", "atleast_3d", "hstack", "vstack", "dstack", "column_stack", "row_stack",
    "tensor_split", "hsplit", "vsplit", "dsplit", "meshgrid", "cartesian_prod", "combinations",
    "unravel_index",
]  # fmt: skip


def repeat_interleave(
    input: Operand,
    repeats: Operand = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each element of `input` consecutively.

    Args:
        input: The input tensor.
        repeats: One count for all elements, or a tensor of counts. If None, `input` holds the
            counts and their indices are repeated.
        dim: The dimension to repeat along; None flattens `input` first.
        output_size: The sum of the counts. A tensor of counts can be compiled only with it.

    Returns:
        The repeated elements.

    Raises:
        ValueError: If a count is negative.
        ShapeError: If `repeats` has the wrong shape or dtype, or its sum is not `output_size`.
    """
    x = convert_operand(input)
    if repeats is None:
        x, repeats = arange(x.numel(), dtype=x.dtype, device=x.backend), x
    x = x.flatten() if dim is None or not x.ndim else x
    axis = normalize_dim(dim or 0, x.ndim)
    negative_count_error = ValueError(
        "repeat_interleave requires repeats >= 0, got a negative count"
    )
    output_size_error = ShapeError(
        f"repeat_interleave: the sum of repeats must equal output_size={output_size}"
    )
    if is_number(repeats):
        if (count := operator.index(repeats)) < 0:
            raise negative_count_error
        if output_size not in (None, count * x._shape[axis]):
            raise output_size_error
        expanded = expand(
            unsqueeze(x, axis + 1), *x._shape[: axis + 1], count, *x._shape[axis + 1 :]
        )
        return clone(expanded).flatten(axis, axis + 1)
    counts = convert_operand(repeats, x)
    if counts.is_floating_point() or counts._shape not in ((), (1,), (x._shape[axis],)):
        raise ShapeError(
            f"repeat_interleave requires repeats with 1 or {x._shape[axis]} integers, got "
            f"{counts.dtype} of shape {counts._shape}"
        )
    counts = expand(counts, x._shape[axis])
    check_condition(counts >= 0, negative_count_error)
    if output_size is None:
        output_size = int(counts.sum())
    check_condition(counts.sum() == output_size, output_size_error)
    index = searchsorted(counts.cumsum(0), arange(output_size, device=x.backend), right=True)
    return take_slices(x, index.clamp_max(x._shape[axis] - 1), axis=axis)


def ravel(input: Operand) -> Tensor:
    """Flatten `input` to a contiguous 1-d tensor.

    Args:
        input: The input tensor.

    Returns:
        A view if `input` is contiguous, and otherwise a copy.
    """
    return convert_operand(input).contiguous().flatten()


def take(input: Operand, index: Operand) -> Tensor:
    """Select elements of the flattened `input`.

    Args:
        input: The input tensor.
        index: The flat indices; negative values count from the end.

    Returns:
        A tensor with the shape of `index`.

    Raises:
        IndexError: If an index is out of range.
    """
    x = convert_operand(input)
    index_tensor = convert_operand(index, x)
    flat_index = normalize_indices(index_tensor.flatten(), 0, x.numel(), allow_negative=True)
    return take_slices(x.flatten(), flat_index, axis=0).reshape(index_tensor._shape)


def roll(input: Operand, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """Shift the elements cyclically.

    Args:
        input: The input tensor.
        shifts: The offset along each of `dims`.
        dims: The dimension or dimensions to shift; None shifts the flattened tensor.

    Returns:
        A copy with the shape of `input`.

    Raises:
        ShapeError: If `shifts` and `dims` differ in length.
    """
    x, offsets = convert_operand(input), parse_sizes((shifts,))
    if dims is None or dims == ():
        return roll(x.flatten(), shifts, 0).reshape(x._shape)
    if len(offsets) != len(axes := parse_sizes((dims,))):
        raise ShapeError(
            f"roll requires one shift for each dimension, got shifts={shifts} and dims={dims}"
        )
    for offset, axis in zip(offsets, axes, strict=True):
        wrapped_count = offset % (x.size(axis) or 1)
        x = cat(x.split([x.size(axis) - wrapped_count, wrapped_count], axis)[::-1], axis)
    return x


def fliplr(input: Operand) -> Tensor:
    """Reverse the order of the columns (dimension 1).

    Args:
        input: The input tensor.

    Returns:
        A copy with the shape of `input`.
    """
    return convert_operand(input).flip(1)


def flipud(input: Operand) -> Tensor:
    """Reverse the order of the rows (dimension 0).

    Args:
        input: The input tensor.

    Returns:
        A copy with the shape of `input`.
    """
    return convert_operand(input).flip(0)


def rot90(input: Operand, k: int = 1, dims: Sizes = (0, 1)) -> Tensor:
    """Rotate by `k` times 90 degrees, from the first of `dims` toward the second.

    Args:
        input: The input tensor.
        k: The number of rotations.
        dims: The two dimensions of the rotation plane.

    Returns:
        The rotated copy.

    Raises:
        ShapeError: If `dims` does not specify two dimensions.
    """
    x = convert_operand(input)
    if len(axes := normalize_dims(dims, x.ndim)) != 2:
        raise ShapeError(
            f"rot90 requires dims to specify two dimensions of shape {x._shape}, got dims={dims}"
        )
    flipped = x.flip([(), axes[1:], axes, axes[:1]][k % 4])
    return flipped.transpose(*axes) if k % 2 else flipped


def _unsqueeze_to_rank(x: Tensor, rank: int) -> Tensor:
    while x.ndim < rank:
        x = unsqueeze(x, 2 if x.ndim == 2 else 0)
    return x


_ATLEAST_DOCSTRING = """Insert dimensions of size 1 until each tensor is at least {rank}-d.

Args:
    *tensors: The tensors, as separate arguments or one sequence.

Returns:
    A tensor for a single tensor argument, and otherwise a tuple of tensors.
"""


def _make_atleast_function(rank: int) -> Callable[..., Any]:
    def unsqueeze_tensors(*tensors: Any) -> Any:
        if len(tensors) == 1 and not isinstance(tensors[0], list | tuple):
            return _unsqueeze_to_rank(convert_operand(tensors[0]), rank)
        return tuple(map(unsqueeze_tensors, tensors[0] if len(tensors) == 1 else tensors))

    unsqueeze_tensors.__name__ = f"atleast_{rank}d"
    unsqueeze_tensors.__doc__ = _ATLEAST_DOCSTRING.format(rank=rank)
    return unsqueeze_tensors


atleast_1d, atleast_2d, atleast_3d = map(_make_atleast_function, (1, 2, 3))


def hstack(tensors: Sequence[Operand]) -> Tensor:
    """Concatenate along dimension 1, or along dimension 0 for 1-d tensors.

    Args:
        tensors: The input tensors.

    Returns:
        The concatenated tensor.
    """
    inputs = atleast_1d(list(tensors))
    return cat(inputs, 1 if inputs and inputs[0].ndim > 1 else 0)


def vstack(tensors: Sequence[Operand]) -> Tensor:
    """Concatenate along dimension 0, with 1-d tensors as rows.

    Args:
        tensors: The input tensors.

    Returns:
        The concatenated tensor.
    """
    return cat(atleast_2d(list(tensors)))


def dstack(tensors: Sequence[Operand]) -> Tensor:
    """Concatenate along dimension 2, after `atleast_3d`.

    Args:
        tensors: The input tensors.

    Returns:
        The concatenated tensor.
    """
    return cat(atleast_3d(list(tensors)), 2)


def column_stack(tensors: Sequence[Operand]) -> Tensor:
    """Concatenate along dimension 1, with 0-d and 1-d tensors as columns.

    Args:
        tensors: The input tensors.

    Returns:
        The concatenated tensor.
    """
    return cat(
        [x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in convert_operands(*tensors)], 1
    )


row_stack = vstack


def tensor_split(input: Operand, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Split at given indices, or into sections whose sizes differ by at most one.

    Args:
        input: The input tensor.
        indices_or_sections: The number of sections, or the indices at which to split.
        dim: The dimension to operate along.

    Returns:
        One view for each section.

    Raises:
        ValueError: If the number of sections is not positive.
    """
    x, sections = convert_operand(input), indices_or_sections
    sections = sections.tolist() if isinstance(sections, Tensor) else sections
    if not isinstance(sections, Sequence):
        if sections < 1:
            raise ValueError(
                "tensor_split requires a positive section count, got "
                f"indices_or_sections={sections}"
            )
        size, remainder = divmod(x.size(dim), sections)
        return x.split([size + 1 if i < remainder else size for i in range(sections)], dim)
    leading_key = (slice(None),) * normalize_dim(dim, x.ndim)
    return tuple(
        x[(*leading_key, slice(*bounds))] for bounds in itertools.pairwise([0, *sections, None])
    )


def _split_evenly(x: Tensor, sections: Sizes, dim: int) -> tuple[Tensor, ...]:
    if isinstance(sections, int) and sections > 0 and x.size(dim) % sections:
        raise ShapeError(
            f"dimension {dim} of shape {x._shape} is not divisible by "
            f"indices_or_sections={sections}; use tensor_split for unequal sections"
        )
    return tensor_split(x, sections, dim)


def hsplit(input: Operand, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Split along dimension 1, or along dimension 0 for a 1-d tensor.

    Args:
        input: The input tensor.
        indices_or_sections: The number of sections, or the indices at which to split.

    Returns:
        One view for each section.

    Raises:
        ShapeError: If the size is not divisible by the number of sections.
    """
    x = convert_operand(input)
    return _split_evenly(x, indices_or_sections, 1 if x.ndim > 1 else 0)


def vsplit(input: Operand, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Split along dimension 0.

    Args:
        input: The input tensor.
        indices_or_sections: The number of sections, or the indices at which to split.

    Returns:
        One view for each section.

    Raises:
        ShapeError: If the size is not divisible by the number of sections.
    """
    return _split_evenly(convert_operand(input), indices_or_sections, 0)


def dsplit(input: Operand, indices_or_sections: Sizes) -> tuple[Tensor, ...]:
    """Split along dimension 2.

    Args:
        input: The input tensor.
        indices_or_sections: The number of sections, or the indices at which to split.

    Returns:
        One view for each section.

    Raises:
        ShapeError: If the size is not divisible by the number of sections.
    """
    return _split_evenly(convert_operand(input), indices_or_sections, 2)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Create coordinate grids from 1-d tensors.

    Args:
        *tensors: The coordinates along each dimension, as separate arguments or one sequence.
        indexing: `"ij"` or None for matrix order, or `"xy"` to swap the first two dimensions.

    Returns:
        One grid for each input.

    Raises:
        ShapeError: If a tensor has more than 1 dimension.
        ValueError: If `indexing` is unknown.
    """
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"indexing must be 'ij' or 'xy', got {indexing!r}")
    is_sequence = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    vectors = convert_operands(*(tensors[0] if is_sequence else tensors))
    if any(x.ndim > 1 for x in vectors):
        raise ShapeError(
            f"meshgrid requires 0-d or 1-d tensors, got shapes {[x._shape for x in vectors]}"
        )
    grids = broadcast_tensors(
        *(x.reshape(x.numel(), *[1] * (len(vectors) - i - 1)) for i, x in enumerate(vectors))
    )
    swaps_axes = indexing == "xy" and len(grids) > 1
    return tuple(grid.transpose(0, 1) for grid in grids) if swaps_axes else grids


def cartesian_prod(*tensors: Operand) -> Tensor:
    """Return the Cartesian product of 1-d tensors.

    Args:
        *tensors: The input tensors.

    Returns:
        One row for each combination; a 1-d tensor for a single input.
    """
    return stack([grid.flatten() for grid in meshgrid(tensors)], 1).squeeze(1)


def combinations(input: Operand, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Return the combinations of `r` elements of a 1-d tensor.

    Args:
        input: The input tensor.
        r: The number of elements in each combination.
        with_replacement: Whether an element may occur more than once in a combination.

    Returns:
        One row for each combination.

    Raises:
        ShapeError: If `input` is not 1-d.
    """
    x = convert_operand(input)
    if x.ndim != 1:
        raise ShapeError(f"combinations requires a 1-d input, got shape {x._shape}")
    iter_combinations = (
        itertools.combinations_with_replacement if with_replacement else itertools.combinations
    )
    index = x.new_tensor(list(iter_combinations(range(len(x)), r)), dtype=int)
    return x[index.reshape(-1, r) if r else index.flatten()]


def unravel_index(indices: Operand, shape: Sizes) -> tuple[Tensor, ...]:
    """Convert row-major flat indices to coordinates.

    Args:
        indices: The non-negative flat indices.
        shape: The shape that they index.

    Returns:
        One index tensor for each dimension of `shape`.

    Raises:
        IndexError: If an index is out of range.
    """
    sizes = parse_sizes((shape,))
    return unravel_flat_index(
        normalize_indices(convert_operand(indices), 0, math.prod(sizes)), sizes
    )
