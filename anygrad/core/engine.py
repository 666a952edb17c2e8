"""The autograd engine, which runs the backward pass.

VJP rules run on the backend's arrays. For higher-order derivatives, the engine calls the same rules
with tensors and a namespace of tensor functions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

from anygrad.backend import Array, Backend, Namespace, Shape
from anygrad.core import anomaly
from anygrad.core.context import context
from anygrad.core.hooks import guard_hook_version
from anygrad.core.multi_output import MultiOutputOp
from anygrad.core.op import SOURCE_LOCATION_KEY, VIEW, Edge, GradTarget, Node, SavedTensor
from anygrad.core.slice_gradients import SliceGradAccumulator
from anygrad.core.storage import Storage, make_storage
from anygrad.core.symbolic_scalars import SymScalar
from anygrad.core.tensor import Tensor, wrap_array, wrap_storage
from anygrad.core.views import Slice


class BackwardPass:
    """One backward pass, with gradients represented as backend arrays."""

    def __init__(self, retain_graph: bool) -> None:
        self.retain_graph = retain_graph
        self._gradients: dict[GradTarget, Any] = {}
        self._slice_accumulators: dict[GradTarget, SliceGradAccumulator] = {}
        self._owned_grad_targets: set[GradTarget] = set()
        self._queue: list[tuple[int, Node]] = []
        self._tracer = context.tracer
        # Whether gradients and saved tensors are the backend's own arrays, for the fast paths.
        self._is_direct = self._tracer is None and type(self) is BackwardPass

    def compute_grads(
        self,
        seeds: Sequence[tuple[GradTarget, Tensor]],
        targets: Collection[GradTarget] | None,
        subgraph: Collection[Node] | None = None,
    ) -> dict[GradTarget, Tensor]:
        """Return the gradients at `targets`, or by default at all leaves and `retain_grad` nodes.

        If `subgraph` is given, the pass stops at its boundary, and runs no hooks outside it.
        """
        if self._tracer is not None:
            guard_hook_version()
        gradients, queue = self._gradients, self._queue
        required_targets = None
        if targets is not None:
            required_targets = _find_required_targets(
                targets, subgraph or traverse_nodes([target for target, _ in seeds])
            )
        for target, seed in seeds:
            self._accumulate_grad(target, self.unwrap_tensor(seed), is_owned=False)
        while queue:
            node = heappop(queue)[1]
            is_in_subgraph = subgraph is None or node in subgraph
            if self._slice_accumulators or node._hooks:
                self._finalize_grad(node, is_in_subgraph)
            if not is_in_subgraph:
                continue
            is_requested = node.retained_tensor is not None if targets is None else node in targets
            grad = gradients[node] if is_requested else gradients.pop(node)
            edges = node.next_edges
            if required_targets is not None:
                edges = [edge for edge in edges if edge.grad_target in required_targets]
            if edges and self._run_node_backward(node, edges, grad) and not self.retain_graph:
                node.saved = None
        for leaf in list(gradients):
            if (leaf._hooks or leaf in self._slice_accumulators) and isinstance(leaf, Tensor):
                self._finalize_grad(leaf, subgraph is None and (targets is None or leaf in targets))
        results = {}
        for target, grad in gradients.items():
            if targets is None or target in targets:
                backend = target._storage.backend if isinstance(target, Tensor) else target.backend
                is_owned = target in self._owned_grad_targets
                if is_owned and self._is_direct:
                    results[target] = wrap_array(grad, backend)
                elif self._is_direct and _is_leaf_with_other_strides(target, grad):
                    results[target] = wrap_array(backend.call(backend.xp.copy, grad), backend)
                else:
                    results[target] = self.wrap_grad(grad, backend, is_owned)
        return results

    def _accumulate_grad(self, target: GradTarget, grad: Any, is_owned: bool) -> None:
        """Add `grad` to the gradient at `target`, and enqueue a node on its first gradient.

        `grad=None` only enqueues, and is valid only as the first call for `target`. `is_owned`
        means that nothing else references `grad`'s memory.
        """
        if target not in self._gradients:
            if type(target) is Node:
                heappush(self._queue, (-target.sequence_nr, target))
        elif (previous_grad := self._gradients[target]) is not None:
            backend, is_owned = target.backend, True
            if self._is_direct and grad.size >= backend.xp.min_fused_size:
                grad = backend.call(backend.xp.fuse_pointwise, _add_grads, previous_grad, grad)
            else:
                grad = backend.call(previous_grad.__add__, grad)
        self._gradients[target] = grad
        if is_owned:
            self._owned_grad_targets.add(target)

    def _accumulate_slice_grad(self, edge: Edge, view_op: Slice, grad: Any) -> None:
        target = edge.grad_target
        if target not in self._gradients:
            self._accumulate_grad(target, None, is_owned=False)
        if target not in self._slice_accumulators:
            self._slice_accumulators[target] = SliceGradAccumulator(edge.shape)
        self._slice_accumulators[target].add_slice_grad(view_op, grad)
        if self._slice_accumulators[target].should_flush:
            self._finalize_grad(target, should_run_hooks=False)

    def _finalize_grad(self, target: GradTarget, should_run_hooks: bool) -> None:
        backend = target.backend
        if (accumulator := self._slice_accumulators.pop(target, None)) is not None:
            self._accumulate_grad(
                target,
                backend.call(accumulator.sum_grads, self.get_namespace(backend)),
                is_owned=False,
            )
        if should_run_hooks and target._hooks:
            grad = self.wrap_grad(
                self._gradients[target], backend, target in self._owned_grad_targets
            )
            self._gradients[target] = self.unwrap_tensor(target._hooks.apply_hooks(grad))
            self._owned_grad_targets.discard(target)

    def _run_node_backward(self, node: Node, edges: list[Edge], grad: Any) -> bool:
        """Propagate `grad` along `edges`, and return whether `node.saved` can now be freed."""
        if self._tracer is not None:
            self._tracer.on_node_backward(node)
        op, saved = node.op, node.saved
        if saved is None:
            raise RuntimeError(
                "an earlier backward pass has freed this graph; pass retain_graph=True to that "
                "call, or detach() the tensors that are reused across training steps"
            )
        if type(op) is MultiOutputOp:
            return self._run_multi_output_backward(node, saved, edges, grad)
        if op is VIEW and type(saved["view_op"]) is Slice:
            self._accumulate_slice_grad(edges[0], saved["view_op"], grad)
            return False
        return node.backend.call(self._apply_vjp_rules, node, saved, edges, grad)

    def _apply_vjp_rules(
        self, node: Node, saved: dict[str, Any], edges: list[Edge], grad: Any
    ) -> bool:
        op, is_direct, gradients = node.op, self._is_direct, self._gradients
        xp = node.backend.xp if is_direct else self.get_namespace(node.backend)
        is_fused = op.is_pointwise and is_direct and grad.size >= xp.min_fused_size
        has_saved_tensors = "out" in saved
        for edge in edges:
            rule, backend, arguments = edge.rule, edge.backend, [xp, grad]
            for name in rule.parameter_names:
                value = edge.shape if name == "shape" else saved[name]
                if type(value) is SavedTensor:
                    storage = value.storage
                    if storage.version != value.version:
                        value.check_version(op.name)
                    if is_direct and not value.view_ops and type(storage) is Storage:
                        value = storage.array
                    else:
                        target = node if name == "out" else value.grad_target
                        value = self.unpack_saved_tensor(value, target)
                elif type(value) is SymScalar and self._tracer is None:
                    value = value.value
                arguments.append(value)
            if is_fused:
                input_grad = xp.fuse_pointwise(rule.function, *arguments[1:])
            else:
                input_grad = rule.function(*arguments)
            if backend is not node.backend:
                input_grad = self.move_grad(input_grad, node.backend, backend)
            elif (
                input_grad.shape != edge.shape
                or backend.dtypes_by_native.get(input_grad.dtype) is not edge.dtype
            ):
                input_grad = _match_shape_and_dtype(xp, input_grad, edge)
            if anomaly.is_enabled:
                self._check_grad_for_nan(
                    input_grad, edge, saved.get(SOURCE_LOCATION_KEY, node.op.name)
                )
            target = edge.grad_target
            if target in gradients:
                self._accumulate_grad(target, input_grad, op.allocates)
            else:  # The common case of `_accumulate_grad`, inlined.
                gradients[target] = input_grad
                if type(target) is Node:
                    heappush(self._queue, (-target.sequence_nr, target))
                if op.allocates:
                    self._owned_grad_targets.add(target)
            if rule.saved_operands:
                has_saved_tensors = True
        return has_saved_tensors

    def _run_multi_output_backward(
        self, node: Node, saved: dict[str, Any], edges: list[Edge], grad: Any
    ) -> bool:
        if "index" in saved:  # An output node forwards its gradient to the multi-output node.
            multi_output_node, index = edges[0].grad_target, saved["index"]
            if multi_output_node not in self._gradients:
                self._accumulate_grad(multi_output_node, {}, is_owned=False)
            output_grads = self._gradients[multi_output_node]
            output_grad = self.wrap_grad(grad, node.backend, False)
            if index in output_grads:
                output_grad = output_grads[index] + output_grad
            output_grads[index] = output_grad
            return False
        required_ids = set(map(id, edges))
        edge_indices = [i for i, edge in enumerate(node.next_edges) if id(edge) in required_ids]
        for edge, returned_grad in zip(
            edges, saved["pullback"](node, grad, edge_indices), strict=True
        ):
            if returned_grad is not None:
                xp = self.get_namespace(edge.backend)
                input_grad = edge.backend.call(
                    _match_shape_and_dtype, xp, self.unwrap_tensor(returned_grad), edge
                )
                if anomaly.is_enabled:
                    self._check_grad_for_nan(
                        input_grad, edge, saved.get(SOURCE_LOCATION_KEY, node.op.name)
                    )
                self._accumulate_grad(edge.grad_target, input_grad, is_owned=False)
        return True

    def _check_grad_for_nan(self, grad: Any, edge: Edge, location: str) -> None:
        anomaly.check_gradient(self.wrap_grad(grad, edge.backend, True), location)

    def get_namespace(self, backend: Backend) -> Namespace:
        return backend.xp if self._tracer is None else self._tracer.get_namespace(backend)

    def unwrap_tensor(self, tensor: Tensor) -> Any:
        return tensor._read_array()

    def unpack_saved_tensor(self, saved: SavedTensor, target: GradTarget | None) -> Any:
        if self._tracer is None:
            return saved.storage.get_view_array(saved.view_ops)
        return saved.storage.read_view(saved.view_ops)

    def move_grad(self, grad: Any, source: Backend, target: Backend) -> Any:
        return self.wrap_grad(grad, source, False).to(target)._read_array()

    def wrap_grad(self, grad: Any, backend: Backend, is_owned: bool) -> Tensor:
        if not is_owned:
            xp = self.get_namespace(backend)
            if self._is_direct and grad.size >= xp.min_fused_size:
                grad = backend.call(
                    xp.fuse_pointwise, _copy_grad, grad
                )  # A kernel keeps the memory order.
            else:
                grad = backend.call(xp.copy, grad)
        if self._tracer is None:
            return wrap_array(grad, backend)
        return wrap_storage(make_storage(backend, grad))


def traverse_nodes(
    roots: Sequence[GradTarget], should_visit: Callable[[Node], bool] | None = None
) -> Iterator[Node]:
    """Yield each node reachable from `roots` once, pruning those that fail `should_visit`."""
    stack, visited = list(roots), set()
    while stack:
        node = stack.pop()
        if (
            isinstance(node, Node)
            and node not in visited
            and (should_visit is None or should_visit(node))
        ):
            visited.add(node)
            yield node
            stack.extend(edge.grad_target for edge in node.next_edges)


def find_exit_edges(nodes: Collection[Node]) -> dict[GradTarget, Edge]:
    """Return an edge to each gradient target outside `nodes`, in a deterministic order."""
    return {
        edge.grad_target: edge
        for node in sorted(nodes, key=lambda node: node.sequence_nr)
        for edge in node.next_edges
        if edge.grad_target not in nodes
    }


def _find_required_targets(
    targets: Collection[GradTarget], nodes: Iterable[Node]
) -> set[GradTarget]:
    """Return `targets`, and those of `nodes` from which a target is reachable."""
    required_targets = set(targets)
    for node in sorted(nodes, key=lambda node: node.sequence_nr):
        if any(edge.grad_target in required_targets for edge in node.next_edges):
            required_targets.add(node)
    return required_targets


def _add_grads(xp: Namespace, a: Array, b: Array) -> Array:
    return a + b


def _copy_grad(xp: Namespace, grad: Array) -> Array:
    return xp.copy(grad)


def _is_leaf_with_other_strides(target: GradTarget, grad: Array) -> bool:
    """Return whether keeping `grad`'s memory order would make an optimizer transpose it."""
    if not isinstance(target, Tensor):
        return False
    return getattr(target._array, "strides", None) != getattr(grad, "strides", None)


def _match_shape_and_dtype(xp: Namespace, grad: Array, edge: Edge) -> Array:
    if grad.shape != edge.shape:
        grad = _sum_to_shape(xp, grad, edge.shape)
    dtype = getattr(xp, edge.dtype.name)
    return grad if grad.dtype == dtype else xp.astype(grad, dtype)


def _sum_to_shape(xp: Namespace, grad: Array, shape: Shape) -> Array:
    """Sum `grad` over the axes along which an operand of `shape` was broadcast."""
    leading_dim_count = grad.ndim - len(shape)
    padded_shape = (1,) * leading_dim_count + shape
    axes = tuple(i for i, size in enumerate(padded_shape) if size != grad.shape[i])
    return xp.reshape(xp.sum(grad, axis=axes, keepdims=True) if axes else grad, shape)
