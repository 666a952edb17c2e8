"""Scaled dot-product attention and its masks."""

from __future__ import annotations

import math

from anygrad import ops
from anygrad.backend import Array, DeviceLike, DType, Namespace, Shape, dtypes
from anygrad.backend.extern import AttentionOptions
from anygrad.core.errors import ShapeError
from anygrad.core.op import Op
from anygrad.core.tensor import Tensor
from anygrad.nn.functional.dropouts import check_probability, dropout
from anygrad.nn.functional.fused_attention import try_fused_attention
from anygrad.ops.autocast_policy import autocast_operands
from anygrad.ops.convert import Operand, cast_tensor, convert_operand, convert_operands, upcast_half
from anygrad.ops.reductions import compute_softmax_vjp

__all__ = ["scaled_dot_product_attention"]


def to_additive_mask(mask: Tensor, dtype: DType, *, true_is_masked: bool) -> Tensor:
    """Return `mask` as a term to add to the attention scores.

    A floating-point mask is only cast to `dtype`. A boolean mask becomes `-inf` where it equals
    `true_is_masked`, and 0 elsewhere.
    """
    if mask.is_floating_point():
        return cast_tensor(mask, dtype)
    if mask.dtype is not dtypes.bool:
        raise TypeError(
            f"an attention mask must have a boolean or floating-point dtype, got {mask.dtype}; "
            "use .bool()"
        )
    return mask.new_zeros((), dtype=dtype).where(~mask if true_is_masked else mask, -math.inf)


def make_causal_mask(
    query_length: int, key_length: int, device: DeviceLike, dtype: DType
) -> Tensor:
    """Return the additive mask that lets query `i` attend to keys 0 to `i`."""
    is_allowed = ops.arange(key_length, device=device) <= ops.arange(
        query_length, device=device
    ).unsqueeze(1)
    return to_additive_mask(is_allowed, dtype, true_is_masked=False)


def _compute_safe_softmax(xp: Namespace, x: Array, axis: Shape) -> Array:
    row_max = xp.max(x, axis=axis, keepdims=True)
    is_fully_masked = row_max == -math.inf
    exponentials = xp.exp(x - xp.where(is_fully_masked, 0.0, row_max))
    return exponentials / xp.where(
        is_fully_masked, 1.0, xp.sum(exponentials, axis=axis, keepdims=True)
    )


_masked_softmax = Op(
    "softmax",
    lambda xp, x, *, axis: xp.fuse_reductions(_compute_safe_softmax, x, axis),
    compute_softmax_vjp,
)


def _compute_upcast_attention_weights(
    query: Tensor, key: Tensor, is_causal: bool, scale_factor: float, mask: Tensor | None
) -> Tensor:
    scores = upcast_half(query) @ upcast_half(key).mT * scale_factor
    if is_causal:
        scores = scores + make_causal_mask(
            query.shape[-2], key.shape[-2], scores.backend, scores.dtype
        )
    if mask is not None:
        sizes = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        if mask.ndim > scores.ndim or any(size not in (1, expected) for size, expected in sizes):
            raise ShapeError(
                f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the attention "
                f"scores of shape {tuple(scores.shape)}, whose last dimensions are (query length, "
                "key length)"
            )
        scores = scores + to_additive_mask(mask, scores.dtype, true_is_masked=False)
    scores = upcast_half(scores)
    if mask is None or not scores.numel():
        return scores.softmax(-1)
    return _masked_softmax(scores, axis=(scores.ndim - 1,))


def _get_scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale


def compute_attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None = None
) -> Tensor:
    """Return each query's distribution over the keys, or zeros if all its keys are masked."""
    weights = _compute_upcast_attention_weights(
        query, key, is_causal, _get_scale(query, scale), mask
    )
    return cast_tensor(weights, query.dtype)


def _check_head_count(query_head_count: int, x: Tensor) -> None:
    if not x.shape[-3] or query_head_count % x.shape[-3]:
        raise ShapeError(
            f"enable_gqa=True requires the query head count ({query_head_count}) to be a multiple "
            f"of the key and value head count ({x.shape[-3]})"
        )


def _repeat_kv_heads(query_head_count: int, x: Tensor) -> Tensor:
    grouped = x.unsqueeze(-3).expand(*x.shape[:-2], query_head_count // x.shape[-3], -1, -1)
    return grouped.flatten(-4, -3)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `softmax(query @ key.mT * scale + attn_mask) @ value`.

    Args:
        query: Shape `(..., L, E)`.
        key: Shape `(..., S, E)`.
        value: Shape `(..., S, V)`.
        attn_mask: An additive mask, or a boolean mask that is True where attention is allowed; it
            must broadcast to `(..., L, S)`.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether query `i` attends only to keys 0 to `i`.
        scale: The factor of the scores; None selects `1 / sqrt(E)`.
        enable_gqa: Whether groups of query heads (dimension -3) share a key and value head.

    Returns:
        A tensor of shape `(..., L, V)`, with zeros for a query whose keys are all masked.

    Raises:
        TypeError: If the operands do not share a floating-point dtype, or `attn_mask` is an integer
            tensor.
        ShapeError: If the shapes are incompatible.
    """
    q, k, v = autocast_operands(convert_operands(query, key, value))
    if not q.is_floating_point() or not q.dtype is k.dtype is v.dtype:
        raise TypeError(
            f"query, key and value must have the same floating-point dtype, got {q.dtype}, "
            f"{k.dtype} and {v.dtype}"
        )
    has_valid_ndim = min(q.ndim, k.ndim, v.ndim) >= (3 if enable_gqa else 2)
    if not has_valid_ndim or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs a query (..., L, E), a key (..., S, E) and a value (..., S, V), got "
            f"shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    mask = None if attn_mask is None else convert_operand(attn_mask, q)
    check_probability(dropout_p)
    options = AttentionOptions(_get_scale(q, scale), bool(is_causal), mask is not None, dropout_p)
    if enable_gqa:
        for x in (k, v):
            _check_head_count(q.shape[-3], x)
    output = try_fused_attention((q, k, v), mask, options, _decompose_attention, enable_gqa)
    if output is None and enable_gqa:
        k, v = _repeat_kv_heads(q.shape[-3], k), _repeat_kv_heads(q.shape[-3], v)
        output = try_fused_attention((q, k, v), mask, options, _decompose_attention)
    if output is not None:
        return output
    return dropout(compute_attention_weights(q, k, mask, is_causal, scale), dropout_p) @ v


def _decompose_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: AttentionOptions,
    gains: Tensor | None,
) -> Tensor:
    if k.shape[:-2] != q.shape[:-2]:
        k, v = _repeat_kv_heads(q.shape[-3], k), _repeat_kv_heads(q.shape[-3], v)
    weights = compute_attention_weights(q, k, mask, options.is_causal, options.scale)
    return (weights if gains is None else weights * gains) @ v
