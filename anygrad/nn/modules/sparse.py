"""Embedding modules."""

from __future__ import annotations

from typing import Any, Self

from anygrad.backend import DeviceLike, DType
from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.nn import functional as F, init
from anygrad.nn.functional.embeddings import check_bag_mode, normalize_padding_idx
from anygrad.nn.modules.module import Module
from anygrad.nn.parameter import Parameter
from anygrad.ops import zeros
from anygrad.ops.convert import Operand, convert_operand

__all__ = ["Embedding", "EmbeddingBag"]


class _EmbeddingBase(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Operand = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        self.padding_idx = normalize_padding_idx(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        weight = (
            zeros(shape, device=device, dtype=dtype)
            if _weight is None
            else convert_operand(_weight)
        )
        if weight.shape != shape:
            raise ShapeError(
                f"_weight must have shape (num_embeddings, embedding_dim) = {shape}, got "
                f"{tuple(weight.shape)}"
            )
        self.weight = Parameter(weight, requires_grad=not _freeze)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Operand, freeze: bool = True, *args: Any, **kwargs: Any
    ) -> Self:
        """Create a layer from an existing embedding matrix.

        Args:
            embeddings: Shape `(num_embeddings, embedding_dim)`.
            freeze: Whether the matrix does not require gradients.
            *args: The constructor's arguments after `embedding_dim`.
            **kwargs: The constructor's keyword arguments.

        Returns:
            The new layer.

        Raises:
            ShapeError: If `embeddings` is not 2-D.
        """
        weight = convert_operand(embeddings)
        if weight.ndim != 2:
            raise ShapeError(f"embeddings must be a matrix, got shape {tuple(weight.shape)}")
        kwargs["_weight"] = weight
        return cls(len(weight), weight.shape[1], *args, **kwargs).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Sample `weight` from the standard normal distribution, and zero the row `padding_idx`."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def _format_non_default_options(self, **defaults: object) -> list[str]:
        options = ((name, getattr(self, name)) for name in defaults)
        return [f"{name}={value}" for name, value in options if value != defaults[name]]


class Embedding(_EmbeddingBase):
    """A lookup table that computes `weight[input]`.

    Args:
        num_embeddings: The number of rows of the embedding matrix.
        embedding_dim: The size of each embedding.
        padding_idx: The index of a row that is initialized to zeros and receives no gradient.
        max_norm: If given, the selected rows of `weight` are first rescaled in place to at most
            this norm.
        norm_type: The order of the norm for `max_norm`.
        scale_grad_by_freq: Whether to divide each row's gradient by its count in `input`.
        sparse: Ignored: the gradient has the same values, and is always dense.
        _weight: The initial matrix; None samples it from the standard normal distribution.
        _freeze: Whether the matrix does not require gradients.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def forward(self, input: Operand) -> Tensor:
        """Apply `functional.embedding`.

        Args:
            input: Integer indices of any shape.

        Returns:
            A tensor of shape `(*input.shape, embedding_dim)`.

        Raises:
            IndexError: If an index or `padding_idx` is out of range.
            ShapeError: If a tensor has an invalid number of dimensions.
        """
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type,
            self.scale_grad_by_freq, self.sparse,
        )  # fmt: skip

    def extra_repr(self) -> str:
        """Return the sizes and the non-default options, for `repr`."""
        non_default_options = self._format_non_default_options(
            padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, sparse=False
        )
        return ", ".join([f"{self.num_embeddings}, {self.embedding_dim}", *non_default_options])


class EmbeddingBag(_EmbeddingBase):
    """Reduce the embeddings of each bag of indices to their sum, mean or maximum.

    Args:
        num_embeddings: The number of rows of the embedding matrix.
        embedding_dim: The size of each embedding.
        max_norm: If given, the selected rows of `weight` are first rescaled in place to at most
            this norm.
        norm_type: The order of the norm for `max_norm`.
        scale_grad_by_freq: Whether to divide each row's gradient by its count in `input`.
        mode: `"sum"`, `"mean"` or `"max"`.
        sparse: Ignored: the gradient has the same values, and is always dense.
        _weight: The initial matrix; None samples it from the standard normal distribution.
        include_last_offset: Whether the last offset is the end of the last bag.
        padding_idx: An index that is excluded from the reduction.
        device: The device of the parameters; None selects the default device.
        dtype: The dtype of the parameters; None selects the default dtype.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Operand = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        check_bag_mode(mode)
        self.mode, self.include_last_offset = mode, include_last_offset
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq,
            sparse, _weight, False, device, dtype,
        )  # fmt: skip

    def forward(
        self, input: Operand, offsets: Operand = None, per_sample_weights: Operand = None
    ) -> Tensor:
        """Apply `functional.embedding_bag`.

        Args:
            input: A matrix of indices with one bag per row, or a vector that `offsets` splits.
            offsets: The start index of each bag in a 1-D `input`.
            per_sample_weights: Weights with the shape of `input`; requires `mode="sum"`.

        Returns:
            A tensor of shape `(bag_count, embedding_dim)`, with zeros for an empty bag.

        Raises:
            ValueError: If `mode`, `offsets` or `per_sample_weights` is invalid.
            IndexError: If an index or `padding_idx` is out of range.
            ShapeError: If a tensor has an invalid number of dimensions.
        """
        return F.embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq,
            self.mode, self.sparse, per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip

    def extra_repr(self) -> str:
        """Return the sizes and the non-default options, for `repr`."""
        non_default_options = self._format_non_default_options(
            max_norm=None, norm_type=2, scale_grad_by_freq=False
        )
        fields = [
            f"{self.num_embeddings}, {self.embedding_dim}",
            *non_default_options,
            f"mode={self.mode!r}",
        ]
        return ", ".join(fields + self._format_non_default_options(padding_idx=None))
