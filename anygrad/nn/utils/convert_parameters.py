"""Conversion between parameters and one flat vector."""

from __future__ import annotations

from collections.abc import Iterable

from anygrad.core.errors import ShapeError
from anygrad.core.tensor import Tensor
from anygrad.ops import cat

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Flatten and concatenate parameters.

    Args:
        parameters: The tensors to concatenate.

    Returns:
        A 1-D tensor.
    """
    return cat([parameter.flatten() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy a flat vector into parameters, in the order of `parameters_to_vector`.

    Args:
        vec: A 1-D tensor with one value per parameter element.
        parameters: The tensors to overwrite.

    Raises:
        ShapeError: If `vec` has another shape.
    """
    targets = list(parameters)
    sizes = [target.numel() for target in targets]
    if vec.shape != (sum(sizes),):
        raise ShapeError(
            f"vec must have shape ({sum(sizes)},), because the parameters hold {sum(sizes)} "
            f"values; got shape {tuple(vec.shape)}"
        )
    for target, values in zip(targets, vec.detach().split(sizes), strict=True):
        target.data.copy_(values.reshape(target.shape))
