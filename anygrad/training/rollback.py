"""Restores finite weights, buffers and optimizer state after a training step has corrupted them.

Checking every gradient would cost a compiled step its fused update. So the state is copied before
an epoch and checked after it.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from anygrad.backend import Array, Backend, DType, Namespace, resolve_backend
from anygrad.core.context import disable_tracing
from anygrad.core.grad_mode import no_grad
from anygrad.core.storage import Storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.nn import Module
from anygrad.optim import Optimizer
from anygrad.training.ema import WeightEma
from anygrad.training.lr_schedule import LRSchedule
from anygrad.training.model_state import get_optimizer_parameters

_MAX_DEVICE_SNAPSHOT_ELEMENTS = 2**26  # The rest of a larger snapshot is kept in host memory.
_MAX_CONCATENATED_SIZE = 2**13  # Below this, an array call costs more than copying the array.


def list_buffers(modules: Iterable[Module]) -> list[tuple[Module, str, Tensor]]:
    """Return each dense buffer that one of `modules` holds directly, with its owner and name."""
    buffers = ((module, *named) for module in modules for named in module._get_direct_buffers())
    return [(module, name, buffer) for module, name, buffer in buffers if not buffer.is_sparse]


@no_grad()
def restore_tensors(tensors: Iterable[Tensor], copies: Iterable[Tensor]) -> None:
    """Write each copy back. An unchanged tensor, which may be read-only, is skipped."""
    with disable_tracing():  # A step that has failed may still be traced.
        for tensor, saved in zip(tensors, copies, strict=True):
            if (tensor != (saved := saved.to(tensor.backend))).any():
                tensor.copy_(saved)


class StepSnapshot:
    """A copy of the buffers before one step, which may write them in place or rebind them.

    Each getter is a `partial(getattr, module, name)`. In a compiled step the copies are dead code.
    """

    def __init__(self, buffer_getters: Iterable[partial[Tensor | None]]) -> None:
        self._entries = [
            (getter, buffer, buffer.detach().clone())
            for getter in buffer_getters
            if (buffer := getter()) is not None and not buffer.is_sparse
        ]

    def restore_buffers(self) -> None:
        for getter, buffer, saved_copy in self._entries:
            restore_tensors([buffer], [saved_copy])
            if getter() is not buffer:
                module, name = getter.args
                setattr(module, name, buffer)


class EpochSnapshot:
    """A copy of all state that the training steps of one epoch modify.

    An element that is already non-finite in the copy, as in an attention mask, is not an error.
    """

    def __init__(
        self,
        modules: Sequence[Module],
        optimizer: Optimizer,
        ema: WeightEma | None,
        schedule: LRSchedule | None,
    ) -> None:
        self.buffers = buffers = list_buffers(modules)
        self._unset_buffers = [
            (module, name, None)
            for module in modules
            for name in module._buffer_is_saved
            if vars(module).get(name) is None
        ]
        self._optimizer, self._ema = optimizer, ema
        self._states = {key: dict(dict.items(x)) for key, x in dict.items(optimizer.state)}
        self._parameters = [x for x in get_optimizer_parameters(optimizer) if x.requires_grad]
        tensors = [*self._parameters, *self._list_optimizer_tensors(), *(x[2] for x in buffers)]
        if ema is not None:
            self._ema_state = ema.state_dict()
            tensors += self._ema_state["weights"].values()
        # Copy backend arrays directly: tensor dispatch overhead would dominate a short epoch.
        self._arrays, element_count = {}, 0
        for tensor in tensors:
            backend, array = tensor.backend, tensor.array
            element_count += array.size
            if element_count > _MAX_DEVICE_SNAPSHOT_ELEMENTS:
                backend, array = resolve_backend("cpu"), backend.to_host(array)
            self._arrays[tensor] = backend.xp.copy(array), backend
        self._scheduler = schedule.scheduler if schedule and schedule.is_per_batch else None
        if self._scheduler is not None:
            self._scheduler_state = copy.deepcopy(self._scheduler.state_dict())
            self._groups = [dict(group) for group in optimizer.param_groups]

    def is_state_finite(self) -> bool:
        pairs = [(x, x) for x in (*self._parameters, *self._list_optimizer_tensors())]
        for owner, name, old in (*self.buffers, *self._unset_buffers):
            if (new := vars(owner).get(name)) is None:
                continue
            if old is not None and (new is old or new.shape == old.shape):
                pairs.append((new, old))
            elif not new.is_sparse and new.isnan().any():  # A rebuilt mask may be infinite.
                return False
        groups: dict[tuple[Backend, DType], list[Array]] = {}
        for tensor, _ in pairs:
            if (dtype := tensor.dtype).is_floating_point:
                groups.setdefault((tensor.backend, dtype), []).append(tensor.array)
        if all(x.call(_are_finite, x.xp, arrays) for (x, _), arrays in groups.items()):
            return True
        with no_grad():
            return not any(self._has_new_non_finite(x, old) for x, old in pairs)

    @no_grad()
    def restore_state(self) -> None:
        optimizer = self._optimizer
        restore_tensors(self._arrays, map(self._get_copy, self._arrays))
        for owner, name, buffer in (*self.buffers, *self._unset_buffers):
            setattr(owner, name, buffer)
        optimizer.zero_grad()
        optimizer.state.clear()
        for parameter, state in self._states.items():
            optimizer.state[parameter].update(state)
        if self._ema is not None:
            self._ema.load_state_dict(self._ema_state)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(self._scheduler_state)
            for group, saved_group in zip(optimizer.param_groups, self._groups, strict=True):
                group.update(saved_group)

    def _list_optimizer_tensors(self) -> list[Tensor]:
        states = dict.values(self._optimizer.state)
        return [x for state in states for x in dict.values(state) if isinstance(x, Tensor)]

    def _get_copy(self, tensor: Tensor) -> Tensor:
        return wrap_storage(Storage(*self._arrays[tensor]))

    def _has_new_non_finite(self, tensor: Tensor, original: Tensor) -> bool:
        if original not in self._arrays:  # New optimizer state, such as a parameter's master copy.
            states = dict.items(self._optimizer.state)
            original = next(key for key, x in states if any(y is tensor for y in dict.values(x)))
        is_non_finite = ~tensor.isfinite()
        if original in self._arrays and original.shape == tensor.shape:
            is_non_finite &= self._get_copy(original).to(tensor.backend).isfinite()
        return bool(is_non_finite.any())


def _are_finite(xp: Namespace, arrays: list[Array]) -> bool:
    """Return whether every element is finite, with one synchronisation."""
    parts = [array for array in arrays if array.size > _MAX_CONCATENATED_SIZE]
    if small_arrays := [array for array in arrays if array.size <= _MAX_CONCATENATED_SIZE]:
        parts.append(xp.concat(small_arrays, axis=None))
    flags = [xp.all(xp.isfinite(part)) for part in parts]
    return bool(reduce(operator.and_, flags))
