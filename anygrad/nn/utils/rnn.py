"""Padded and packed batches of variable-length sequences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygrad.backend import dtypes
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import cat, stack, tensor
from anygrad.ops.convert import Operand, convert_operand
from anygrad.ops.indexing import take

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pad_packed_sequence", "pad_sequence",
    "unpad_sequence", "pack_sequence", "unpack_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """A batch of variable-length sequences without padding, in time-major order.

    Args:
        data: The rows of all time steps. Within a step, the longest sequences come first.
        batch_sizes: The number of rows of each time step.
        sorted_indices: The original index of each sorted sequence; None if already sorted.
        unsorted_indices: The inverse permutation of `sorted_indices`, or None.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """Move or cast `data`, and move the indices to the same device.

        Args:
            *args: The arguments of `Tensor.to`.
            **kwargs: The keyword arguments of `Tensor.to`.

        Returns:
            A new `PackedSequence` with the same `batch_sizes`.
        """
        data = self.data.to(*args, **kwargs)
        permutations = (
            None if indices is None else indices.to(data.backend) for indices in self[2:]
        )
        return PackedSequence(data, self.batch_sizes, *permutations)

    def cpu(self) -> PackedSequence:
        """Return this sequence with its data on the CPU."""
        return self.to("cpu")

    def cuda(self) -> PackedSequence:
        """Return this sequence with its data on the GPU."""
        return self.to("cuda")

    def float(self) -> PackedSequence:
        """Return this sequence with its data cast to float32."""
        return self.to(dtypes.float32)

    def double(self) -> PackedSequence:
        """Return this sequence with its data cast to float64."""
        return self.to(dtypes.float64)


class PackedLayout:
    """The packed row index of each `(time step, sequence)` pair."""

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self.is_present = np.arange(batch_sizes[0]) < np.asarray(batch_sizes)[:, None]
        self.lengths = self.is_present.sum(0)
        self.row_indices = self.is_present.cumsum().reshape(self.is_present.shape) - 1

    def get_last_row_indices(self) -> NDArray[np.int64]:
        return self.row_indices[self.lengths - 1, np.arange(len(self.lengths))]

    def get_reversed_row_indices(self) -> NDArray[np.int64]:
        """Return the row permutation that reverses each sequence in time."""
        step, sequence = np.nonzero(self.is_present)
        return self.row_indices[self.lengths[sequence] - 1 - step, sequence]


def validate_batch_sizes(sequence: PackedSequence) -> tuple[int, ...]:
    """Return the batch sizes of `sequence`, or raise if they do not describe its data."""
    batch_sizes = sequence.batch_sizes.tolist()
    if (
        not batch_sizes
        or sum(batch_sizes) != len(sequence.data)
        or batch_sizes != sorted(batch_sizes, reverse=True)
        or batch_sizes[-1] < 0
    ):
        raise ShapeError(
            "batch_sizes must be non-increasing, non-negative and sum to "
            f"len(data)={len(sequence.data)}, got {batch_sizes}; create a PackedSequence with "
            "pack_padded_sequence or pack_sequence"
        )
    return tuple(batch_sizes)


def take_rows(x: Tensor, row_indices: NDArray[np.int64]) -> Tensor:
    flat_indices = tensor(row_indices.ravel(), dtype=dtypes.int64, device=x.backend)
    return take(x, flat_indices, axis=0).unflatten(0, row_indices.shape)


def _validate_lengths(lengths: Operand, step_count: int, batch_size: int) -> NDArray[np.int64]:
    values = np.asarray(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
    if values.shape != (batch_size,):
        raise ShapeError(
            f"got lengths of shape {values.shape} for {batch_size} sequences; check batch_first"
        )
    if ((values < 0) | (values > step_count) | (values % 1 != 0)).any():
        raise ShapeError(f"lengths must be integers from 0 to {step_count}, got {values.tolist()}")
    return values.astype(np.int64)


def _to_time_major(padded: Operand, batch_first: bool) -> Tensor:
    x = convert_operand(padded)
    if x.ndim < 2:
        raise ShapeError(
            "a padded batch must have at least 2 dimensions (time and batch), got shape "
            f"{tuple(x.shape)}"
        )
    return x.transpose(0, 1) if batch_first else x


def pack_padded_sequence(
    input: Operand, lengths: Operand, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack a padded batch, so that a recurrent layer skips the padding.

    Args:
        input: The padded batch.
        lengths: The length of each sequence.
        batch_first: Whether the padded batch is `(N, L, ...)` instead of `(L, N, ...)`.
        enforce_sorted: Whether to require non-increasing lengths instead of sorting the sequences.

    Returns:
        The packed batch.

    Raises:
        ShapeError: If `lengths` does not match `input`, or a sequence is empty.
        RuntimeError: If `enforce_sorted` is True and `lengths` is not sorted.
    """
    x = _to_time_major(input, batch_first)
    step_count, batch_size = x.shape[:2]
    sequence_lengths = _validate_lengths(lengths, step_count, batch_size)
    if not batch_size or not sequence_lengths.all():
        raise ShapeError(
            f"cannot pack an empty sequence or batch, got lengths {sequence_lengths.tolist()}"
        )
    if enforce_sorted and (np.diff(sequence_lengths) > 0).any():
        raise RuntimeError(
            f"lengths must be in decreasing order, got {sequence_lengths.tolist()}; "
            "pass enforce_sorted=False"
        )
    order = np.argsort(-sequence_lengths, stable=True)
    step, sorted_index = np.nonzero(np.arange(step_count)[:, None] < sequence_lengths[order])
    data = take_rows(x.flatten(0, 1), step * batch_size + order[sorted_index])
    permutations = () if enforce_sorted else (order, np.argsort(order))
    return PackedSequence(
        data,
        tensor(np.bincount(step), device="cpu"),
        *(tensor(indices, device=x.backend) for indices in permutations),
    )


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Convert a packed batch to a padded batch in the original sequence order.

    Args:
        sequence: The packed batch.
        batch_first: Whether the padded batch is `(N, L, ...)` instead of `(L, N, ...)`.
        padding_value: The value of the padded elements.
        total_length: The padded length; None selects the maximum sequence length.

    Returns:
        The padded batch, and the lengths as a CPU tensor.

    Raises:
        ValueError: If `total_length` is less than the maximum sequence length.
    """
    data, layout = sequence.data, PackedLayout(validate_batch_sizes(sequence))
    max_length, batch_size = layout.row_indices.shape
    if total_length is not None and total_length < max_length:
        raise ValueError(
            f"total_length must be at least the maximum sequence length {max_length}, got "
            f"{total_length}"
        )
    row_indices = np.full((total_length or max_length, batch_size), len(data))
    row_indices[:max_length] = np.where(layout.is_present, layout.row_indices, len(data))
    sorted_indices = sequence.sorted_indices
    order = np.arange(batch_size) if sorted_indices is None else np.argsort(sorted_indices.tolist())
    padded = cat([data, data.new_full((1, *data.shape[1:]), padding_value)])
    return (
        take_rows(padded, row_indices.T[order] if batch_first else row_indices[:, order]),
        tensor(layout.lengths[order], device="cpu"),
    )


def pad_sequence(
    sequences: Iterable[Operand],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Pad sequences to their maximum length, and stack them.

    Args:
        sequences: Tensors of shape `(length, ...)` with equal trailing dimensions.
        batch_first: Whether the padded batch is `(N, L, ...)` instead of `(L, N, ...)`.
        padding_value: The value of the padded elements.
        padding_side: `"right"` or `"left"`.

    Returns:
        The padded batch.

    Raises:
        ValueError: If `sequences` is empty, or `padding_side` is invalid.
    """
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', got {padding_side!r}")
    tensors = [convert_operand(sequence) for sequence in sequences]
    if not tensors:
        raise ValueError("sequences must contain at least one tensor, got 0")
    max_length = max(map(len, tensors))

    def pad_to_max_length(x: Tensor) -> Tensor:
        padding = x.new_full((max_length - len(x), *x.shape[1:]), padding_value)
        return cat([x, padding] if padding_side == "right" else [padding, x])

    return stack([pad_to_max_length(x) for x in tensors], 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Operand, lengths: Operand, batch_first: bool = False
) -> list[Tensor]:
    """Split a padded batch into sequences without padding.

    Args:
        padded_sequences: The right-padded batch.
        lengths: The length of each sequence.
        batch_first: Whether the padded batch is `(N, L, ...)` instead of `(L, N, ...)`.

    Returns:
        One view per sequence.

    Raises:
        ShapeError: If `lengths` does not match the batch.
    """
    x = _to_time_major(padded_sequences, batch_first)
    sequence_lengths = _validate_lengths(lengths, x.shape[0], x.shape[1]).tolist()
    return [x[:length, index] for index, length in enumerate(sequence_lengths)]


def pack_sequence(sequences: Sequence[Operand], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences.

    Args:
        sequences: Tensors of shape `(length, ...)` with equal trailing dimensions.
        enforce_sorted: Whether to require non-increasing lengths instead of sorting the sequences.

    Returns:
        The packed batch.

    Raises:
        RuntimeError: If `enforce_sorted` is True and the lengths are not sorted.
    """
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Split a packed batch into sequences.

    Args:
        packed_sequences: The packed batch.

    Returns:
        The sequences in their original order.
    """
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
