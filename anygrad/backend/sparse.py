"""The portable implementation of the sparse-dense matmul."""

from __future__ import annotations

from typing import Any, NamedTuple

_MAX_CHUNK_NUMEL = 2**24


class SparseLayout(NamedTuple):
    """The static metadata of a sparse matmul operand.

    Args:
        width: The number of columns.
        capacity: An upper bound on the number of non-zeros.
        is_transposed: Whether the matmul uses the transpose.
    """

    width: int
    capacity: int  # At least the number of non-zeros.
    is_transposed: bool = False

    def to_transposed(self) -> SparseLayout:
        """Return this layout with `is_transposed` inverted."""
        return self._replace(is_transposed=not self.is_transposed)


def compute_sparse_matmul(
    xp: Any, dense: Any, row_ranges: Any, col_indices: Any, values: Any, layout: SparseLayout
) -> Any:
    """Implement `Namespace.sparse_product` with gathers and scatters.

    It processes all `layout.capacity` entries, used or not, to avoid a device synchronization.
    """
    row_count, output_width = row_ranges.shape[0], dense.shape[1]
    size = layout.width if layout.is_transposed else row_count
    result = xp.zeros((size, output_width), dtype=dense.dtype)
    if not row_count or not layout.width:
        return result
    starts, stops = (xp.astype(row_ranges[:, i], xp.int64) for i in (0, 1))
    ends = xp.cumulative_sum(stops - starts)
    chunk_size = max(_MAX_CHUNK_NUMEL // max(output_width, 1), 1)
    for chunk_start in range(0, layout.capacity, chunk_size):
        entry_indices = xp.arange(chunk_start, min(chunk_start + chunk_size, layout.capacity))
        is_used = entry_indices < ends[-1]
        rows = xp.where(
            is_used, xp.searchsorted(ends, entry_indices, side="right"), entry_indices % row_count
        )
        value_indices = xp.where(is_used, entry_indices + xp.take(stops - ends, rows, axis=0), 0)
        columns = xp.astype(xp.take(col_indices, value_indices, axis=0), xp.int64)
        # Distribute the unused entries over the columns, to avoid atomic contention.
        columns = xp.where(is_used, columns, entry_indices % layout.width)
        source, target = (rows, columns) if layout.is_transposed else (columns, rows)
        products = xp.take(values, value_indices, axis=0)[:, None] * xp.take(dense, source, axis=0)
        result += xp.scatter(xp.where(is_used[:, None], products, 0.0), target, size, 0, "sum")
    return result
