"""The tensor subclass for trainable parameters."""

from __future__ import annotations

from anygrad.core.tensor import Tensor
from anygrad.ops.convert import Operand, convert_operand


class Parameter(Tensor):
    """A tensor that a `Module` treats as trainable when it is assigned to an attribute.

    Args:
        data: The initial value; None creates an empty tensor.
        requires_grad: Whether to compute gradients for this parameter.
    """

    __slots__ = ()

    def __init__(self, data: Operand = None, requires_grad: bool = True) -> None:
        self._init_from_tensor(Tensor() if data is None else convert_operand(data))
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
