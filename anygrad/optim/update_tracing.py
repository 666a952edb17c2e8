"""Traces a built-in optimizer's update of one element, which then serves every parameter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from anygrad.backend import Backend, DType, Shape, resolve_backend
from anygrad.compiler.elementwise import (
    Element,
    ElementNamespace,
    ElementwiseProgram,
    NotElementwiseError,
    make_array_input,
    make_scalar_input,
)
from anygrad.compiler.python_codegen import GlobalsTable, compile_function, format_tuple
from anygrad.compiler.tracing.scalars import ScalarTracer, is_symbolic
from anygrad.core.context import TracerContext
from anygrad.core.eager_tracer import EagerTracer
from anygrad.core.grad_mode import no_grad
from anygrad.core.storage import Storage
from anygrad.core.symbolic_scalars import SymScalar, TrackedDict
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.core.views import ViewOps
from anygrad.optim.param_groups import ParamGroup
from anygrad.optim.state import ParameterStates, State

if TYPE_CHECKING:
    from anygrad.optim.optimizer import Optimizer

_MAX_CACHED_SIGNATURES = 256
_MAX_TRACES_PER_SIGNATURE = 16


class UpdateTrace(NamedTuple):
    """The update for some values of the options and of the step count.

    `program` overwrites the parameter and the state entries `state_names`. It is None if the update
    creates state or is not elementwise. `compute_scalars(group, state)` returns the program's
    scalars and the new step count or None, or False if the update would take another branch.
    """

    program: ElementwiseProgram | None
    state_names: tuple[str, ...]
    compute_scalars: Callable[[ParamGroup, State], tuple[Any, Any] | Literal[False]]


def get_signature(entries: TrackedDict) -> tuple[Any, ...]:
    """Return the part of a group or a state on which `compute_scalars` has no guard."""
    return tuple(
        [
            (name, value if type(value) is bool else type(value))
            for name, value in dict.items(entries)
        ]
    )


def get_update_trace(
    optimizer_type: type[Optimizer], dtype: DType, group: ParamGroup, state: State
) -> UpdateTrace:
    signature: Any = optimizer_type, dtype, get_signature(group), get_signature(state)
    traces = _get_cached_traces(signature)
    for trace in tuple(traces):
        if trace.compute_scalars(group, state):
            return trace
    traces.append(trace := _trace_update(optimizer_type, dtype, group, state))
    return trace


@lru_cache(_MAX_CACHED_SIGNATURES)
def _get_cached_traces(signature: tuple[Any, ...]) -> deque[UpdateTrace]:
    return deque(maxlen=_MAX_TRACES_PER_SIGNATURE)


def _trace_update(
    optimizer_type: type[Optimizer], dtype: DType, group: ParamGroup, state: State
) -> UpdateTrace:
    """Run the update on a new optimizer, with a 0-d placeholder for each tensor."""
    state_names = tuple(name for name, value in dict.items(state) if isinstance(value, Tensor))
    traced_group, traced_state = TrackedDict(group, params=[]), TrackedDict(state)
    tracer = _UpdateTracer(traced_group)
    arrays = tuple(make_array_input(i, dtype) for i in range(len(state_names) + 2))
    *targets, grad = (tracer.make_tensor(Element(tracer.xp, array)) for array in arrays)
    traced_state.update(zip(state_names, targets[1:], strict=True))
    optimizer = object.__new__(optimizer_type)
    optimizer.state = ParameterStates({targets[0]: traced_state})
    scalars, program, new_step = tracer.scalar_tracer, None, None
    try:
        with no_grad(), TracerContext(tracer):
            optimizer._update_parameter(targets[0], grad, traced_group)  # type: ignore[arg-type]
        mutations = {name: value for _, name, value in scalars.pop_mutations()}
        new_step = mutations.pop("step", None)
        if not mutations and traced_state.keys() == state.keys():
            results = tuple(tracer.elements[x._storage].expr for x in targets)
            scalar_inputs = tuple(map(make_scalar_input, range(len(tracer.xp.scalar_names))))
            program = ElementwiseProgram(arrays, scalar_inputs, results)
    except (NotElementwiseError, AttributeError):
        pass
    table = scalars.globals_table
    parameters = f"{table.bind_object(traced_group)}, {table.bind_object(traced_state)}"
    result = f"return {format_tuple(tracer.xp.scalar_names)}, {scalars.emit_value(new_step)}"
    namespace = {name: x for name, x in table.objects.items() if not isinstance(x, TrackedDict)}
    function = compile_function("compute_scalars", parameters, [*scalars.lines, result], namespace)
    return UpdateTrace(program, state_names, function)


class _UpdateNamespace(ElementNamespace):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.scalar_names: dict[str, int] = {}  # Maps each symbol's name to its scalar index.

    def to_element(self, operand: Any) -> Element:
        if type(operand) is not SymScalar:
            return super().to_element(operand)
        index = self.scalar_names.setdefault(operand.name, len(self.scalar_names))
        return Element(self, make_scalar_input(index), is_weak=True)

    def full(self, shape: Shape, value: Any, dtype: Any) -> Element:
        return self.astype(self.to_element(value), self._backend.dtypes_by_native[dtype])


class _OptionTracer(ScalarTracer):
    def __init__(self, group: TrackedDict) -> None:
        super().__init__(GlobalsTable())
        self._group = group

    def read_scalar(self, owner: TrackedDict, key: Hashable, value: Any) -> Any:
        is_guarded = is_symbolic(value) or value is None or type(value) is bool
        if owner is self._group and not is_guarded:
            raise NotElementwiseError(f"the option {key!r} is not a number")
        return super().read_scalar(owner, key, value)


class _UpdateTracer(EagerTracer):
    """Tracks the `Element` that each placeholder holds."""

    def __init__(self, group: TrackedDict) -> None:
        self._backend = resolve_backend("cpu")
        self._scalar_tracer = _OptionTracer(group)
        self.xp = _UpdateNamespace(self._backend)
        self.elements: dict[Storage, Element] = {}

    @property
    def scalar_tracer(self) -> ScalarTracer:
        return self._scalar_tracer

    def make_tensor(self, element: Element) -> Tensor:
        return wrap_storage(self.create_storage(self._backend, element))

    def get_namespace(self, backend: Backend) -> _UpdateNamespace:
        return self.xp

    def create_storage(self, backend: Backend, value: Element) -> Storage:
        native_dtype = backend.get_native_dtype(value.dtype)
        storage = Storage(backend.xp.zeros((), dtype=native_dtype), backend)
        self.elements[storage] = value
        return storage

    def read_view(self, storage: Storage, view_ops: ViewOps) -> Element:
        if view_ops or storage not in self.elements:
            self.abort_trace("reads a view or an external tensor")
        return self.elements[storage]

    def write_view(self, storage: Storage, view_ops: ViewOps, value: Element) -> None:
        self.read_view(storage, view_ops)
        self.elements[storage] = value

    def abort_trace(self, reason: str) -> None:
        raise NotElementwiseError(f"the update {reason}")
