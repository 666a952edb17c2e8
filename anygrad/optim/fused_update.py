"""Runs a built-in optimizer's eager update as multi-tensor kernels, with identical results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from operator import is_
from types import GenericAlias, WrapperDescriptorType
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from anygrad.backend.config import settings
from anygrad.backend.namespace import UpdateKernel
from anygrad.compiler.tracing.guards.definitions import is_patched_member
from anygrad.compiler.tracing.guards.watchpoints import (
    WatchedCondition,
    Watchpoints,
    get_version_addresses,
)
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import TrackedDict
from anygrad.core.tensor import Tensor
from anygrad.ops.convert import FULL_PRECISION_DTYPES
from anygrad.optim.param_groups import ParamGroup
from anygrad.optim.state import ParameterStates, State
from anygrad.optim.update_tracing import UpdateTrace, get_signature, get_update_trace

if TYPE_CHECKING:
    from anygrad.optim.optimizer import Optimizer

PendingUpdate: TypeAlias = tuple[Tensor, Tensor, ParamGroup]
"""A parameter, its gradient and its group."""

# With fewer elements than this, a plan pays off only if several steps reuse it.
_MIN_NUMEL_WITHOUT_WARMUP = 2**18
_WARMUP_STEP_COUNT = 2
_BUILT_IN_CALLABLE_TYPES = (GenericAlias, WrapperDescriptorType)
_NO_STATE = TrackedDict()


class FusedUpdate:
    """The cached plan of one optimizer. A copy starts without one."""

    def __init__(self) -> None:
        self._plan: _UpdatePlan | None = None
        self._warmup_step_count = 0  # Consecutive steps that updated `_warmup_parameter_ids`.
        self._warmup_parameter_ids: list[int] = []

    def run_step(self, optimizer: Optimizer) -> None:
        """Update the parameters of `optimizer`, with its Python code where no kernel applies."""
        if self._plan is not None:
            if self._plan.try_run(optimizer):
                return
            self.clear_plan()
        pending = optimizer._prepare_updates()
        parameter_ids = [id(parameter) for parameter, _, _ in pending]
        if parameter_ids != self._warmup_parameter_ids:
            self._warmup_parameter_ids, self._warmup_step_count = parameter_ids, 0
        self._warmup_step_count += 1
        is_worthwhile = (
            self._warmup_step_count > _WARMUP_STEP_COUNT
            or sum(parameter.numel() for parameter, _, _ in pending) >= _MIN_NUMEL_WITHOUT_WARMUP
        )
        if is_worthwhile and settings.is_compile_enabled and _is_unmodified(optimizer):
            self._plan = _UpdatePlan(optimizer, pending)
            if self._plan.try_run(optimizer):
                return
        optimizer._apply_updates(pending)

    def clear_plan(self) -> None:
        self._plan, self._warmup_step_count = None, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedUpdate, ()


class _PatchDetector:
    """Detects user code in the classes and modules that an optimizer's update runs."""

    def __init__(self, optimizer_type: type[Optimizer]) -> None:
        owners: list[object] = [*optimizer_type.__mro__[:-1], Tensor]
        owners += [
            x for name, x in list(sys.modules.items()) if name.rpartition(".")[0] == __package__
        ]
        conditions = [
            WatchedCondition(partial(_has_no_patch, vars(x)), get_version_addresses(vars(x)))
            for x in owners
        ]
        self._unwatched = [x.predicate for x in conditions if not x.addresses]
        self._watchpoints = Watchpoints(conditions) if not self._unwatched else None

    def is_unpatched(self) -> bool:
        if (watched := self._watchpoints) is None:
            return all(predicate() for predicate in self._unwatched)
        return watched.snapshot == watched.memory[watched.indices] or watched.revalidate()


_get_patch_detector: Callable[[Any], _PatchDetector] = cache(_PatchDetector)


def _has_no_patch(namespace: Mapping[str, Any]) -> bool:
    members = [x for x in list(namespace.values()) if not isinstance(x, _BUILT_IN_CALLABLE_TYPES)]
    return not any(map(is_patched_member, members))


def _is_unmodified(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` runs only built-in code, on containers that count their writes."""
    return (
        type(optimizer.state) is ParameterStates
        and all(type(group) is ParamGroup for group in optimizer.param_groups)
        and _has_no_patch(vars(optimizer))
        and _get_patch_detector(type(optimizer)).is_unpatched()
    )


def _get_group_signature(group: ParamGroup) -> Hashable:
    """Return None if the update reduces over slices, which a trace of one element would omit."""
    has_reduction = group.get("group_lasso") or group.get("max_norm") is not None
    return None if has_reduction else get_signature(group)


def _can_be_target(tensor: Tensor, parameter: Tensor) -> bool:
    return tensor._array is not None and parameter._has_same_spec(tensor)


def _find_aliased_parameters(pending: list[PendingUpdate]) -> set[Tensor]:
    """Return the parameters that may overlap another, so that the order of updates matters."""
    by_storage: dict[Storage, list[Tensor]] = {}
    for parameter, _, _ in pending:
        by_storage.setdefault(parameter._storage, []).append(parameter)
    return {
        parameter
        for storage, parameters in by_storage.items()
        for a, b in combinations(parameters, 2)
        if a._array is None or b._array is None or storage.backend.overlaps(a._array, b._array)
        for parameter in (a, b)
    }


@dataclass(slots=True)
class _Bucket:
    """The parameters of one group that have the same trace and step count."""

    group: ParamGroup
    trace: UpdateTrace
    kernel: UpdateKernel
    states: list[State]
    grad_slice: slice  # Selects its arrays from those of all buckets.
    new_step: int | None = None
    has_current_scalars: bool = False

    def refresh_scalars(self) -> bool:
        """Set the kernel's scalars, or return False if the update would take another branch."""
        if not (result := self.trace.compute_scalars(self.group, self.states[0])):
            return False
        scalars, self.new_step = result
        self.kernel.set_scalars(scalars)
        self.has_current_scalars = self.new_step is None
        return True


class _UpdatePlan:
    """The kernels for one list of pending updates. `try_run` checks that they still apply."""

    def __init__(self, optimizer: Optimizer, pending: list[PendingUpdate]) -> None:
        self._patch_detector = _get_patch_detector(type(optimizer))
        self._thread_count = settings.thread_count
        self._groups = list(optimizer.param_groups)
        self._group_signatures = list(map(_get_group_signature, self._groups))
        self._buckets: list[_Bucket] = []
        self._fused_parameters: list[Tensor] = []  # In the order of the buckets.
        self._target_storages: set[Storage] = set()
        self._arrays = {parameter: parameter._array for parameter, _, _ in pending}
        states = [dict.get(optimizer.state, parameter, _NO_STATE) for parameter, _, _ in pending]
        for indices in self._partition_updates(pending, states):
            self._add_bucket(type(optimizer), pending, states, indices)
        fused = set(self._fused_parameters)
        self._unfused = [(x, group) for x, _, group in pending if x not in fused]
        self._unfused_states = [dict.get(optimizer.state, x, _NO_STATE) for x, _ in self._unfused]
        self._unfused_entry_count = sum(map(len, self._unfused_states))
        fused_states = [state for bucket in self._buckets for state in bucket.states]
        self._state_dicts = [cast(TrackedDict, optimizer.state), *fused_states]
        self._group_version = sum(group.version for group in self._groups)
        self._state_version = sum(state.version for state in self._state_dicts)
        self._members = _list_members(optimizer)

    def _partition_updates(
        self, pending: list[PendingUpdate], states: list[State]
    ) -> list[list[int]]:
        """Return the indices of each set of updates that can share a kernel."""
        group_signatures = dict(zip(map(id, self._groups), self._group_signatures, strict=True))
        partitions: dict[Hashable, list[int]] = {}
        aliased_parameters = _find_aliased_parameters(pending)
        for index, ((parameter, _, group), state) in enumerate(zip(pending, states, strict=True)):
            if (
                group_signatures[id(group)] is not None
                and parameter.dtype in FULL_PRECISION_DTYPES
                and parameter._array is not None
                and parameter not in aliased_parameters
                and isinstance(state, TrackedDict)
                and all(
                    type(x) is int if name == "step" else _can_be_target(x, parameter)
                    for name, x in dict.items(state)
                    if name == "step" or isinstance(x, Tensor)
                )
            ):
                key = id(group), parameter.backend, parameter.dtype, get_signature(state)
                partitions.setdefault((key, dict.get(state, "step")), []).append(index)
        return list(partitions.values())

    def _add_bucket(
        self,
        optimizer_type: type[Optimizer],
        pending: list[PendingUpdate],
        states: list[State],
        indices: list[int],
    ) -> None:
        first_parameter, _, group = pending[indices[0]]
        trace = get_update_trace(optimizer_type, first_parameter.dtype, group, states[indices[0]])
        if trace.program is None:
            return
        targets = [[pending[i][0], *(states[i][x] for x in trace.state_names)] for i in indices]
        arrays, backend = [[x._array for x in row] for row in targets], first_parameter.backend
        if kernel := backend.call(backend.xp.make_update_kernel, trace.program, arrays):
            start = len(self._fused_parameters)
            self._fused_parameters += [row[0] for row in targets]
            grad_slice = slice(start, start + len(indices))
            bucket_states = [states[index] for index in indices]
            self._buckets.append(_Bucket(group, trace, kernel, bucket_states, grad_slice))
            self._arrays |= {tensor: tensor._array for row in targets for tensor in row}
            self._target_storages |= {tensor._storage for row in targets for tensor in row}

    def _is_current(self, optimizer: Optimizer) -> bool:
        """Return whether the plan's tensors, state, options and code are unchanged."""
        members = _list_members(optimizer)
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return False
        for tensor, array in self._arrays.items():
            if tensor._array is not array:
                return False
        state_version = group_version = 0
        for state in self._state_dicts:
            state_version += state.version
        if (
            state_version != self._state_version
            or settings.thread_count != self._thread_count
            or not self._patch_detector.is_unpatched()
        ):
            return False
        for group in self._groups:
            group_version += group.version
        if group_version == self._group_version and not self._unfused:
            return True
        for group in self._groups:
            optimizer._validate_group(group)
        self._group_version = group_version
        for bucket in self._buckets:
            bucket.has_current_scalars = False
        has_new_state = sum(map(len, self._unfused_states)) != self._unfused_entry_count
        signatures = list(map(_get_group_signature, self._groups))
        return not has_new_state and signatures == self._group_signatures

    def try_run(self, optimizer: Optimizer) -> bool:
        """Run the step and return True, or change nothing and return False if the plan is stale."""
        if not self._is_current(optimizer):
            return False
        grads, target_storages = [], self._target_storages
        for parameter in self._fused_parameters:
            grad: Any = parameter._grad  # `_list_members` has fetched a deferred gradient.
            storage, parameter_storage = grad._storage, parameter._storage
            if (
                storage in target_storages  # A kernel must not overwrite its own gradient.
                or grad._shape != parameter._shape
                or storage.dtype is not parameter_storage.dtype
                or storage.backend is not parameter_storage.backend
            ):
                return False
            grads.append(grad._read_array() if grad._array is None else grad._array)
        for bucket in self._buckets:
            if not (bucket.has_current_scalars or bucket.refresh_scalars()):
                return False
        for storage in target_storages:
            storage.version += 1
        for bucket in self._buckets:
            bucket.kernel.run(grads[bucket.grad_slice])
            if bucket.new_step is not None:
                for state in bucket.states:
                    dict.__setitem__(state, "step", bucket.new_step)
                    state.version += 1
                self._state_version += len(bucket.states)
        if self._unfused:
            optimizer._move_state([parameter for parameter, _ in self._unfused])
            optimizer._apply_updates(
                [(x, cast(Tensor, x.grad), group) for x, group in self._unfused]
            )
        return True


def _list_members(optimizer: Optimizer) -> list[object]:
    """Return the state, and each group followed by its parameters that have an update."""
    members: list[object] = [optimizer.state]
    for group in optimizer.param_groups:
        members.append(group)
        for parameter in dict.__getitem__(group, "params"):
            if parameter._requires_grad and (
                type(parameter._grad) is Tensor or parameter.grad is not None
            ):
                members.append(parameter)
    return members
