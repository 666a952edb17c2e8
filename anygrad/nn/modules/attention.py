"""Multi-head attention."""

from __future__ import annotations

from anygrad.backend import DeviceLike, DType
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F, init
from anygrad.nn.functional.attention import (
    compute_attention_weights,
    make_causal_mask,
    to_additive_mask,
)
from anygrad.nn.functional.dropouts import check_probability
from anygrad.nn.modules.linear import Linear
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops import cat, zeros
from anygrad.ops.convert import Operand, convert_operand

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """Multi-head attention with input and output projections.

    Unlike in `scaled_dot_product_attention`, a boolean mask is True where a key is masked. A query
    whose keys are all masked has zero attention weights.

    Args:
        embed_dim: The feature size of the queries and the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability of the attention weights.
        bias: Whether the projections have biases.
        add_bias_kv: Whether to append a learnable key and value to each sequence.
        add_zero_attn: Whether to append a zero key and value to each sequence.
        kdim: The feature size of the keys; None selects `embed_dim`.
        vdim: The feature size of the values; None selects `embed_dim`.
        batch_first: Whether batched tensors are `(N, L, E)` instead of `(L, N, E)`.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.

    Raises:
        ValueError: If `embed_dim` is not a positive multiple of `num_heads`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim {embed_dim} must be a positive multiple of num_heads {num_heads}"
            )
        check_probability(dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def make_parameter(is_present: bool, *shape: int) -> Parameter | None:
            return Parameter(zeros(shape, device=device, dtype=dtype)) if is_present else None

        has_packed_weight = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = make_parameter(has_packed_weight, 3 * embed_dim, embed_dim)
        self.q_proj_weight = make_parameter(not has_packed_weight, embed_dim, embed_dim)
        self.k_proj_weight = make_parameter(not has_packed_weight, embed_dim, self.kdim)
        self.v_proj_weight = make_parameter(not has_packed_weight, embed_dim, self.vdim)
        self.in_proj_bias = make_parameter(bias, 3 * embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self.bias_k = make_parameter(add_bias_kv, 1, 1, embed_dim)
        self.bias_v = make_parameter(add_bias_kv, 1, 1, embed_dim)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for initialize, parameters in (
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    initialize(parameter)

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand = None,
        need_weights: bool = True,
        attn_mask: Operand = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from `query` to `key` and `value`.

        Args:
            query: Shape `(L, N, embed_dim)`, `(N, L, embed_dim)` if `batch_first`, or `(L,
                embed_dim)`.
            key: Like `query`, with length `S` and `kdim` features.
            value: Like `key`, with `vdim` features.
            key_padding_mask: A boolean or additive mask of shape `(N, S)`, or `(S,)` if unbatched.
            need_weights: Whether to return the attention weights.
            attn_mask: A boolean or additive mask of shape `(L, S)` or `(N * num_heads, L, S)`.
            average_attn_weights: Whether to average the returned weights over the heads.
            is_causal: Whether query `i` attends only to keys 0 to `i`; no mask is required.

        Returns:
            The output, with the shape of `query`, and the attention weights or None.

        Raises:
            ShapeError: If an input or a mask has an incompatible shape.
        """
        q, k, v = (convert_operand(x, self.out_proj.weight) for x in (query, key, value))
        is_time_major = q.ndim == 3 and not self.batch_first
        self._check_shapes(q, k, v, time_axis=0 if is_time_major else -2)
        q, k, v = (x.transpose(0, 1) if is_time_major else x for x in self._project_inputs(q, k, v))
        mask = self._merge_masks(q, k, attn_mask, key_padding_mask)
        key_length = k.shape[-2]
        k = self._append_bias_and_zero_attn(k, self.bias_k)
        v = self._append_bias_and_zero_attn(v, self.bias_v)
        if added_key_count := k.shape[-2] - key_length:  # The added keys are never masked.
            if is_causal:
                causal = make_causal_mask(q.shape[-2], key_length, q.backend, q.dtype)
                mask, is_causal = causal if mask is None else mask + causal, False
            mask = None if mask is None else F.pad(mask, (0, added_key_count))

        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).transpose(-2, -3) for x in (q, k, v))
        dropout_p = self.dropout if self.training else 0.0
        if need_weights:
            weights = F.dropout(compute_attention_weights(q, k, mask, is_causal), dropout_p)
            attended = weights @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        attended = attended.transpose(-2, -3)
        output = self.out_proj(
            (attended.transpose(0, 1) if is_time_major else attended).flatten(-2)
        )
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _check_shapes(self, query: Tensor, key: Tensor, value: Tensor, time_axis: int) -> None:
        if query.ndim in (2, 3) and query.ndim == key.ndim and query.shape[-1] == self.embed_dim:
            expected_shape = list(query.shape)
            expected_shape[time_axis] = key.shape[time_axis]
            if (key.shape, value.shape) == (
                (*expected_shape[:-1], self.kdim),
                (*expected_shape[:-1], self.vdim),
            ):
                return
        layout = "batch, length" if self.batch_first else "length, batch"
        raise ShapeError(
            f"MultiheadAttention needs a query, a key and a value of shape ({layout}, features) or "
            f"(length, features), with {self.embed_dim}, {self.kdim} and {self.vdim} features; got "
            f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        )

    def _project_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed_weight, bias = self.in_proj_weight, self.in_proj_bias
        if packed_weight is not None and query is key is value:
            return F.linear(query, packed_weight, bias).chunk(3, -1)
        separate_weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate_weights if packed_weight is None else packed_weight.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def _append_bias_and_zero_attn(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Append `bias`, if given, and a zero row, if `add_zero_attn`, to the sequence `x`."""
        if bias is not None:
            x = cat([x, bias[0].expand(*x.shape[:-2], 1, -1)], -2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _merge_masks(
        self, q: Tensor, k: Tensor, attn_mask: Operand, key_padding_mask: Operand
    ) -> Tensor | None:
        """Return the sum of both masks, broadcastable to `(batch, heads, queries, keys)`."""
        batch_shape, query_length, key_length = q.shape[:-2], q.shape[-2], k.shape[-2]
        per_head_shape = (
            q.shape[0] * self.num_heads if batch_shape else self.num_heads,
            query_length,
            key_length,
        )
        attn_mask_shapes = {
            (query_length, key_length): (query_length, key_length),
            per_head_shape: (*batch_shape, self.num_heads, query_length, key_length),
        }
        merged_mask = None
        for name, raw_mask, broadcast_shapes in (
            ("attn_mask", attn_mask, attn_mask_shapes),
            (
                "key_padding_mask",
                key_padding_mask,
                {(*batch_shape, key_length): (*batch_shape, 1, 1, key_length)},
            ),
        ):
            if raw_mask is not None:
                mask = to_additive_mask(convert_operand(raw_mask, q), q.dtype, true_is_masked=True)
                if mask.shape not in broadcast_shapes:
                    raise ShapeError(
                        f"{name} must have shape {' or '.join(map(str, broadcast_shapes))}, "
                        f"got {tuple(mask.shape)}; check batch_first"
                    )
                mask = mask.reshape(broadcast_shapes[mask.shape])
                merged_mask = mask if merged_mask is None else merged_mask + mask
        return merged_mask
