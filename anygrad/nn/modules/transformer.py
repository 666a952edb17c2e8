"""The encoder and the decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeAlias

from anygrad.backend import DeviceLike, DType, dtypes
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F, init
from anygrad.nn.functional.attention import make_causal_mask
from anygrad.nn.modules.attention import MultiheadAttention
from anygrad.nn.modules.container import ModuleList
from anygrad.nn.modules.dropout import Dropout
from anygrad.nn.modules.linear import Linear
from anygrad.nn.modules.module import Module
from anygrad.nn.modules.normalization import LayerNorm
from anygrad.ops.convert import Operand

__all__ = [
    "TransformerEncoderLayer", "TransformerDecoderLayer", "TransformerEncoder",
    "TransformerDecoder", "Transformer",
]  # fmt: skip

Transform: TypeAlias = Callable[[Tensor], Tensor]


class _TransformerLayer(Module):
    """Attention and a feed-forward network, each with a residual connection and a layer norm."""

    _has_cross_attention: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Transform = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise ValueError(f"activation must be 'relu', 'gelu' or a function, got {activation!r}")
        layer_kwargs: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        make_attention = partial(
            MultiheadAttention, d_model, nhead, dropout, batch_first=batch_first
        )
        make_norm = partial(LayerNorm, d_model, layer_norm_eps, **layer_kwargs)
        self.self_attn = make_attention(**layer_kwargs)
        if self._has_cross_attention:
            self.multihead_attn = make_attention(**layer_kwargs)
        self.linear1 = Linear(d_model, dim_feedforward, **layer_kwargs)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **layer_kwargs)
        self.norm1, self.norm2 = make_norm(), make_norm()
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_cross_attention:
            self.norm3, self.dropout3 = make_norm(), Dropout(dropout)
        self.norm_first = norm_first
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation

    def _apply_residual_block(
        self, x: Tensor, norm: Module, sublayer: Transform, dropout: Module
    ) -> Tensor:
        return x + dropout(sublayer(norm(x))) if self.norm_first else norm(x + dropout(sublayer(x)))

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _make_attention_block(
    attention: Module, memory: Operand, mask: Operand, key_padding_mask: Operand, is_causal: bool
) -> Transform:
    """Return a function that attends to `memory`, or to its own input if `memory` is None."""

    def apply_attention(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": key_padding_mask, "is_causal": is_causal}
        return attention(x, source, source, need_weights=False, **masks)[0]

    return apply_attention


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention followed by a feed-forward network.

    Args:
        d_model: The feature size of the inputs and the output.
        nhead: The number of attention heads.
        dim_feedforward: The hidden size of the feed-forward network.
        dropout: The dropout probability.
        activation: The feed-forward activation: `"relu"`, `"gelu"` or a function.
        layer_norm_eps: The `eps` of the layer norms.
        batch_first: Whether batched tensors are `(N, L, d_model)` instead of `(L, N, d_model)`.
        norm_first: Whether to normalize before each sublayer instead of after the residual sum.
        bias: Whether the linear layers and the layer norms have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _has_cross_attention = False

    def forward(
        self,
        src: Operand,
        src_mask: Operand = None,
        src_key_padding_mask: Operand = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Encode `src`.

        Args:
            src: The source sequence.
            src_mask: The `attn_mask` of the source self-attention; see `MultiheadAttention`.
            src_key_padding_mask: The `key_padding_mask` of the source self-attention.
            is_causal: Whether the self-attention is causal.

        Returns:
            A tensor with the shape of `src`.
        """
        apply_attention = _make_attention_block(
            self.self_attn, None, src_mask, src_key_padding_mask, is_causal
        )
        x = self._apply_residual_block(src, self.norm1, apply_attention, self.dropout1)
        return self._apply_residual_block(x, self.norm2, self._apply_feed_forward, self.dropout2)


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, cross-attention to `memory`, and a feed-forward network.

    Args:
        d_model: The feature size of the inputs and the output.
        nhead: The number of attention heads.
        dim_feedforward: The hidden size of the feed-forward network.
        dropout: The dropout probability.
        activation: The feed-forward activation: `"relu"`, `"gelu"` or a function.
        layer_norm_eps: The `eps` of the layer norms.
        batch_first: Whether batched tensors are `(N, L, d_model)` instead of `(L, N, d_model)`.
        norm_first: Whether to normalize before each sublayer instead of after the residual sum.
        bias: Whether the linear layers and the layer norms have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    _has_cross_attention = True

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: Operand = None,
        memory_mask: Operand = None,
        tgt_key_padding_mask: Operand = None,
        memory_key_padding_mask: Operand = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Decode `tgt`, attending to `memory`.

        Args:
            tgt: The target sequence.
            memory: The output of the encoder.
            tgt_mask: The `attn_mask` of the target self-attention; see `MultiheadAttention`.
            memory_mask: The `attn_mask` of the cross-attention.
            tgt_key_padding_mask: The `key_padding_mask` of the target self-attention.
            memory_key_padding_mask: The `key_padding_mask` of the cross-attention.
            tgt_is_causal: Whether the target self-attention is causal.
            memory_is_causal: Whether the cross-attention is causal.

        Returns:
            A tensor with the shape of `tgt`.

        Raises:
            TypeError: If `memory` is None.
        """
        if memory is None:
            raise TypeError("memory must be the encoder's output, got None")
        apply_attention = _make_attention_block(
            self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        apply_cross_attention = _make_attention_block(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._apply_residual_block(tgt, self.norm1, apply_attention, self.dropout1)
        x = self._apply_residual_block(x, self.norm2, apply_cross_attention, self.dropout2)
        return self._apply_residual_block(x, self.norm3, self._apply_feed_forward, self.dropout3)


class _LayerStack(Module):
    """Deep copies of one layer, with identical initial weights, followed by an optional norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _apply_layers(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_LayerStack):
    """A stack of encoder layers.

    Args:
        encoder_layer: The layer to copy; all copies start with its weights.
        num_layers: The number of layers.
        norm: An optional module applied to the last layer's output.
        enable_nested_tensor: Ignored; a performance hint in PyTorch.
        mask_check: Ignored; a performance hint in PyTorch.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Operand,
        mask: Operand = None,
        src_key_padding_mask: Operand = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Encode `src`.

        Args:
            src: The source sequence.
            mask: The `attn_mask` of the self-attention; see `MultiheadAttention`.
            src_key_padding_mask: The `key_padding_mask` of the source self-attention.
            is_causal: Whether the self-attention is causal.

        Returns:
            A tensor with the shape of `src`.
        """
        return self._apply_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_LayerStack):
    """A stack of decoder layers.

    Args:
        decoder_layer: The layer to copy; all copies start with its weights.
        num_layers: The number of layers.
        norm: An optional module applied to the last layer's output.
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: Operand = None,
        memory_mask: Operand = None,
        tgt_key_padding_mask: Operand = None,
        memory_key_padding_mask: Operand = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Decode `tgt`, attending to `memory`.

        Args:
            tgt: The target sequence.
            memory: The output of the encoder.
            tgt_mask: The `attn_mask` of the target self-attention; see `MultiheadAttention`.
            memory_mask: The `attn_mask` of the cross-attention.
            tgt_key_padding_mask: The `key_padding_mask` of the target self-attention.
            memory_key_padding_mask: The `key_padding_mask` of the cross-attention.
            tgt_is_causal: Whether the target self-attention is causal.
            memory_is_causal: Whether the cross-attention is causal.

        Returns:
            A tensor with the shape of `tgt`.

        Raises:
            TypeError: If `memory` is None.
        """
        return self._apply_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder, without embeddings or an output head.

    Args:
        d_model: The feature size of the inputs and the output.
        nhead: The number of attention heads.
        num_encoder_layers: The number of encoder layers.
        num_decoder_layers: The number of decoder layers.
        dim_feedforward: The hidden size of the feed-forward network.
        dropout: The dropout probability.
        activation: The feed-forward activation: `"relu"`, `"gelu"` or a function.
        custom_encoder: A module that replaces the default encoder.
        custom_decoder: A module that replaces the default decoder.
        layer_norm_eps: The `eps` of the layer norms.
        batch_first: Whether batched tensors are `(N, L, d_model)` instead of `(L, N, d_model)`.
        norm_first: Whether to normalize before each sublayer instead of after the residual sum.
        bias: Whether the linear layers and the layer norms have biases.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Transform = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        layer_args = (
            d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first,
            norm_first, bias, device, dtype,
        )  # fmt: skip
        make_norm = partial(
            LayerNorm, d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype
        )
        self.encoder = (
            TransformerEncoder(
                TransformerEncoderLayer(*layer_args), num_encoder_layers, make_norm()
            )
            if custom_encoder is None
            else custom_encoder
        )
        self.decoder = (
            TransformerDecoder(
                TransformerDecoderLayer(*layer_args), num_decoder_layers, make_norm()
            )
            if custom_decoder is None
            else custom_decoder
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Operand,
        tgt: Operand,
        src_mask: Operand = None,
        tgt_mask: Operand = None,
        memory_mask: Operand = None,
        src_key_padding_mask: Operand = None,
        tgt_key_padding_mask: Operand = None,
        memory_key_padding_mask: Operand = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Encode `src`, and decode `tgt` with the result as memory.

        Args:
            src: The source sequence.
            tgt: The target sequence.
            src_mask: The `attn_mask` of the source self-attention; see `MultiheadAttention`.
            tgt_mask: The `attn_mask` of the target self-attention; see `MultiheadAttention`.
            memory_mask: The `attn_mask` of the cross-attention.
            src_key_padding_mask: The `key_padding_mask` of the source self-attention.
            tgt_key_padding_mask: The `key_padding_mask` of the target self-attention.
            memory_key_padding_mask: The `key_padding_mask` of the cross-attention.
            src_is_causal: Whether the source self-attention is causal.
            tgt_is_causal: Whether the target self-attention is causal.
            memory_is_causal: Whether the cross-attention is causal.

        Returns:
            A tensor with the shape of `tgt`.
        """
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike = None, dtype: DType | None = None
    ) -> Tensor:
        """Create an additive causal mask.

        Args:
            sz: The sequence length.
            device: The device of the mask.
            dtype: The dtype of the mask; None selects float32.

        Returns:
            A `(sz, sz)` tensor with `-inf` above the diagonal and 0 elsewhere.
        """
        return make_causal_mask(sz, sz, device, dtype or dtypes.float32)
