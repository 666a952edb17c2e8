"""Embedding lookups."""

from __future__ import annotations

import math

from anygrad import ops
from anygrad.backend import Bounds, dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, upcast_half
from anygrad.ops.indexing import check_condition, check_integer_bounds, scatter_sum, take

__all__ = ["embedding", "embedding_bag"]

_scale_gradient = Op(
    "scale_gradient",
    lambda xp, x, grad_scale: xp.copy(x),
    lambda xp, grad, grad_scale: xp.where(grad_scale != 0, grad * grad_scale, 0.0),
)


def normalize_padding_idx(padding_idx: int | None, row_count: int) -> int | None:
    """Return `padding_idx` as a non-negative index, or None."""
    if padding_idx is not None and not -row_count <= padding_idx < row_count:
        raise IndexError(
            f"padding_idx {padding_idx} is out of range for an embedding of {row_count} rows"
        )
    return None if padding_idx is None else padding_idx % row_count


def _count_indices(indices: Tensor, size: int) -> Tensor:
    return scatter_sum(ops.ones_like(indices), indices, size=size, axis=0)


def embedding(
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up the rows `weight[input]`.

    Args:
        input: Integer indices of any shape.
        weight: The embedding matrix, of shape `(num_embeddings, embedding_dim)`.
        padding_idx: The index of a row that receives no gradient.
        max_norm: If given, the selected rows of `weight` are first rescaled in place to at most
            this norm.
        norm_type: The order of the norm for `max_norm`.
        scale_grad_by_freq: Whether to divide each row's gradient by its count in `input`.
        sparse: Ignored: the gradient has the same values, and is always dense.

    Returns:
        A tensor of shape `(*input.shape, embedding_dim)`.

    Raises:
        IndexError: If an index or `padding_idx` is out of range.
        ShapeError: If a tensor has an invalid number of dimensions.
    """
    table = convert_operand(weight)
    if table.ndim != 2:
        raise ShapeError(f"weight must be a 2-D embedding matrix, got shape {tuple(table.shape)}")
    indices, row_count = convert_operand(input, table), len(table)
    padding_index = normalize_padding_idx(padding_idx, row_count)
    message = f"index {{}} is out of range for an embedding of {row_count} rows"
    flat_indices = check_integer_bounds(indices.flatten(), Bounds(0, row_count, message))
    if max_norm is not None:
        detached_table = table.detach()
        norms = detached_table.norm(norm_type, dim=1)
        exceeds_max_norm = (norms > max_norm) & (_count_indices(flat_indices, row_count) > 0)
        detached_table.mul_((max_norm / (norms + 1e-7)).where(exceeds_max_norm, 1.0).unsqueeze(1))
    # Half precision cannot represent the reciprocal of a large count.
    rows = take(upcast_half(table) if scale_grad_by_freq else table, flat_indices, axis=0)
    if rows.requires_grad and (padding_index is not None or scale_grad_by_freq):
        grad_scale = cast_tensor(
            flat_indices != (-1 if padding_index is None else padding_index), rows.dtype
        )
        if scale_grad_by_freq:
            grad_scale = grad_scale / take(
                _count_indices(flat_indices, row_count), flat_indices, axis=0
            )
        rows = _scale_gradient(rows, grad_scale.unsqueeze(1))
    return cast_tensor(rows, table.dtype).view(*indices.shape, table.shape[1])


def check_bag_mode(mode: str) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")


def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Operand = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Reduce the embeddings of each bag of indices to their sum, mean or maximum.

    Args:
        input: A matrix of indices with one bag per row, or a vector that `offsets` splits.
        weight: The embedding matrix, of shape `(num_embeddings, embedding_dim)`.
        offsets: The start index of each bag in a 1-D `input`.
        max_norm: If given, the selected rows of `weight` are first rescaled in place to at most
            this norm.
        norm_type: The order of the norm for `max_norm`.
        scale_grad_by_freq: Whether to divide each row's gradient by its count in `input`.
        mode: `"sum"`, `"mean"` or `"max"`.
        sparse: Ignored: the gradient has the same values, and is always dense.
        per_sample_weights: Weights with the shape of `input`; requires `mode="sum"`.
        include_last_offset: Whether the last offset is the end of the last bag.
        padding_idx: An index that is excluded from the reduction.

    Returns:
        A tensor of shape `(bag_count, embedding_dim)`, with zeros for an empty bag.

    Raises:
        ValueError: If `mode`, `offsets` or `per_sample_weights` is invalid.
        IndexError: If an index or `padding_idx` is out of range.
        ShapeError: If a tensor has an invalid number of dimensions.
    """
    check_bag_mode(mode)
    table = convert_operand(weight)
    indices = convert_operand(input, table)
    bag_indices, bag_count = _compute_bag_indices(indices, offsets, include_last_offset)
    sample_weights = (
        None if per_sample_weights is None else convert_operand(per_sample_weights, table)
    )
    if sample_weights is not None and (mode != "sum" or sample_weights.shape != indices.shape):
        raise ValueError(
            f"per_sample_weights needs mode='sum' and the input's shape {tuple(indices.shape)}, "
            f"got {mode!r} and {tuple(sample_weights.shape)}"
        )
    flat_indices = indices.flatten()
    rows = embedding(flat_indices, table, None, max_norm, norm_type, scale_grad_by_freq)
    if sample_weights is not None:
        rows = rows * cast_tensor(sample_weights, rows.dtype).flatten().unsqueeze(1)
    # Elements that belong to no bag are summed into an extra last bag, which is discarded.
    if (padding_index := normalize_padding_idx(padding_idx, len(table))) is not None:
        bag_indices = bag_indices.masked_fill(flat_indices == padding_index, bag_count)
    if mode == "max":
        rows = rows.where(_is_first_maximum(rows.detach(), bag_indices, bag_count + 1), 0.0)
    bag_sums = scatter_sum(upcast_half(rows), bag_indices, size=bag_count + 1, axis=0)
    if mode == "mean":
        bag_sums = bag_sums / _count_indices(bag_indices, bag_count + 1).clamp_min(1).unsqueeze(1)
    return cast_tensor(bag_sums[:bag_count], table.dtype)


def _compute_bag_indices(
    indices: Tensor, offsets: Operand, include_last_offset: bool
) -> tuple[Tensor, int]:
    """Return the bag index of each element of `indices`, and the number of bags."""
    index_count = indices.numel()
    if indices.ndim == 2 and offsets is None:
        return ops.arange(index_count, device=indices.backend) // (indices.shape[1] or 1), len(
            indices
        )
    starts = None if offsets is None else convert_operand(offsets, indices)
    if indices.ndim != 1 or starts is None or starts.ndim != 1 or len(starts) < include_last_offset:
        raise ShapeError(
            "embedding_bag requires a 2-D input without offsets, or a 1-D input with 1-D "
            f"offsets; got input shape {indices.shape} and offsets shape "
            f"{starts if starts is None else starts.shape}"
        )
    starts = check_integer_bounds(
        starts, Bounds(0, index_count + 1, f"offset {{}} is out of range for {index_count} indices")
    )
    check_condition(starts[:1] == 0, ValueError("offsets[0] must be 0"))
    check_condition(starts[1:] >= starts[:-1], ValueError("offsets must be non-decreasing"))
    started_bag_counts = _count_indices(starts, index_count + 1)[:index_count].cumsum(0)
    return (started_bag_counts - 1).clamp_min(0), len(starts) - include_last_offset


def _is_first_maximum(rows: Tensor, bag_indices: Tensor, bag_count: int) -> Tensor:
    """Return a mask of the first maximum per bag and column, so that ties are counted once."""
    scatter_indices = bag_indices.unsqueeze(1).expand(rows.shape)

    def compute_bag_maximum(x: Tensor, initial_value: float) -> Tensor:
        initial = x.new_full((bag_count, x.shape[1]), initial_value)
        return take(initial.scatter_reduce(0, scatter_indices, x, "amax"), bag_indices, axis=0)

    is_maximum = (rows == compute_bag_maximum(rows, -math.inf)) | rows.isnan()
    reverse_rank = ops.arange(len(rows), 0, -1, device=rows.backend).unsqueeze(1)
    return reverse_rank == compute_bag_maximum(
        reverse_rank * cast_tensor(is_maximum, dtypes.int64), 0
    )
