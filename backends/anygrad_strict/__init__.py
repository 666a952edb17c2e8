"""A backend that tests portability: only the array API standard, a fake device, and no views."""

from __future__ import annotations

from typing import Any

import array_api_strict as strict
import numpy as np
from numpy.typing import NDArray

from anygrad.backend import Array, Backend, Device, Namespace, Shape
from anygrad.backend.namespace import SliceKey


class StrictNamespace(Namespace):
    """Returns a copy from every view op, as the array API standard allows."""

    def reshape(self, x: Array, shape: Shape) -> Array:
        return strict.reshape(x, shape, copy=True)

    def permute_dims(self, x: Array, axes: Shape) -> Array:
        return self.copy(strict.permute_dims(x, axes))

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self.copy(strict.broadcast_to(x, shape))

    def get_slice(self, x: Array, key: SliceKey) -> Array:
        return self.copy(super().get_slice(x, key))

    def sum(self, x: Array, **options: Any) -> Array:
        """Sum float32 in float64, since the standard does not require pairwise summation."""
        if x.dtype != strict.float32:
            return strict.sum(x, **options)
        return strict.astype(strict.sum(x, dtype=strict.float64, **options), x.dtype)


class StrictBackend(Backend):
    """A backend on `array_api_strict`.

    Args:
        index: The index of the fake device.
    """

    name = "strict"

    def __init__(self, index: int) -> None:
        xp = StrictNamespace(strict, strict.Device(f"device{index + 1}"))
        super().__init__(xp, Device("strict", index or None))

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.array(np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE"))))
