"""`Variable`, the legacy PyTorch API for creating tensors and testing their type."""

from __future__ import annotations

import warnings

from anygrad.core.tensor import Tensor


class _VariableMeta(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        if not isinstance(data, Tensor):
            raise TypeError(
                f"Variable requires data to be a Tensor, got {type(data).__name__}; use "
                "anygrad.tensor(data)"
            )
        if volatile:
            warnings.warn("volatile has no effect; use `with anygrad.no_grad():`", stacklevel=2)
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_VariableMeta):
    """Create a leaf tensor that shares the memory of `data`. Every tensor is an instance.

    Args:
        data: The source tensor.
        requires_grad: Whether the result requires a gradient.
        volatile: Ignored, with a warning if True.

    Raises:
        TypeError: If `data` is not a tensor.
    """
