"""Op definitions, the single dispatch point, and the nodes of the autograd tape."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from anygrad.backend import Array, Backend, DType, Shape
from anygrad.core import anomaly
from anygrad.core.context import context
from anygrad.core.errors import ShapeError
from anygrad.core.hooks import Hooks
from anygrad.core.storage import Storage, make_storage
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor, ViewBase, make_view_tensor, wrap_array, wrap_storage
from anygrad.core.view_simplification import MAX_VIEW_OP_COUNT
from anygrad.core.views import Reshape, ViewOp, ViewOps

ArrayFunction: TypeAlias = Callable[..., Array]

sequence_counter = itertools.count()
"""Numbers nodes in creation order. Descending order visits a node after all its consumers."""
SOURCE_LOCATION_KEY = "source location"
"""The key in `Node.saved` under which anomaly detection stores the node's source location."""


@dataclass(slots=True, eq=False)
class SavedTensor:
    """A tensor saved for a VJP rule. Referencing the `Tensor` itself would create a cycle."""

    storage: Storage
    view_ops: ViewOps
    version: int
    grad_target: GradTarget | None

    def check_version(self, op_name: str) -> None:
        if self.storage.version != self.version:
            shape = make_view_tensor(self.storage, self.view_ops)._shape
            raise RuntimeError(
                f"the gradient of {op_name} requires a saved tensor of shape {shape} that was "
                "changed in place; use the out-of-place form (y = y + 1 for y += 1), or call "
                "backward() before the in-place op"
            )

    def to_tensor(self, target: GradTarget | None) -> Tensor:
        """Return the saved values as a tensor whose gradient flows to `target`."""
        if isinstance(target, Tensor):
            if target._storage is self.storage and target._view_ops is self.view_ops:
                return target
            # The leaf's `.data` was reassigned after it was saved.
            target = make_view_node(target, (Reshape(target._shape),))
        tensor = make_view_tensor(self.storage, self.view_ops)
        tensor._node, tensor._requires_grad = target, target is not None
        return tensor


@dataclass(slots=True, eq=False)
class Edge:
    """The edge from a node to one of its operands."""

    rule: VjpRule
    grad_target: GradTarget
    shape: Shape
    dtype: DType
    backend: Backend


class Node:
    """One application of an op on the autograd tape. `Tensor.grad_fn` returns it."""

    __slots__ = ("op", "backend", "next_edges", "saved", "sequence_nr", "retained_tensor", "_hooks")

    def __init__(
        self, op: Op, backend: Backend, edges: list[Edge], saved: dict[str, Any] | None
    ) -> None:
        self.op, self.backend, self.next_edges = op, backend, edges
        self.saved = saved  # None once a backward pass has freed it.
        self.sequence_nr = next(sequence_counter)
        self.retained_tensor: weakref.ref[Tensor] | None = None
        self._hooks: Hooks | None = None

    def __repr__(self) -> str:
        return f"<{self.op.name}>"


GradTarget: TypeAlias = Node | Tensor


class VjpRule:
    """The VJP of an op with respect to one operand: `function(xp, grad, ...)`.

    The remaining parameter names declare what is saved for it: an operand or option by its name in
    the forward function, `out` for the result, and `shape` for this operand's shape. The engine
    undoes broadcasting and casts, so the rule need not.
    """

    __slots__ = ("function", "parameter_names", "saved_operands", "saves_output")

    def __init__(self, function: ArrayFunction, operand_names: tuple[str, ...] = ()) -> None:
        self.function = function
        self.parameter_names = _get_parameter_names(function)[2:]
        self.saved_operands = [
            (name, operand_names.index(name))
            for name in self.parameter_names
            if name in operand_names
        ]
        self.saves_output = "out" in self.parameter_names


class Op:
    """An array function `forward(xp, *operands, **options)`, with a VJP rule for each operand.

    Operands are already promoted, and are tensors on one device or Python numbers. An operand
    without a rule has no gradient. The result must not alias an operand. `allocates=True`
    guarantees that every rule returns new memory, which a leaf can take as its `.grad` without a
    copy. `is_pointwise=True` guarantees that `forward` and the rules are pure and elementwise, so
    that each runs as one kernel on large operands. Such an op has no options.
    """

    __slots__ = ("name", "forward", "rules", "allocates", "is_pointwise")

    def __init__(
        self,
        name: str,
        forward: ArrayFunction,
        *rules: ArrayFunction | None,
        allocates: bool = False,
        is_pointwise: bool = False,
    ) -> None:
        self.name, self.forward, self.allocates = name, forward, allocates
        self.is_pointwise = is_pointwise
        operand_names = _get_parameter_names(forward)[1:]
        self.rules = [None if rule is None else VjpRule(rule, operand_names) for rule in rules]

    def __call__(self, *operands: Any, **options: Any) -> Tensor:
        result = dispatch_op(self.name, None, self.forward, operands, options, self.is_pointwise)
        if self.rules and context.grad_enabled:
            self.record_node(result, operands, options, self.rules)
        return result

    def record_node(
        self,
        result: Tensor,
        operands: tuple[Any, ...],
        saved: dict[str, Any],
        rules: list[VjpRule | None],
    ) -> None:
        """Record `result` on the tape if any operand requires a gradient."""
        if anomaly.is_enabled:
            saved[SOURCE_LOCATION_KEY] = anomaly.track_nan_origin(self.name, [result], operands)
        edges = []
        for rule, operand in zip(rules, operands):  # noqa: B905 (a keyword doubles its cost)
            if rule is None or not isinstance(operand, Tensor):
                continue
            target: GradTarget | None
            if operand._base is None:  # The common case of `_get_grad_target`, inlined.
                if not operand._requires_grad:
                    continue
                target = operand if operand._node is None else operand._node
            elif (target := operand._get_grad_target()) is None:
                continue
            storage = operand._storage
            edges.append(Edge(rule, target, operand._shape, storage.dtype, storage.backend))
            for name, index in rule.saved_operands:
                saved[name] = save_operand(operands[index])
            if rule.saves_output:
                saved["out"] = SavedTensor(result._storage, (), 0, None)
        if edges and result._storage.dtype.is_floating_point:
            result._node = Node(self, result._storage.backend, edges, saved)
            result._requires_grad = True


def dispatch_op(
    name: str,
    backend: Backend | None,
    forward: ArrayFunction,
    operands: tuple[Any, ...],
    options: dict[str, Any],
    is_pointwise: bool = False,
) -> Tensor:
    """Run `forward` on the operands' arrays without recording. All ops dispatch here."""
    tracer, size = context.tracer, 0
    call_args: list[Any] = [forward, None]  # `[forward, xp, *arrays]`; `xp` is set below.
    for operand in operands:
        if not isinstance(operand, Tensor):
            call_args.append(
                operand.value if type(operand) is SymScalar and not tracer else operand
            )
            continue
        if operand._storage.backend is not backend:
            if backend is not None:
                raise make_device_mismatch_error(name, backend, operand.backend)
            backend = operand._storage.backend
        array = operand._array
        if tracer is not None:
            array = operand._read_array()
        else:
            if array is None:
                array = operand._read_array()
            if is_pointwise and array.size > size:
                size = array.size
        call_args.append(array)
    assert backend is not None
    if tracer is not None:
        call_args[1] = tracer.get_namespace(backend)
    elif size and size >= backend.xp.min_fused_size:
        call_args[:2] = backend.xp.fuse_pointwise, forward
    else:
        call_args[1] = backend.xp
    try:
        value = backend.call(*call_args, **options) if options else backend.call(*call_args)
    except ValueError as error:
        shapes = [str(x._shape) for x in operands if isinstance(x, Tensor)]
        if len(shapes) < 2:  # A shape mismatch requires two tensor operands.
            raise
        raise ShapeError(
            f"{name} cannot be applied to shapes {' and '.join(shapes)}: {error}"
        ) from None
    return (
        wrap_array(value, backend) if tracer is None else wrap_storage(make_storage(backend, value))
    )


def create_leaf(backend: Backend, forward: ArrayFunction, *operands: Any) -> Tensor:
    """Return a new leaf on `backend` with the value `forward(xp, *operands)`."""
    return dispatch_op("creation", backend, forward, operands, {})


def call_on_physical_tensors(
    function: Callable[..., list[Tensor]], *tensors: Tensor
) -> list[Tensor]:
    """Call `function`, which reads raw arrays and broadcasts over their leading axes.

    Under `vmap` it receives the whole batch, on additional leading axes. No gradient is recorded.
    """
    if context.tracer is None or all(x._storage.is_physical for x in tensors):
        return function(*tensors)
    return cast(Any, context.tracer).call_on_physical_tensors(function, tensors)


def make_device_mismatch_error(name: str, a: Backend, b: Backend) -> RuntimeError:
    return RuntimeError(
        f"{name} got tensors on different devices, {a.device} and {b.device}; "
        "move one of them with .to(device)"
    )


def apply_view_op(tensor: Tensor, view_op: ViewOp) -> Tensor:
    """Return the view of `tensor` that `view_op` selects."""
    storage, backend = tensor._storage, tensor._storage.backend
    if context.tracer is not None:
        context.tracer.track_tensor(tensor)
    result = make_view_tensor(storage, (*tensor._view_ops, view_op))
    if tensor._array is not None:
        array = backend.call(view_op.apply_view, backend.xp, tensor._array)
        if backend.overlaps(array, tensor._array):
            result._array = array
    is_tracked = tensor._get_grad_target() is None or context.grad_enabled
    base = tensor._base
    if base is not None and base.get_relative_view_ops(tensor) is not None:
        result._base = ViewBase(base.tensor, is_tracked and base.is_tracked)
        if len(result._view_ops) > MAX_VIEW_OP_COUNT:
            result._simplify_view_ops(len(base.view_ops))
    else:
        result._base = ViewBase(tensor, is_tracked)
    if is_tracked:
        result._node = make_view_node(tensor, (view_op,))
        result._requires_grad = result._node is not None
    return result


def make_view_node(base: Tensor, view_ops: ViewOps) -> Node | None:
    """Record one node for each of `view_ops` on `base`, and return the last.

    Return None if `base` requires no gradient.
    """
    target, shape, node = base._get_grad_target(), base._shape, None
    if target is not None:
        for view_op in view_ops:
            edge = Edge(_VIEW_RULE, target, shape, base.dtype, base.backend)
            target = node = Node(VIEW, base.backend, [edge], {"view_op": view_op})
            shape = view_op.shape
    return node


def save_operand(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    storage = operand._storage
    return SavedTensor(storage, operand._view_ops, storage.version, operand._get_grad_target())


def _get_parameter_names(function: ArrayFunction) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


VIEW = Op("view", lambda xp, x, *, view_op: view_op.apply_view(xp, x))
_VIEW_RULE = VjpRule(lambda xp, grad, view_op, shape: view_op.compute_base_grad(xp, grad, shape))
