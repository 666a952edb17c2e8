"""`vmap` and its backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias, cast

from anygrad.backend import Array, Backend
from anygrad.core import pytree
from anygrad.core.context import context
from anygrad.core.engine import find_exit_edges, traverse_nodes
from anygrad.core.errors import ShapeError
from anygrad.core.multi_output import make_edge, record_multi_output_op
from anygrad.core.op import Edge, GradTarget, Node, Op, make_view_node, sequence_counter
from anygrad.core.storage import make_storage
from anygrad.core.tensor import Tensor, wrap_storage
from anygrad.core.views import Reshape
from anygrad.func.batch_interpreter import Batch, BatchedStorage, BatchInterpreter
from anygrad.ops.autograd import compute_vjp
from anygrad.ops.convert import convert_operand
from anygrad.ops.random import default_generator
from anygrad.ops.shape import cat, movedim

Randomness: TypeAlias = Literal["error", "different", "same"]
_UnwrappedOutput: TypeAlias = tuple[Array, Backend, GradTarget | None]

_VMAP_INPUT_OP = Op("vmap", lambda xp: None)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Vectorize `func` over a batch dimension. `func` runs once for the whole batch.

    Args:
        func: A function of one example, from pytrees of tensors to a pytree of tensors.
        in_dims: The inputs' batch dimension: an int, or a pytree prefix of the arguments, with None
            for an unbatched input.
        out_dims: The outputs' batch dimension, in the same form.
        randomness: Whether random ops raise (`"error"`), or give `"different"` or the `"same"`
            values across the batch.
        chunk_size: The number of examples to process at a time, to save memory, or None for all.

    Returns:
        The vectorized function. Its keyword arguments are not mapped.

    Raises:
        ValueError: If `randomness` or `chunk_size` is invalid.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f"randomness must be 'error', 'different' or 'same', got {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive or None, got {chunk_size}")

    @functools.wraps(func, updated=())
    def call_batched(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves(args)
        dims = pytree.broadcast_prefix(args, in_dims, "in_dims", allow_prefix=True)
        physical_tensors = {
            i: _move_batch_dim_to_front(leaves[i], dim)
            for i, dim in enumerate(dims)
            if dim is not None
        }
        sizes = {len(physical) for physical in physical_tensors.values()}
        if len(sizes) != 1:
            raise ShapeError(
                "vmap requires at least one batched input, and equal batch sizes; got sizes "
                f"{sorted(sizes)}"
            )
        batch_size, chunk_outputs = sizes.pop(), []
        rng_state = dict(default_generator.state) if chunk_size and randomness == "same" else {}
        step = chunk_size or batch_size or 1
        for start in range(0, batch_size or 1, step):
            default_generator.state.update(rng_state)
            input_chunks = {
                i: x[start : start + step] if step < batch_size else x
                for i, x in physical_tensors.items()
            }
            level = _VmapLevel(Batch(min(step, batch_size - start), randomness))
            with level.enter_level():
                examples = {i: level.wrap_input(chunk) for i, chunk in input_chunks.items()}
                input_nodes = [(example, example._node) for example in examples.values()]
                inputs = [examples.get(i, x) for i, x in enumerate(leaves)]
                output = func(*pytree.tree_unflatten(args, inputs), **kwargs)
                if any(example._get_grad_target() is not node for example, node in input_nodes):
                    raise RuntimeError(
                        "cannot differentiate an in-place op on an input of vmap; clone() it first"
                    )
                output_dims = pytree.broadcast_prefix(
                    output, out_dims, "out_dims", allow_prefix=True
                )
                pairs = list(zip(pytree.tree_leaves(output), output_dims, strict=True))
                for x, out_dim in pairs:
                    level.check_result(x, out_dim)
                results = level.unwrap_outputs([x for x, out_dim in pairs if out_dim is not None])
            chunk_outputs.append(level.record_outputs(results))
        batched_outputs = (
            cat(chunks) if len(chunks) > 1 else chunks[0]
            for chunks in zip(*chunk_outputs, strict=True)
        )
        return pytree.tree_unflatten(
            output,
            [
                x if out_dim is None else _move_batch_dim(next(batched_outputs), out_dim)
                for x, out_dim in pairs
            ],
        )

    return call_batched


def _move_batch_dim_to_front(value: Any, dim: int) -> Tensor:
    if not hasattr(value, "shape") or not isinstance(dim, int) or not len(value.shape):
        raise ValueError(
            f"vmap cannot map over dimension {dim!r} of {Tensor._format_spec(value)}; pass None in "
            "in_dims for an unbatched input"
        )
    return convert_operand(value) if dim == 0 else movedim(value, dim, 0)


def _move_batch_dim(physical: Tensor, dim: int) -> Tensor:
    return physical if dim == 0 else movedim(physical, 0, dim)


class _VmapLevel:
    """One call of `vmap`. Its inner tape records the computation of one example.

    The outer tape sees one multi-output op, whose pullback re-enters this level to run backward on
    the inner tape.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._sequence_ranges: list[range] = []  # Sequence numbers of the inner nodes.

    @contextmanager
    def enter_level(self) -> Iterator[None]:
        outer_tracer, start = context.tracer, next(sequence_counter)
        context.tracer = cast(Any, BatchInterpreter(self._batch))
        try:
            yield
        finally:
            context.tracer = outer_tracer
            self._sequence_ranges.append(range(start, next(sequence_counter)))

    def _contains_node(self, node: Node) -> bool:
        return any(node.sequence_nr in sequence_range for sequence_range in self._sequence_ranges)

    def wrap_input(self, physical: Tensor) -> Tensor:
        cast(BatchInterpreter, context.tracer).track_tensor(physical)
        example = wrap_storage(BatchedStorage(self._batch, physical))
        if context.grad_enabled and (edge := make_edge(physical)) is not None:
            # The node has no edges, so that an inner backward pass stops here.
            example._node = Node(_VMAP_INPUT_OP, physical.backend, [], {"outer_edge": edge})
            example._requires_grad = True
        return example

    def check_result(self, result: Any, dim: int | None) -> None:
        if dim is not None and not isinstance(result, Tensor):
            raise ValueError(f"vmap requires func to return tensors, got {type(result).__name__}")
        if dim is None and isinstance(result, Tensor) and self._batch.owns_storage(result._storage):
            raise ValueError("out_dims is None for a batched output; pass an integer dimension")

    def unwrap_outputs(self, examples: Sequence[Tensor]) -> list[_UnwrappedOutput]:
        """Return each output's copied physical array, backend and inner gradient target."""
        outputs: list[_UnwrappedOutput] = []
        for example in examples:
            values, backend = example._read_array(), example.backend
            physical = backend.call(
                values.xp.inner.copy, backend.call(values.xp.to_physical, values)
            )
            outputs.append((physical, backend, make_view_node(example, (Reshape(example._shape),))))
        return outputs

    def record_outputs(self, outputs: list[_UnwrappedOutput]) -> list[Tensor]:
        """Return the results of `unwrap_outputs` as tensors on the outer tape."""
        physical_tensors = [
            wrap_storage(make_storage(backend, physical)) for physical, backend, _ in outputs
        ]
        roots = {i: target for i, (_, _, target) in enumerate(outputs) if target is not None}
        if not context.grad_enabled:
            return physical_tensors
        nodes = set(traverse_nodes(list(roots.values()), self._contains_node))
        exit_edges: dict[GradTarget, Edge] = {
            node: cast(Any, node.saved)["outer_edge"]
            for node in sorted(nodes, key=lambda node: node.sequence_nr)
            if node.op is _VMAP_INPUT_OP
        }
        for target, edge in find_exit_edges(nodes).items():
            if isinstance(target, Node) or (
                target.requires_grad and not self._batch.owns_storage(target._storage)
            ):
                exit_edges[target] = edge
        if exit_edges:
            pullback = functools.partial(self._run_backward, roots, nodes, list(exit_edges))
            record_multi_output_op(
                "vmap", pullback, list(exit_edges.values()), {i: physical_tensors[i] for i in roots}
            )
        return physical_tensors

    def _run_backward(
        self,
        roots: dict[int, GradTarget],
        nodes: set[Node],
        exit_targets: list[GradTarget],
        multi_output_node: Node,
        output_grads: dict[int, Tensor],
        edge_indices: list[int],
    ) -> list[Tensor | None]:
        targets = [exit_targets[index] for index in edge_indices]
        with self.enter_level():
            seeds = [(roots[i], self.wrap_input(grad)) for i, grad in output_grads.items()]
            grads = compute_vjp(seeds, targets, nodes)
            outputs = self.unwrap_outputs([grad for grad in grads if grad is not None])
        physical_tensors = iter(self.record_outputs(outputs))
        # For an unbatched tensor, the engine sums the gradient over the batch.
        return [None if grad is None else next(physical_tensors) for grad in grads]
