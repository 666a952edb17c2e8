"""Activation checkpointing: recomputing activations in the backward pass to save memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from anygrad.core import pytree
from anygrad.core.context import context
from anygrad.core.engine import find_exit_edges, traverse_nodes
from anygrad.core.grad_mode import enable_grad
from anygrad.core.multi_output import record_multi_output_op
from anygrad.core.op import Edge, GradTarget, Node, SavedTensor, sequence_counter
from anygrad.core.tensor import Tensor
from anygrad.ops.autograd import compute_vjp, detach_and_copy_aliases
from anygrad.utils.recomputation.hashing import make_key
from anygrad.utils.recomputation.tracer import SegmentTracer

__all__ = ["checkpoint", "checkpoint_sequential"]

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> T:
    """Call `function`, saving only its arguments, and recompute it in the backward pass.

    The recomputation starts from the same RNG state, buffers and module attributes as the forward
    pass, and its changes to them are undone. If it computes anything different, `backward` raises a
    `RuntimeError`.

    Args:
        function: The function or module to call.
        *args: Passed to `function`.
        use_reentrant: Ignored; accepted for compatibility with PyTorch.
        preserve_rng_state: Ignored; the RNG state is always preserved.
        **kwargs: Passed to `function`.

    Returns:
        The result of `function(*args, **kwargs)`.

    Raises:
        TypeError: If `context_fn`, `determinism_check`, `debug` or `early_stop` is passed.
    """
    if unsupported := kwargs.keys() & {"context_fn", "determinism_check", "debug", "early_stop"}:
        raise TypeError(f"checkpoint does not support {min(unsupported)}; remove that argument")
    if not context.grad_enabled:
        return function(*args, **kwargs)
    segment = _Segment(function, args, kwargs)
    run = segment.run_forward()
    if not run.results:
        return run.output
    detached = detach_and_copy_aliases(run.results, [*segment.inputs, *run.boundary_edges])
    pullback = functools.partial(segment.run_backward, run.fingerprint)
    record_multi_output_op(
        "checkpoint", pullback, list(run.boundary_edges.values()), detached, segment.inputs
    )
    leaves = pytree.tree_leaves(run.output)
    return pytree.tree_unflatten(run.output, [detached.get(i, x) for i, x in enumerate(leaves)])


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Run layers in sequence, checkpointing every segment but the last.

    Args:
        functions: The layers, each a function of the previous one's output.
        segments: The number of segments to split `functions` into.
        input: The input of the first layer.
        use_reentrant: Ignored; accepted for compatibility with PyTorch.
        preserve_rng_state: Ignored; the RNG state is always preserved.

    Returns:
        The output of the last layer.

    Raises:
        ValueError: If `segments` is not between 1 and the number of layers.
    """
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(
            f"segments must be in [1, {len(layers)}] for {len(layers)} layers, got {segments}"
        )
    segment_size = len(layers) // segments
    last_start = segment_size * (segments - 1)
    for start in range(0, last_start, segment_size):
        run_segment = functools.partial(_run_layers, layers[start : start + segment_size])
        input = checkpoint(run_segment, input)
    return _run_layers(layers[last_start:], input)


def _run_layers(layers: list[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


class _SegmentResult(NamedTuple):
    """One run of a checkpointed function."""

    output: Any
    results: dict[int, Tensor]  # The leaves of `output` recorded on the tape, by index.
    nodes: set[Node]
    boundary_edges: dict[GradTarget, Edge]
    fingerprint: int  # Equal for two runs only if they have the same gradient.


class _Segment:
    """A call that the backward pass recomputes from the initial state of the forward pass."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        # Copy the containers, because the caller may later mutate a list that it passed.
        self._function, self._arguments = function, pytree.tree_map(lambda x: x, (args, kwargs))
        self._autocast = context.autocast
        self._forward_tracer = SegmentTracer()
        self.inputs = [x for x in pytree.tree_leaves(self._arguments) if isinstance(x, Tensor)]

    def run_forward(self) -> _SegmentResult:
        run = self._run_function(self._forward_tracer)
        self._forward_tracer.release_outer_tracers()
        return run

    def _run_function(self, tracer: SegmentTracer) -> _SegmentResult:
        args, kwargs = pytree.tree_map(lambda x: x, self._arguments)
        for x in self.inputs:
            x._get_grad_target()  # Updates the history of a view, which must precede `start`.
        owner = getattr(self._function, "__self__", None)
        if hasattr(type(owner), "named_modules"):  # A method of a module bypasses its `__call__`.
            tracer.observe_module(owner, False)
        start = next(sequence_counter)
        outer_autocast, context.autocast = context.autocast, self._autocast
        try:
            with tracer.enable_tracing(), enable_grad():
                output = self._function(*args, **kwargs)
        finally:
            context.autocast = outer_autocast
        roots = {
            i: (x, node)
            for i, x in enumerate(pytree.tree_leaves(output))
            if isinstance(x, Tensor)
            and (node := x.grad_fn) is not None
            and node.sequence_nr > start
        }
        nodes = set(
            traverse_nodes(
                [node for _, node in roots.values()], lambda node: node.sequence_nr > start
            )
        )
        results, boundary_edges = {i: x for i, (x, _) in roots.items()}, find_exit_edges(nodes)
        fingerprint = _compute_fingerprint(tracer, results, nodes, boundary_edges)
        return _SegmentResult(output, results, nodes, boundary_edges, fingerprint)

    def run_backward(
        self,
        fingerprint: int,
        node: Node,
        output_grads: dict[int, Tensor],
        required_indices: list[int],
    ) -> list[Tensor | None]:
        tracer = SegmentTracer(self._forward_tracer)
        with tracer.rewind_state():
            run = self._run_function(tracer)
            if run.fingerprint != fingerprint:
                raise _make_mismatch_error(tracer)
            targets = list(run.boundary_edges)
            seeds: Any = [(run.results[i].grad_fn, grad) for i, grad in output_grads.items()]
            return compute_vjp(seeds, [targets[index] for index in required_indices], run.nodes)


def _compute_fingerprint(
    tracer: SegmentTracer,
    results: dict[int, Tensor],
    nodes: set[Node],
    boundary_targets: Iterable[GradTarget],
) -> int:
    """Hash the values of `results`, their autograd graph, and all that its VJP rules read."""

    def make_value_key(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return tracer.get_hash(value._storage, value._view_ops)
        if isinstance(value, SavedTensor):
            return tracer.get_hash(value.storage, value.view_ops)
        return make_key(value)

    ordered = sorted(nodes, key=lambda node: node.sequence_nr)
    indices: dict[GradTarget | None, int] = {
        target: i for i, target in enumerate((*boundary_targets, *ordered))
    }
    keys: list[Hashable] = [(i, indices[x.grad_fn], make_value_key(x)) for i, x in results.items()]
    for node in ordered:
        saved = node.saved or {}
        values = [saved.get(name) for edge in node.next_edges for name in edge.rule.parameter_names]
        if (ctx := getattr(saved.get("pullback"), "ctx", None)) is not None:  # A `Function`.
            values += pytree.tree_leaves(vars(ctx))
        edges = tuple(indices[edge.grad_target] for edge in node.next_edges)
        keys.append((node.op.name, edges, *map(make_value_key, values)))
    return hash(tuple(keys))


def _make_mismatch_error(tracer: SegmentTracer) -> RuntimeError:
    if (storage := tracer.find_modified_input()) is not None:
        return RuntimeError(
            f"the function under checkpoint reads a tensor of shape {storage.array.shape} that "
            "has been changed in place since the forward pass; pass it a clone(), or call "
            "backward() before the change"
        )
    return RuntimeError(
        "the function under checkpoint used other tensors, scalars or operations in the "
        "recomputation than in the forward pass; pass the variables that change before backward() "
        "as arguments, and generate random numbers with anygrad, not with random or NumPy"
    )
