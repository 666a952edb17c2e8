"""float32 master copies of 16-bit tensors, which accumulate updates too small for 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygrad.core.tensor import Tensor
from anygrad.ops.convert import cast_tensor, upcast_half

MASTER_WEIGHT = "_master_weight"
"""The key of a 16-bit parameter's master copy in the optimizer's state."""


def read_master_weight(tensor: Tensor, master: Tensor | None) -> Tensor:
    """Return the float32 values of the 16-bit `tensor`, in new memory.

    An element of `master` is valid only while it rounds to the element of `tensor`. Any other
    element has been overwritten since the last update, and is read from `tensor`. Comparing values
    detects writes through shared memory, and preserves the elements that a `clamp_` or a reload
    leaves unchanged.
    """
    if master is None or master._shape != tensor._shape:
        return upcast_half(tensor)
    master = master.to(tensor.backend)
    return master.where(cast_tensor(master, tensor.dtype) == tensor, upcast_half(tensor))


def store_master_weight(masters: dict[str, Any], key: str, value: Tensor) -> None:
    """Set `masters[key]`, in place if possible, so that a compiled step keeps its inputs."""
    if value._has_same_spec(masters.get(key)):
        masters[key].copy_(value)
    else:
        masters[key] = value


def update_in_float32(
    parameter: Tensor, master: Tensor | None, update: Callable[[], None]
) -> Tensor:
    """Call `update` while the 16-bit `parameter` holds its float32 values, and return the result.

    `parameter` keeps its identity, so `update` can use it as a key. Afterwards it has its own
    storage again, which holds the rounded result.
    """
    original = parameter.detach()
    try:
        parameter._share_storage(read_master_weight(original, master))
        update()
        result = parameter.detach()
    finally:
        parameter._share_storage(original)
    parameter.copy_(result)
    return result
