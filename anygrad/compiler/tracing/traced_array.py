"""An array namespace that computes on real arrays and adds each operation to a graph."""

from __future__ import annotations

from functools import partial, partialmethod
from operator import attrgetter
from typing import Any, Protocol

from anygrad.backend import Array, Backend, Namespace, Shape
from anygrad.backend.array_operators import OperatorMixin
from anygrad.backend.dtypes import DTYPES_BY_NAME
from anygrad.backend.extern import ExternOp
from anygrad.compiler.ir.graph import ArrayType, GraphNode
from anygrad.compiler.ir.ops import OP_DEFS, Tag, select_ops
from anygrad.core.pytree import map_arguments
from anygrad.core.symbolic_scalars import SymScalar

_DYNAMIC_SHAPE_OPS = select_ops(Tag.DYNAMIC_SHAPE)


class GraphBuilder(Protocol):
    """The methods of `Tracer` that traced array operations call."""

    def add_node(self, node: GraphNode, /) -> GraphNode: ...
    def get_scalar_node(self, symbol: SymScalar) -> GraphNode | float: ...
    def abort_trace(self, reason: str) -> None: ...
    def report_caught_error(self) -> None: ...


class TracedArray(OperatorMixin):
    """A real array and its graph node."""

    __slots__ = ("xp", "node", "array", "shape", "ndim", "dtype")

    def __init__(self, xp: TracingNamespace, node: GraphNode, array: Array) -> None:
        self.xp, self.node, self.array = xp, node, array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    @property
    def mT(self) -> TracedArray:
        return self.xp.permute_dims(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def __bool__(self) -> bool:
        self.xp.tracer.abort_trace("branches on a tensor's value")
        return bool(self.array)


class TracingNamespace(Namespace):
    is_compiled = True

    def __init__(self, tracer: GraphBuilder, backend: Backend) -> None:
        self.tracer, self.backend = tracer, backend

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.backend.xp, name)
        if name in OP_DEFS and (decompose := OP_DEFS[name].decompose) is not None:
            return partial(decompose, self)
        return attribute if name in DTYPES_BY_NAME else partial(self._trace_op, name)

    def copy(self, x: TracedArray) -> TracedArray:
        return TracedArray(
            self, x.node, self.backend.xp.copy(x.array)
        )  # Graph nodes are immutable.

    def zeros(self, shape: Shape, dtype: Any) -> TracedArray:
        return self.full(shape, False if dtype == self.bool else 0, dtype=dtype)

    def zeros_like(self, x: TracedArray) -> TracedArray:
        return TracedArray(
            self, self.zeros(x.shape, x.dtype).node, self.backend.xp.zeros_like(x.array)
        )

    def supports_extern(self, op: ExternOp, *operands: TracedArray) -> bool:
        return self.backend.xp.supports_extern(op, *_unwrap_traced(operands))

    def extern(self, op: ExternOp, *operands: TracedArray) -> tuple[TracedArray, ...]:
        arrays = self.backend.xp.extern(op, *_unwrap_traced(operands))
        return self._add_multi_output_node(
            "extern", (op, *self._to_node_argument(operands)), {}, arrays
        )

    def trace_constant(self, array: Array) -> TracedArray:
        host_array = self.backend.to_host(array).copy()
        return self._add_node("constant", (host_array,), {}, array)

    def _trace_op(self, name: str, *args: Any, **options: Any) -> Any:
        try:
            result = getattr(self.backend.xp, name)(*_unwrap_traced(args), **options)
        except Exception:
            self.tracer.report_caught_error()
            raise
        if name in _DYNAMIC_SHAPE_OPS:
            self.tracer.abort_trace("creates a tensor whose shape depends on values")
        if isinstance(result, tuple):
            results = self._add_multi_output_node(
                name, self._to_node_argument(args), options, result
            )
            return getattr(result, "_make", tuple)(results)
        return self._add_node(name, self._to_node_argument(args), options, result)

    def _add_multi_output_node(
        self, op: str, args: tuple[Any, ...], options: dict[str, Any], arrays: tuple[Array, ...]
    ) -> tuple[TracedArray, ...]:
        types = tuple([ArrayType(x.shape, self.backend.dtypes_by_native[x.dtype]) for x in arrays])
        node = self.tracer.add_node(
            GraphNode(op, args, options, (), types[0].dtype, self.backend, result_types=types)
        )
        return tuple(
            self._add_node("get_result", (node, index), {}, array)
            for index, array in enumerate(arrays)
        )

    def _add_node(
        self, op: str, args: tuple[Any, ...], options: dict[str, Any], array: Array
    ) -> TracedArray:
        node = GraphNode(
            op, args, options, array.shape, self.backend.dtypes_by_native[array.dtype], self.backend
        )
        return TracedArray(self, self.tracer.add_node(node), array)

    def _to_node_argument(self, arg: Any) -> Any:
        return map_arguments(
            arg, {TracedArray: attrgetter("node"), SymScalar: self.tracer.get_scalar_node}
        )


for _name in select_ops(Tag.PRIMITIVE):
    setattr(TracingNamespace, _name, partialmethod(TracingNamespace._trace_op, _name))


def _unwrap_traced(arg: Any) -> Any:
    return map_arguments(arg, {TracedArray: attrgetter("array"), SymScalar: attrgetter("value")})
