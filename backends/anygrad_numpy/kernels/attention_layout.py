"""The arguments and the scratch memory on which attention's plan and kernels agree."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeVar

from anygrad_numpy.kernels.attention_matrices import PanelFormat
from anygrad_numpy.kernels.index import Index, IndexLike

KEY_BLOCK_SIZE = 64  # A multiple of every panel width.
SAMPLES_PER_PHILOX_BLOCK = 8

Size = TypeVar("Size", int, Index)


class AttentionConfig(NamedTuple):
    """Everything that the generated code depends on."""

    panel_format: PanelFormat
    batch_ndim: int  # The last batch axis holds the heads.
    mask_type: str | None
    has_dropout: bool
    kind: Literal["forward", "decode", "backward"]


class AttentionSizes(NamedTuple, Generic[Size]):
    query_length: Size
    key_length: Size
    key_size: Size
    value_size: Size
    group_size: Size  # The number of query heads that share a key head.
    lookahead: Size  # Query `i` attends to keys 0 to `i + lookahead`.
    query_block_size: Size  # A multiple of the panel width, or for `decode` at most that width.
    item_count: Size  # The independent work items, which the tasks share equally.
    task_count: Size
    partition_count: Size
    partition_shift: Size


def get_scratch_shapes(
    config: AttentionConfig, sizes: AttentionSizes[Size]
) -> dict[str, tuple[IndexLike, IndexLike]]:
    """Return the row count and the row stride of each matrix in one task's scratch memory."""
    width, block_size = config.panel_format.width, sizes.query_block_size

    def pad_row(size: IndexLike) -> IndexLike:
        """Round up to an odd number of vectors, so that a column does not alias in the cache."""
        return ((size + width - 1) // (2 * width) * 2 + 1) * width

    key_stride, value_stride = pad_row(sizes.key_size), pad_row(sizes.value_size)
    if config.kind == "decode":
        return {
            "statistics": (2, width),
            "queries": (key_stride, width),
            "key_panel": (key_stride, width),
            "values": (KEY_BLOCK_SIZE, value_stride),
            "weights": (width, KEY_BLOCK_SIZE),
            "outputs": (width, value_stride),
        }
    is_backward = config.kind == "backward"
    shapes: dict[str, tuple[IndexLike, IndexLike]] = {
        "statistics": (3, block_size),
        "query_panels": (block_size, key_stride),
        "output_panels": (block_size, value_stride),
        "keys": (KEY_BLOCK_SIZE, key_stride),
        "values": (KEY_BLOCK_SIZE, value_stride),
        "weights": (KEY_BLOCK_SIZE, pad_row(block_size) if is_backward else width),
    }
    if config.has_dropout:
        shapes["gain_rows"] = width, pad_row(KEY_BLOCK_SIZE + 2 * SAMPLES_PER_PHILOX_BLOCK)
        shapes["gains"] = KEY_BLOCK_SIZE, width
    if is_backward:
        shapes |= {
            "score_grads": shapes["weights"],
            "queries": shapes["query_panels"],
            "query_grad_panels": shapes["query_panels"],
            "output_grads": shapes["output_panels"],
            "output_grad_panels": shapes["output_panels"],
            "output_panels": (width, value_stride),
            "partial_grads": (width, key_stride + value_stride),
        }
    return shapes
