"""Arrays that carry a hash of the operations and inputs that produced them.

Two arrays with one hash hold the same values, and computing the hash reads no device memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from anygrad.backend import Array, Namespace
from anygrad.backend.array_operators import OperatorMixin
from anygrad.backend.dtypes import DTYPES_BY_NAME
from anygrad.backend.extern import ExternOp
from anygrad.core.pytree import map_arguments
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.views import ViewOp

_CONSTANT_TYPES = (int, float, str, slice, np.generic, *get_args(ViewOp))


class HashedArray(OperatorMixin):
    __slots__ = ("xp", "inner", "hash", "shape", "ndim", "dtype")

    def __init__(self, xp: HashingNamespace, inner: Array, hash: int) -> None:
        self.xp, self.inner, self.hash = xp, inner, hash
        self.shape, self.ndim, self.dtype = inner.shape, inner.ndim, inner.dtype

    @property
    def mT(self) -> HashedArray:
        return self.xp.permute_dims(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def __bool__(self) -> bool:
        return bool(self.inner)


_UNWRAP_ARRAYS: dict[type, Callable[[Any], Any]] = {HashedArray: attrgetter("inner")}
_UNWRAP_ALL = _UNWRAP_ARRAYS | {SymScalar: attrgetter("value")}


class HashingNamespace:
    """Forwards each call to `inner`, which takes a `SymScalar` only if `accepts_symbols`."""

    # A traced forward pass may be recomputed eagerly, and both runs must select the same ops.
    is_compiled = False

    def __init__(self, inner: Namespace, *, accepts_symbols: bool) -> None:
        self._inner, self._accepts_symbols = inner, accepts_symbols

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(self._inner, name)
            if name in DTYPES_BY_NAME
            else partial(self._call_primitive, name)
        )

    def copy(self, x: HashedArray) -> HashedArray:
        return HashedArray(self, self._inner.copy(x.inner), x.hash)

    def supports_extern(self, op: ExternOp, *operands: HashedArray) -> bool:
        return self._inner.supports_extern(op, *self._unwrap_arguments(operands))

    def get_result(self, results: tuple[HashedArray, ...], index: int) -> HashedArray:
        return results[index]

    def _call_primitive(self, name: str, *args: Any, **options: Any) -> Any:
        result = getattr(self._inner, name)(*self._unwrap_arguments(args), **options)
        key = (name, make_key(args), make_key(tuple(options.items())))
        if isinstance(result, tuple):
            return tuple(
                self._wrap_array(array, (key, index)) for index, array in enumerate(result)
            )
        return self._wrap_array(result, key)

    def _wrap_array(self, array: Array, key: Hashable) -> HashedArray:
        return HashedArray(self, array, hash((key, array.shape, array.dtype)))

    def _unwrap_arguments(self, value: Any) -> Any:
        return map_arguments(value, _UNWRAP_ARRAYS if self._accepts_symbols else _UNWRAP_ALL)


def make_key(value: Any) -> Hashable:
    """Return a key for an argument of an array call. An object of another type is ignored."""
    if type(value) is HashedArray:
        return value.hash
    if type(value) is SymScalar:
        value = value.value
    if isinstance(value, tuple | list):
        return tuple(map(make_key, value))
    # `repr` separates -1 from -2 and 0.0 from -0.0, which have equal hashes, and makes NaNs equal.
    return repr(value) if isinstance(value, _CONSTANT_TYPES) else None
